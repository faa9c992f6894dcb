"""The slowdown budget's decisions, as pure functions. A load is the fraction of a thread's time that probes take."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from operator import add, sub
from typing import NamedTuple

BURST_NS = 60_000_000
"""Probe time that a thread may use beyond its budget, so that small runs stay exact."""
CHEAP_BURST_NS = 8_000_000
"""The part of it that polls may use. Clocks and queries get no more either, if other calls need the rest."""
STEP_NS = 1_000_000
"""How much a thread's overspending must grow before the kernel reports it again."""
WINDOW_NS = 2_000_000
COST_MARGIN = 1.4
"""In a real program, a probe may cost this many times what calibration measured."""
_MOST_SLOWDOWN = 500
"""What the probes do to a loop that calls an empty function."""
_HOT_SHARE = 0.04
_DOUBTFUL = 2.5
_SPINNING = 0.05
"""Polls with a lower load may have naps between them, which only their probes can tell from other sleep."""
_SHORTEST_PAUSE_NS = 250_000_000
_MOST_CROWDED_PAUSE_NS = 1_000_000_000
_FIRST_WINDOWS, _HASTE = 20, 3
"""A steady function has an estimate after so many windows. Until then, links may take so many times their share."""


class Debt(NamedTuple):
    """The probe time that a thread has used beyond its budget. Calls of worth 0 are paid for last."""

    prior_ns: float
    cheap_ns: float


@dataclass(frozen=True, slots=True)
class Budget:
    """60% goes to the functions that stay exact, and 20% to sampling. The ticks have 10%, and the tracer the rest.

    If the tracer takes more from the jobs, the first two shrink, to half at the least.
    """

    max_overhead: float
    tracer_load: float = 0

    @property
    def _for_probes(self) -> float:
        usual = self.max_overhead * 0.8
        return min(max(self.max_overhead * 0.9 - self.tracer_load, usual / 2), usual)

    @property
    def steady(self) -> float:
        return self._for_probes * 0.75

    @property
    def sampling(self) -> float:
        return self._for_probes * 0.25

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

    def shed_for(self, debt: Debt, loads: Mapping[int, float], worth: Mapping[int, int], polls: Set[int]) -> set[int]:
        """Like `shed`, but a function keeps its probes while it may still draw on the thread's allowance."""
        if debt.prior_ns > BURST_NS:
            return self.shed(loads, worth)
        if debt.cheap_ns <= CHEAP_BURST_NS:
            return set()
        cheap = {function: 0 for function in worth if not worth[function]}
        if sum(debt) > BURST_NS:
            return self.shed(loads, cheap)
        # A call that is made once in a while can land in the sample by chance, where it stands for many.
        total = sum(loads.values())
        hot = {function: 0 for function in cheap if loads[function] > total * _HOT_SHARE}
        if debt.prior_ns > CHEAP_BURST_NS / 2:
            return self.shed(loads, hot)
        # How often a loop polls tells nothing, and a sample gives its time. A query's count is worth having.
        hot_polls = hot.keys() & polls
        return hot_polls if sum(map(loads.__getitem__, hot_polls)) > max(self.max_overhead, _SPINNING) else set()

    def reprieved(self, dropped: Set[int], loads: Mapping[int, float], dear: Set[int]) -> set[int]:
        """The `dear` functions to keep for now, though they were to be dropped.

        While others make most of the hits, a thread's recent ones span too little time to show a pace that is only
        somewhat too high. If it is, the thread soon overspends again.
        """
        kept = {function for function in dropped & dear if loads[function] < _DOUBTFUL * self.steady}
        return kept if 2 * sum(map(loads.__getitem__, kept)) < sum(map(loads.__getitem__, dropped)) else set()

    def is_calm(self, load: float) -> bool:
        """Whether a sampled function is cheap enough to be probed all the time again."""
        return load < self.steady / 4

    def pause_ns(self, spent_ns: float) -> int:
        """How long to wait for the next sampling window, if the last one cost a thread `spent_ns`."""
        return max(round(spent_ns / self.sampling), _SHORTEST_PAUSE_NS)

    def crowded_pause_ns(self, turn_ns: float, windows: int, only_queries: bool) -> int:
        """The least pause where the jobs pay the `turn_ns` that making and closing a window's links takes.

        Every sampled function has had `windows` of them.
        """
        charged_ns = turn_ns if windows >= _FIRST_WINDOWS else turn_ns / _HASTE
        return _MOST_CROWDED_PAUSE_NS if only_queries else min(self.pause_ns(charged_ns), _MOST_CROWDED_PAUSE_NS)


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
