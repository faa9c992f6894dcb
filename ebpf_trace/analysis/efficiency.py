"""How long each rank is in MPI and SHMEM, how much of that it waits for others, and the POP metrics that follow."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import sqrt
from operator import sub
from statistics import fmean

from ebpf_trace.analysis import account, course
from ebpf_trace.analysis.gpu_waits import gpu_collectives, outside_ranks_calls, sync_rows
from ebpf_trace.analysis.transfer import Transfers, communication, last_arrivals, only_starts
from ebpf_trace.catalog.gpu import waits_for_gpu
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.profile.history import ENDS, STARTS, History
from ebpf_trace.profile.jobs import Job
from ebpf_trace.profile.model import Efficiency, InFlight, Process
from ebpf_trace.profile.sums import best_ns, time_is_bound, unknown_ns

_OUTSIDE = STARTS | {"MPI_Session_finalize", "MPI_Abort", "shmem_global_exit"}
"""A rank is not active in these calls."""
START_AND_END = _OUTSIDE | ENDS
RECENT_MS = 6000
"""Findings about now rest on this much of the past."""
_NEGLIGIBLE = 0.05
_NO_WORK = 0.01
"""If no rank works for more than this share, what little they do says nothing of balance."""
_A_SERVICE = 0.8


@dataclass(frozen=True, slots=True)
class Waiting:
    """One process's time in MPI and SHMEM."""

    process: Process
    window_ns: int
    """The time that is judged: from the return of Init, for as long as the rank was traced and active."""
    waiting_ns: int
    """It is `for_others_ns` and `transfer_ns` together."""
    by_function: dict[str, int]
    """Over the whole run."""
    sampled: bool
    doubt_ns: float = 0
    """The sampling error of `waiting_ns`, as two standard errors."""
    unknown_ns: float = 0
    """How much longer it may have waited, in sampled functions that have no estimate."""
    history: History | None = None
    """The slices of the window."""
    run_ns: int = 0
    """The `waiting_ns` of the whole run."""
    is_recent: bool = False
    """The window is only the last seconds of the run."""
    transfer_ns: int | None = None
    """This field and the next two are estimates that take all the ranks of a job."""
    transfer_by_function: Mapping[str, int] = field(default_factory=dict)
    last_arrivals: float | None = None
    """Its share of the last arrivals at collectives, over the whole run."""
    helpers: Sequence[Process] = ()
    """The processes that the rank started."""
    gpu_functions: frozenset[str] = frozenset()
    """Those of `by_function` that wait for the GPU. They count as waiting in a process that issues GPU collectives."""

    @property
    def gpu_ns(self) -> int:
        """The part of `waiting_ns` that is in `gpu_functions`."""
        if not self.gpu_functions:
            return 0
        gpu_ns = sum(self.by_function[name] for name in self.gpu_functions)
        return self.waiting_ns * gpu_ns // (sum(self.by_function.values()) or 1)

    @property
    def for_others_ns(self) -> int | None:
        return None if self.transfer_ns is None else self.waiting_ns - self.transfer_ns

    @property
    def is_bound(self) -> bool:
        """Whether `waiting_ns` is only a lower bound."""
        return min(self.unknown_ns, self.useful_ns) > _NEGLIGIBLE * self.window_ns

    @property
    def useful_is_bound(self) -> bool:
        """Whether `useful_ns` may be over 20% too high. It can be an estimate even where a short wait has none."""
        return self.is_bound and self.useful_ns > 1.2 * (self.useful_ns - self.unknown_ns)

    @property
    def useful_ns(self) -> int:
        return self.window_ns - self.waiting_ns

    @property
    def share(self) -> float:
        return self.waiting_ns / self.window_ns


def waiting(process: Process) -> Waiting | None:
    """The process's time in MPI and SHMEM. None if it made no such call, or if none was timed."""
    if process.stated_waiting_ns is not None and process.observed_ns:
        time_ns = min(process.stated_waiting_ns, process.observed_ns)
        by_kind = {"communication": time_ns}
        sampled, unknown = process.stated_waiting_sampled, process.observed_ns * process.stated_waiting_is_bound
        return Waiting(process, process.observed_ns, time_ns, by_kind, sampled or unknown > 0, unknown_ns=unknown)
    if process.state and not process.functions:
        return None  # A look by `stuck` is a moment, not a measure of time.
    by_function: dict[str, int] = {}
    polls_ns = sampled_ns = 0
    for row in communication(process):
        by_function[row.name] = time_ns = best_ns(row)
        polls_ns += time_ns if row.category == "poll" else 0
        sampled_ns += time_ns if row.sampled else 0
    with_gpu = bool(gpu_collectives(process.functions))
    syncs = sync_rows(process) if with_gpu else ()
    by_function |= (on_gpu := outside_ranks_calls(process, syncs) if syncs else {})
    sampled_ns += sum(on_gpu.get(row.name, 0) for row in syncs if row.sampled)
    gpu_functions = frozenset(on_gpu)
    for call in _outermost_waits(process, with_gpu):
        gpu_functions |= {call.name} if call.lib not in with_role(Role.RANKS) else set()
        # The polls of an unbroken run have returned, so the rows hold most of that time already.
        time_ns = max((call.age_ns or 0) - (polls_ns if call.polling else 0), 0)
        by_function[call.name] = by_function.get(call.name, 0) + time_ns
        sampled_ns += time_ns if call.sampled else 0
    if not (by_function or process.communicating_ns):
        return None
    window_ns = process.observed_ns - sum(by_function.pop(name) for name in _OUTSIDE.intersection(by_function))
    unknown = sum(unknown_ns(row) for row in process.functions if row.lib in with_role(Role.RANKS))
    unknown += sum(map(unknown_ns, syncs))
    if process.active_ns and process.communicating_ns is not None:
        return replace(_recorded(process, by_function, sampled_ns + unknown), gpu_functions=gpu_functions)
    if window_ns <= 0:
        return None
    waiting_ns = min(sum(by_function.values()), window_ns)
    sampled, doubt_ns = sampled_ns + unknown > 0, _doubt_ns(process)
    return Waiting(process, window_ns, waiting_ns, by_function, sampled, doubt_ns, unknown, gpu_functions=gpu_functions)


def _recorded(process: Process, by_function: dict[str, int], unprobed_ns: float) -> Waiting:
    """From the tracer's own record, in which the sampler has filled in for the probes while they were off."""
    window_ns = process.active_ns or 1
    waiting_ns = min(process.communicating_ns or 0, window_ns)
    unprobed_ns = max(unprobed_ns, waiting_ns - sum(by_function.values()))
    split = account.split(process)
    sampled = unprobed_ns > _NEGLIGIBLE * window_ns
    doubt_ns = min(window_ns / sqrt(split.samples or 1), unprobed_ns) if sampled and split else 0
    by_function = _of_standing_threads(by_function, waiting_ns, window_ns)
    return Waiting(process, window_ns, waiting_ns, by_function, sampled, doubt_ns, 0, process.history, waiting_ns)


def _of_standing_threads(times_ns: dict[str, int], waiting_ns: int, window_ns: int) -> dict[str, int]:
    """Rows sum all threads. This takes a service thread's wait out of the longest, and averages what is left."""
    excess_ns = sum(times_ns.values()) - waiting_ns
    if excess_ns <= _NEGLIGIBLE * window_ns:
        return times_ns
    longest = max(times_ns, key=times_ns.__getitem__)
    if min(excess_ns, times_ns[longest]) >= _A_SERVICE * window_ns:
        times_ns = times_ns | {longest: max(times_ns[longest] - excess_ns, 0)}
    scale = min(waiting_ns / (sum(times_ns.values()) or 1), 1)
    return {name: round(time_ns * scale) for name, time_ns in times_ns.items()}


def _doubt_ns(process: Process) -> float:
    """Bounds the sampling error of the waiting time.

    Most sampling windows find a rank either waiting or working, like a coin toss, and two standard errors of n tosses
    are below 1/sqrt(n).
    """
    doubts = (
        max(process.observed_ns - row.observed_ns, 0) / sqrt(row.windows or 1)
        for row in process.functions
        if row.lib in with_role(Role.RANKS)
        and row.sampled
        and row.windows is not None
        and row.category != "other"
        and not time_is_bound(row)
    )
    return max(doubts, default=0)


def in_flight(process: Process) -> list[InFlight]:
    """The calls in flight, outermost first.

    A call of unknown age began before tracing did, so it is given the observed time as its age.
    """
    calls = (replace(call, age_ns=process.observed_ns) if call.age_ns is None else call for call in process.in_flight)
    return sorted(calls, key=lambda call: call.depth)


def _outermost_waits(process: Process, with_gpu: bool) -> list[InFlight]:
    by_thread: dict[int | None, InFlight] = {}
    for call in in_flight(process):
        if call.lib in with_role(Role.RANKS) or (with_gpu and waits_for_gpu(call.lib, call.name, call.category)):
            by_thread.setdefault(call.thread, call)
    return list(by_thread.values())


def waiting_ranks(job: Job, recent: bool = False) -> list[Waiting]:
    """With `recent`, a job that still runs and has histories is judged on its last seconds."""
    found = [(process, waiting(process)) for process in job.processes if process.rank is not None]
    if not any(wait for _, wait in found):
        return []
    # A rank that made no call is known to have worked only if it has a record.
    waits = [wait or _recorded(process, {}, 0) for process, wait in found if wait or process.active_ns]
    waits = [replace(wait, helpers=own) if (own := job.helpers_of(wait.process)) else wait for wait in waits]
    waits = _with_transfer(_without_shutdown(waits))
    return lately(waits) if recent else waits


def _without_shutdown(waits: Sequence[Waiting]) -> list[Waiting]:
    """A rank waits in Finalize for the last one to come. What Finalize takes after that is no part of the job."""
    times_ns = [sum(wait.by_function.get(name, 0) for name in ENDS) for wait in waits]
    if not all(times_ns):
        return list(waits)
    # The ranks of one node leave it one after the other.
    ends_ns = [history.active_until_ns if (history := w.process.recent or w.history) else 0 for w in waits]
    first_ns: dict[str | None, int] = {}
    for wait, end_ns in zip(waits, ends_ns, strict=True):
        first_ns[wait.process.host] = min(first_ns.get(wait.process.host, end_ns), end_ns)
    leaving_ns = [
        min(end_ns - first_ns[wait.process.host], time_ns) * all(ends_ns)
        for wait, end_ns, time_ns in zip(waits, ends_ns, times_ns, strict=True)
    ]
    least_ns = min(map(sub, times_ns, leaving_ns))
    return [_shorter(wait, least_ns + own_ns) for wait, own_ns in zip(waits, leaving_ns, strict=True)]


def _shorter(wait: Waiting, by_ns: int) -> Waiting:
    by_ns = min(by_ns, wait.waiting_ns, wait.window_ns - 1)
    return replace(
        wait,
        window_ns=wait.window_ns - by_ns,
        waiting_ns=wait.waiting_ns - by_ns,
        by_function={name: max(ns - by_ns, 0) if name in ENDS else ns for name, ns in wait.by_function.items()},
        run_ns=max(wait.run_ns - by_ns, 0),
    )


def _with_transfer(waits: Sequence[Waiting]) -> list[Waiting]:
    transfers = Transfers([wait.process for wait in sorted(waits, key=lambda wait: wait.share)])
    arrivals: Sequence[float | None] = last_arrivals([wait.process for wait in waits]) or [None for _ in waits]
    split = []
    for wait, share in zip(waits, arrivals, strict=True):
        rows = [row for row in communication(wait.process) if row.name not in START_AND_END]
        moved = sum(row.sized_bytes or 0 for row in rows if row.category != "collective" or only_starts(row))
        by_function = {row.name: min(transfers.of(row, moved), wait.by_function.get(row.name, 0)) for row in rows}
        is_known = any(row.latency for row in rows) or (wait.history is not None and not wait.sampled)
        is_known &= not wait.gpu_functions  # A sync holds the rank's own kernels, transfer and waiting alike.
        transfer_ns = min(sum(by_function.values()), wait.waiting_ns) if is_known else None
        split.append(replace(wait, transfer_ns=transfer_ns, transfer_by_function=by_function, last_arrivals=share))
    return split


def lately(waits: Sequence[Waiting]) -> list[Waiting]:
    """The same ranks over the job's last seconds. They stay as they are if the job has ended or is no older.

    The few that have no history are left out.
    """
    histories = [wait.process.recent or wait.history for wait in waits]
    known = [history for history in histories if history]
    if 2 * len(known) <= len(waits) or all(wait.process.ended for wait in waits):
        return list(waits)
    start_ms = max(history.end_ms for history in known) - RECENT_MS
    if all(history.start_ms >= start_ms for history in known):
        return list(waits)
    cut = (_over(wait, course.since(own, start_ms)) for wait, own in zip(waits, histories, strict=True) if own)
    return [wait for wait in cut if wait.window_ns]


def _over(wait: Waiting, history: History) -> Waiting:
    percent_ns = history.slice_ms * 10_000
    window_ns = sum(history.active) * percent_ns
    waiting_ns = min(sum(history.communicating) * percent_ns, window_ns)
    part = window_ns / wait.window_ns
    return replace(
        wait,
        window_ns=window_ns,
        waiting_ns=waiting_ns,
        doubt_ns=wait.doubt_ns * sqrt(part),
        history=history,
        is_recent=True,
        transfer_ns=None if wait.transfer_ns is None else min(round(wait.transfer_ns * part), waiting_ns),
    )


def efficiency(job: Job, waits: Sequence[Waiting]) -> Efficiency | None:
    """Computes the POP metrics.

    It uses each rank's share of its own window, because nodes are not traced for equally long.
    """
    if len(waits) < 2:
        return None
    useful = [1 - wait.share for wait in waits]
    mean, most = fmean(useful), max(useful)
    by_host = defaultdict(list)
    for wait, share in zip(waits, useful, strict=True):
        by_host[wait.process.host].append(share)
    busiest_node = max(map(fmean, by_host.values())) if len(by_host) > 1 and None not in by_host else 0
    # With no transfer, the job would be shorter by that of the rank that works most.
    busiest = min(waits, key=lambda wait: wait.share)
    transfer = None if busiest.transfer_ns is None else 1 - busiest.transfer_ns / busiest.window_ns
    return Efficiency(
        job=job.name,
        ranks=len(waits),
        world_size=job.world_size,
        load_balance=min(mean / most, 1.0) if most > _NO_WORK else 1.0,
        communication_efficiency=most,
        parallel_efficiency=mean,
        sampled=any(wait.sampled for wait in waits),
        upper_bound=any(wait.useful_is_bound for wait in waits),
        serialisation_efficiency=min(most / transfer, 1.0) if transfer else None,
        transfer_efficiency=transfer,
        balance_within_nodes=min(busiest_node / most, 1.0) if busiest_node else None,
        balance_between_nodes=min(mean / busiest_node, 1.0) if busiest_node else None,
    )
