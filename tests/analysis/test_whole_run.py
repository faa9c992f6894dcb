"""`diff` of two whole runs, on made-up profiles."""

from dataclasses import replace

import pytest

from ebpf_trace.analysis.compare import compare, run_of
from ebpf_trace.profile.histogram import LATENCY
from ebpf_trace.views.diff import to_text
from tests.made_up_jobs import own, with_stacks
from tests.profile.made_up import START, call, ns, process, profile, row

STEPS = 100


def rank(number, total, transfer=0.1, init=0.5, stacks=True, **work):
    """A rank that works in these functions, and spends the rest of `total` seconds in MPI_Allreduce."""
    in_mpi = total - sum(work.values())
    fastest_ns = ns(transfer) // STEPS
    latency = LATENCY.of([fastest_ns, max(2 * ns(in_mpi) // STEPS - fastest_ns, 0)] * (STEPS // 2))
    reduce = replace(row("MPI_Allreduce", in_mpi, STEPS, min_ns=fastest_ns), latency=latency)
    rows = row("MPI_Init", init, 1, "other"), reduce
    made = process(number, *rows, seconds=total + init, ended=True)
    times = [((own(name, 7),), "user", seconds) for name, seconds in work.items()]
    return with_stacks(made, *times, ((), "waiting", in_mpi)) if stacks else made


def even(total, **fields):
    return profile(*(rank(number, total, **fields) for number in range(4)))


def compared(before, after):
    return compare(run_of(before), run_of(after))


def headline(before, after):
    return to_text(compared(before, after)).splitlines()[0]


BASE = even(10, solve=8, halo=1.9)


@pytest.mark.parametrize(
    ("after", "words"),
    [
        pytest.param(
            even(30, solve=28, halo=1.9),
            "30.0 s against 10.0 s, 3.0 times as long. solve (solver.c:7) accounts for it: ~8.00 s to ~28.0 s.",
            id="the program's function",
        ),
        pytest.param(
            even(14, transfer=4.1, solve=8, halo=1.9),
            "40% more time. MPI_Allreduce accounts for it: ~100 ms to ~4.10 s.",
            id="the library's function",
        ),
        pytest.param(
            profile(*(rank(number, 14, solve=8, halo=5.9 if number == 2 else 1.9) for number in range(4))),
            "halo (solver.c:7) accounts for it: ~1.90 s to ~5.90 s in rank 2.",
            id="one rank, for which the others wait",
        ),
        pytest.param(
            even(18, solve=8, halo=3.9),
            "halo (solver.c:7) accounts for 25% of it: ~1.90 s to ~3.90 s. As ranks wait for one another, ~6.00 s more",
            id="ranks that take turns",
        ),
        pytest.param(
            even(18, solve=12, halo=5.9), "halo (solver.c:7) and solve (solver.c:7) account for it", id="two functions"
        ),
        pytest.param(even(15, solve=8, halo=1.9), "No function's own work accounts for it", id="only waiting"),
        pytest.param(even(10, init=6, solve=8, halo=1.9), "MPI_Init accounts for it", id="a much slower start"),
        pytest.param(even(20, stacks=False, solve=19.9), "The program's own code accounts for it", id="no samples"),
        pytest.param(
            profile(*(rank(number, 20, solve=18, halo=1.9) for number in range(2))), "solve (", id="fewer ranks"
        ),
    ],
)
def test_a_slower_run_fails_and_its_cause_is_named(after, words):
    assert headline(BASE, after).startswith("The later run is slower") and words in headline(BASE, after)
    assert [change.name for change in compared(BASE, after).regressions(0.1)] == ["all"]
    assert headline(after, BASE).startswith("The later run is faster")
    assert not compared(after, BASE).regressions(0)
    causes = (compared(*runs).explanation.causes for runs in ((BASE, after), (after, BASE)))
    assert [part.item for part in next(causes)] == [part.item for part in next(causes)]


@pytest.mark.parametrize(
    "after",
    [
        pytest.param(BASE, id="the same"),
        pytest.param(even(10, init=1.9, solve=8, halo=1.9), id="the usual jitter of Init"),
        pytest.param(profile(rank(0, 10, solve=8, halo=1.9), rank(1, 10, solve=1)), id="more waiting in equal time"),
    ],
)
def test_an_equally_fast_run_passes(after):
    assert headline(BASE, after) == "The two runs are equally fast: 10.0 s against 10.0 s."
    assert not compared(BASE, after).regressions(0.01)


def test_a_rank_with_slack_is_not_blamed_though_it_grew_most():
    before = profile(rank(0, 10, solve=9.9), rank(1, 10, halo=1))
    after = profile(rank(0, 12, solve=11.9), rank(1, 12, halo=6))
    assert "solve (solver.c:7) accounts for it" in headline(before, after)


def test_a_rank_that_waits_in_every_call_does_not_blame_the_library():
    after = profile(rank(0, 20, transfer=10.1, solve=8, halo=1.9), rank(1, 20, solve=8, halo=11.9))
    assert "halo (solver.c:7) accounts for it: ~1.90 s to ~11.9 s in rank 1." in headline(BASE, after)


def test_a_rank_that_works_on_while_the_others_wait_in_finalize_is_the_cause():
    def ending(made, seconds):
        rows = (*made.functions, row("MPI_Finalize", seconds, 1, "other"))
        return replace(made, functions=rows, observed_ns=made.observed_ns + ns(seconds))

    after = profile(ending(rank(0, 15, solve=8, halo=1.9, dump=5), 0.1), *(ending(r, 5.1) for r in BASE.processes[1:]))
    assert "dump (solver.c:7) accounts for it: 0 s to ~5.00 s in rank 0." in headline(BASE, after)


def test_a_service_threads_idle_wait_is_no_cause():
    def listening(made, in_mpi):
        rows = (*made.functions, row("MPI_Recv", 20, 1, "point-to-point"))
        return replace(made, functions=rows, active_ns=ns(20), communicating_ns=ns(in_mpi))

    after = profile(listening(rank(0, 20, solve=8, halo=1.9), 10.1), listening(rank(1, 20, solve=18, halo=1.9), 0.1))
    assert "solve (solver.c:7) accounts for it: ~8.00 s to ~18.0 s in rank 1." in headline(BASE, after)


def test_twice_the_steps_are_slower_and_said_to_be_more_work():
    def steps(number):
        rows = row("MPI_Init", 1, 1), row("MPI_Send", 1, number), row("MPI_Recv", 1, number)
        return profile(process(0, *rows, seconds=1 + number / 10, ended=True))

    assert compared(steps(100), steps(200)).regressions(0.1)
    assert "did 2.00 times as much work" in to_text(compared(steps(100), steps(200)))


def test_programs_that_run_in_turn_add_up_and_those_side_by_side_do_not():
    def script(*starts):
        work = row("GOMP_parallel", 5, category="parallel", lib="omp")
        each = (process(None, work, pid=9 + n, start_time=START + at, ended=True) for n, at in enumerate(starts))
        return profile(*each)

    assert "20.0 s against 10.0 s" in headline(script(0, 0), script(0, 10))


def test_a_run_that_was_killed_is_said_to_be():
    killed = profile(*(replace(each, in_flight=(call("MPI_Recv", 1),)) for each in BASE.processes))
    assert "The later run may have been cut short" in to_text(compared(BASE, killed))


def test_a_window_is_no_whole_run():
    running = profile(*(replace(each, ended=False) for each in BASE.processes))
    attached = profile(*(replace(each, functions=each.functions[1:]) for each in BASE.processes))
    assert "not as whole runs: the later profile ends while the job is running" in to_text(compared(BASE, running))
    assert "not as whole runs: each profile begins while the job is running" in to_text(compared(attached, attached))
    assert compared(BASE, replace(attached, launched=True)).explanation
