"""Works out what a function did while its probes were off, from what the sampling windows saw.

Each figure is first given a range that allows for chance, for the probes' own cost and for a busy machine. It gets an
estimate only if one value is within 20% of everything in that range.
"""

from math import ceil, sqrt
from typing import NamedTuple

from ebpf_trace.tracing.budget.policy import COST_MARGIN, WINDOW_NS, Gaps

TOLERANCE = 0.2
_Z_SQUARED = 5.0
"""A range reaches about 2.2 standard errors each way."""
_LEAST_RUNNING = 0.01


class Figure(NamedTuple):
    """A count or a time: the likeliest value, and the range that the samples allow."""

    least: float
    likely: float
    most: float

    def plus(self, counted: float) -> "Figure":
        return Figure(*(value + counted for value in self))

    def at_most(self, limit: float) -> "Figure":
        return Figure(*(min(value, limit) for value in self))

    @property
    def estimate(self) -> int | None:
        """The likeliest value that is within the tolerance of both ends of the range, if any is."""
        lowest, highest = max(self.most * (1 - TOLERANCE), self.least), min(self.least * (1 + TOLERANCE), self.most)
        return round(min(max(self.likely, lowest), highest)) if lowest <= highest else None


class Tally(NamedTuple):
    """One quantity, summed over the sampling windows."""

    total: float = 0
    squares: float = 0
    """The sum of the squares of each window's amount."""

    @property
    def when_active(self) -> float:
        """What a window holds while the function is in use: the windows' mean, each weighted by its own amount."""
        return self.squares / self.total if self.total else 0.0

    def rate(self, gaps: Gaps, full_window: float) -> Figure:
        """The amount for each nanosecond. `full_window` stands in for `when_active` if nothing was seen.

        It treats each window as a coin toss that finds the function either active or idle, which gives the variance
        that was observed. The range is Wilson's score interval, which stays wide when a few windows happen to agree.
        """
        windows = gaps.windows
        active = max(self.when_active, self.total / windows) or full_window
        share, pull = self.total / windows / active, _Z_SQUARED / windows
        middle = (share + pull / 2) / (1 + pull)
        reach = sqrt(pull * max(share * (1 - share), 0) + pull**2 / 4) / (1 + pull)
        # A window may have looked idle only because the thread was waiting for a CPU.
        most = min((middle + reach) / max(1 - gaps.spoiled_windows / windows, _LEAST_RUNNING), 1)
        return Figure(*(value * active / WINDOW_NS for value in (max(middle - reach, 0), share, most)))


class Sample(NamedTuple):
    """What the sampling windows saw of one function in one process."""

    gaps: Gaps
    calls: Tally
    busy_ns: Tally
    windows_with_calls: int
    untimed_calls: int
    """A call that outlasts its window is among these, as its return is not seen."""
    cost_ns: int
    """What the probes add to one call's recorded time, at most."""
    threads: int
    """How many threads may be calling the function at once."""
    outside_ns: float = 0
    """What other functions' probes cost this process in the windows, where that is known to be outside these calls."""

    def unseen_calls(self) -> Figure | None:
        """The calls made between the windows. None if no window saw a call, which gives no rate to go by."""
        gaps = self.gaps
        if not gaps.windows or not self.calls.total:
            return None
        rate, running = self.calls.rate(gaps, 0), self._running_share
        # A loop that keeps to a clock, or to a slower partner, is not slowed by the probes at all. So the low end
        # makes no allowance for them.
        return Figure(
            rate.least * running * gaps.unprobed_ns,
            rate.likely * _likely(gaps.slowdown) * gaps.unprobed_ns,
            rate.most * gaps.slowdown / running * gaps.unprobed_ns + gaps.burst_calls * self.threads,
        )

    def unseen_ns(self, blocks: bool, spins: bool) -> Figure:
        """The time in calls between the windows.

        `blocks` says that one call may take long, and `spins` that the calls are polls which run back to back.
        """
        gaps = self.gaps
        limit_ns = self.threads * gaps.unprobed_ns
        if not gaps.windows:
            return Figure(0, 0, limit_ns)
        share, sampled_ns = self.busy_ns.rate(gaps, WINDOW_NS), gaps.windows * WINDOW_NS
        # A spinning thread waits for as long however slowly it polls, so only other functions' probes distort that.
        slowdown = gaps.slowdown_without_polls if spins else gaps.slowdown
        own_cost = 0 if spins else self.calls.total * self.cost_ns / sampled_ns
        # The calls hold at most their own probes' time, and the wait for any thread or rank that is slowed more.
        load = max((1 - 1 / slowdown) / COST_MARGIN - self.outside_ns / sampled_ns, 0)
        probes_ns = load * COST_MARGIN * busy_threads(self.busy_ns) * WINDOW_NS
        probes_part = max(probes_ns / (self.busy_ns.when_active or 1), own_cost / (share.likely or 1))
        # A window sees nothing of a call that began before it, so an empty window may have been all inside one.
        hidden = max(1 - self.windows_with_calls / gaps.windows, 0) * self.threads if blocks else 0
        hidden += 2 * self.untimed_calls / gaps.windows
        shares = (
            share.least * min(max(1 - probes_part, 0) * slowdown, 1),
            max(share.likely - own_cost / 2, 0) * _likely(slowdown),
            share.most * slowdown / self._running_share + hidden,
        )
        return Figure(*(value * gaps.unprobed_ns for value in shares)).at_most(limit_ns)

    @property
    def _running_share(self) -> float:
        """The share of the time that the thread was not waiting for a CPU. The windows may see more of it, or less."""
        return max(1 - self.gaps.queued_ns / self.gaps.unprobed_ns, _LEAST_RUNNING)


def busy_threads(busy_ns: Tally, overrun_ns: int = 0) -> int:
    """How many threads the windows show in the function at once. A call may run a little past its window's end."""
    return max(ceil((busy_ns.when_active - overrun_ns) / WINDOW_NS - TOLERANCE), 1)


def _likely(most_slowdown: float) -> float:
    """The slowdown if the probes cost what they were measured to, without the margin."""
    return 1 / (1 - (1 - 1 / most_slowdown) / COST_MARGIN)
