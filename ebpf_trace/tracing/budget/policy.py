"""The slowdown budget's decisions, as pure functions. A load is the fraction of a thread's time that probes take."""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import add, sub
from typing import NamedTuple

BURST_NS = 60_000_000
"""Probe time that a thread may use beyond its budget, so that small runs stay exact."""
STEP_NS = 1_000_000
"""How much a thread's overspending must grow before the kernel reports it again."""
WINDOW_NS = 2_000_000
COST_MARGIN = 1.4
"""In a real program, a probe may cost this many times what calibration measured."""
_MOST_SLOWDOWN = 500
"""What the probes do to a loop that calls an empty function."""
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
        """Whether a sampled function is cheap enough to be probed all the time again."""
        return load < self.steady / 4

    def pause_ns(self, spent_ns: float) -> int:
        """How long to wait for the next sampling window, if the last one cost a thread `spent_ns`."""
        return max(round(spent_ns / self.sampling), _SHORTEST_PAUSE_NS)


def most_slowdown(load: float) -> float:
    """How many times faster a thread with this load may run once the probes are off."""
    return 1 / max(1 - load * COST_MARGIN, 1 / _MOST_SLOWDOWN)


class Gaps(NamedTuple):
    """How long a function has gone unprobed in a job, and how its sampling windows went. Every field only grows."""

    unprobed_ns: int = 0
    windows: int = 0
    queued_ns: float = 0
    """The part of `unprobed_ns` for which the thread that overspent was waiting for a CPU."""
    spoiled_windows: float = 0
    """How many windows that thread can have spent waiting for a CPU."""
    burst_calls: float = 0
    """The most calls that a thread can have made between losing the probes and the next window, at its last pace."""
    cost_ns: float = 0
    """What the function's probes cost in the windows. The next two are that, with each window's times its slowdown."""
    slowed_cost_ns: float = 0
    slowed_cost_without_polls_ns: float = 0

    def plus(self, more: "Gaps") -> "Gaps":
        return Gaps._make(map(add, self, more))

    def since(self, before: "Gaps") -> "Gaps":
        return Gaps._make(map(sub, self, before))

    @property
    def slowdown(self) -> float:
        """The most that the windows' probes slowed the job's worst thread, as a mean over the function's calls."""
        return max(self.slowed_cost_ns / self.cost_ns, 1) if self.cost_ns else 1

    @property
    def slowdown_without_polls(self) -> float:
        return max(self.slowed_cost_without_polls_ns / self.cost_ns, 1) if self.cost_ns else 1
