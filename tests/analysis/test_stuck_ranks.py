import pytest

from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.profile.merge import merge
from tests.profile.made_up import at, call, process, profile, row

BARRIER = call("MPI_Barrier", 60, "collective", site=at(40, "main.c"))


def receive(peer, tag=7, **fields):
    return call("MPI_Recv", 61, peer=peer, tag=tag, site=at(17, "halo.c"), **fields)


def findings(*calls, **fields):
    """Rank N is in `calls[N]`: one call, several, or none."""
    ranks = [
        process(rank, *(mine if isinstance(mine, list) else [mine]), seconds=100) for rank, mine in enumerate(calls)
    ]
    return {finding.kind: finding for finding in with_findings(profile(*ranks, **fields)).findings}


def test_the_odd_ranks_stand_out():
    found = findings(BARRIER, receive(63), *[BARRIER] * 61, [])
    assert list(found) == ["stuck"]
    assert found["stuck"].ranks == tuple(range(63))
    assert found["stuck"].text == (
        "Stuck for 61 s: ranks 0, 2-62: MPI_Barrier (main.c:40); "
        "rank 1: MPI_Recv from rank 63, tag 7 (halo.c:17); rank 63: in no long call."
    )


def test_a_ring_is_one_group_and_one_short_deadlock():
    found = findings(*(receive((rank + 1) % 64) for rank in range(64)))
    assert found["stuck"].text == "Stuck for 61 s: ranks 0-63: MPI_Recv, tag 7 (halo.c:17)."
    assert found["deadlock"].ranks == tuple(range(64))
    assert "so on through 61 more ranks, and rank 63 waits for rank 0" in found["deadlock"].text


def test_a_deadlock_names_only_the_ranks_of_the_cycle():
    deadlock = findings(receive(1), receive(2), receive(1))["deadlock"]
    assert deadlock.ranks == (1, 2)
    assert deadlock.text == (
        "Deadlock: rank 1 waits for rank 2 in MPI_Recv (halo.c:17), "
        "and rank 2 waits for rank 1 in MPI_Recv (halo.c:17)."
    )


def test_a_cycle_may_pass_through_a_collective_or_a_wrong_tag():
    assert findings(BARRIER, receive(0), BARRIER)["deadlock"].ranks == (0, 1)
    assert findings(call("MPI_Ssend", 61, peer=1, tag=8), receive(0))["deadlock"].ranks == (0, 1)


@pytest.mark.parametrize(
    ("calls", "world"),
    [
        pytest.param([receive(1), receive(None)], 2, id="a wildcard"),
        pytest.param([receive(1), receive(2), []], 3, id="a chain to a working rank"),
        pytest.param([call("MPI_Send", 61, peer=1, tag=7), receive(0)], 2, id="a slow transfer"),
        pytest.param([receive(1), receive(0, polling=True)], 2, id="a poll"),
        pytest.param([receive(1), [receive(0), call("MPI_Send", 0.1, thread=2)]], 2, id="another thread sends"),
        pytest.param([BARRIER, receive(0)], 4, id="the collective may wait for unseen ranks"),
    ],
)
def test_without_a_certain_cycle_it_is_only_stuck(calls, world):
    assert list(findings(*calls, world=world)) == ["stuck"]


@pytest.mark.parametrize(
    "contents",
    [
        pytest.param([call("MPI_Recv", 8)], id="not long"),
        pytest.param([call("MPI_Recv", 25), row("MPI_Recv", 60, 3)], id="as long as usual"),
        pytest.param([call("GOMP_parallel", 99, "parallel", "omp", runs_user_code=True)], id="user code"),
        pytest.param([call("cuCtxSynchronize", 30, "sync", "cuda")], id="a long kernel"),
        pytest.param([call("MPI_Finalize", 30, "other")], id="waiting for the end"),
        pytest.param([call("pthread_cond_wait", 99, "wait", "pthread")], id="an idle thread"),
    ],
)
def test_a_healthy_wait_is_not_stuck(contents):
    assert findings(contents) == {}


def test_a_wait_inside_user_code_is_stuck():
    region = call("GOMP_parallel", 99, "parallel", "omp", runs_user_code=True)
    assert "rank 0: MPI_Recv" in findings([region, receive(None, depth=1)])["stuck"].text


def test_a_sampled_polling_hang_says_both():
    stuck = findings(call("MPI_Test", 30, "poll", polling=True, sampled=True))["stuck"]
    assert (stuck.text, stuck.sampled) == (
        "Stuck for 30 s: rank 0: polling MPI_Test (estimated from sampled calls).",
        True,
    )


def test_a_call_from_before_tracing_is_at_least_as_old_as_the_window():
    assert findings(call("MPI_Recv", None))["stuck"].text == "Stuck for at least 100 s: rank 0: MPI_Recv."


def test_a_short_look_needs_a_shorter_wait():
    (stuck,) = with_findings(profile(process(None, call("MPI_Recv", 3.5), seconds=4, ended=True))).findings
    assert stuck.text == "Stuck for 3.5 s, until the end: PID 100: MPI_Recv."


def test_looks_at_many_nodes_make_one_answer():
    barrier = call("MPI_Barrier", 1, "collective")
    first = profile(process(0, barrier, state="hung"), process(1, state="outside", site=at(9)), world=5)
    second = profile(process(2, barrier, state="hung"), process(3, state="dead"), world=5, host="node2")
    assert [finding.text for finding in with_findings(merge([first, second])).findings] == [
        "Stuck for at least 1.0 s: ranks 0, 2: MPI_Barrier; rank 1: outside MPI (solver.c:9); rank 3: dead; "
        "rank 4: not seen (dead, or on another node)."
    ]
    assert with_findings(profile(process(0, barrier, state="slow"), process(1, state="outside"))).findings == ()
