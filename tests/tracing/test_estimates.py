"""A sampled function's estimate is within 20%, or else there is none. Its bounds hold the truth either way."""

import random

import pytest

from ebpf_trace.tracing.budget.estimates import Figure, Sample, Tally
from ebpf_trace.tracing.budget.job_budget import History
from ebpf_trace.tracing.budget.policy import WINDOW_NS, Gaps, most_slowdown
from tests.harness import mpirun, trace

COST_NS = 1500
PAUSE_NS = 250_000_000


def simulate(chance, windows, period_ns, inside=0.5, duty=1.0, dearer=1.0, queued=0.0, spins=False):
    """A model of one thread's loop under sampling. Returns the sample, and the true calls and time between windows.

    The loop runs for the share `duty` of the time, and a probe costs `dearer` times its price. The thread waits for a
    CPU for the share `queued` of the time, but misses three times that share of the windows.
    """
    history = History().taken_off(
        0, 1 / (period_ns + COST_NS * dearer) * most_slowdown(COST_NS / (period_ns + COST_NS))
    )
    counts, times = [], []
    for window in range(1, windows + 1):
        active = chance.random() < duty and chance.random() >= 3 * queued
        calls = active * WINDOW_NS / (period_ns + COST_NS * dearer)
        counts.append(calls)
        times.append(active * WINDOW_NS if spins else calls * (period_ns * inside + COST_NS * dearer / 2))
        cost_ns, slowdown = calls * COST_NS, most_slowdown(calls * COST_NS / WINDOW_NS)
        seen = Gaps(
            windows=1,
            queued_ns=queued * PAUSE_NS,
            spoiled_windows=min(queued * PAUSE_NS / WINDOW_NS, 1),
            cost_ns=cost_ns,
            slowed_cost_ns=cost_ns * slowdown,
            slowed_cost_without_polls_ns=cost_ns * (1 if spins else slowdown),
        )
        history = history.with_window(window * PAUSE_NS, seen)
    gaps = history.gaps(windows * PAUSE_NS + PAUSE_NS // 2)
    tallies = (Tally(sum(values), sum(value**2 for value in values)) for values in (counts, times))
    sample = Sample(gaps, *tallies, sum(map(bool, counts)), untimed_calls=0, cost_ns=COST_NS, threads=1)
    running_ns = gaps.unprobed_ns * duty
    return sample, running_ns * (1 - queued) / period_ns, running_ns * (1 if spins else inside)


def test_estimates_are_within_a_fifth_whatever_the_loop():
    chance = random.Random(12)
    errors, outside, ranges = [], 0, 0
    for _ in range(1000):
        spins = chance.random() < 0.2
        sample, calls, time_ns = simulate(
            chance,
            windows=chance.choice([0, 1, 3, 10, 20, 50, 200]),
            period_ns=10 ** chance.uniform(1, 5.2),
            inside=chance.uniform(0.01, 1),
            duty=chance.choice([1, 1, 0.9, 0.5, 0.1]),
            dearer=chance.uniform(0.6, 1.4),
            queued=chance.choice([0, 0, 0.02, 0.3]),
            spins=spins,
        )
        time = sample.unseen_ns(blocks=not spins, spins=spins)
        assert 0 <= time.least <= time.most <= sample.gaps.unprobed_ns
        for figure, truth in ((sample.unseen_calls(), calls), (time, time_ns)):
            if figure:
                ranges += 1
                outside += figure.least > truth * 1.001
                errors += [] if figure.estimate is None else [abs(figure.estimate / truth - 1)]
    assert len(errors) > 100
    assert sum(error > 0.2 for error in errors) <= len(errors) / 100
    assert outside <= ranges / 100


@pytest.mark.parametrize("period_ns", [15_000, 50_000, 120_000])
def test_a_long_steady_loop_gets_both_estimates(period_ns):
    sample, calls, time_ns = simulate(random.Random(1), 60, period_ns, inside=0.9)
    assert sample.unseen_calls().estimate == pytest.approx(calls, rel=0.05)
    assert sample.unseen_ns(blocks=True, spins=False).estimate == pytest.approx(time_ns, rel=0.05)


def test_a_polling_loop_gets_its_time_and_no_count():
    sample, _, time_ns = simulate(random.Random(1), 25, 30, spins=True)
    assert sample.unseen_ns(blocks=False, spins=True).estimate == pytest.approx(time_ns, rel=0.05)
    assert sample.unseen_calls().estimate is None


@pytest.mark.parametrize(
    "case", [{"windows": 5}, {"duty": 0.5}, {"queued": 0.25}, {"period_ns": 1000}], ids=lambda case: next(iter(case))
)
def test_samples_that_cannot_support_a_count_give_only_a_lower_bound(case):
    sample, calls, _ = simulate(random.Random(1), **{"windows": 40, "period_ns": 50_000} | case)
    figure = sample.unseen_calls()
    assert figure.estimate is None and 0 < figure.least < calls


def test_a_burst_that_ended_before_the_first_window_spoils_the_count():
    sample, _, _ = simulate(random.Random(1), 60, 50_000)
    assert sample.unseen_calls().estimate is not None
    assert sample._replace(gaps=sample.gaps._replace(burst_calls=10**7)).unseen_calls().estimate is None


def test_empty_windows_may_have_been_inside_a_long_call():
    sample, _, _ = simulate(random.Random(1), 1000, 50_000, inside=0.9, duty=0.5)
    assert sample.unseen_ns(blocks=False, spins=False).estimate is not None
    assert sample.unseen_ns(blocks=True, spins=False).estimate is None


def test_probes_that_are_known_to_be_outside_a_call_do_not_hide_its_time():
    sample, _, time_ns = simulate(random.Random(1), 200, 100_000, inside=0.1)
    # Other functions' probes take a twentieth of each window.
    crowded = sample._replace(gaps=sample.gaps._replace(slowed_cost_ns=sample.gaps.cost_ns * most_slowdown(0.065)))
    assert crowded.unseen_ns(blocks=True, spins=False).estimate is None
    known = crowded._replace(outside_ns=0.05 * 200 * WINDOW_NS)
    assert known.unseen_ns(blocks=True, spins=False).estimate == pytest.approx(time_ns, rel=0.2)


def test_an_estimate_is_near_both_ends_of_its_range():
    assert [Figure(100, likely, 140).estimate for likely in (90, 115, 135)] == [112, 115, 120]
    assert Figure(100, 120, 151).estimate is None


@pytest.mark.kernel
@pytest.mark.slow
@pytest.mark.parametrize("probes", ["auto", "never"])
@pytest.mark.parametrize(
    "arguments", ["query 1 150:0 1000:-1", "region 1 200:0 300:-1 200:0"], ids=["one burst", "bursts of regions"]
)
def test_a_bursty_program_gets_no_wrong_estimate(build, arguments, probes):
    program = build("paced_calls.c", "-fopenmp", "-pthread")
    run = trace(program, *arguments.split(), options=("--return-probes", probes))
    calls = int(run.stdout.partition("made ")[2].split()[0])
    (row,) = (row for process in run.processes for row in process["functions"] if row["calls"])
    assert row["calls"] <= calls
    if row["sampled"]:
        assert row["estimated_calls"] in (None, pytest.approx(calls, rel=0.2))
        assert (row["most_ns"] or 0) <= run.process()["observed_ns"] * run.process()["threads"]
    else:
        assert row["calls"] == calls


@pytest.mark.kernel
@pytest.mark.slow
def test_a_rank_that_was_seen_to_make_no_call_is_marked_too(build):
    run = trace(*mpirun("openmpi", build("one_hot_rank.c", compiler="mpicc.openmpi")), options=())
    hot, quiet = (run.rows(rank=rank)["MPI_Comm_size"] for rank in (0, 1))
    assert hot["sampled"] and hot["calls"] > 0
    assert (quiet["calls"], quiet["sampled"], quiet["exact"], quiet["estimated_calls"]) == (0, True, False, None)
