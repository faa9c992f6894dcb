"""`ebpf-trace stuck` on a job that is also being traced, and its answers merged by `report`."""

import pytest

from tests.drivers.ranks import gated
from tests.harness import MPIS, attached, printed
from tests.paths import marked

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

SITE = marked("mpi_faults.c", "deadlock")
PLACES = [f"rank 0: MPI_Recv from rank 1, tag 7 ({SITE})", f"rank 1: MPI_Recv from rank 0, tag 7 ({SITE})"]


@pytest.mark.parametrize("mpi", MPIS)
def test_a_deadlock_behind_return_probes(build, tmp_path, mpi):
    with gated(build, tmp_path, "deadlock", mpi) as job, attached("-p", job.pid, "--exact") as tracing:
        job.hang()
        answer = printed("stuck", "-p", job.pid, "--wait", "0.5").splitlines()
        run = tracing.stop()
    assert answer[0] == "Stuck: 2 of 2 ranks here did not move in 500 ms."
    assert answer[1].startswith("Deadlock: rank 0 waits for rank 1")
    assert answer[3:7] == [*PLACES, "", "Stacks of ranks 0-1:"]
    assert [call["name"] for rank in (0, 1) for call in run.process(rank=rank)["in_flight"]] == ["MPI_Recv"] * 2


@pytest.mark.parametrize("options", [(), ("--exact",)], ids=["budget", "exact"])
def test_a_polling_hang_that_is_being_traced(build, tmp_path, options):
    with gated(build, tmp_path, "polling_hang") as job, attached("-p", job.pid, *options):
        job.hang()
        answer = printed("stuck", "-p", job.pid).splitlines()
    assert answer[2].startswith("rank 0: polling MPI_Test")
    assert answer[3] == f"rank 1: outside MPI ({marked('mpi_faults.c', 'sleep')})"


def test_a_traced_job_that_moves_is_not_stuck_and_loses_no_call(build, tmp_path):
    with gated(build, tmp_path, "endless_late") as job, attached("-p", job.pid, "--exact") as tracing:
        job.release()
        assert printed("stuck", "-p", job.pid).startswith("No call waited for all of 1.5 s.")
        run = tracing.stop()
    first, second = (run.rows(rank=rank)["MPI_Allreduce"] for rank in (0, 1))
    assert first["exact"] and first["calls"] > 0 and abs(first["calls"] - second["calls"]) <= 1


def test_report_finds_the_deadlock_that_no_single_look_shows(build, tmp_path):
    (looks := tmp_path / "looks").mkdir()
    with gated(build, tmp_path, "deadlock") as job:
        job.hang()
        for rank, pid in job.ranks.items():
            alone = printed("stuck", "-p", pid, "--wait", "0.3", "-o", looks / f"{rank}.json")
            assert "Deadlock" not in alone and f"rank {1 - rank}: not seen" in alone
    merged = printed("report", looks).splitlines()
    assert merged[1].endswith(", 2 stuck") and merged[2].startswith("Deadlock: rank 0 waits for rank 1")
    assert merged[4:8] == [*PLACES, "", "Stacks of ranks 0-1:"]
    assert merged[-2].endswith(f"({SITE})") and merged[-1] == "  MPI_Recv"
