"""Finds calls that do not return, and groups the ranks by call so that the odd ones stand out."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from ebpf_trace.analysis import words
from ebpf_trace.analysis.efficiency import START_AND_END, in_flight
from ebpf_trace.catalog.roles import GPU, PARALLEL, Role, with_role
from ebpf_trace.profile.jobs import Job
from ebpf_trace.profile.model import Finding, InFlight, Location, Process

STUCK_NS = 10_000_000_000
STUCK_EARLY_NS = 3_000_000_000
"""In a short trace this age is enough, if the call also fills half of the trace."""
STUCK_PATIENT_NS = 60_000_000_000
"""The limit for calls in which a healthy job may stay long: on the GPU, in I/O, and at start and end."""
STUCK_SURELY_NS = 600_000_000_000
"""A call of this age is stuck, however long the function's earlier calls took."""

_GROUPS_IN_A_SENTENCE = 5
_TOLD_APART = 4

_Whereabouts = tuple[Process, str, InFlight | None]
"""A process, its state and its call."""

_BLOCKED = frozenset({"hung", "uninterruptible", "stopped"})
_STATES = {
    "uninterruptible": "in uninterruptible I/O",
    "outside": "outside MPI",
    "slow": "making progress",
    "running": "in no long call",
}


@dataclass(frozen=True, slots=True)
class Group:
    """Processes that are at the same place."""

    processes: tuple[Process, ...]
    state: str
    """Their `Process.state`. For traced processes: hung, ended or running."""
    call: InFlight | None
    """The oldest of their calls. It has a peer and a tag only if all their calls have the same."""
    site: Location | None = None
    """The line that they are all at, if they are in no call."""

    @property
    def place(self) -> str:
        """Such as "MPI_Recv from rank 0, tag 7 (halo.c:17)" or "dead"."""
        state = _STATES.get(self.state, self.state)
        if self.state == "outside" and self.processes[0].rank is None:
            state = "in its own code"
        if self.call is None:
            return f"{state} ({self.site})" if self.site else state
        return describe(self.call) if self.state == "hung" else f"{describe(self.call)}, {state}"

    def __str__(self) -> str:
        return f"{words.who(self.processes)}: {self.place}"


def describe(call: InFlight) -> str:
    text = f"polling {call.name}" if call.polling else call.name
    if call.peer is not None:
        text += f" {direction(call)} rank {call.peer}"
    if call.tag is not None and call.tag >= 0:
        text += f", tag {call.tag}"
    return f"{text} ({call.site})" if call.site else text


def direction(call: InFlight) -> str:
    name = call.name.lower()
    sends, receives = "send" in name or "put" in name, "recv" in name or "probe" in name or "get" in name
    return "with" if sends == receives else "to" if sends else "from"


def waits_of(process: Process) -> list[InFlight]:
    """Each thread's innermost call, if that can be a wait: MPI and SHMEM first, then the oldest first."""
    communication = with_role(Role.RANKS)
    innermost: dict[int | None, InFlight] = {}
    for call in in_flight(process):
        known = innermost.get(call.thread)
        # If MPI itself calls CUDA or takes a lock, the thread is still waiting in MPI.
        if known is None or known.lib not in communication or known.runs_user_code:
            innermost[call.thread] = call
    waits = [call for call in innermost.values() if not call.runs_user_code and (process.state or _can_hang(call))]
    # `stuck` lists the main thread first, and its ages say only how long it looked.
    return sorted(waits, key=lambda call: (call.lib not in communication, 0 if process.state else -(call.age_ns or 0)))


def _can_hang(call: InFlight) -> bool:
    """Whether a long call means a hang.

    It does not in read or pthread_cond_wait, where an idle thread sits for ever, nor in a user's own function, which
    may run for hours.
    """
    return call.lib in with_role(*PARALLEL) or call.category == "lock"


def _limit_ns(call: InFlight, process: Process) -> int:
    if call.lib in with_role(*GPU) or call.name in START_AND_END or call.category.lower() in ("i/o", "io"):
        limit_ns = STUCK_PATIENT_NS
    else:
        limit_ns = min(STUCK_NS, max(STUCK_EARLY_NS, process.observed_ns // 2))
    longest_ns = max((row.max_ns or 0 for row in process.functions if row.name == call.name), default=0)
    return max(limit_ns, min(2 * longest_ns, STUCK_SURELY_NS))


def is_stuck(process: Process) -> bool:
    if process.state:
        return place_of(process)[0] in _BLOCKED
    return any((call.age_ns or 0) >= _limit_ns(call, process) for call in _old_waits(process))


def _old_waits(process: Process) -> list[InFlight]:
    """The waits that are old enough to list beside a stuck rank.

    The limit is lower than for being stuck, because ranks do not reach a hang at the same moment.
    """
    return [call for call in waits_of(process) if (call.age_ns or 0) >= STUCK_EARLY_NS // 3]


def place_of(process: Process) -> tuple[str, InFlight | None]:
    """A process's state, and the call that says most about it."""
    if process.state:
        return process.state, next(iter(waits_of(process)), None)
    if waits := _old_waits(process):
        return "hung", waits[0]
    return "ended" if process.ended else "running", None


def groups(processes: Iterable[Process]) -> list[Group]:
    """Groups one job's processes by the call that they are in, the largest group first."""
    places: dict[Hashable, list[_Whereabouts]] = defaultdict(list)
    for process in processes:
        state, call = place_of(process)
        places[state, call and (call.name, call.polling, str(call.site))].append((process, state, call))
    found: list[Group] = []
    for entries in places.values():
        alike = defaultdict(list)
        for process, state, call in entries:
            alike[(call.peer, call.tag) if call else str(process.site)].append((process, state, call))
        # In a halo exchange every rank has its own peer, and a line for each would bury the odd one.
        found += map(_group, alike.values() if len(alike) <= _TOLD_APART else [entries])
    return sorted(found, key=lambda group: (-len(group.processes), group.processes[0].rank or 0))


def missing(job: Job) -> str | None:
    """Such as "ranks 64-127: not seen (dead, or on another node)"."""
    bounds = [-1, *(rank for rank in job.ranks if rank < (job.world_size or 0)), job.world_size or 0]
    gaps = [range(below + 1, above) for below, above in pairwise(bounds) if above > below + 1]
    if not gaps:
        return None
    noun = "rank" if gaps[0].stop - gaps[0].start == len(gaps) == 1 else "ranks"
    return f"{noun} {words.stretches(gaps)}: not seen (dead, or on another node)"


def lines(job: Job) -> list[str]:
    """Where every rank is: a line for each group, and one for those that were not seen."""
    return [*map(str, groups(job.processes)), *filter(None, [missing(job)])]


def _group(entries: Sequence[_Whereabouts]) -> Group:
    processes = tuple(process for process, _, _ in entries)
    calls = [call for _, _, call in entries if call]
    if not calls:
        site = processes[0].site
        return Group(processes, entries[0][1], None, site if all(str(p.site) == str(site) for p in processes) else None)
    oldest = max(calls, key=lambda call: call.age_ns or 0)
    shared = replace(
        oldest,
        peer=oldest.peer if all(call.peer == oldest.peer for call in calls) else None,
        tag=oldest.tag if all(call.tag == oldest.tag for call in calls) else None,
        sampled=any(call.sampled for call in calls),
    )
    return Group(processes, entries[0][1], shared)


def stuck(job: Job) -> Finding | None:
    stuck_processes = [process for process in job.processes if is_stuck(process)]
    if not stuck_processes:
        return None
    # Processes without ranks need not belong together, so those that are not stuck say nothing.
    found = groups(job.processes if job.ranks else stuck_processes)
    hung = [group for group in found if group.state in _BLOCKED]
    calls = [group.call for group in hung if group.call]
    places = list(map(str, found))
    if len(places) > _GROUPS_IN_A_SENTENCE:
        left_out = len(places) - _GROUPS_IN_A_SENTENCE + 1
        places[1 : 1 + left_out] = [f"{left_out:,} other groups"]
    places += filter(None, [missing(job)])
    oldest_ns = max((call.age_ns or 0 for call in calls), default=0)
    bound = any(process.state or None in (call.age_ns for call in process.in_flight) for process in stuck_processes)
    text = "stuck" + (f" for {'at least ' * bound}{words.seconds(oldest_ns)}" if oldest_ns else "")
    if all(process.ended for process in stuck_processes):
        text += ", until the end"
    waiting = [process for group in hung for process in group.processes]
    evidence = {"processes": len(waiting)} | ({"oldest_ns": oldest_ns} if oldest_ns else {})
    sampled = any(call.sampled for call in calls)
    return words.finding("stuck", f"{text}: {'; '.join(places)}", waiting, sampled, **evidence)
