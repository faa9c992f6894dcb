"""A measured figure beside its target, and the Markdown table that they are printed as."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from benchmarks import intervals
from benchmarks.intervals import Estimate, Ratios, Timing, relative
from benchmarks.rounds import CONTROL, UNTRACED

MET, MISSED, UNDECIDED = "met", "MISSED", "UNDECIDED"
CONTROL_CONFIDENCE = 0.99
"""A run has a dozen controls. At 95%, one of them would fail by chance in half of all runs."""
_WIDTHS = (66, 30, 16, 9)


@dataclass(frozen=True, slots=True)
class Figure:
    what: str
    value: float | Estimate
    """A plain number is a count, or a reading that hardly varies."""
    unit: str = ""
    at_most: float | None = None
    at_least: float | None = None
    straddles: float | None = None
    """For a control: what its interval must hold."""

    @property
    def verdict(self) -> str:
        """A target is met or missed only if the whole interval is on one side of it."""
        if (self.at_most, self.at_least, self.straddles) == (None, None, None):
            return ""
        interval = self.value.interval if isinstance(self.value, Estimate) else (self.value, self.value)
        if not interval:
            return UNDECIDED
        low, high = interval
        if self.straddles is not None:
            return MET if low <= self.straddles <= high else MISSED
        least = -math.inf if self.at_least is None else self.at_least
        most = math.inf if self.at_most is None else self.at_most
        return MISSED if low > most or high < least else MET if least <= low and high <= most else UNDECIDED

    def row(self) -> str:
        unit = self.unit if self.unit in ("", "x", "%") else f" {self.unit}"
        value, interval = self.value if isinstance(self.value, Estimate) else (self.value, None)
        measured = self._digits(value) + unit
        if interval:
            measured += f" ({self._digits(interval[0])} to {self._digits(interval[1])})"
        bounds = {"at most": self.at_most, "at least": self.at_least, "straddles": self.straddles}
        target = ", ".join(f"{words} {bound:,g}{unit}" for words, bound in bounds.items() if bound is not None)
        return _row(self.what, measured, target, self.verdict)

    def _digits(self, value: float) -> str:
        if isinstance(value, int) or abs(value) >= 100:
            return f"{value:,.0f}"
        return f"{value:.{1 if abs(value) >= 10 else 3 if self.unit in ('x', 's') and value < 2 else 2}f}"


def mean(what: str, values: Sequence[float], unit: str, at_most: float | None = None) -> Figure:
    return Figure(what, intervals.mean(values), unit, at_most=at_most)


def slowdowns(
    what: str,
    timings: Mapping[str, Sequence[Timing]],
    targets: Mapping[str, float],
    guests_every: int = 1,
    unit: str = "s",
    sees: float | None = None,
) -> Iterator[Figure]:
    """From a race. Each run is compared with the untraced ones of its round, and a guest's come one in so many."""
    plain = list(zip(timings[UNTRACED], timings[CONTROL], strict=True))
    yield mean(f"{what}: untraced, {2 * len(plain)} runs", [run.seconds for pair in plain for run in pair], unit)
    paired = {CONTROL: [relative(again, [first]) for first, again in plain]}
    for name in [name for name in timings if name not in (UNTRACED, CONTROL)]:
        rounds = plain if len(timings[name]) == len(plain) else plain[::guests_every]
        paired[name] = list(map(relative, timings[name], rounds))
    yield from ratios(what, paired, targets, sees)


def sight(paired: Mapping[str, Sequence[Timing]], targets: Collection[str]) -> float:
    """The least slowdown that the control could show, in percent: half of its 95% interval."""
    value, interval = Ratios(paired, (CONTROL, *targets)).of(CONTROL)
    return 100 * (interval[1] / value - 1) if interval else math.inf


def ratios(
    what: str, paired: Mapping[str, Sequence[Timing]], targets: Mapping[str, float], sees: float | None = None
) -> Iterator[Figure]:
    """The control, and each contestant. Those with a target are also given without the gauge. `sees` bounds `sight`."""
    gauged = Ratios(paired, (CONTROL, *targets))
    raw = Ratios({name: [Timing(run.seconds) for run in runs] for name, runs in paired.items()}, (CONTROL, *targets))
    yield Figure(f"{what}: control", gauged.of(CONTROL, CONTROL_CONFIDENCE), "x", straddles=1)
    yield Figure("the least slowdown that it could show", sight(paired, targets), "%", at_most=sees)
    for name in [name for name in paired if name != CONTROL]:
        yield Figure(f"{what}: {name}", gauged.of(name), "x", at_most=targets.get(name))
        if name in targets and any(run.speed != 1 for run in paired[name]):
            yield Figure("the same, without the gauge", raw.of(name), "x")


def delays(what: str, seconds: Mapping[str, Sequence[float]], targets: Mapping[str, float]) -> Iterator[Figure]:
    """The control, and what each contestant adds to all untraced runs."""
    plain = [*seconds[UNTRACED], *seconds[CONTROL]]
    control = intervals.difference(seconds[CONTROL], seconds[UNTRACED], CONTROL_CONFIDENCE)
    yield mean(f"{what}: untraced, {len(plain)} runs", plain, "s")
    yield Figure(f"{what}: control", control, "s", straddles=0)
    for name in [name for name in seconds if name not in (UNTRACED, CONTROL)]:
        yield Figure(f"{what}: {name} adds", intervals.difference(seconds[name], plain), "s", at_most=targets.get(name))


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.ljust(width) for cell, width in zip(cells, _WIDTHS, strict=True)) + " |"


HEADER = _row("", "Measured", "Target", "") + "\n" + _row(*("-" * width for width in _WIDTHS))
