"""Keeps each job within its budget: takes probes off, samples their functions in short windows, and puts them back."""

import random
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import accumulate
from math import ceil
from typing import Protocol

from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.kernel.constants import HITS_PER_SAMPLE, INCOME_BITS, MARKERS_OFF, REQUESTS_OFF
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.linux import procfs
from ebpf_trace.tracing.attach.point_table import PointTable
from ebpf_trace.tracing.budget.crowding import Crowding
from ebpf_trace.tracing.budget.job_budget import History, JobBudget, JobBudgets
from ebpf_trace.tracing.budget.policy import (
    BURST_NS,
    CHEAP_BURST_NS,
    STEP_NS,
    WINDOW_NS,
    Budget,
    Debt,
    Gaps,
    most_slowdown,
)

_FEWEST_SAMPLES = 16
_JUDGED_NS = 32_000_000
"""A thread is judged by its last so much probe time."""
_POINT, _PASSING, _TIME = 0xFFFF, 1 << 16, 17
"""A sample's parts: a probe point's index, whether an untraced call only passed its exit, and microseconds."""
_CALM_WINDOWS = 4
_MOST_CALM_WINDOWS = 256
_LEAD_NS = 200_000
"""A window opens this long after we ask for it, so that we have left the CPU to the job by then."""


class Links(Protocol):
    """The part of `LinkGroups` that the governor drives."""

    def follow_budget(self, jobs: Collection[JobBudget]) -> None: ...
    def open_window(self) -> None: ...
    def close_window(self, drain: bool) -> None: ...


@dataclass(slots=True)
class _Watch:
    """What the governor remembers of one job between windows."""

    changed_us: int = 0
    """When functions were last taken off."""
    calm_windows: Counter[int] = field(default_factory=Counter)
    calm_windows_needed: dict[int, int] = field(default_factory=dict)
    together: dict[int, set[int]] = field(default_factory=dict)
    """The functions that share exits with each one. Their probes come off together, and go back together."""
    cost_seen_ns: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The kernel's totals when they were last read. It has none for a function that its table had no room for."""
    load_per_cost_ns: float = 0.0
    """Turns probe time, summed over the job's threads, into the time of one thread. It is from the last window."""
    thread: int = 0
    """The ID of the thread that last overspent."""
    queued_ns: int | None = None
    """How long that thread had waited for a CPU, when this was last read."""
    tracer_cpu_ns: int = 0
    """The tracer's own CPU time at that moment."""

    def read_queueing(self) -> tuple[int, float]:
        """How long the thread has waited for a CPU since the last call, and how much of one window that can have hit.

        By waking to open a window, the tracer can cost the thread its turn on a busy CPU. So even a little waiting may
        all fall in the windows, except for the waiting behind the tracer itself, which sleeps through them.
        """
        before_ns, self.queued_ns = self.queued_ns, procfs.queued_ns(self.thread)
        cpu_before_ns, self.tracer_cpu_ns = self.tracer_cpu_ns, time.process_time_ns()
        queued_ns = 0 if before_ns is None or self.queued_ns is None else max(self.queued_ns - before_ns, 0)
        return queued_ns, min(max(queued_ns - (self.tracer_cpu_ns - cpu_before_ns), 0) / WINDOW_NS, 1)


class Governor:
    """Decides for each job apart which functions to sample. All jobs' windows open together, as they share links."""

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
        control.burst_ns, control.cheap_burst_ns, control.step_ns = BURST_NS, CHEAP_BURST_NS, STEP_NS
        control.window_ns = WINDOW_NS
        self.leave_room(Crowding())

    def leave_room(self, crowding: Crowding) -> None:
        """The probes get less by what the tracer itself takes from the jobs."""
        self._budget, self._fullness = Budget(self._budget.max_overhead, crowding.tracer_load), crowding.fullness
        self._maps.control.income = ceil(self._budget.steady * (1 << INCOME_BITS))

    def over_budget(self, thread_index: int) -> None:
        """Takes probes off a job whose thread has overspent.

        Only hits since the job's last change count, because that change may have been enough.
        """
        thread = self._maps.threads[thread_index]
        job = self._jobs.by_number.get(thread.job)
        if job is None:
            return
        watch = self._watches.setdefault(job, _Watch())
        samples = self._latest([sample for sample in thread.recent[:] if sample >> _TIME > watch.changed_us])
        debt = Debt(thread.prior_debt_ns, thread.debt_ns - thread.prior_debt_ns)
        dropped = self._choose(job, debt, samples) if len(samples) >= _FEWEST_SAMPLES else {}
        if not dropped:
            return
        for function in dropped:
            watch.calm_windows[function] = 0
            needed = watch.calm_windows_needed.get(function, _CALM_WINDOWS // 2)
            watch.calm_windows_needed[function] = min(needed * 2, _MOST_CALM_WINDOWS)
            if self._maps.start_sampling(job.number, function):
                watch.cost_seen_ns[function] = (0, 0)
        self._table.count_sampling(dropped, 1)
        now_ns = time.monotonic_ns()
        changed = {each: job.histories.get(each, History()).taken_off(now_ns, rate) for each, rate in dropped.items()}
        job.histories = {**job.histories, **changed}
        job.sampled = job.sampled.union(dropped)
        watch.thread, watch.queued_ns = thread.tid, None
        watch.read_queueing()
        self._follow_markers(job)
        self._follow_requests(job)
        self._links.follow_budget([job])
        watch.changed_us = time.monotonic_ns() // 1000
        self.due_ns = self.due_ns or time.monotonic_ns() + self._budget.pause_ns(0)

    def _latest(self, samples: list[int]) -> list[int]:
        """The newest of a thread's samples, in order. Older ones, or a few from before a lull, would hide its pace."""
        newest = sorted(samples, reverse=True)[: len(samples) - len(samples) // 8]
        costs_ns = accumulate(HITS_PER_SAMPLE * self._maps.points[sample & _POINT].cost_ns for sample in newest)
        return newest[: max(sum(cost_ns <= _JUDGED_NS for cost_ns in costs_ns), _FEWEST_SAMPLES)][::-1]

    def _choose(self, job: JobBudget, debt: Debt, samples: list[int]) -> dict[int, float]:
        """The functions to sample, each with the most calls a nanosecond that the thread may now make of it.

        `samples` are of the thread's `recent`, in order.
        """
        span_ns = max((samples[-1] >> _TIME) - (samples[0] >> _TIME), 1) * 1000
        loads: Counter[int] = Counter()
        hits: Counter[int] = Counter()
        worth, polls, between_ranks = {}, set(), set()
        for index, count in Counter(sample & _POINT for sample in samples).items():
            point = self._table.points.get(index)
            if point and point.function not in job.sampled:
                loads[point.function] += count * HITS_PER_SAMPLE * self._maps.points[index].cost_ns
                hits[point.function] += count * HITS_PER_SAMPLE
                # Readers keep state from the support functions' calls, so those are never sampled.
                if not point.api.support:
                    worth[point.function] = point.api.worth
                if point.api.category == "poll":
                    polls.add(point.function)
                elif point.api.worth and point.api.lib in with_role(Role.RANKS):
                    between_ranks.add(point.function)
        shares = {function: cost / span_ns for function, cost in loads.items()}
        dropped = self._budget.shed_for(debt, shares, worth, polls)
        dropped -= self._budget.reprieved(dropped, shares, between_ranks)
        # A shared exit keeps its probe until every function that leaves by it has lost its own.
        for index in {sample & _POINT for sample in samples if sample & _PASSING}:
            if (point := self._table.points.get(index)) and point.function in dropped:
                group = {each.function for each in self._table.sharing_exits(index) if not each.api.support}
                self._watches[job].together |= dict.fromkeys(group, group)
                dropped |= group
        dropped -= job.sampled
        slowdown = most_slowdown(loads.total() / span_ns)
        return {function: hits[function] / span_ns * slowdown for function in dropped}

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
        # A link that was slow to close went on trapping after the last window. Wait until that is paid for.
        stray_ns = max(self._stray_ns(job, watch) for job, watch in watches.items())
        if stray_ns > WINDOW_NS / 4:
            self.due_ns = time.monotonic_ns() + self._budget.pause_ns(stray_ns)
            return

        cpu_before_ns = time.thread_time_ns()
        self._links.open_window()
        # The kernel opens and closes the window by its own clock, so all are equally long however late we wake.
        control = self._maps.control
        control.window = control.window % 0xFFFFFFFF + 1
        control.window_start_ns = opened_ns = time.monotonic_ns() + _LEAD_NS
        time.sleep((_LEAD_NS + WINDOW_NS) / 1e9)
        spent_ns = max(self._judge_window(job, watch, opened_ns) for job, watch in watches.items())
        calm = {job: self._calm_functions(job, watch) for job, watch in watches.items()}
        self._restore({job: functions for job, functions in calm.items() if functions})
        self._links.close_window(drain=any(calm.values()))

        # The threads that close the links, and the kernel's for RCU, take about as long again as this one.
        turn_ns = 2 * (time.thread_time_ns() - cpu_before_ns)
        # At uneven intervals, so that the windows cannot keep meeting the same phase of a time step.
        pause_ns = round(self._pause_ns(spent_ns, turn_ns) * random.uniform(0.75, 1.25))
        self.due_ns = time.monotonic_ns() + pause_ns if any(job.sampled for job in watches) else None

    def _pause_ns(self, spent_ns: float, turn_ns: float) -> float:
        sampled = [(job, function) for job in self._watches for function in job.sampled]
        apis = (self._table.functions[function].api for _, function in sampled)
        windows = min((job.histories[function].before.windows for job, function in sampled), default=0)
        only_queries = not any(api.worth or api.category == "poll" for api in apis)
        crowded_ns = self._fullness * self._budget.crowded_pause_ns(turn_ns, windows, only_queries)
        return max(self._budget.pause_ns(spent_ns), crowded_ns)

    def _new_costs(self, job: JobBudget, watch: _Watch) -> tuple[dict[int, int], int, int]:
        """Returns the probe time since the last call: in windows by function, and outside them.

        The third value is the most that the last window cost any one thread.
        """
        inside_ns, outside_ns, peak_ns = {}, 0, 0
        for function, before in watch.cost_seen_ns.items():
            record = self._maps.sampled_cost(job.number, function)
            inside, outside = watch.cost_seen_ns[function] = record.cost_ns[0], record.cost_ns[1]
            inside_ns[function] = inside - before[0]
            outside_ns += outside - before[1]
            if record.peak_cost >> 32 == self._maps.control.window:
                peak_ns = max(peak_ns, record.peak_cost & 0xFFFFFFFF)
        return inside_ns, outside_ns, peak_ns

    def _stray_ns(self, job: JobBudget, watch: _Watch) -> float:
        stray_ns = self._new_costs(job, watch)[1] * watch.load_per_cost_ns
        watch.load_per_cost_ns = 0.0
        return stray_ns

    def _judge_window(self, job: JobBudget, watch: _Watch, opened_ns: int) -> float:
        """Records a window, and returns what it may have cost one thread of the job."""
        inside_ns, outside_ns, peak_ns = self._new_costs(job, watch)
        functions = self._table.functions
        other_ns = sum(cost_ns for each, cost_ns in inside_ns.items() if functions[each].api.category != "poll")
        # Threads and ranks wait for each other, so the most affected thread may set the pace for all.
        slowdown, without_polls = (most_slowdown(cost_ns / WINDOW_NS) for cost_ns in (peak_ns, min(peak_ns, other_ns)))
        queued_ns, spoiled = watch.read_queueing()
        histories = dict(job.histories)
        for function, cost_ns in inside_ns.items():
            window = Gaps(
                windows=1,
                queued_ns=queued_ns,
                spoiled_windows=spoiled,
                cost_ns=cost_ns,
                slowed_cost_ns=cost_ns * slowdown,
                slowed_cost_without_polls_ns=cost_ns * without_polls,
            )
            histories[function] = histories[function].with_window(opened_ns, window)
            calm = self._budget.is_calm(cost_ns / WINDOW_NS / job.processes)
            watch.calm_windows[function] = watch.calm_windows[function] + 1 if calm else 0
        job.histories = histories
        total_ns = sum(inside_ns.values())
        # The hits may all have been one thread's, up to the window's length.
        watch.load_per_cost_ns = min(WINDOW_NS / total_ns, 1.0) if total_ns else 0.0
        return (total_ns + outside_ns) * watch.load_per_cost_ns

    def _calm_functions(self, job: JobBudget, watch: _Watch) -> set[int]:
        busy = {each for each in job.sampled if watch.calm_windows[each] < watch.calm_windows_needed[each]}
        return {each for each in job.sampled - busy if busy.isdisjoint(watch.together.get(each, ()))}

    def _restore(self, calm: dict[JobBudget, set[int]]) -> None:
        """Probes functions all the time again. Their links come first, so that no call is missed afterwards."""
        for job, functions in calm.items():
            job.sampled -= functions
        self._links.follow_budget(calm)
        for job, functions in calm.items():
            self._stop_sampling(job, functions)
            now_ns = time.monotonic_ns()
            job.histories = {**job.histories, **{each: job.histories[each].put_back(now_ns) for each in functions}}
            self._follow_markers(job)
            self._follow_requests(job)
            for function in functions:
                del self._watches[job].cost_seen_ns[function]

    def _stop_sampling(self, job: JobBudget, functions: Collection[int]) -> None:
        self._table.count_sampling(functions, -1)
        for function in functions:
            self._maps.stop_sampling(job.number, function)

    def _follow_requests(self, job: JobBudget) -> None:
        """What the probes know of a request's handle holds while they see every start of a request, or every end."""
        apis = [self._table.functions[function].api for function in job.sampled]
        starts = any(api.starts_request for api in apis)
        off = (starts and any(api.ends_requests for api in apis)) or any(api.starts_work for api in apis)
        # When starts are first sampled, earlier ends may have gone unseen.
        if off != job.requests_off or (starts and not job.starts_sampled):
            cut_ns = REQUESTS_OFF if off else time.monotonic_ns()
            for slot in job.slots:
                self._maps.processes[slot].requests_cut_ns = cut_ns
        job.starts_sampled, job.requests_off = starts, off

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
