"""How long each process waits in MPI and SHMEM, and the POP metrics that follow from it."""

from dataclasses import dataclass, replace
from math import sqrt
from statistics import fmean

from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.profile.jobs import Job
from ebpf_trace.profile.model import Efficiency, InFlight, Process
from ebpf_trace.profile.sums import best_ns, time_is_bound, unknown_ns

START_AND_END = frozenset(
    {
        *("MPI_Init", "MPI_Init_thread", "MPI_Finalize", "MPI_Session_init", "MPI_Session_finalize", "MPI_Abort"),
        *("shmem_init", "shmem_init_thread", "start_pes", "shmem_finalize", "shmem_global_exit"),
    }
)
"""Ranks start and end at different moments, and these calls absorb the difference. Their time is left out."""
_NEGLIGIBLE = 0.05


@dataclass(frozen=True, slots=True)
class Waiting:
    """One process's time in MPI and SHMEM."""

    process: Process
    window_ns: int
    """The observed time, without the calls in `START_AND_END`."""
    waiting_ns: int
    """The waits of all threads, added up and capped at the window."""
    by_function: dict[str, int]
    sampled: bool
    doubt_ns: float = 0
    """The sampling error of `waiting_ns`, as two standard errors."""
    unknown_ns: float = 0
    """How much longer it may have waited, in sampled functions that have no estimate."""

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
    for row in process.functions:
        if row.lib in with_role(Role.RANKS) and row.total_ns is not None:
            by_function[row.name] = time_ns = best_ns(row)
            polls_ns += time_ns if row.category == "poll" else 0
            sampled_ns += time_ns if row.sampled else 0
    for call in _outermost_waits(process):
        # The polls of an unbroken run have returned, so the rows hold most of that time already.
        time_ns = max((call.age_ns or 0) - (polls_ns if call.polling else 0), 0)
        by_function[call.name] = by_function.get(call.name, 0) + time_ns
        sampled_ns += time_ns if call.sampled else 0
    if not by_function:
        return None
    window_ns = process.observed_ns - sum(by_function.pop(name) for name in START_AND_END.intersection(by_function))
    if window_ns <= 0:
        return None
    waiting_ns = min(sum(by_function.values()), window_ns)
    unknown = sum(unknown_ns(row) for row in process.functions if row.lib in with_role(Role.RANKS))
    return Waiting(process, window_ns, waiting_ns, by_function, sampled_ns + unknown > 0, _doubt_ns(process), unknown)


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


def _outermost_waits(process: Process) -> list[InFlight]:
    by_thread: dict[int | None, InFlight] = {}
    for call in in_flight(process):
        if call.lib in with_role(Role.RANKS):
            by_thread.setdefault(call.thread, call)
    return list(by_thread.values())


def waiting_ranks(job: Job) -> list[Waiting]:
    return [wait for process in job.processes if process.rank is not None and (wait := waiting(process))]


def efficiency(job: Job, waits: list[Waiting]) -> Efficiency | None:
    """Computes the POP metrics.

    It uses each rank's share of its own window, because nodes are not traced for equally long.
    """
    if len(waits) < 2:
        return None
    useful = [1 - wait.share for wait in waits]
    mean, most = fmean(useful), max(useful)
    return Efficiency(
        job=job.name,
        ranks=len(waits),
        world_size=job.world_size,
        load_balance=min(mean / most, 1.0) if most else 1.0,
        communication_efficiency=most,
        parallel_efficiency=mean,
        sampled=any(wait.sampled for wait in waits),
        upper_bound=any(wait.useful_is_bound for wait in waits),
    )
