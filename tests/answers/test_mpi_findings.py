"""Who is late and who is stuck, in real MPI jobs."""

import pytest

from tests.drivers.ranks import gated, watch_hanging
from tests.harness import MPIS, attached, mpirun, trace
from tests.paths import marked

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]


def line(mark):
    return marked("mpi_faults.c", mark)


def run_to_end(build, fault, mpi="openmpi", ranks=2):
    return trace(*mpirun(mpi, build("mpi_faults.c", compiler=f"mpicc.{mpi}"), fault, ranks=ranks), options=())


@pytest.mark.parametrize(("mpi", "ranks", "others"), [("openmpi", 3, "other 2 ranks wait"), ("mpich", 2, "other rank")])
def test_a_straggler_is_named_above_the_table(build, mpi, ranks, others):
    run = run_to_end(build, "late", mpi, ranks)
    [late] = run.profile["findings"]
    assert (late["kind"], late["ranks"], late["sampled"]) == ("straggler", [1], False)
    assert late["text"].startswith("Rank 1 arrives last, and costs the job") and f". The {others}" in late["text"]
    assert late["text"].endswith(f"time in MPI_Allreduce ({line('wait')}).")
    assert run.stderr.index(late["text"]) < run.stderr.index("Parallel efficiency") < run.stderr.index("\nfunction")
    [pop] = run.profile["efficiency"]
    assert pop["ranks"] == ranks and pop["load_balance"] < 0.85
    assert pop["parallel_efficiency"] == pytest.approx(pop["load_balance"] * pop["communication_efficiency"])


@pytest.mark.parametrize("fault", ["healthy", "polling"])
def test_a_balanced_job_has_no_findings(build, fault):
    run = run_to_end(build, fault)
    assert run.calls()["MPI_Finalize"] == 2
    assert run.findings == {}


def test_a_rank_that_keeps_the_others_in_finalize_is_late(build):
    [late] = run_to_end(build, "epilogue").profile["findings"]
    assert late["ranks"] == [0] and "in MPI_Finalize" in late["text"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--exact",)], ids=["budget", "exact"])
def test_a_rank_that_polls_is_waiting(build, tmp_path, options):
    with gated(build, tmp_path, "polling_late") as job, attached("-p", job.pid, *options) as tracing:
        job.release()
        run = tracing.wait()
    [late] = run.profile["findings"]
    assert (late["kind"], late["ranks"]) == ("straggler", [1])
    assert f"in MPI_Test ({line('poll')})" in late["text"]
    sampled = not options
    assert run.rows(rank=0)["MPI_Test"]["sampled"] == late["sampled"] == sampled
    assert late["text"].endswith("(estimated from sampled calls).") == sampled


@pytest.mark.slow
def test_a_hang_has_its_peer_tag_and_line(build, tmp_path):
    with gated(build, tmp_path, "hang") as job:
        found = watch_hanging(job).findings
    assert found.keys() == {"stuck"} and found["stuck"]["ranks"] == [0]
    assert (
        f"rank 0: MPI_Recv from rank 1, tag 8 ({line('hang')}); rank 1: outside MPI ({line('sleep')})."
        in found["stuck"]["text"]
    )


@pytest.mark.slow
def test_a_polling_hang_is_seen_through_the_samples(build, tmp_path):
    with gated(build, tmp_path, "polling_hang") as job:
        found = watch_hanging(job).findings
    assert found.keys() == {"stuck"} and (found["stuck"]["ranks"], found["stuck"]["sampled"]) == ([0], True)
    assert f"rank 0: polling MPI_Test for MPI_Irecv from rank 1, tag 7 ({line('poll')})" in found["stuck"]["text"]


@pytest.mark.parametrize("mpi", MPIS)
def test_a_cycle_is_a_deadlock(build, tmp_path, mpi):
    with gated(build, tmp_path, "deadlock", mpi) as job:
        run = watch_hanging(job)
    found, site = run.findings, line("deadlock")
    assert found.keys() == {"deadlock", "stuck"} and found["deadlock"]["ranks"] == [0, 1]
    assert found["deadlock"]["text"] == (
        f"Deadlock: rank 0 waits for rank 1 in MPI_Recv ({site}), and rank 1 waits for rank 0 in MPI_Recv ({site})."
    )
    assert f"rank 1: MPI_Recv from rank 0, tag 7 ({site})" in found["stuck"]["text"]
    assert found["deadlock"]["text"] in run.stdout
