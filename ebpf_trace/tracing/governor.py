"""Carrying out the budget: taking probes off, sampling them in short windows, and putting them back."""

import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from ebpf_trace.kernel.maps import Maps
from ebpf_trace.kernel.records import C
from ebpf_trace.tracing.budget import BURST_NS, STEP_NS, WINDOW_NS, Budget, Gaps
from ebpf_trace.tracing.sites import SiteTable

_FEWEST_SAMPLES = 16
_CALM_WINDOWS = 4
_MOST_CALM_WINDOWS = 256


@dataclass(slots=True)
class History:
    """A function that has been sampled."""

    window_ns: int = 0
    windows: int = 0
    shut_at_ns: int | None = None
    shut_before_ns: int = 0
    calm_windows: int = 0
    calm_windows_needed: int = _CALM_WINDOWS // 2

    def unprobed_ns(self, now_ns: int) -> int:
        shut_at_ns = self.shut_at_ns
        return self.shut_before_ns + (0 if shut_at_ns is None else max(now_ns - shut_at_ns, 0))


class Governor:
    def __init__(self, budget: Budget, maps: Maps, table: SiteTable, unprobe: Callable[[set[int]], None]) -> None:
        """`unprobe` makes the links match: on every function but the given ones."""
        self._budget = budget
        self._maps = maps
        self._table = table
        self._unprobe = unprobe
        self.histories: dict[int, History] = {}
        self.sampled: set[int] = set()
        self.due_ns: int | None = None
        self._changed_us = 0
        self._hits_seen: dict[int, tuple[int, int]] = {}
        self._window_load = 0.0
        self._window_hits = 0
        control = maps.control
        control.burst_ns, control.step_ns = round(BURST_NS / budget.steady), round(STEP_NS / budget.steady)
        control.stretch = round(16 / budget.steady)

    def gaps(self, now_ns: int) -> dict[int, Gaps]:
        """For each function that has ever been sampled. Any thread may ask."""
        return {
            function: Gaps(history.unprobed_ns(now_ns), history.window_ns, history.windows)
            for function, history in list(self.histories.items())
        }

    def over_budget(self, thread_index: int) -> None:
        """Judges a thread by its latest hits: since the last change, which may already have cured it."""
        samples = [sample for sample in self._maps.threads[thread_index].recent[:] if sample >> 16 > self._changed_us]
        if len(samples) < _FEWEST_SAMPLES:
            return
        span_ns = max((max(samples) >> 16) - (min(samples) >> 16), 1) * 1000
        loads: Counter[int] = Counter()
        worth = {}
        for index, count in Counter(sample & 0xFFFF for sample in samples).items():
            site = self._table.sites.get(index)
            if site and site.function not in self.sampled:
                loads[site.function] += count * C.HITS_PER_SAMPLE * self._maps.sites[index].cost_ns
                # A reader that misses one of these calls would go on with what is no longer true.
                if not site.api.support:
                    worth[site.function] = site.api.worth
        dropped = self._budget.shed({function: cost / span_ns for function, cost in loads.items()}, worth)
        if not dropped:
            return
        for function in dropped:
            history = self.histories.setdefault(function, History())
            history.calm_windows = 0
            history.calm_windows_needed = min(history.calm_windows_needed * 2, _MOST_CALM_WINDOWS)
        self._set_gate(dropped, C.GATE_SHUT)
        self.sampled |= dropped
        self._unprobe(self.sampled)
        self._changed_us = time.monotonic_ns() // 1000
        if self.due_ns is None:
            self.due_ns = time.monotonic_ns() + self._budget.pause_ns(0)
            self._window_hits = 0

    def _set_gate(self, functions: set[int], gate: int) -> int:
        self._table.set_gate(functions, gate)
        now_ns = time.monotonic_ns()
        for function in functions:
            history = self.histories[function]
            history.shut_before_ns = history.unprobed_ns(now_ns)
            history.shut_at_ns = now_ns if gate == C.GATE_SHUT else None
        return now_ns

    def _new_hits(self) -> tuple[Counter[int], int, int]:
        """Since the last call: by function, the cost of the hits in windows; the hits in windows; those outside."""
        cost_ns: Counter[int] = Counter()
        inside = outside = 0
        for site in self._table.of_functions(self.sampled):
            record = self._maps.sites[site.index]
            before = self._hits_seen.get(site.index, (0, 0))
            self._hits_seen[site.index] = hits = (record.gated_hits[0], record.gated_hits[1])
            cost_ns[site.function] += max(hits[0] - before[0], 0) * record.cost_ns
            inside += max(hits[0] - before[0], 0)
            outside += max(hits[1] - before[1], 0)
        return cost_ns, inside, outside

    def sample(self, processes: int) -> None:
        """Runs one window, when it is due."""
        if self.due_ns is None or time.monotonic_ns() < self.due_ns:
            return
        # A link that was slow to close has gone on trapping since the last window, and that is paid for first.
        if (stray := self._new_hits()[2]) and self._window_hits:
            stray_ns = WINDOW_NS * self._window_load * stray / self._window_hits
            self._window_hits = 0
            if stray_ns > WINDOW_NS / 4:
                self.due_ns = time.monotonic_ns() + self._budget.pause_ns(stray_ns)
                return

        self._unprobe(set())
        opened_ns = self._set_gate(self.sampled, C.GATE_WINDOW)
        time.sleep(WINDOW_NS / 1e9)
        window_ns = self._set_gate(self.sampled, C.GATE_SHUT) - opened_ns
        cost_ns, self._window_hits, outside = self._new_hits()
        restored = set()
        for function in self.sampled:
            history = self.histories[function]
            history.window_ns += window_ns
            history.windows += 1
            calm = self._budget.is_calm(cost_ns[function] / window_ns / max(processes, 1))
            history.calm_windows = history.calm_windows + 1 if calm else 0
            if history.calm_windows >= history.calm_windows_needed:
                restored.add(function)
        self._set_gate(restored, C.GATE_OPEN)
        self.sampled -= restored
        self._unprobe(self.sampled)

        # The hits may all have been one thread's.
        self._window_load = min(sum(cost_ns.values()) / window_ns, 1.0)
        spent_ns = window_ns * self._window_load * (1 + outside / max(self._window_hits, 1))
        # At uneven intervals, so that the windows cannot keep meeting the same phase of a time step.
        pause_ns = round(self._budget.pause_ns(spent_ns) * random.uniform(0.75, 1.25))
        self.due_ns = time.monotonic_ns() + pause_ns if self.sampled else None
