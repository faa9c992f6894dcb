"""Means, differences and ratios with their confidence intervals."""

import math
from collections.abc import Collection, Mapping, Sequence
from statistics import NormalDist, fmean, geometric_mean, variance
from typing import NamedTuple

CONFIDENCE = 0.95


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None = None
    """None if there were too few runs to give one."""


class Timing(NamedTuple):
    seconds: float
    speed: float = 1
    """The machine's, meanwhile, in any unit."""


def student(freedom: float, confidence: float) -> float:
    """The two-sided quantile of Student's t: in closed form up to 2 degrees of freedom, and then by its expansion."""
    if freedom < 2:
        return math.tan(math.pi * confidence / 2)
    if freedom < 3:
        return confidence * math.sqrt(2 / (1 - confidence**2))
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))


def _around(value: float, error: float, freedom: float, confidence: float) -> tuple[float, float]:
    doubt = student(freedom, confidence) * error
    return value - doubt, value + doubt


def mean(values: Sequence[float], confidence: float = CONFIDENCE) -> Estimate:
    value, count = fmean(values), len(values)
    if count < 2:
        return Estimate(value)
    return Estimate(value, _around(value, math.sqrt(variance(values) / count), count - 1, confidence))


def difference(values: Sequence[float], baseline: Sequence[float], confidence: float = CONFIDENCE) -> Estimate:
    """Of the means, by Welch's method: the two may differ in spread."""
    value, sides = fmean(values) - fmean(baseline), (values, baseline)
    if min(map(len, sides)) < 2:
        return Estimate(value)
    squares = [variance(side) / len(side) for side in sides]
    spread = sum(square**2 / (len(side) - 1) for square, side in zip(squares, sides, strict=True))
    return Estimate(
        value, _around(value, math.sqrt(sum(squares)), sum(squares) ** 2 / spread if spread else 1, confidence)
    )


def relative(own: Timing, others: Sequence[Timing]) -> Timing:
    """A time and a speed, over the geometric means of those that were taken next to it."""
    return Timing(*(value / geometric_mean(rest) for value, *rest in zip(own, *others, strict=True)))


class Ratios:
    """Mean ratios of times, at equal speed of the machine: an analysis of covariance, on logarithms.

    Each timing is `relative` to untraced ones. How much a time depends on the speed is fitted within each of the
    `fitted` contestants, so no slowdown can be mistaken for it. What is left over gives the intervals.
    """

    def __init__(self, timings: Mapping[str, Sequence[Timing]], fitted: Collection[str]) -> None:
        self._logs = {name: [(math.log(speed), math.log(s)) for s, speed in runs] for name, runs in timings.items()}
        centred = [point for name in fitted for point in _centred(self._logs[name])]
        self._spread = sum(x * x for x, _ in centred)
        if len(centred) - len(fitted) < 3 or self._spread < 1e-12:  # Too few runs to fit a slope, or no gauge.
            self._spread = math.inf
        self._slope = sum(x * y for x, y in centred) / self._spread

    def of(self, name: str, confidence: float = CONFIDENCE) -> Estimate:
        points = self._logs[name]
        (speed_gap, time_gap), centred = _middle(points), _centred(points)
        value = time_gap - self._slope * speed_gap
        # The slope takes one degree of freedom, of which each contestant gives its part.
        freedom = len(points) - 1 - min(sum(x * x for x, _ in centred) / self._spread, 1)
        if freedom < 1:
            return Estimate(math.exp(value))
        spread = sum((y - self._slope * x) ** 2 for x, y in centred) / freedom
        error = math.sqrt(spread * (1 / len(points) + speed_gap**2 / self._spread))
        low, high = _around(value, error, freedom, confidence)
        return Estimate(math.exp(value), (math.exp(low), math.exp(high)))


def _middle(points: Sequence[tuple[float, float]]) -> tuple[float, float]:
    return fmean(x for x, _ in points), fmean(y for _, y in points)


def _centred(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    middle_x, middle_y = _middle(points)
    return [(x - middle_x, y - middle_y) for x, y in points]
