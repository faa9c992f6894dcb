"""Carrying out the budget, job by job: taking probes off, sampling them in short windows, and putting them back."""

import random
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from ebpf_trace.kernel.constants import HITS_PER_SAMPLE, MARKERS_OFF
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.tracing.attach.point_table import PointTable
from ebpf_trace.tracing.budget.job_budget import History, JobBudget, JobBudgets
from ebpf_trace.tracing.budget.policy import BURST_NS, STEP_NS, WINDOW_NS, Budget

_FEWEST_SAMPLES = 16
_CALM_WINDOWS = 4
_MOST_CALM_WINDOWS = 256


class Links(Protocol):
    """The part of `LinkGroups` that the governor drives."""

    def follow_budget(self, jobs: Collection[JobBudget]) -> None: ...
    def open_window(self) -> None: ...
    def close_window(self, drain: bool) -> None: ...


@dataclass(slots=True)
class _Watch:
    """How a job's sampled functions have behaved."""

    changed_us: int = 0
    """When functions were last taken off."""
    calm_windows: Counter[int] = field(default_factory=Counter)
    calm_windows_needed: dict[int, int] = field(default_factory=dict)
    cost_seen_ns: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The kernel's totals when they were last read. It has none for a function that its table had no room for."""
    load_per_cost_ns: float = 0.0
    """Turns probe time, summed over the job's threads, into the time of one thread. It is from the last window."""


class Governor:
    """Each job's functions are sampled on their own account. All jobs' windows open together, as they share links."""

    def __init__(
        self,
        budget: Budget,
        maps: Maps,
        table: PointTable,
        jobs: JobBudgets,
        links: Links,
        markers_stopped: Callable[[JobBudget], None],
    ) -> None:
        self._budget = budget
        self._maps = maps
        self._table = table
        self._jobs = jobs
        self._links = links
        self._markers_stopped = markers_stopped
        self._watches: dict[JobBudget, _Watch] = {}
        self.due_ns: int | None = None
        """When the next window opens."""
        control = maps.control
        control.burst_ns, control.step_ns = round(BURST_NS / budget.steady), round(STEP_NS / budget.steady)
        control.stretch = round(16 / budget.steady)

    def over_budget(self, thread_index: int) -> None:
        """Judges a thread by its hits since its job's last change, which may already have cured it."""
        thread = self._maps.threads[thread_index]
        job = self._jobs.by_number.get(thread.job)
        if job is None:
            return
        watch = self._watches.setdefault(job, _Watch())
        samples = [sample for sample in thread.recent[:] if sample >> 16 > watch.changed_us]
        dropped = self._choose(job, samples) if len(samples) >= _FEWEST_SAMPLES else set()
        if not dropped:
            return
        for function in dropped:
            watch.calm_windows[function] = 0
            needed = watch.calm_windows_needed.get(function, _CALM_WINDOWS // 2)
            watch.calm_windows_needed[function] = min(needed * 2, _MOST_CALM_WINDOWS)
            if self._maps.start_sampling(job.number, function):
                watch.cost_seen_ns[function] = (0, 0)
        self._table.count_sampling(dropped, 1)
        self._switch(job, dropped, False, time.monotonic_ns())
        job.sampled |= dropped
        self._follow_markers(job)
        self._links.follow_budget([job])
        watch.changed_us = time.monotonic_ns() // 1000
        self.due_ns = self.due_ns or time.monotonic_ns() + self._budget.pause_ns(0)

    def _choose(self, job: JobBudget, samples: list[int]) -> set[int]:
        """A sample is a time in microseconds << 16 | a probe point's index."""
        span_ns = max((max(samples) >> 16) - (min(samples) >> 16), 1) * 1000
        loads: Counter[int] = Counter()
        worth = {}
        for index, count in Counter(sample & 0xFFFF for sample in samples).items():
            point = self._table.points.get(index)
            if point and point.function not in job.sampled:
                loads[point.function] += count * HITS_PER_SAMPLE * self._maps.points[index].cost_ns
                # A reader that misses one of these calls would go on with what is no longer true.
                if not point.api.support:
                    worth[point.function] = point.api.worth
        return self._budget.shed({function: cost / span_ns for function, cost in loads.items()}, worth)

    def forget(self, job: JobBudget) -> None:
        """Call it when the job's last process has ended."""
        self._watches.pop(job, None)
        self._stop_sampling(job, job.sampled)

    def sample(self) -> None:
        """Runs one window, if it is due."""
        if self.due_ns is None or time.monotonic_ns() < self.due_ns:
            return
        watches = {job: watch for job, watch in self._watches.items() if job.sampled}
        if not watches:
            self.due_ns = None
            return
        # A link that was slow to close has gone on trapping since the last window, and that is paid for first.
        stray_ns = max(self._stray_ns(job, watch) for job, watch in watches.items())
        if stray_ns > WINDOW_NS / 4:
            self.due_ns = time.monotonic_ns() + self._budget.pause_ns(stray_ns)
            return

        self._links.open_window()
        self._maps.control.window_open = True
        opened_ns = time.monotonic_ns()
        time.sleep(WINDOW_NS / 1e9)
        self._maps.control.window_open = False
        closed_ns = time.monotonic_ns()
        spent_ns = max(self._judge_window(job, watch, opened_ns, closed_ns) for job, watch in watches.items())
        calm = {job: self._calm_functions(job, watch) for job, watch in watches.items()}
        self._restore({job: functions for job, functions in calm.items() if functions})
        self._links.close_window(drain=any(calm.values()))

        # At uneven intervals, so that the windows cannot keep meeting the same phase of a time step.
        pause_ns = round(self._budget.pause_ns(spent_ns) * random.uniform(0.75, 1.25))
        self.due_ns = time.monotonic_ns() + pause_ns if any(job.sampled for job in watches) else None

    def _new_costs(self, job: JobBudget, watch: _Watch) -> tuple[dict[int, int], int]:
        """Probe time since the last call: in windows, by function, and outside them."""
        inside_ns, outside_ns = {}, 0
        for function, before in watch.cost_seen_ns.items():
            inside, outside = self._maps.sampled_cost(job.number, function).cost_ns
            watch.cost_seen_ns[function] = inside, outside
            inside_ns[function] = inside - before[0]
            outside_ns += outside - before[1]
        return inside_ns, outside_ns

    def _stray_ns(self, job: JobBudget, watch: _Watch) -> float:
        stray_ns = self._new_costs(job, watch)[1] * watch.load_per_cost_ns
        watch.load_per_cost_ns = 0.0
        return stray_ns

    def _judge_window(self, job: JobBudget, watch: _Watch, opened_ns: int, closed_ns: int) -> float:
        """Records a window, and returns what it may have cost one thread of the job."""
        window_ns = closed_ns - opened_ns
        inside_ns, outside_ns = self._new_costs(job, watch)
        histories = dict(job.histories)
        for function, cost_ns in inside_ns.items():
            history = histories[function].switched(True, opened_ns).switched(False, closed_ns)
            histories[function] = history._replace(window_ns=history.window_ns + window_ns, windows=history.windows + 1)
            calm = self._budget.is_calm(cost_ns / window_ns / job.processes)
            watch.calm_windows[function] = watch.calm_windows[function] + 1 if calm else 0
        job.histories = histories
        total_ns = sum(inside_ns.values())
        # The hits may all have been one thread's, up to the window's length.
        watch.load_per_cost_ns = min(window_ns / total_ns, 1.0) if total_ns else 0.0
        return (total_ns + outside_ns) * watch.load_per_cost_ns

    def _calm_functions(self, job: JobBudget, watch: _Watch) -> set[int]:
        return {each for each in job.sampled if watch.calm_windows[each] >= watch.calm_windows_needed[each]}

    def _restore(self, calm: dict[JobBudget, set[int]]) -> None:
        """The lasting links come first, so that no call is missed once a function counts as probed again."""
        for job, functions in calm.items():
            job.sampled -= functions
        self._links.follow_budget(calm)
        for job, functions in calm.items():
            self._stop_sampling(job, functions)
            self._switch(job, functions, True, time.monotonic_ns())
            self._follow_markers(job)
            for function in functions:
                del self._watches[job].cost_seen_ns[function]

    def _stop_sampling(self, job: JobBudget, functions: Collection[int]) -> None:
        self._table.count_sampling(functions, -1)
        for function in functions:
            self._maps.stop_sampling(job.number, function)

    def _switch(self, job: JobBudget, functions: Iterable[int], probed: bool, now_ns: int) -> None:
        changed = {each: job.histories.get(each, History()).switched(probed, now_ns) for each in functions}
        job.histories = {**job.histories, **changed}

    def _follow_markers(self, job: JobBudget) -> None:
        """Markers cannot be sampled, because a begin needs its end. If one costs too much, the job's regions stop."""
        off = any(self._table.functions[function].api.is_marker for function in job.sampled)
        if off == job.markers_off:
            return
        job.markers_off = off
        now_ns = time.monotonic_ns()
        for record in map(self._maps.processes.__getitem__, job.slots):
            record.markers_cut_ns = MARKERS_OFF if off else now_ns
            record.pause = record.paused_ns(now_ns)  # A pause would never see its end.
        if off:
            self._markers_stopped(job)
