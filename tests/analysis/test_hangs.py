"""A hang or a long wait, in made-up profiles that say how long each rank has been quiet."""

from dataclasses import replace

import pytest

from ebpf_trace.analysis import stack_tree
from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.profile.communicators import Communicator, runs_of
from ebpf_trace.profile.model import Request, ThreadStack
from tests.profile.made_up import at, call, ns, process, profile, row

BARRIER = call("MPI_Barrier", 60, "collective")
ANYTHING = call("MPI_Recv", 90, wildcard=True, thread=2)


def receive(peer, seconds=60, **fields):
    return call("MPI_Recv", seconds, peer=peer, **fields)


def rank(number, *contents, quiet=60, seconds=100, **fields):
    return process(number, *contents, seconds=seconds, quiet_ns=ns(quiet), pid=1, **fields)


def findings(*processes, **fields):
    found = with_findings(profile(*processes, **fields)).findings
    return {each.kind: each for each in found if each.kind in ("stuck", "deadlock", "mismatch", "long_wait")}


def test_a_chain_that_ends_at_a_working_rank_is_a_long_wait():
    [found] = findings(rank(0, receive(1)), rank(1, receive(2)), rank(2, quiet=0)).values()
    assert (found.kind, found.ranks) == ("long_wait", (0, 1))
    assert found.text == (
        "Long wait of 60 s: rank 0: MPI_Recv from rank 1; rank 1: MPI_Recv from rank 2. "
        "Meanwhile rank 2 makes progress."
    )


def test_a_rank_that_has_only_just_gone_quiet_is_not_said_to_make_progress():
    text = findings(rank(0, receive(1)), rank(1, quiet=5))["long_wait"].text
    assert text.endswith("Meanwhile rank 1 last made progress 5.0 s ago.")


def test_a_service_thread_waits_beside_its_own_process():
    [found] = findings(rank(0, ANYTHING, quiet=0), rank(1, ANYTHING, quiet=0)).values()
    assert found.text.endswith("ranks 0-1: MPI_Recv from any rank. Meanwhile other threads of ranks 0-1 make progress.")


def test_a_service_thread_does_not_speak_for_a_hung_rank():
    found = findings(rank(0, ANYTHING, BARRIER), rank(1, ANYTHING, receive(0)))
    assert found["stuck"].text == "Stuck for 60 s: rank 0: MPI_Barrier; rank 1: MPI_Recv from rank 0."


def test_a_thread_at_a_barrier_may_be_running_tasks():
    barrier = call("GOMP_barrier", 60, "barrier", "omp")
    assert findings(rank(None, barrier, quiet=0)) == {}
    assert list(findings(rank(None, barrier))) == ["stuck"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"quiet_state": "outside", "site": at(9)}, "outside MPI (solver.c:9)"),
        ({"quiet_state": "stopped"}, "stopped"),
        ({"ended": True, "quiet": 0, "seconds": 40}, "ended"),
    ],
)
@pytest.mark.parametrize("world", [2, 8], ids=["all in view", "other nodes too"])
def test_waiting_for_a_rank_that_cannot_come_is_stuck(fields, words, world):
    found = findings(rank(0, BARRIER), rank(1, **fields), world=world)
    assert "long_wait" not in found and f"rank 0: MPI_Barrier; rank 1: {words}" in found["stuck"].text


def test_a_job_that_is_killed_while_one_rank_works_was_not_stuck():
    ranks = rank(0, BARRIER, ended=True), rank(1, quiet=0, seconds=99.5, ended=True)
    assert list(findings(*ranks)) == ["long_wait"]


def test_only_the_members_of_its_communicator_can_release_a_rank():
    pair = call("MPI_Barrier", 60, "collective", communicator=Communicator(3, runs_of((0, 1)), 2))
    found = findings(rank(0, pair), rank(1, quiet_state="outside"), rank(2, quiet=0), rank(3, receive(2)))
    assert (list(found), found["stuck"].ranks) == (["stuck"], (0,))


def test_a_deadlock_is_stuck_beside_ranks_that_work():
    found = findings(rank(0, receive(1)), rank(1, receive(0)), rank(2, quiet=0))
    assert (found["deadlock"].ranks, found["stuck"].ranks) == ((0, 1), (0, 1))


def test_a_lock_is_not_excused_by_other_ranks():
    found = findings(rank(0, call("omp_set_lock", 60, "lock", "omp")), rank(1, quiet=0))
    assert found["stuck"].ranks == (0,)


def test_a_wait_that_is_usual_for_its_function_excuses_a_spare_rank():
    usual = rank(1, row("MPI_Recv", 80, 2), receive(2, 30), quiet=30)
    assert list(findings(rank(0, receive(1)), usual, rank(2, quiet=30))) == ["long_wait"]


def test_a_rank_in_finalize_helps_nobody():
    assert "stuck" in findings(rank(0, receive(1)), rank(1, call("MPI_Finalize", 20, "other"), quiet=20))


def test_ranks_out_of_view_may_be_working_unless_one_has_died():
    [found] = findings(rank(0, BARRIER), rank(1, BARRIER), world=4).values()
    assert found.text == (
        "Long wait of 60 s: ranks 0-1: MPI_Barrier. Whether this is a hang depends on ranks 2-3, not seen here."
    )
    assert list(findings(rank(0, BARRIER, lost_ranks=1), rank(1, BARRIER, lost_ranks=1), world=3)) == ["stuck"]


def test_the_age_of_a_call_that_a_look_found_is_a_lower_bound():
    assert findings(rank(0, receive(None, looked=True)))["stuck"].text.startswith("Stuck for at least 60 s")


def outside(number, waits_for, quiet=30, **fields):
    return rank(number, quiet=quiet, quiet_state="outside", site=at(9 + (number or 0)), waits_for=waits_for, **fields)


@pytest.mark.parametrize(
    ("processes", "is_stuck"),
    [
        ([outside(0, "lock"), outside(1, "sleep")], True),
        ([outside(0, "socket", 90), outside(1, "pipe", 90)], True),
        ([outside(0, "socket"), outside(1, "pipe")], False),
        ([outside(0, "sleep", 90), outside(1, "sleep", 90)], False),
        ([outside(0, "lock"), outside(1, "events")], False),
        ([outside(0, "lock"), rank(1, quiet=0)], False),
        ([outside(0, "itself"), rank(1, quiet=0)], True),
        ([outside(0, "lock", world_size=3), outside(1, "lock", world_size=3)], False),
        ([outside(0, "pipe", 90), replace(outside(0, "pipe", 90), rank=1)], False),
        ([outside(None, "lock", 90)], False),
        ([outside(None, "itself")], True),
        ([outside(None, "itself", helper_of=7)], False),
        ([outside(None, "team", 5)], False),
    ],
)
def test_the_tracers_rule_for_waits_in_no_known_call(processes, is_stuck):
    assert list(findings(*processes)) == ["stuck"] * is_stuck


@pytest.mark.parametrize(("waits_for", "words"), [("input", "input"), ("events", "a connection or an event")])
def test_waiting_for_an_idle_rank_is_a_long_wait(waits_for, words):
    [found] = findings(rank(0, BARRIER), outside(1, waits_for)).values()
    assert found.kind == "long_wait" and found.text.endswith(f"Meanwhile rank 1 is waiting for {words}.")


def test_ranks_that_wait_for_different_asynchronous_collectives():
    def awaiting(name):
        return call("Work.wait", 60, "wait", "torch", requests=(Request(name),), site=at(len(name)))

    ranks = [rank(0, awaiting("barrier")), rank(1, awaiting("broadcast")), rank(2, awaiting("barrier"))]
    found = findings(*ranks)["mismatch"]
    assert found.text == "Mismatch: rank 1 is in broadcast (solver.c:9), while ranks 0, 2 are in barrier (solver.c:7)."
    assert "mismatch" not in findings(*ranks, rank(3, quiet=0))
    assert "mismatch" not in findings(*ranks, world=4)


def test_the_tree_of_many_ranks_is_short_and_ends_with_the_odd_ones():
    def stack(number):
        line = 100 + number if number % 200 == 7 else 2
        frames = [replace(at(1), function="main"), *[replace(at(line), function="descend")] * (1 + number % 5)]
        return (ThreadStack("main", tuple(frames)),)

    tree = stack_tree.lines([rank(number, thread_stacks=stack(number)) for number in range(4096)])
    assert tree[:2] == ["Stacks of ranks 0-4095:", "  main (solver.c:1)"] and len(tree) == 10
    assert tree[2].startswith("  ├─ descend (solver.c:2)  [ranks 0-6, 8-206, ")
    assert tree[3].startswith("  ├─ 15 other places  [ranks 7, 207, ")
    assert tree[-1] == "  └─ descend (solver.c:4107)  [rank 4007]"
