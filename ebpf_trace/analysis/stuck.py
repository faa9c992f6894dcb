"""Finds the processes whose calls do not return, and groups ranks by call so that the odd ones stand out."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from ebpf_trace.analysis import own_code, words
from ebpf_trace.analysis.calls import arguments, describe, shared
from ebpf_trace.analysis.efficiency import START_AND_END, in_flight
from ebpf_trace.catalog.roles import GPU, PARALLEL, Role, with_role
from ebpf_trace.profile.jobs import Job
from ebpf_trace.profile.model import InFlight, Location, Process
from ebpf_trace.profile.waits import FOR_OTHERS, HOPELESS, WaitsFor

STUCK_NS = 10_000_000_000
STUCK_EARLY_NS = 3_000_000_000
"""In a short trace this age is enough, if the call also fills half of the trace."""
STUCK_PATIENT_NS = 60_000_000_000
"""The limit for calls in which a healthy job may stay long: on the GPU, in I/O, and at start and end."""
STUCK_SURELY_NS = 600_000_000_000
"""A call of this age is stuck, however long the function's earlier calls took."""

_NOTICING_NS = 2_000_000_000
"""How much later than the truth the tracer may date a process's last progress."""
_TOLD_APART = 4

Whereabouts = tuple[Process, str, InFlight | None]
"""A process, its state and its call."""

_BLOCKED = frozenset({"hung", "uninterruptible", "stopped"})
_SLOW_WAITS = (WaitsFor.SOCKET, WaitsFor.PIPE, WaitsFor.CHILD)
_STATES = {
    "uninterruptible": "in uninterruptible I/O",
    "slow": "making progress",
    "running": "in no long call",
}


@dataclass(frozen=True, slots=True)
class Group:
    """Processes that are at the same place."""

    processes: tuple[Process, ...]
    state: str
    """Their `Process.state`. A traced process is hung, ended, running, slow or in its `quiet_state`."""
    call: InFlight | None
    """The oldest of their calls. It has only the arguments that all of them have."""
    site: Location | None = None
    """The line that they are all at, if they are in no call."""
    detail: str = ""
    """What they all wait for, and where their other threads and their children are."""

    @property
    def is_blocked(self) -> bool:
        return self.state in _BLOCKED or any(map(is_stuck, self.processes))

    @property
    def place(self) -> str:
        """Such as "MPI_Recv from rank 0, tag 7 (halo.c:17)" or "dead"."""
        state = _STATES.get(self.state, self.state)
        if self.state == "outside":
            state = own_code.outside(self.processes[0], self.site)
        if self.call is None:
            return (f"{state} ({self.site})" if self.site else state) + self.detail
        return describe(self.call) + (self.detail if self.state == "hung" else f", {state}")

    def __str__(self) -> str:
        return f"{words.who(self.processes)}: {self.place}"


def waits_of(process: Process) -> list[InFlight]:
    """Each thread's innermost call, if that can be a wait: MPI and SHMEM first, then by thread and age."""
    communication = with_role(Role.RANKS)
    innermost: dict[int | None, InFlight] = {}
    for call in in_flight(process):
        known = innermost.get(call.thread)
        # If MPI itself calls CUDA or takes a lock, the thread is still waiting in MPI.
        if known is None or known.lib not in communication or known.runs_user_code:
            innermost[call.thread] = call
    waits = [call for call in innermost.values() if not call.runs_user_code and (process.state or can_hang(call))]
    # `stuck` lists the main thread first, and its ages say only how long it looked.
    if process.state:
        return sorted(waits, key=lambda call: call.lib not in communication)
    # A service thread's wait is the oldest, and says the least. A lock says more than the team that waits for it.
    return sorted(
        waits,
        key=lambda call: (
            call.lib not in communication,
            call.thread != process.pid if call.lib in communication else call.category != "lock",
            -(call.age_ns or 0),
        ),
    )


def can_hang(call: InFlight) -> bool:
    """Whether a long call means a hang.

    It does not in read or pthread_cond_wait, where an idle thread sits for ever, nor in a user's own function, which
    may run for hours.
    """
    return call.lib in with_role(*PARALLEL) or call.category == "lock"


def _usual_limit_ns(process: Process) -> int:
    return min(STUCK_NS, max(STUCK_EARLY_NS, process.observed_ns // 2))


def quiet_limit_ns(process: Process) -> int:
    """A process that has been quiet for this long is taken to make no progress."""
    return max(_usual_limit_ns(process) - _NOTICING_NS, _NOTICING_NS)


def _limit_ns(call: InFlight, process: Process) -> int:
    if call.lib in with_role(*GPU) or call.name in START_AND_END or call.category.lower() in ("i/o", "io"):
        limit_ns = STUCK_PATIENT_NS
    else:
        limit_ns = _usual_limit_ns(process)
    longest_ns = max((row.max_ns or 0 for row in process.functions if row.name == call.name), default=0)
    return max(limit_ns, min(2 * longest_ns, STUCK_SURELY_NS))


def overdue_waits(process: Process) -> list[InFlight]:
    """The waits that are old enough to be a hang."""
    if process.state:
        return waits_of(process) if process.state == "hung" else []
    return [call for call in _old_waits(process) if (call.age_ns or 0) >= _limit_ns(call, process)]


def is_stuck(process: Process) -> bool:
    """Whether it has been held up for too long, with no thread making progress. `hangs` asks what it waits for."""
    if process.state:
        return (process.state in _BLOCKED or _is_held_outside(process)) and process.quiet_ns != 0
    if process.quiet_ns is not None and process.quiet_ns < quiet_limit_ns(process):
        return False
    in_io = process.quiet_state == "uninterruptible" and (process.quiet_ns or 0) >= STUCK_PATIENT_NS
    return in_io or _is_held_outside(process) or bool(overdue_waits(process))


def _is_held_outside(process: Process) -> bool:
    """Whether it has waited too long in no known call.

    The tracer also watches idle servers and pools, so of a process that is no rank it believes only a hopeless wait.
    """
    kind, is_rank = process.waits_for, process.rank is not None
    if process.state:
        in_company = is_rank and (process.world_size or 0) > 1
        return kind in HOPELESS or kind in FOR_OTHERS or (kind == WaitsFor.SLEEP and in_company)
    if process.helper_of or not (kind in HOPELESS or (is_rank and kind in FOR_OTHERS)):
        return False
    limit_ns = STUCK_PATIENT_NS if kind in _SLOW_WAITS else _usual_limit_ns(process)
    return (process.quiet_ns or 0) >= limit_ns


def needs_others(process: Process) -> bool:
    """Whether it is in no known call, and in a wait that any other process might end."""
    return process.waits_for is not None and process.waits_for not in HOPELESS and place_of(process)[0] == "outside"


def _old_waits(process: Process) -> list[InFlight]:
    """The waits that are old enough to list beside a stuck rank.

    The limit is lower than for being stuck, because ranks do not reach a hang at the same moment.
    """
    return [call for call in waits_of(process) if (call.age_ns or 0) >= STUCK_EARLY_NS // 3]


def place_of(process: Process) -> tuple[str, InFlight | None]:
    """A process's state, and the call that says most about it."""
    if process.state:
        return process.state, next(iter(waits_of(process)), None)
    waits = _old_waits(process)
    if process.quiet_state in _BLOCKED:
        return process.quiet_state, next(iter(waits), None)
    moves = process.quiet_ns is not None and process.quiet_ns < _NOTICING_NS and not process.ended
    # Only a thread that has waited for no longer than the process has been quiet speaks for all of it.
    if waits and not (moves and (waits[0].age_ns or 0) > _NOTICING_NS + (process.quiet_ns or 0)):
        return "hung", waits[0]
    if process.quiet_state or moves:
        return process.quiet_state or "slow", None
    return "ended" if process.ended else "running", None


def groups(processes: Iterable[Process]) -> list[Group]:
    """Groups one job's processes by the call that they are in, the largest group first."""
    return grouped((process, *place_of(process)) for process in processes)


def grouped(whereabouts: Iterable[Whereabouts]) -> list[Group]:
    places: dict[Hashable, list[Whereabouts]] = defaultdict(list)
    for process, state, call in whereabouts:
        places[state, call and (call.name, call.polling, str(call.site))].append((process, state, call))
    found: list[Group] = []
    for entries in places.values():
        alike = defaultdict(list)
        for process, state, call in entries:
            alike[arguments(call) if call else str(process.site), own_code.detail(process, call)].append(
                (process, state, call)
            )
        # In a halo exchange every rank has its own peer, and a line for each would bury the odd one.
        found += map(_group, alike.values() if len(alike) <= _TOLD_APART or _are_still(entries) else [entries])
    return sorted(found, key=lambda group: (-len(group.processes), group.processes[0].rank or 0))


def _are_still(entries: Sequence[Whereabouts]) -> bool:
    """Whether they are in no call and do not move, so that each one's line says something."""
    return all(call is None and process.waits_for for process, _, call in entries)


def missing(job: Job) -> str | None:
    """Such as "ranks 64-127: not seen (dead, or on another node)"."""
    return (ranks := unseen(job)) and f"{ranks}: not seen (dead, or on another node)"


def unseen(job: Job) -> str | None:
    """Such as "ranks 64-127"."""
    bounds = [-1, *(rank for rank in job.ranks if rank < (job.world_size or 0)), job.world_size or 0]
    gaps = [range(below + 1, above) for below, above in pairwise(bounds) if above > below + 1]
    if not gaps:
        return None
    noun = "rank" if gaps[0].stop - gaps[0].start == len(gaps) == 1 else "ranks"
    return f"{noun} {words.stretches(gaps)}"


def lines(job: Job) -> list[str]:
    """Where every rank is: a line for each group, and one for those that were not seen."""
    return [*map(str, groups(job.processes)), *filter(None, [missing(job)])]


def _group(entries: Sequence[Whereabouts]) -> Group:
    processes = tuple(process for process, _, _ in entries)
    calls = [call for _, _, call in entries if call]
    details = {own_code.detail(process, call) for process, _, call in entries}
    detail = details.pop() if len(details) == 1 else ""
    if not calls:
        site = processes[0].site
        return Group(
            processes, entries[0][1], None, site if all(str(p.site) == str(site) for p in processes) else None, detail
        )
    return Group(processes, entries[0][1], shared(calls), detail=detail)
