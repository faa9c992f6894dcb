"""A run that was traced from its start to its end: how long it took, and what accounts for a change of that time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from ebpf_trace.analysis import account
from ebpf_trace.analysis.breakdown import breakdown, own_ns
from ebpf_trace.analysis.efficiency import START_AND_END, Waiting, waiting, waiting_ranks
from ebpf_trace.catalog.roles import PARALLEL, Role, with_role
from ebpf_trace.profile import sums
from ebpf_trace.profile.history import ENDS, STARTS
from ebpf_trace.profile.jobs import jobs_of
from ebpf_trace.profile.model import Process, Profile

START_JITTER_NS = 2 * 10**9
"""The time in Init and Finalize differs this much between equal runs, so a smaller change of it is left out."""
_NEAR = 0.05
"""Ranks whose waiting is within this share of the run from the least hold the job up together."""
_CLEAR_GROWTH = 0.2
"""A function that makes up little of a change is its cause only if its own time changed by this much."""


class Kind(Enum):
    PROGRAM = "program"
    LIBRARY = "library"
    WAITING = "waiting"
    """The part of a library function's time that is spent waiting for other ranks."""


class Item(NamedTuple):
    """Something that takes a process's time."""

    kind: Kind
    name: str


OWN_CODE = Item(Kind.PROGRAM, "")
"""The program's time whose function is not known."""


class Worker(NamedTuple):
    rank: int | None
    times_ns: Mapping[Item, float]
    waiting_ns: float


@dataclass(frozen=True, slots=True)
class WholeRun:
    time_ns: float
    """Without Init and Finalize."""
    start_and_end_ns: Mapping[str, float]
    """The time in each of those functions, of the rank that spent least in it."""
    workers: tuple[Worker, ...]
    places: Mapping[Item, str]
    """For a function of the program, its source line with the most time."""
    cut_short: bool
    """A process ended inside MPI or SHMEM, as one does that is killed."""

    @property
    def has_stacks(self) -> bool:
        return bool(self.places)


class Part(NamedTuple):
    """An item's time in the two runs, as a mean over the ranks that hold the slower run up."""

    item: Item
    before_ns: float
    after_ns: float
    place: str = ""

    @property
    def added_ns(self) -> float:
        return self.after_ns - self.before_ns


@dataclass(frozen=True, slots=True)
class Explanation:
    before_ns: float
    after_ns: float
    counts_start: bool
    """The two times include Init and Finalize."""
    ranks: tuple[int, ...] = ()
    """The ranks that `parts` are of. Empty if they are of all."""
    parts: tuple[Part, ...] = ()
    """Those that add most to the change come first."""
    causes: tuple[Part, ...] = ()
    """The one or two that account for the change. Waiting is never among them."""

    def share(self, part: Part) -> float:
        """How much of the change the part makes up. It is negative for one that went the other way."""
        return part.added_ns / (self.after_ns - self.before_ns or 1)


def why_a_window(profile: Profile, processes: Sequence[Process]) -> str | None:
    """Why the profile is only a window of a run. None if it is a whole run."""
    if not processes or not all(process.observed_ns for process in processes):
        return "does not say how long it was traced"
    if not all(process.ended for process in processes):
        return "ends while the job is running"
    if not profile.launched and not all(_seen_from_start(process, profile) for process in processes):
        return "begins while the job is running"
    return None


def _seen_from_start(process: Process, profile: Profile) -> bool:
    if process.start_time is not None and process.start_time >= profile.start_time:
        return True
    return any(row.name in STARTS for row in process.functions)


def whole_run(profile: Profile, processes: Sequence[Process]) -> WholeRun:
    lines_ns: defaultdict[Item, Counter[str]] = defaultdict(Counter)
    active = replace(profile, processes=tuple(processes))
    waits = {id(wait.process): wait for job in jobs_of(active) for wait in waiting_ranks(job)}
    workers = tuple(_worker(each, waits.get(id(each)) or waiting(each), lines_ns) for each in processes if each.pid)
    ends: defaultdict[str, list[int]] = defaultdict(list)
    for row in (row for process in processes for row in process.functions if row.name in START_AND_END):
        ends[row.name].append(row.total_ns or 0)
    return WholeRun(
        _time_ns(active),
        {name: min(times_ns) for name, times_ns in ends.items()},
        workers,
        {item: max(lines, key=lines.__getitem__, default="") for item, lines in lines_ns.items()},
        any(call.lib in with_role(Role.RANKS) for process in processes for call in process.in_flight),
    )


def _time_ns(profile: Profile) -> float:
    """For how long any process ran. The ranks of a job count as the longest of them, as their clocks may differ."""
    if any(process.folded for process in profile.processes):
        return max(profile.end_time - profile.start_time, 0) * 1e9
    spans = []
    for job in jobs_of(profile):
        for together in [job.processes] if job.ranks else ([process] for process in job.processes):
            start_s = max(min(process.start_time or 0 for process in together) - profile.start_time, 0)
            spans.append((start_s * 1e9, max(map(_between_start_and_end_ns, together))))
    total_ns = reached_ns = 0.0
    for start_ns, length_ns in sorted(spans):
        total_ns += max(length_ns - max(reached_ns - start_ns, 0), 0)
        reached_ns = max(reached_ns, start_ns + length_ns)
    return total_ns


def _between_start_and_end_ns(process: Process) -> int:
    ends_ns = sum(row.total_ns or 0 for row in process.functions if row.name in START_AND_END)
    return max(process.observed_ns - ends_ns, 0)


def _worker(process: Process, wait: Waiting | None, lines_ns: defaultdict[Item, Counter[str]]) -> Worker:
    times_ns = _communication_ns(wait) if wait else {}
    outside = replace(
        process,
        observed_ns=max(_between_start_and_end_ns(process) - round(sum(times_ns.values())), 0),
        functions=tuple(row for row in process.functions if row.lib not in with_role(Role.RANKS)),
        in_flight=(),
    )
    for row in outside.functions:
        is_threading = row.lib in with_role(Role.THREADS)
        if not (is_threading and row.category in ("parallel", "task")):
            kind = Kind.WAITING if is_threading and row.category == "barrier" else Kind.LIBRARY
            times_ns[Item(kind, row.name)] = own_ns(row)
    own_code_ns = sum(ns for (lib, _), ns in breakdown(outside).items() if lib not in with_role(*PARALLEL))
    times_ns |= _own_code_ns(process, own_code_ns, lines_ns)
    waits_ns = [ns for item, ns in times_ns.items() if item.kind is Kind.WAITING]
    waits_ns += (row.total_ns or 0 for row in process.functions if row.name in ENDS)
    return Worker(process.rank, {item: ns for item, ns in times_ns.items() if ns}, sum(waits_ns))


def _communication_ns(wait: Waiting) -> dict[Item, float]:
    """The rank's time in MPI and SHMEM by function, without Finalize."""
    whole_ns = max(wait.waiting_ns - sum(wait.by_function.get(name, 0) for name in ENDS), 0)
    by_function = {name: ns for name, ns in wait.by_function.items() if name not in ENDS}
    scale = whole_ns / (sum(by_function.values()) or 1)
    times_ns: dict[Item, float] = {}
    for name, time_ns in by_function.items():
        transfer_ns = min(wait.transfer_by_function.get(name, 0), time_ns) * min(scale, 1)
        times_ns |= {Item(Kind.LIBRARY, name): transfer_ns, Item(Kind.WAITING, name): time_ns * scale - transfer_ns}
    return times_ns


def _own_code_ns(process: Process, whole_ns: float, lines_ns: defaultdict[Item, Counter[str]]) -> dict[Item, float]:
    """Divides the time outside parallel libraries among the program's functions, and adds their lines to `lines_ns`."""
    split = account.split(process)
    if not (split and process.stacks and (sampled_ns := split.window_ns - split.times_ns["waiting"])):
        return {OWN_CODE: whole_ns}
    times_ns: defaultdict[Item, float] = defaultdict(float)
    for function in account.by_function([process]):
        item = OWN_CODE if function.frame == account.UNPLACED else Item(Kind.PROGRAM, function.frame.function)
        # Sampling begins a moment after the process does.
        times_ns[item] += function.time_ns * whole_ns / sampled_ns
        lines_ns[item].update(function.places_ns)
    return times_ns


def explain(before: WholeRun, after: WholeRun) -> Explanation:
    """Finds what accounts for the change, in the ranks that the others wait for in the slower run."""
    starts_ns = [sum(run.start_and_end_ns.values()) for run in (before, after)]
    counts_start = abs(starts_ns[1] - starts_ns[0]) > START_JITTER_NS
    found = Explanation(
        before.time_ns + starts_ns[0] * counts_start, after.time_ns + starts_ns[1] * counts_start, counts_start
    )
    if not before.workers or not after.workers:
        return found
    slower = after if found.after_ns >= found.before_ns else before
    found = _among(_busiest(slower), found, before, after)
    if not found.causes and found.ranks:
        # The rank that waits least may be a spare one, which has no part in the work.
        others = [worker for worker in slower.workers if worker.rank not in found.ranks]
        second = _among(_busiest(replace(slower, workers=tuple(others))), found, before, after)
        return second if second.causes else found
    return found


def _busiest(run: WholeRun) -> list[Worker]:
    """The ranks that wait least. Processes that have no rank count only in a run without ranks, and then all do."""
    ranks = [worker for worker in run.workers if worker.rank is not None]
    least_ns = min((worker.waiting_ns for worker in ranks), default=0)
    return [worker for worker in ranks if worker.waiting_ns <= least_ns + _NEAR * run.time_ns] or list(run.workers)


def _among(chosen: Sequence[Worker], found: Explanation, before: WholeRun, after: WholeRun) -> Explanation:
    ranks = {worker.rank for worker in chosen}
    all_ranks = [{worker.rank for worker in run.workers} for run in (before, after)]
    slower = after if found.after_ns >= found.before_ns else before

    def means_ns(run: WholeRun) -> Mapping[Item, float]:
        same = [worker for worker in run.workers if worker.rank in ranks] if all_ranks[0] == all_ranks[1] else None
        times_ns = _means_ns(chosen if run is slower else same or _busiest(run))
        if not (before.has_stacks and after.has_stacks):
            times_ns = sums.by_key(
                (OWN_CODE if item.kind is Kind.PROGRAM else item, ns) for item, ns in times_ns.items()
            )
        ends_ns = run.start_and_end_ns if found.counts_start else {}
        return {**times_ns, **{Item(Kind.LIBRARY, name): ns for name, ns in ends_ns.items()}}

    earlier, later, places = means_ns(before), means_ns(after), {**before.places, **after.places, **slower.places}
    parts = [
        Part(item, earlier.get(item, 0), later.get(item, 0), places.get(item, "")) for item in {**earlier, **later}
    ]
    parts.sort(key=lambda part: (-found.share(part), part.item.name))
    named = sorted(rank for rank in ranks if rank is not None)
    some = len(named) < sum(worker.rank is not None for worker in slower.workers)
    causes = _causes(parts, found, len(slower.workers))
    return replace(found, ranks=tuple(named) if some else (), parts=tuple(parts), causes=causes)


def _causes(parts: Iterable[Part], found: Explanation, workers: int) -> tuple[Part, ...]:
    """Where ranks work in turn, as in a pipeline, each rank's part of the cause is only its share of the change."""

    def is_cause(part: Part) -> bool:
        is_clear = abs(part.added_ns) >= _CLEAR_GROWTH * min(part.before_ns, part.after_ns)
        return found.share(part) >= (max(min(0.5 / workers, 0.1), 0.02) if is_clear else 0.25)

    causes = [part for part in parts if part.item.kind is not Kind.WAITING and is_cause(part)]
    return tuple(part for part in causes[:2] if 2 * abs(part.added_ns) >= abs(causes[0].added_ns))


def _means_ns(workers: Sequence[Worker]) -> Mapping[Item, float]:
    """Ranks run side by side, so their times are averaged. Other processes may run in turn, so theirs are added."""
    count = len(workers) if workers[0].rank is not None else 1
    return sums.by_key((item, ns / count) for worker in workers for item, ns in worker.times_ns.items())
