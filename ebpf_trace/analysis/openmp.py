"""How well a job uses its OpenMP threads."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, median_low

from ebpf_trace.analysis import account, words
from ebpf_trace.analysis.efficiency import waiting
from ebpf_trace.analysis.noise import LATE_SHARE
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.profile.jobs import Job
from ebpf_trace.profile.model import Finding, FunctionRow, Location, ParallelRegion, Process
from ebpf_trace.profile.stacks import STATES
from ebpf_trace.profile.sums import best_ns, counts, time_is_bound

IMBALANCE = 0.12
"""A region is unbalanced if its median or its mean thread works this much less than its busiest."""
SERIAL_SHARE = 0.5
SERIAL_NS = 500_000_000
WAIT_SHARES = {"barrier": 0.15, "lock": 0.1}
"""These calls are a finding if they take this share of the threads' time in parallel regions."""
LOSS_SHARE = 0.09
"""Imbalance and waits are findings only if they cost this share of the window, and at least `LOSS_NS`."""
LOSS_NS = 200_000_000
"""These limits allow for CPUs of uneven speed. For work off the CPU they shrink to `LATE_SHARE`, and half of this."""

_REGIONS_NAMED = 3
_NEARLY_ALL = 0.9
_LONG_RUN_NS = 2_000_000
"""In shorter runs of a region, starting the threads and probing them is a part of what is left."""


@dataclass(frozen=True, slots=True)
class Usage:
    """One process's use of OpenMP."""

    process: Process
    rows: tuple[FunctionRow, ...]
    team: int | None
    """The most threads that ran one region."""
    window_ns: int
    """The observed time, less the time in MPI and SHMEM."""
    parallel_ns: int

    @property
    def serial_fraction(self) -> float:
        return 1 - self.parallel_ns / self.window_ns

    @property
    def on_cpu(self) -> float:
        """The share of the team's work that is on the CPU. Without samples, that may be all of it."""
        team = account.split_of([each for each in self.process.thread_times if each.role != "other"])
        working = team.share(*STATES[1:])
        return 1 - team.share("sleep", "io") / working if working else 1

    def limit(self, share: float) -> float:
        return max(share * self.on_cpu, LATE_SHARE)

    @property
    def loss_limit_ns(self) -> float:
        return max(LOSS_NS * max(self.on_cpu, 0.5), self.limit(LOSS_SHARE) * self.process.observed_ns)

    @property
    def has_tasks(self) -> bool:
        """Threads run tasks while at a barrier, so that time is not known to be idle."""
        return any(row.calls for row in self.of("task"))

    def of(self, category: str) -> list[FunctionRow]:
        return [row for row in self.rows if row.category == category]

    def is_bound(self, category: str) -> bool:
        """Whether the time in this category's calls is only a lower bound."""
        return any(map(time_is_bound, self.of(category)))

    def waiting_share(self, category: str) -> float | None:
        """The share of the threads' time in parallel regions that they spend in `barrier` or `lock` calls."""
        if not self.team:
            return None
        # A thread that queues for a lock also waits out the probes of those before it, which run while they hold it.
        ahead = self.team if category == "lock" else 1
        waited_ns = sum(max(best_ns(row) - row.calls * (row.probe_ns or 0) * ahead, 0) for row in self.of(category))
        return min(waited_ns / (self.team * self.parallel_ns), 1.0)

    @property
    def joining_share(self) -> float:
        """The share of that time that they wait at the ends of regions. No call shows it, so it is what is left."""
        regions = [region for region in self.process.parallel_regions if _shows_joins(region)]
        idle_ns = sum(each.total_ns - fmean(each.thread_ns) * each.calls / each.timed_calls for each in regions)
        # A body's time leaves out all of its traced calls, with what their probes cost.
        in_calls_ns = sum(map(best_ns, (*self.of("barrier"), *self.of("lock"))))
        in_calls_ns += sum(row.total_ns or 0 for row in (*self.of("loop"), *self.of("other")))
        in_calls = in_calls_ns / (self.team * self.parallel_ns) if self.team else 0
        return 0 if self.has_tasks else max(idle_ns / self.parallel_ns - in_calls, 0)


def _shows_joins(region: ParallelRegion) -> bool:
    is_timed = len(region.thread_ns) > 1 and region.timed_calls >= _NEARLY_ALL * region.calls > 0
    return is_timed and region.total_ns >= region.calls * _LONG_RUN_NS


def usage(process: Process) -> Usage | None:
    """The process's use of OpenMP. None if no parallel region of it was timed."""
    threading = with_role(Role.THREADS)
    rows = tuple(row for row in process.functions if row.lib in threading)
    running_ns = max(
        (call.age_ns or 0 for call in process.in_flight if call.lib in threading and call.runs_user_code), default=0
    )
    parallel_ns = running_ns + max(
        sum(best_ns(row) for row in rows if row.category == "parallel"),
        sum(region.total_ns for region in process.parallel_regions),
    )
    team = max((len(region.thread_ns) for region in process.parallel_regions), default=0)
    if _is_in_one_region(process, rows):
        parallel_ns, team = process.observed_ns, _threads_with_calls(process)
    elif not team and any(row.category == "barrier" and row.calls for row in rows):
        team = _threads_with_calls(process)
    parallel_ns = min(parallel_ns, process.observed_ns)
    if not parallel_ns:
        return None
    wait = waiting(process)
    return Usage(
        process, rows, team or None, max(wait.useful_ns if wait else process.observed_ns, parallel_ns), parallel_ns
    )


def _is_in_one_region(process: Process, rows: Sequence[FunctionRow]) -> bool:
    """Whether a region began before tracing did, and no other followed. Only its barriers and locks are seen then."""
    if process.parallel_regions or any(row.category == "parallel" and (row.calls or row.sampled) for row in rows):
        return False
    return _threads_with_calls(process) > 1 and any(row.category == "barrier" and row.calls for row in rows)


def _threads_with_calls(process: Process) -> int:
    """Past the first ten, threads are summed in one row, which then is as long as they are many."""
    lead = account.split(process)
    team = account.split_of([each for each in process.thread_times if each.role != "other"])
    return round(team.window_ns / lead.window_ns) if lead else 0


def imbalance(region: ParallelRegion) -> float | None:
    """The share of the busiest thread's time that would be saved if all threads had equal work."""
    if len(region.thread_ns) < 2 or not any(region.thread_ns):
        return None
    return 1 - fmean(region.thread_ns) / max(region.thread_ns)


def openmp(job: Job) -> Iterator[Finding]:
    usages = [use for process in job.processes if process.pid is not None and (use := usage(process))]
    uneven = _imbalanced(usages)
    yield from _oversubscribed(usages)
    yield from uneven
    queues = list(_waits(usages, "lock", "locks"))
    yield from queues
    if not uneven and not queues:  # Either makes the other threads wait at the next barrier.
        yield from _waits([use for use in usages if not use.has_tasks], "barrier", "barriers")
    yield from _serial(usages)


def _imbalanced(usages: Sequence[Usage]) -> list[Finding]:
    by_site: dict[Location, list[tuple[float, Usage, ParallelRegion]]] = defaultdict(list)
    for use in usages:
        for region in () if use.has_tasks else use.process.parallel_regions:
            if not (share := imbalance(region)):
                continue
            busiest_ns = max(region.thread_ns)
            late_ns = max(busiest_ns - median_low(region.thread_ns), share * busiest_ns)
            if late_ns >= max(use.limit(IMBALANCE) * busiest_ns, use.loss_limit_ns):
                by_site[region.site].append((share * busiest_ns, use, region))
    findings = []
    for cases in sorted(by_site.values(), key=lambda cases: -sum(case[0] for case in cases))[:_REGIONS_NAMED]:
        loss_ns, use, region = max(cases, key=lambda case: case[0])
        processes = [case[1].process for case in cases]
        busiest_ns, mean_ns = max(region.thread_ns), round(fmean(region.thread_ns))
        text = (
            f"the OpenMP region at {region.site} is unbalanced in {words.who(processes)}: the busiest of "
            f"{len(region.thread_ns)} threads works {words.seconds(busiest_ns)} and the average one "
            f"{words.seconds(mean_ns)}" + (f" in {words.who([use.process])}" if len(cases) > 1 else "")
        )
        evidence = {"imbalance": loss_ns / busiest_ns, "busiest_ns": busiest_ns, "mean_ns": mean_ns}
        findings.append(words.finding("omp_imbalance", text, processes, not region.exact, **evidence))
    return findings


def _lost_share(use: Usage, category: str) -> float:
    """A thread that has queued for a lock keeps the others waiting for as long again, at the next barrier."""
    at_barriers = (use.waiting_share("barrier") or 0) + use.joining_share
    in_locks = use.waiting_share("lock") or 0
    return in_locks + min(in_locks, at_barriers) if category == "lock" else at_barriers


def _is_dear(use: Usage, category: str) -> bool:
    lost = _lost_share(use, category)
    # At a barrier all threads but the last one wait, and the program is delayed for as long as they do.
    delay = lost * use.team / (use.team - 1) if category == "barrier" and use.team else lost
    is_beyond_chance = lost >= WAIT_SHARES[category] * use.on_cpu
    return is_beyond_chance and delay >= LATE_SHARE and delay * use.parallel_ns >= use.loss_limit_ns


def _waits(usages: Sequence[Usage], category: str, noun: str) -> Iterator[Finding]:
    cases = [
        ((use.waiting_share(category) or 0) + use.joining_share * (category == "barrier"), use)
        for use in usages
        if use.team != 1 and _is_dear(use, category) and not use.is_bound("parallel")
    ]
    if cases:
        processes = [use.process for _, use in cases]
        rows = [row for _, use in cases for row in use.of(category)]
        times_ns = counts({row.name: best_ns(row)} for row in rows)
        share = fmean(share for share, _ in cases)
        if times_ns and (category == "lock" or 2 * fmean(use.joining_share for _, use in cases) < share):
            function = max(times_ns, key=times_ns.__getitem__)
            where = f"in {function}{words.site(processes, function)}"
        else:
            where = "at the ends of the regions"
        amount = "at least " * any(map(time_is_bound, rows)) + f"{share:.0%}"
        text = (
            f"the OpenMP threads of {words.who(processes)} wait at {noun} for {amount} of their time in parallel "
            f"regions, most of all {where}"
        )
        yield words.finding(f"omp_{noun}", text, processes, any(row.sampled for row in rows), waiting_share=share)


def _serial(usages: Sequence[Usage]) -> Iterator[Finding]:
    cases = [use for use in usages if _mostly_serial(use)]
    if cases:
        processes = [use.process for use in cases]
        share = fmean(use.serial_fraction for use in cases)
        text = (
            f"{share:.0%} of the time of {words.who(processes)} is serial, outside OpenMP regions: "
            f"no number of threads can make it more than {1 / share:.1f} times as fast"
        )
        sampled = any(row.sampled for use in cases for row in use.of("parallel"))
        yield words.finding("omp_serial", text, processes, sampled, serial_fraction=share)


def _mostly_serial(use: Usage) -> bool:
    # A region that was under way when tracing began looks serial, so allow for one.
    unseen_ns = max((row.max_ns or 0 for row in use.of("parallel")), default=0)
    # A program that only meets OpenMP in passing, or that works on a GPU, is not meant to scale with threads.
    incidental = use.serial_fraction > 0.99 or any(row.category == "launch" for row in use.process.functions)
    return (
        use.serial_fraction >= SERIAL_SHARE
        and use.window_ns - use.parallel_ns - unseen_ns >= SERIAL_NS
        and use.team != 1
        and not incidental
        # A look gives only a lower bound of a region's age.
        and not any(call.looked and call.category == "parallel" for call in use.process.in_flight)
        and not use.is_bound("parallel")
    )


def _oversubscribed(usages: Sequence[Usage]) -> Iterator[Finding]:
    """Finds more threads than CPUs. Ranks on one host with the same allowed CPUs are counted together."""
    sharing: dict[Hashable, list[Usage]] = defaultdict(list)
    for use in usages:
        process = use.process
        if process.affinity and (use.team or 0) > 1:
            sharing[process.host, process.affinity, process.pid if process.rank is None else None].append(use)

    def threads(group: list[Usage]) -> int:
        # Nested teams are made anew each time, so more threads may have run a region than ever existed at once.
        return sum(min(use.team or 0, use.process.threads or use.team or 0) for use in group)

    crowded = [group for group in sharing.values() if threads(group) > len(group[0].process.affinity)]
    if crowded:
        worst = max(crowded, key=lambda group: threads(group) / len(group[0].process.affinity))
        cpus = worst[0].process.affinity
        processes = [use.process for group in crowded for use in group]
        others = [use.process for group in crowded if group is not worst for use in group]
        text = (
            f"{threads(worst):,} OpenMP threads of {words.who([use.process for use in worst])} share "
            f"{len(cpus):,} allowed CPU{'s' if len(cpus) > 1 else ''} ({words.ranges(cpus)})"
            + (f", and likewise in {words.who(others)}" if others else "")
            + ": check OMP_NUM_THREADS and the launcher's binding"
        )
        yield words.finding("omp_oversubscribed", text, processes, False, threads=threads(worst), cpus=len(cpus))
