"""The benchmarks' intervals, on made-up runs whose true ratio is known."""

import math
import random

import pytest

from benchmarks.figures import MET, MISSED, UNDECIDED, Figure, slowdowns
from benchmarks.intervals import Estimate, Timing, difference, student
from benchmarks.rounds import CONTROL, OURS, UNTRACED

TRIALS = 1000


@pytest.mark.parametrize(
    ("freedom", "confidence", "tabled"),
    [(1, 0.95, 12.706), (2, 0.99, 9.925), (3, 0.95, 3.182), (5, 0.99, 4.032), (30, 0.95, 2.042)],
)
def test_students_t(freedom, confidence, tabled):
    assert student(freedom, confidence) == pytest.approx(tabled, rel=0.002)


def made_up(chance, slowdown, drifts):
    """The machine's speed varies by 15%. What the gauge does not see varies by 1%, and from round to round as well."""
    speeds = [chance.lognormvariate(0, 0.15) for _ in drifts]
    return [
        Timing(slowdown * drift * speed**-0.8 * chance.lognormvariate(0, 0.01), speed)
        for speed, drift in zip(speeds, drifts, strict=True)
    ]


@pytest.mark.parametrize("runs", [5, 12])
def test_a_ratio_is_in_its_interval_95_times_in_100_and_neither_speed_nor_drift_widens_it(runs):
    chance, held, width = random.Random(runs), 0, 0
    for _ in range(TRIALS):
        drifts = [chance.lognormvariate(0, 0.1) for _ in range(runs)]
        timings = {name: made_up(chance, by, drifts) for name, by in ((UNTRACED, 1), (CONTROL, 1), (OURS, 1.02))}
        [figure] = [each for each in slowdowns("", timings, {OURS: 1.05}) if each.at_most]
        low, high = figure.value.interval
        held += low <= 1.02 <= high
        width += (high - low) / TRIALS
    assert 0.935 <= held / TRIALS <= 0.98
    assert width < 0.09 / math.sqrt(runs)


def test_a_guest_is_compared_with_the_rounds_that_it_took_part_in():
    plain = [Timing(seconds) for seconds in (1, 2, 3, 4, 5)]
    timings = {UNTRACED: plain, CONTROL: plain, "guest": [Timing(1.1), Timing(3.3), Timing(5.5)]}
    *_, figure = slowdowns("", timings, {}, guests_every=2)
    assert figure.value.interval == pytest.approx((1.1, 1.1))


def test_a_difference_is_in_its_interval_when_the_spreads_differ():
    chance, held = random.Random(1), 0
    for _ in range(TRIALS):
        low, high = difference(
            [chance.gauss(5, 1) for _ in range(8)], [chance.gauss(2, 0.1) for _ in range(16)]
        ).interval
        held += low <= 3 <= high
    assert 0.935 <= held / TRIALS <= 0.97


@pytest.mark.parametrize(
    ("interval", "verdict"),
    [((1.0, 1.02), MET), ((0.99, 1.03), UNDECIDED), (None, UNDECIDED), ((1.021, 1.03), MISSED)],
)
def test_only_a_whole_interval_decides_a_target(interval, verdict):
    assert Figure("", Estimate(1.01, interval), at_most=1.02).verdict == verdict


def test_a_control_must_straddle():
    verdicts = [Figure("", Estimate(1.01, (low, 1.03)), straddles=1).verdict for low in (0.99, 1.001)]
    assert verdicts == [MET, MISSED]
