"""Deadlocks and mismatches in made-up profiles."""

import random
from dataclasses import replace
from itertools import product

import pytest

from ebpf_trace.analysis.and_or import Needs, knots, never_released
from ebpf_trace.analysis.blocked import Blocked
from ebpf_trace.analysis.calls import describe
from ebpf_trace.analysis.certain_waits import CertainWaits
from ebpf_trace.analysis.deadlock import deadlock
from ebpf_trace.analysis.mismatch import mismatch
from ebpf_trace.analysis.wait_graph import UNSEEN, upstream
from ebpf_trace.profile.communicators import Communicator, runs_of
from ebpf_trace.profile.jobs import jobs_of
from ebpf_trace.profile.model import CommunicatorTime, Process, Request
from tests.profile.made_up import at, call, ns, process, profile, row


def communicator(ranks, name=None, context=3, **fields):
    return Communicator(context, runs_of(ranks), len(set(ranks)), name, **fields)


def world(size=4):
    return communicator(range(size), "MPI_COMM_WORLD", 0)


WORLD = world()
WORKING = ()
FINALIZE = call("MPI_Finalize", 30, "other")


def collective(name, on=WORLD, **fields):
    return call(f"MPI_{name}", 30, "collective", communicator=on, **fields)


def receive(peer, tag=7, on=WORLD, **fields):
    return call("MPI_Recv", 30, peer=peer, tag=tag, wildcard=peer is None, communicator=on, **fields)


def send(peer, tag=7, on=WORLD):
    return call("MPI_Ssend", 30, peer=peer, tag=tag, communicator=on)


def request(peer, name="MPI_Irecv", tag=7, pending=True, on=WORLD):
    return Request(name, peer, tag, peer is None and name == "MPI_Irecv", on, pending)


def wait(name, *requests, **fields):
    return call(f"MPI_{name}", 30, "wait", requests=requests, **fields)


def rank_in(*calls, begun=None, **fields):
    counts = () if begun is None else (CommunicatorTime(WORLD, 0, 0, begun=begun),)
    return process(0, *calls, seconds=100, communicators=counts, **fields)


def job(*ranks, world=None):
    """Each rank is a call, a tuple of its threads' calls, or a process."""
    made = (
        each if isinstance(each, Process) else rank_in(*each if isinstance(each, tuple) else [each]) for each in ranks
    )
    (found,) = jobs_of(profile(*(replace(each, rank=n, pid=100 + n) for n, each in enumerate(made)), world=world))
    return found


BARRIER, ALLREDUCE, BCAST = collective("Barrier"), collective("Allreduce"), collective("Bcast", root=0)
IBARRIER = wait("Wait", request(None, "MPI_Ibarrier", None))
FINISHED = rank_in(row("MPI_Finalize", 1, 1, "other"), ended=True)


def test_a_deadlock_across_communicators():
    rows = [communicator(ranks, "row") for ranks in ([0, 1], [2, 3])]
    columns = [communicator(ranks, "column", 4) for ranks in ([0, 2], [1, 3])]
    found = deadlock(job(*(collective("Allreduce", on) for on in (rows[0], columns[1], columns[0], rows[1]))))
    assert found.ranks == (0, 1, 2, 3)
    assert found.text == (
        'Deadlock between "row" and "column": rank 0 waits for rank 1 in MPI_Allreduce on "row", '
        'rank 1 waits for rank 3 in MPI_Allreduce on "column", rank 3 waits for rank 2 in MPI_Allreduce on "row", '
        'and rank 2 waits for rank 0 in MPI_Allreduce on "column".'
    )


def test_a_deadlock_through_a_request():
    found = deadlock(job(BARRIER, wait("Waitall", request(0, tag=8), site=at(57)), BARRIER, BARRIER))
    assert (found.ranks, found.text) == (
        (0, 1),
        "Deadlock: rank 0 waits for rank 1 in MPI_Barrier, and rank 1 waits for rank 0, tag 8, in MPI_Waitall "
        "(solver.c:57).",
    )


def test_a_deadlock_through_a_wildcard():
    assert deadlock(job(receive(None), BARRIER, BARRIER, BARRIER)).text == (
        "Deadlock: rank 0 waits for any rank in MPI_Recv, and rank 1 waits for rank 0 in MPI_Barrier; "
        "ranks 2-3 are deadlocked too."
    )


def test_waiting_for_a_rank_that_has_ended():
    found = deadlock(job(receive(1), rank_in(ended=True), receive(0), WORKING))
    assert (found.ranks, found.text) == ((0, 1), "Deadlock: rank 0 waits for rank 1 in MPI_Recv, but rank 1 has ended.")


PAIR = communicator([0, 1])
SHMEM_BARRIER = call("shmem_barrier_all", 30, "collective", "shmem")
SHMEM_WAIT = call("shmem_long_wait_until", 30, "wait", "shmem")
LISTENER = receive(None, 9, thread=2)
DEADLOCKS = {
    "all of the requests": ([wait("Waitall", request(1), request(2)), receive(0), WORKING, WORKING], (0, 1)),
    "one pending among unknown": ([wait("Waitall", request(1), unknown_requests=3), BARRIER, WORKING, WORKING], (0, 1)),
    "any of the requests": ([wait("Waitany", request(1), request(2)), receive(0), receive(0), WORKING], (0, 1, 2)),
    "a wildcard on a part": ([receive(None, on=PAIR), receive(0), WORKING, WORKING], (0, 1)),
    "a barrier that others have yet to reach": ([BARRIER, receive(0), WORKING, WORKING], (0, 1)),
    "a send on another communicator": ([send(1, on=PAIR), receive(0), WORKING, WORKING], (0, 1)),
    "a nonblocking collective": ([IBARRIER, IBARRIER, IBARRIER, receive(0)], (0, 3)),
    "a rank in MPI_Finalize": ([receive(1), FINALIZE, WORKING, WORKING], (0, 1)),
    "listeners that hear nothing": ([(receive(1), LISTENER), BARRIER, BARRIER, BARRIER], (0, 1, 2, 3)),
    "a rank known to be behind": ([rank_in(BARRIER, begun=5), rank_in(receive(0), begun=4)], (0, 1)),
    "SHMEM": ([SHMEM_BARRIER, SHMEM_WAIT, SHMEM_BARRIER, SHMEM_BARRIER], (0, 1, 2, 3)),
}
REDUCE = collective("Reduce", root=0)
NO_DEADLOCKS = {
    "one request can complete": [wait("Waitsome", request(1), request(2)), receive(0), WORKING, WORKING],
    "an unknown request": [wait("Waitany", request(1), unknown_requests=1), BARRIER, BARRIER, BARRIER],
    "a request may be complete": [wait("Waitall", request(1, pending=None), request(2)), receive(0), WORKING, WORKING],
    "a wildcard with one rank at work": [receive(None), receive(0), receive(0), WORKING],
    "a wildcard with ranks out of view": [receive(None), receive(0)],
    "a wildcard with a matching send": [receive(None), send(0), BARRIER, BARRIER],
    "matching requests": [wait("Wait", request(1, "MPI_Isend")), wait("Waitall", request(0, tag=-1)), BARRIER, BARRIER],
    "a send may match an unknown request": [send(1), wait("Waitall", request(0, tag=1), unknown_requests=1)],
    "every member is in the collective": [ALLREDUCE] * 4,
    "a rank may have left the broadcast": [receive(1), BCAST, WORKING, WORKING],
    "a reduction may be slow": [REDUCE, REDUCE, BARRIER, BARRIER],
    "a rank may have begun the request": [IBARRIER, receive(0), WORKING, IBARRIER],
    "a rank has begun the request": [*[rank_in(IBARRIER, begun=5)] * 3, rank_in(receive(0), begun=5)],
    "a rank out of view may have frozen": [ALLREDUCE, receive(0)],
    "a member is stopped": [ALLREDUCE, receive(0), rank_in(ALLREDUCE, state="stopped"), BARRIER],
    "a slow collective on who knows what": [*[collective("Allreduce", None)] * 2, receive(0), receive(0)],
    "a thread makes progress": [rank_in(receive(1), quiet_ns=ns(0.1)), receive(0)],
    "a thread may yet send": [rank_in(receive(1), free_threads=1), receive(0)],
    "a listener may hear something": [(receive(1), LISTENER), receive(0), WORKING, WORKING],
    "a PE is at work": [SHMEM_BARRIER, SHMEM_WAIT, SHMEM_BARRIER, WORKING],
    "killed together": [rank_in(receive(1), ended=True), rank_in(ended=True)],
    "the end waits for a working rank": [FINALIZE, FINALIZE, FINALIZE, WORKING],
}


@pytest.mark.parametrize(("ranks", "named"), DEADLOCKS.values(), ids=DEADLOCKS)
def test_a_deadlock(ranks, named):
    assert deadlock(job(*ranks, world=4)).ranks == named


@pytest.mark.parametrize("ranks", NO_DEADLOCKS.values(), ids=NO_DEADLOCKS)
def test_no_deadlock(ranks):
    assert deadlock(job(*ranks, world=4)) is None


def test_a_mismatch_names_the_fewer():
    found = mismatch(job(ALLREDUCE, ALLREDUCE, replace(BCAST, site=at(53)), ALLREDUCE))
    assert (found.ranks, found.text) == (
        (2,),
        "Mismatch on MPI_COMM_WORLD: rank 2 is in MPI_Bcast with root 0 (solver.c:53), "
        "while ranks 0-1, 3 are in MPI_Allreduce.",
    )


def test_a_rank_that_skipped_a_collective():
    assert mismatch(job(BARRIER, FINALIZE, BARRIER, BARRIER)).text == (
        "Mismatch on MPI_COMM_WORLD: rank 1 has skipped a collective and is in MPI_Finalize, "
        "while ranks 0, 2-3 are in MPI_Barrier."
    )


MISMATCHES = {
    "a tie": ([BARRIER, BARRIER, ALLREDUCE, ALLREDUCE], (0, 1, 2, 3)),
    "while a rank works": ([BARRIER, ALLREDUCE, ALLREDUCE, WORKING], (0,)),
    "roots": ([collective("Bcast", root=1), BCAST, BCAST, BCAST], (0,)),
    "the same turn": ([rank_in(BCAST, begun=5), *[rank_in(REDUCE, begun=5)] * 2], (0,)),
    "one too many": ([FINALIZE, FINALIZE, BARRIER, FINALIZE], (2,)),
    "half skipped": ([FINALIZE, FINALIZE, BARRIER, BARRIER], (0, 1)),
    "skipped and ended": ([BARRIER, BARRIER, BARRIER, FINISHED], (3,)),
    "skipped, by the count": ([*[rank_in(REDUCE, begun=5)] * 2, rank_in(FINALIZE, begun=4)], (2,)),
    "a child of the skipper is left behind": (
        [*[rank_in(ALLREDUCE, begun=6)] * 2, rank_in(ALLREDUCE, begun=5), rank_in(BCAST, begun=5)],
        (2,),
    ),
}
NO_MISMATCHES = {
    "the root waits for a late rank": [REDUCE, BARRIER, BARRIER, WORKING],
    "a slow reduction": [REDUCE, REDUCE, BARRIER, BARRIER],
    "different turns": [rank_in(REDUCE, begun=5), rank_in(BARRIER, begun=6)],
    "others have done their part and finish": [REDUCE, FINALIZE, FINALIZE, WORKING],
    "successive broadcasts": [WORKING, BCAST, collective("Bcast", root=1), BCAST],
    "other communicators": [collective("Barrier", PAIR), ALLREDUCE, ALLREDUCE, ALLREDUCE],
    "a rank out of view may have frozen": [ALLREDUCE, BARRIER],
    "a member is stopped": [ALLREDUCE, BARRIER, rank_in(ALLREDUCE, state="stopped"), BARRIER],
    "an unknown root": [BCAST, BCAST, BCAST, collective("Bcast")],
    "requests may be waited for in any order": [IBARRIER, *[wait("Wait", request(None, "MPI_Ibcast"))] * 3],
}


@pytest.mark.parametrize(("ranks", "named"), MISMATCHES.values(), ids=MISMATCHES)
def test_a_mismatch(ranks, named):
    assert mismatch(job(*ranks, world=4)).ranks == named


@pytest.mark.parametrize("ranks", NO_MISMATCHES.values(), ids=NO_MISMATCHES)
def test_no_mismatch(ranks):
    assert mismatch(job(*ranks, world=4)) is None


@pytest.mark.parametrize(
    ("waiting", "text"),
    [
        (receive(0, on=communicator([0, 1], "row"), site=at(3)), 'MPI_Recv from rank 0, tag 7 on "row" (solver.c:3)'),
        (receive(None, -1), "MPI_Recv from any rank"),
        (collective("Barrier", PAIR), "MPI_Barrier on the communicator of ranks 0-1"),
        (
            collective("Bcast", communicator(range(1, 64, 2)), root=3),
            "MPI_Bcast with root 3 on the communicator of ranks 1, 3, ..., 63",
        ),
        (
            wait("Waitall", request(0, tag=8), request(2, "MPI_Isend"), unknown_requests=2),
            "MPI_Waitall for MPI_Irecv from rank 0, tag 8 and MPI_Isend to rank 2, tag 7 and 2 more",
        ),
    ],
)
def test_a_call_in_words(waiting, text):
    assert describe(waiting) == text


def test_whom_a_rank_could_be_waiting_for():
    ranks = [receive(1), receive(0), receive(3), collective("Barrier", communicator([3, 4])), WORKING, receive(7)]
    found = job(*ranks, wait("Wait", unknown_requests=1), world=8)
    waits = {each.rank: each.in_flight for each in found.processes if each.in_flight}
    assert upstream(found, waits, [4]) == {2: 4, 3: 4, 6: 4}
    assert upstream(found, waits, [UNSEEN]) == {5: UNSEEN, 6: UNSEEN}


@pytest.mark.parametrize("pattern", ["collective", "wildcards", "a communicator each"])
def test_the_graph_is_linear_in_the_ranks(pattern):
    size = 1024
    everyone = world(size)
    calls = {
        "collective": lambda rank: collective("Barrier", everyone) if rank % 2 else receive(rank + 1, on=everyone),
        "wildcards": lambda rank: receive(None, rank, everyone),
        "a communicator each": lambda rank: collective("Barrier", replace(everyone, context=rank)),
    }
    found = job(*map(calls[pattern], range(size)))
    edges = sum(len(needs.options) for needs in CertainWaits(Blocked(found), size).graph.values())
    assert edges <= 70 * size
    assert deadlock(found)


def test_every_rank_with_a_root_of_its_own():
    found = mismatch(job(*(collective("Reduce", world(100), root=rank) for rank in range(100))))
    assert found.ranks == tuple(range(100))
    assert "rank 1 is in MPI_Reduce with root 1, 97 more groups of ranks differ, while rank 99 is in" in found.text


def test_a_huge_claimed_world_is_not_walked():
    everyone = Communicator(0, ((0, 2**24, 1),) * 64, 2**30)
    found = job(collective("Barrier", everyone), receive(None, on=everyone), FINALIZE, world=2**40)
    assert (deadlock(found), mismatch(found)) == (None, None)


def test_knots_against_reachability():
    rng = random.Random(1)
    for _ in range(300):
        graph = {node: Needs(rng.random() < 0.5, rng.sample(range(9), rng.randint(0, 3))) for node in range(8)}
        blocked = never_released(graph)
        reach = {node: {node, *graph[node].options} & blocked for node in blocked}
        for via, node in product(blocked, blocked):
            if via in reach[node]:
                reach[node] |= reach[via]
        expected = {frozenset(ahead) for node, ahead in reach.items() if all(node in reach[each] for each in ahead)}
        assert set(map(frozenset, knots(graph, blocked))) == expected


def test_random_jobs_against_a_reduction_by_brute_force():
    """Each rank's need is written out as a list of ranks, and ranks are released until none more can be."""
    rng, deadlocks = random.Random(2), 0
    for _ in range(400):
        size = rng.randint(2, 7)
        parts = [communicator(rng.sample(range(size), rng.randint(2, size)), context=n) for n in range(3)]
        barriers, calls, needs = {}, [], {}
        for rank in range(size):
            peers = rng.sample(range(size), 2)
            mine = rng.choice([each for each in parts if each.has(rank)] or [world(size)])
            requests = [request(peer, on=world(size)) for peer in peers]
            made, needs[rank] = rng.choice(
                [
                    (WORKING, (all, [])),
                    (receive(peers[0], on=world(size)), (all, peers[:1])),
                    (receive(None, on=mine), (any, list(mine.ranks()))),
                    (wait("Waitall", *requests), (all, peers)),
                    (wait("Waitany", *requests), (any, peers)),
                    *[(collective("Barrier", mine), None)] * 2,
                ]
            )
            calls.append(made)
            barriers[rank] = None if needs[rank] else mine
        for rank, on in barriers.items():
            if on:
                needs[rank] = all, [member for member in on.ranks() if barriers[member] != on]
        released = set()
        for _ in range(size):
            released |= {rank for rank, (rule, ranks) in needs.items() if rule(each in released for each in ranks)}

        found = job(*calls)
        doomed = never_released(CertainWaits(Blocked(found), size).graph) & set(range(size))
        assert doomed == set(range(size)) - released
        finding = deadlock(found)
        assert bool(finding) == bool(doomed)
        assert not finding or set(finding.ranks) <= doomed
        deadlocks += bool(finding)
    assert 100 < deadlocks < 380
