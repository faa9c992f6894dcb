"""Real jobs whose waiting is known by construction: a late rank's step takes three times as long."""

import re

import pytest

from tests.harness import mpirun, trace

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]


def judged(build, mode, ranks=3, mpi="openmpi"):
    run = trace(*mpirun(mpi, build("waiting.c", "-pthread", compiler=f"mpicc.{mpi}"), mode, ranks=ranks), options=())
    assert run.status == 0, run.stderr
    return run, run.profile["efficiency"][0]


@pytest.mark.parametrize(
    ("mode", "function", "mpi"),
    [
        ("naps", "MPI_Test", "openmpi"),
        ("naps", "MPI_Test", "mpich"),
        ("listener", "MPI_Barrier", "openmpi"),
        ("finalize", "MPI_Finalize", "openmpi"),
        ("outside", "MPI_Barrier", "openmpi"),
    ],
)
def test_what_counts_as_waiting(build, mode, function, mpi):
    run, pop = judged(build, mode, mpi=mpi)
    (late,) = run.findings.values()
    assert (late["kind"], late["ranks"], late["cause"]) == ("straggler", [1], "sleep"), late["text"]
    assert f"in {function}" in late["text"] and "sleeps in `work`" in late["text"]
    assert pop["parallel_efficiency"] == pytest.approx(5 / 9, abs=0.08)


@pytest.mark.parametrize("mode", ["stretches", "steps"])
def test_ranks_that_take_turns_are_an_imbalance_and_not_transfer(build, mode):
    run, pop = judged(build, mode)
    (turns,) = run.findings.values()
    assert (turns["kind"], turns["ranks"], turns["cause"]) == ("imbalance", [0, 1, 2], "sleep"), turns["text"]
    assert turns["evidence"]["cost"] == pytest.approx(2 / 3, abs=0.15)
    if mode == "stretches":
        assert re.search(r"Rank 0 is late from \d\d:.*, rank 1 from .*, and rank 2 from", turns["text"])
    assert pop["load_balance"] > 0.9 and pop["transfer_efficiency"] > 0.9
    assert pop["serialisation_efficiency"] == pytest.approx(5 / 9, abs=0.08)


@pytest.mark.parametrize(
    ("mode", "ranks", "sentence"),
    [
        (
            "phases",
            2,
            r"(?i)(?=.*rank 0 (is last )?at MPI_Allreduce \(waiting.c)(?=.*rank 1 (is last )?at MPI_Barrier )",
        ),
        ("helper", 3, r"The late one changes from one collective to the next"),
    ],
)
def test_ranks_that_are_each_late_in_their_own_part_of_a_step(build, mode, ranks, sentence):
    run, _ = judged(build, mode, ranks)
    (turns,) = run.findings.values()
    assert (turns["kind"], turns["ranks"], turns["cause"]) == ("imbalance", [0, 1], "sleep"), turns["text"]
    assert re.search(sentence, turns["text"]), turns["text"]
    assert turns["evidence"]["cost"] == pytest.approx(2 / 3, abs=0.2)


@pytest.mark.parametrize(("mode", "phrase"), [("since", "arrives last since"), ("fifth", "last at one call in 5,")])
def test_it_says_since_when_or_how_often(build, mode, phrase):
    run, _ = judged(build, mode)
    late = run.findings["straggler"]
    assert late["ranks"] == [1] and phrase in late["text"], late["text"]
    if mode == "since":
        began_s = run.process(rank=1)["history"]["start_ms"] / 1000
        assert late["evidence"]["since"] - began_s == pytest.approx(0.8, abs=0.4)


@pytest.mark.parametrize(("mode", "ranks"), [("coupled", 4), ("spare", 4), ("farm", 2)])
def test_ranks_with_another_task_are_no_fault(build, mode, ranks):
    run, pop = judged(build, mode, ranks)
    assert run.findings == {}
    assert pop["load_balance"] < 0.75
