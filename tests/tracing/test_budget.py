"""What the budget takes off, what it leaves exact, and what it says. The slowdown itself is in the benchmark."""

import random

import pytest

from ebpf_trace.tracing.budget.policy import BURST_NS, CHEAP_BURST_NS, Budget, Debt
from tests.harness import attached, mpirun, trace, until
from tests.tracing.scrapes import LISTEN, calls, scrape, total

HOT = "omp_get_thread_num"


def is_sampled(tracing):
    return total(scrape(tracing), "ebpf_trace_inexact", function=HOT, reason="sampled")


@pytest.mark.slow_variants
@pytest.mark.kernel
def test_a_hot_function_is_sampled_and_the_others_stay_exact(job, links):
    with attached("-p", job.pid, "--func", f"{HOT},GOMP_critical_start", *links, *LISTEN) as tracing:
        job.do("spin")
        until(lambda: is_sampled(tracing))
        counts = [calls(scrape(tracing), HOT)]
        while len(set(counts)) < 3:  # It grows only in sampling windows.
            counts.append(calls(scrape(tracing), HOT))
        turns = job.do("calm")
        run = tracing.stop()
    assert counts == sorted(counts)
    rows = run.rows(pid=job.pid)
    hot, calm = rows[HOT], rows["GOMP_critical_start"]
    assert (hot["exact"], hot["sampled"]) == (False, True)
    assert hot["calls"] <= hot["least_calls"] < turns and hot["calls"] < turns / 2
    assert hot["estimated_calls"] is None  # The probes take nearly all of such a loop's time, which hides its pace.
    assert (calm["calls"], calm["exact"], calm["estimated_calls"]) == (-(-turns // 5_000_000), True, None)
    assert run.process(pid=job.pid)["overhead"] > 0
    assert "sampled" in run.stdout


@pytest.mark.kernel
def test_a_function_that_calms_down_is_counted_in_full_again(job):
    with attached("-p", job.pid, *LISTEN) as tracing:
        job.do("spin")
        until(lambda: is_sampled(tracing))
        job.do("calm")

        def counts_every_call():
            before = calls(scrape(tracing), HOT)
            for _ in range(3):
                job.do("ask", 1)
                after = calls(scrape(tracing), HOT)
            return after == before + 3

        until(counts_every_call)
        assert not tracing.stop().rows(pid=job.pid)[HOT]["exact"]


@pytest.mark.kernel
def test_a_short_burst_stays_exact(job):
    with attached("-p", job.pid) as tracing:
        job.do("ask", 3000)
        row = tracing.stop().rows(pid=job.pid)[HOT]
    assert (row["calls"], row["exact"], row["sampled"]) == (3000, True, False)


@pytest.mark.kernel
def test_a_second_tracer_says_that_it_cannot_keep_the_budget(job):
    with attached("-p", job.pid) as first, attached("-p", job.pid, ready="Another ebpf-trace") as second:
        job.do("barriers", 5)
        runs = second.stop(), first.stop()
    assert [run.calls() for run in runs] == [{"GOMP_barrier": 5}] * 2
    assert ["cannot keep" in run.notes for run in runs] == [True, False]


def test_the_cheapest_information_goes_first():
    budget = Budget(0.02)
    assert budget.shed({1: 0.008, 2: 0.008}, worth={1: 2, 2: 0}) == {2}
    assert budget.shed({1: 0.5, 2: 0.001}, worth={1: 2, 2: 0}) == {1}
    assert budget.shed({1: 0.005, 2: 0.005}, worth={1: 2, 2: 0}) == set()


SEND, CLOCK, POLL, RARE = range(4)
SOME_NS = 2 * CHEAP_BURST_NS


@pytest.mark.parametrize(
    ("debt", "loads", "dropped"),
    [
        (Debt(SOME_NS, CHEAP_BURST_NS), {SEND: 0.03, CLOCK: 0.02, POLL: 0.5}, set()),
        (Debt(SOME_NS, SOME_NS), {SEND: 0.03, CLOCK: 0.02, RARE: 0.001}, {CLOCK}),
        (Debt(0, SOME_NS), {SEND: 0.001, CLOCK: 0.9}, set()),
        (Debt(0, SOME_NS), {POLL: 0.4, CLOCK: 0.4}, {POLL}),
        (Debt(0, SOME_NS), {POLL: 0.04}, set()),
        (Debt(SOME_NS, BURST_NS), {SEND: 0.2, CLOCK: 0.7}, {CLOCK}),
        (Debt(BURST_NS + 1, 0), {SEND: 0.2, CLOCK: 0.7}, {SEND, CLOCK}),
    ],
)
def test_the_allowance_goes_to_the_calls_that_are_worth_most(debt, loads, dropped):
    worth = {function: 2 * (function == SEND) for function in loads}
    assert Budget(0.02).shed_for(debt, loads, worth, polls={POLL}) == dropped


@pytest.mark.kernel
@pytest.mark.parametrize("cheap", ["MPI_Wtime", "MPI_Iprobe"])
def test_clocks_and_polls_leave_the_allowance_to_the_messages(build, cheap):
    steps = 3000
    program = build("chatty.c", compiler="mpicc.openmpi")
    rows = trace(*mpirun("openmpi", program, str(steps), cheap, ranks=1), options=()).rows(rank=0)
    assert rows[cheap]["sampled"]
    for name in ("MPI_Irecv", "MPI_Send", "MPI_Wait"):
        assert (rows[name]["calls"], rows[name]["exact"]) == (steps, True)


@pytest.mark.parametrize(
    ("loads", "kept"),
    [({0: 0.05, 1: 0.013}, {1}), ({0: 0.05, 1: 0.04}, set()), ({1: 0.013}, set()), ({0: 0.002, 1: 0.013}, set())],
)
def test_a_call_between_ranks_is_not_judged_by_the_few_hits_that_a_hotter_function_leaves(loads, kept):
    assert Budget(0.02).reprieved(loads.keys(), loads, dear={1}) == kept


@pytest.mark.parametrize(("tracer_load", "left"), [(0, 0.016), (0.002, 0.016), (0.007, 0.011), (0.2, 0.008)])
def test_the_probes_leave_room_for_the_tracer(tracer_load, left):
    budget = Budget(0.02, tracer_load)
    assert budget.steady + budget.sampling == pytest.approx(left)


def test_what_stays_fits_the_budget():
    chance = random.Random(4)
    for _ in range(500):
        budget = Budget(chance.choice([0.005, 0.02, 0.1]))
        loads = {function: 10 ** chance.uniform(-5, 0) for function in range(chance.randint(1, 30))}
        dropped = budget.shed(loads, {function: chance.randint(0, 2) for function in loads})
        assert sum(load for function, load in loads.items() if function not in dropped) <= budget.steady + 1e-12
