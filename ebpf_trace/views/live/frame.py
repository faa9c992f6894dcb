"""What the live view shows of one snapshot: its totals, and its rates since the one before."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median

from ebpf_trace.analysis import account
from ebpf_trace.analysis.account import Split
from ebpf_trace.analysis.efficiency import RECENT_MS, Waiting, lately, waiting, waiting_ranks
from ebpf_trace.analysis.shares import shares_of
from ebpf_trace.profile.jobs import Job, jobs_of
from ebpf_trace.profile.merge import coverage
from ebpf_trace.profile.model import Process, Profile
from ebpf_trace.profile.stacks import STATES
from ebpf_trace.profile.sums import best_calls, best_ns, calls_are_bound, least_calls, least_ns, time_is_bound
from ebpf_trace.views import marks
from ebpf_trace.views.times import Key, Usage, identity, is_active, usage


@dataclass(frozen=True, slots=True)
class Pace:
    """One function's rates between two snapshots."""

    calls_per_s: float | None
    share: float | None
    bytes_per_s: float | None


@dataclass(frozen=True, slots=True, eq=False)
class Rank:
    process: Process
    job: str | None
    share: float | None
    """Its share of time in MPI and SHMEM, over the span of the findings. With no history, between snapshots."""
    overall: float | None
    mostly: str | None
    """The function that it has waited in longest."""
    sampled: bool
    bound: bool = False
    """The shares are only lower bounds."""
    split: Split | None = None
    recent: Split | None = None
    """The part of `split` that lies in the same time as `share`."""
    judged: Waiting | None = None
    """What the findings and the efficiency rest on."""


class Frame:
    """One snapshot, with its rates since the one before. The first frame's rates are since the start of tracing."""

    def __init__(self, profile: Profile, before: "Frame | None" = None) -> None:
        self.profile = profile
        self.functions: dict[Key, Usage] = usage(profile.processes)
        self._waits = {identity(process): waiting(process) for process in profile.processes if is_active(process)}
        self._splits = {identity(process): account.split(process) for process in profile.processes}
        self.seconds: float = profile.end_time - (before.profile.end_time if before else profile.start_time)
        window_ns = _window_ns(profile, before.profile if before else None)
        self.paces: dict[Key, Pace] = {
            key: _pace(used, before.functions.get(key) if before else None, self.seconds, window_ns)
            for key, used in self.functions.items()
        }
        self.ranks: list[Rank] = [rank for job in jobs_of(profile) for rank in self._ranks_of(job, before)]

    def _ranks_of(self, job: Job, before: "Frame | None") -> Iterator[Rank]:
        waits = waiting_ranks(job)
        whole, judged = ({id(wait.process): wait for wait in each} for each in (waits, lately(waits)))
        for process in job.processes:
            if (process.rank is not None or process.pid is not None) and (key := identity(process)) in self._waits:
                rank = _rank(process, job.name, self._waits[key], before._waits.get(key) if before else None)
                rank = _with_split(rank, self._splits[key], before._splits.get(key) if before else None)
                yield _as_judged(rank, whole.get(id(process)), judged.get(id(process)))

    @cached_property
    def span(self) -> str | None:
        """What the findings about ranks and the efficiency cover. None for `top`, or if there are no ranks."""
        judged = [rank.judged for rank in self.ranks if rank.judged and rank.process.stated_waiting_ns is None]
        if any(wait.is_recent for wait in judged):
            return f"last {RECENT_MS / 1000:g} s"
        return "whole run" if len(judged) > 1 else None

    @cached_property
    def coverage(self) -> str | None:
        return coverage(self.profile)

    @cached_property
    def median_shares(self) -> dict[str | None, dict[str, float]]:
        """For each job with several sampled ranks, the median share of each state."""
        splits = defaultdict(list)
        for rank in self.ranks:
            if rank.split and rank.process.rank is not None:
                splits[rank.job].append(rank.split)
        return {
            job: {state: median(split.share(state) for split in several) for state in STATES}
            for job, several in splits.items()
            if len(several) > 1
        }

    @cached_property
    def libraries(self) -> list[str]:
        return marks.libraries(self.profile.processes)


def _window_ns(profile: Profile, before: Profile | None) -> int:
    """The time that the job's processes were observed between two snapshots, summed over them."""
    now: dict[Hashable, bool] = {identity(process): is_active(process) for process in profile.processes}
    # A process that has gone is now part of a folded entry, whose time has jumped by that process's time.
    earlier = (p for p in (before.processes if before else ()) if now.get(identity(p), is_active(p)))
    return sum(p.observed_ns for p in profile.processes if is_active(p)) - sum(p.observed_ns for p in earlier)


def _pace(now: Usage, before: Usage | None, seconds: float, window_ns: int) -> Pace:
    def growth(value: int | None, earlier: int | None, per: float) -> float | None:
        # A revised estimate can fall.
        return None if value is None or per <= 0 else max(value - (earlier or 0), 0) / per

    calls_before, busy_before_ns = (best_calls(before.row), before.busy_ns or 0) if before else (0, 0)
    if before:
        # The step from a lower bound to an estimate is not something that the program did between the snapshots.
        if calls_are_bound(before.row) != calls_are_bound(now.row):
            calls_before = best_calls(now.row) - (least_calls(now.row) - least_calls(before.row))
        if time_is_bound(before.row) != time_is_bound(now.row):
            busy_before_ns += best_ns(now.row) - least_ns(now.row) - (best_ns(before.row) - least_ns(before.row))
    return Pace(
        growth(best_calls(now.row), calls_before, seconds),
        growth(now.busy_ns, busy_before_ns, window_ns),
        growth(None if now.row.sampled else now.row.bytes, before.row.bytes if before else 0, seconds),
    )


def _rank(process: Process, job: str | None, now: Waiting | None, before: Waiting | None) -> Rank:
    if now is None:
        return Rank(process, job, None, None, None, False)
    window_ns = now.window_ns - (before.window_ns if before else 0)
    waited_ns = now.waiting_ns - (before.waiting_ns if before else 0)
    share = min(max(waited_ns / window_ns, 0), 1) if window_ns > 0 else None
    mostly = max(now.by_function, key=now.by_function.__getitem__, default=None)
    return Rank(process, job, share, now.share, mostly, now.sampled, now.is_bound)


def _as_judged(rank: Rank, whole: Waiting | None, judged: Waiting | None) -> Rank:
    """Takes the figures of a rank that has a history from the findings' own account, so that the two agree."""
    if whole is None or whole.history is None:
        return replace(rank, judged=judged)
    recent = None
    if judged and (shares := shares_of(judged, None)):
        parts = {"waiting": max(1 - sum(shares.lead.values()), 0), **shares.lead}
        recent = Split({state: round(parts[state] * judged.window_ns) for state in STATES}, 0, round(shares.samples))
    share = judged.share if judged else None
    return replace(rank, share=share, overall=whole.share, sampled=whole.sampled, recent=recent, judged=judged)


def _with_split(rank: Rank, now: Split | None, before: Split | None) -> Rank:
    recent = now.since(before) if now and before else now
    return replace(rank, split=now, recent=recent if recent and recent.window_ns else None) if now else rank
