"""Who is late, and who is behind, in made-up jobs whose ranks wait in their GPUs' syncs."""

from dataclasses import replace

import pytest

from ebpf_trace.analysis.efficiency import waiting
from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.profile.communicators import Communicator
from ebpf_trace.profile.model import CommunicatorTime, FunctionRow, InFlight, Process, Profile

SECOND = 10**9
SYNC = InFlight("cuda", "cuStreamSynchronize", 30 * SECOND, "sync", thread=1)


def row(lib, name, category, seconds, calls=1000, **keys):
    time_ns = round(seconds * SECOND)
    keys = {"self_ns": time_ns} | keys
    return FunctionRow(lib, name, category, calls, total_ns=time_ns, max_ns=2 * time_ns // calls, **keys)


def rank(number, synced_s=0.0, *more, size=4, **keys):
    rows = row("nccl", "ncclAllReduce", "collective", 0.01), row("cuda", "cuStreamSynchronize", "sync", synced_s), *more
    return Process(100 + number, "python", number, size, "node", observed_ns=100 * SECOND, functions=rows, **keys)


def findings(*processes):
    profile = with_findings(Profile("run", "node", "test", 0, 100, processes=processes))
    return {finding.kind: finding for finding in profile.findings}


def test_a_sync_is_waiting_only_beside_gpu_collectives_and_only_once():
    assert waiting(rank(0, 60)).waiting_ns == waiting(rank(0, 60)).gpu_ns == 60 * SECOND
    assert waiting(replace(rank(0, 60), functions=rank(0, 60).functions[1:])) is None
    runtime, query = row("cudart", "cudaStreamSynchronize", "sync", 61), row("cuda", "cuEventQuery", "sync", 5)
    assert waiting(rank(0, 60, runtime, query)).waiting_ns == 60 * SECOND
    around = row("torch", "barrier", "collective", 25, self_ns=5 * SECOND)
    assert waiting(rank(0, 60, around)).waiting_ns == pytest.approx(65 * SECOND, rel=0.001)


def test_a_rank_that_hardly_waits_for_its_gpu_is_late():
    found = findings(rank(0, 70), rank(1, 2), rank(2, 70), rank(3, 70))
    assert found.keys() == {"straggler"} and found["straggler"].ranks == (1,)


@pytest.mark.parametrize(
    "odd",
    [
        rank(1, 70),
        rank(1, 30),
        rank(1, 2, row("cuda", "cuMemcpyDtoHAsync", "copy", 68)),
        rank(1, 2, row("cuda", "cuEventQuery", "sync", 0.1, calls=60_000)),
    ],
    ids=["as long", "less", "in a copy", "by polling"],
)
def test_a_rank_that_waits_for_its_gpu_too_is_not_blamed(odd):
    [finding] = findings(rank(0, 70), odd, rank(2, 70), rank(3, 70)).values()
    assert (finding.kind, finding.ranks) == ("gpu_wait", ()) and "cannot tell whether a rank is late" in finding.text


def test_ranks_that_wait_in_mpi_for_one_with_more_gpu_work_show_it():
    def with_barrier(number, synced_s):
        return rank(number, synced_s, row("mpi", "MPI_Barrier", "collective", 90.1 - synced_s))

    found = findings(with_barrier(0, 40), with_barrier(1, 40), with_barrier(2, 90), with_barrier(3, 40))
    assert found.keys() == {"straggler"} and found["straggler"].ranks == (2,)


def member(context, own_rank, size, begun=None, launched=None):
    return CommunicatorTime(Communicator(context, size=size), 1, 1, 1, 1, begun, False, "nccl", own_rank, launched)


def halted(number, *communicators, in_sync=True):
    return rank(number, communicators=communicators, in_flight=(SYNC,) * in_sync, quiet_ns=30 * SECOND)


def test_the_rank_that_is_ahead_nowhere_is_the_one_behind():
    """Rank 3 holds rank 1 up, so that has not come to its collective with rank 0."""
    found = findings(
        halted(0, member(7, 0, 2, 10)),
        halted(1, member(7, 1, 2, 9), member(8, 0, 2, 2)),
        halted(2),
        halted(3, member(8, 1, 2, 1), in_sync=False),
    )
    assert found["behind"].text == (
        "Rank 3 has issued 1 collective on the NCCL communicator of ranks 1, 3, and its peer 2; "
        "the counts differ on 1 more communicator."
    )
    assert "gpu_wait" not in found


def test_counts_differ_in_a_job_that_runs():
    assert not findings(*(rank(n, communicators=(member(7, n, 4, 40 + n),), quiet_ns=0) for n in range(4)))


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ([member(7, n, 4, 42) for n in range(4)], "have issued the same number"),
        ([member(7, n, 4) for n in range(4)], "not every rank's collectives were counted"),
        ([member(7, 0, 2, begun=50), member(7, 1, 2, launched=42)], "not every rank's collectives were counted"),
        ([member(7, n % 2, 2, 40 + n // 2) for n in range(4)], "are not known"),
    ],
    ids=["equal", "late attach", "two kinds of count", "two communicators with one hash"],
)
def test_nobody_is_named_without_counts_that_differ_for_certain(members, reason):
    found = findings(*(halted(number, each) for number, each in enumerate(members)))
    assert "behind" not in found and reason in found["gpu_wait"].text
