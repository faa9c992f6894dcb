"""The slowdown budget's decisions, as pure functions. A load is the fraction of a thread's time that probes take."""

from collections.abc import Mapping
from dataclasses import dataclass

BURST_NS = 60_000_000
"""Probe time that a thread may use beyond its budget, so that small runs stay exact."""
STEP_NS = 1_000_000
WINDOW_NS = 2_000_000
_SHORTEST_PAUSE_NS = 250_000_000


@dataclass(frozen=True, slots=True)
class Budget:
    """60% goes to the functions that stay exact, and 20% to sampling. The rest allows for cache misses."""

    max_overhead: float

    @property
    def steady(self) -> float:
        return self.max_overhead * 0.6

    @property
    def sampling(self) -> float:
        return self.max_overhead * 0.2

    def shed(self, loads: Mapping[int, float], worth: Mapping[int, int]) -> set[int]:
        """The functions whose probes must come off for a thread to fit the budget. Only those in `worth` can."""
        dropped = {function for function in worth if loads[function] > self.steady}
        rest = sum(loads.values()) - sum(loads[function] for function in dropped)

        def dispensability(function: int) -> tuple[bool, int, float]:
            return loads[function] < self.steady / 10, worth[function], -loads[function]

        for function in sorted(worth.keys() - dropped, key=dispensability):
            if rest <= self.steady:
                break
            dropped.add(function)
            rest -= loads[function]
        return dropped

    def is_calm(self, load: float) -> bool:
        return load < self.steady / 4

    def pause_ns(self, spent_ns: float) -> int:
        """How long after a sampling window the next may come, when the last cost a thread this much."""
        return max(round(spent_ns / self.sampling), _SHORTEST_PAUSE_NS)


@dataclass(frozen=True, slots=True)
class Gaps:
    """How long a function has gone unprobed, and the sampling windows in between."""

    unprobed_ns: int = 0
    window_ns: int = 0
    windows: int = 0

    def since(self, before: "Gaps") -> "Gaps":
        return Gaps(
            self.unprobed_ns - before.unprobed_ns, self.window_ns - before.window_ns, self.windows - before.windows
        )


@dataclass(frozen=True, slots=True)
class Sample:
    """What the sampling windows saw of a function in one process."""

    calls: int
    busy_ns: int
    window_ns: int
    unprobed_ns: int

    def load(self, cost_ns: int) -> float:
        return self.calls * cost_ns / self.window_ns if self.window_ns else 0.0

    def unseen(self, cost_ns: int, threads: int, polls: bool, others: float = 0.0) -> tuple[int, int]:
        """The calls and the time between the windows, allowing for how much the probes slowed the windows down.

        `others` is the load of the other functions that the same windows sampled.
        """
        probed = min((self.load(cost_ns) + others) / max(threads, 1), 0.98)
        scale = self.unprobed_ns / self.window_ns
        calls = self.calls * scale / (1 - probed)
        if polls:  # A polling thread waits for as long, however slowly it polls.
            return round(calls), round(self.busy_ns * scale)
        # About half of a probe's cost falls inside the time that it measures.
        busy_ns = max(self.busy_ns - self.calls * cost_ns / 2, 0) * scale / (1 - probed)
        return round(calls), round(min(busy_ns, self.unprobed_ns * max(threads, 1)))
