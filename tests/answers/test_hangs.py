"""Hangs that the probes cannot see, and long waits that are no hangs, in real jobs."""

import os
import re
import signal
from contextlib import contextmanager, suppress

import pytest

from ebpf_trace.profile.file import read
from tests.cluster.nodes import node, serving
from tests.drivers.ranks import launched
from tests.harness import MPIS, PATIENCE_S, attached, mpirun, oshrun, ptracer_of, started, until
from tests.paths import marked
from tests.prometheus_server import get, samples, total

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

RECEIVE = marked("quiet.c", "receive")
LISTEN = ("--listen", "127.0.0.1:0")


def quiet(build, case, mpi="openmpi"):
    return mpirun(mpi, build("quiet.c", "-pthread", compiler=f"mpicc.{mpi}"), case)


def cue(job):
    for pid in job.ranks.values():
        os.kill(pid, signal.SIGUSR1)


@contextmanager
def watched(job, *options):
    """Attaches to a job. Yields the tracer, and a function that gives a metric's present value."""
    with attached("-p", job.pid, *LISTEN, *options) as tracing:
        url = until(lambda: re.search(r"metrics at (\S+)", tracing.said()))[1]
        yield tracing, lambda name, **labels: total(samples(get(url)), name, **labels) or 0


def once_stuck(job, *options):
    with watched(job, *options) as (tracing, metric):
        until(lambda: metric("stuck_seconds"))
        return tracing.stop()


def after_a_long_wait(job, *options):
    """Watches until a call is twice as old as a short trace's limit. The job may not be stuck at any moment."""
    with watched(job, *options) as (tracing, metric):

        def is_old():
            assert not metric("stuck_seconds")
            return metric("oldest_call_age_seconds", rank="0") > 7

        until(is_old)
        return tracing.stop()


@pytest.mark.parametrize("mpi", MPIS)
def test_a_job_that_hung_before_we_came(build, mpi):
    with launched(quiet(build, "none", mpi)) as job:
        job.await_hang()
        run = once_stuck(job)
        assert not any(map(ptracer_of, job.ranks.values()))
    assert run.findings["deadlock"]["ranks"] == [0, 1]
    assert run.findings["stuck"]["text"].startswith("Stuck for at least ")
    assert f"rank 1: MPI_Recv from rank 0, tag 6 ({RECEIVE})" in run.findings["stuck"]["text"]
    for process in run.processes:
        [call] = process["in_flight"]
        assert call["looked"] and call["age_ns"] == process["quiet_ns"] == process["observed_ns"]
    assert run.profile["efficiency"][0]["parallel_efficiency"] < 0.1


@pytest.mark.slow
def test_a_hang_in_a_call_whose_probes_are_off(build):
    with launched(quiet(build, "hot")) as job, watched(job) as (tracing, metric):
        cue(job)
        until(lambda: metric("stuck_seconds") and metric("inexact", function="MPI_Recv"))
        run = tracing.stop()
    assert run.rows(rank=0)["MPI_Recv"]["sampled"]
    assert run.findings["deadlock"]["ranks"] == [0, 1] and RECEIVE in run.findings["deadlock"]["text"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("polls", "polling MPI_Test"),
        ("heartbeat", f"rank 1: MPI_Recv from rank 0, tag 6 ({RECEIVE})"),
        ("naps", f"rank 1: outside MPI ({marked('quiet.c', 'naps')})"),
        ("spins", f"rank 1: outside MPI ({marked('quiet.c', 'spins')})"),
        ("exits", "rank 1: not seen (dead"),
    ],
)
def test_what_only_seems_to_move_is_stuck(build, case, words):
    with launched(quiet(build, case), env={"OMPI_MCA_orte_allowed_exit_without_sync": "1"}) as job:
        assert words in once_stuck(job).findings["stuck"]["text"]


@pytest.mark.slow
def test_a_started_job_that_is_killed_while_it_polls(build, tmp_path):
    options = (*LISTEN, "-o", tmp_path / "profile.json")
    with started(*quiet(build, "polls"), options=options) as tracer:
        url = next(found for line in tracer.stderr if (found := re.search(r"metrics at (\S+)", line)))[1]
        pids = [int(tracer.stdout.readline().split()[1]) for _ in range(2)]
        until(lambda: (total(samples(get(url)), "stuck_seconds") or 0) > 5)
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        tracer.communicate(timeout=PATIENCE_S)
    [stuck] = (each for each in read(tmp_path / "profile.json").findings if each.kind == "stuck")
    assert stuck.ranks == (0, 1) and "until the end" in stuck.text
    assert "polling MPI_Test" in stuck.text and marked("quiet.c", "poll") in stuck.text


@pytest.mark.slow
def test_a_stopped_rank_is_named(build):
    with launched(quiet(build, "computes")) as job:
        os.kill(job.ranks[1], signal.SIGSTOP)
        assert "rank 1: stopped" in once_stuck(job).findings["stuck"]["text"]


@pytest.mark.parametrize("case", ["works_in_naps", "computes", "runs_a_command"])
def test_waiting_for_a_rank_that_works_is_a_long_wait(build, case):
    with launched(quiet(build, case)) as job:
        found = after_a_long_wait(job).findings
    assert "stuck" not in found and found["long_wait"]["ranks"] == [0]
    assert re.search(rf"rank 0: MPI_Recv .*\({RECEIVE}\)\. Meanwhile rank 1 ", found["long_wait"]["text"])


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--no-stacks",)], ids=["looks", "no looks"])
def test_a_service_thread_is_not_stuck(build, options):
    with launched(quiet(build, "listener")) as job, watched(job, *options) as (tracing, metric):
        cue(job)
        until(lambda: metric("oldest_call_age_seconds", rank="0") > 7)
        found = tracing.stop().findings
    assert "stuck" not in found
    assert found["long_wait"]["text"].endswith("Meanwhile other threads of ranks 0-1 make progress.")


@pytest.mark.slow
def test_a_team_that_waits_for_a_working_thread_is_not_stuck(build):
    with launched([build("long_tasks.c", "-fopenmp")], 1) as job, watched(job) as (tracing, metric):
        cue(job)

        def is_old():
            assert not metric("stuck_seconds")
            return metric("oldest_call_age_seconds", function="GOMP_barrier") > 8

        until(is_old)
        assert tracing.stop().findings == {}


@pytest.mark.slow
def test_openmp_threads_that_hung_before_we_came(build):
    with launched([build("hang_omp.c", "-fopenmp"), "lock"], 1) as job:
        job.await_hang()
        assert f"omp_set_lock ({marked('hang_omp.c', 'lock')})" in once_stuck(job).findings["stuck"]["text"]


@pytest.mark.slow
def test_a_team_whose_first_thread_fell_asleep_before_we_came(build):
    with launched([build("hang_omp.c", "-fopenmp"), "sleep"], 1) as job:
        text = once_stuck(job).findings["stuck"]["text"]
    assert text.endswith(f"({marked('hang_omp.c', 'sleep')}), while its OpenMP team waits.")


@pytest.mark.slow
def test_shmem_that_hung_before_we_came(build):
    with launched(oshrun(build("hang_shmem.c", compiler="oshcc"))) as job:
        job.await_hang()
        text = once_stuck(job).findings["stuck"]["text"]
    assert f"rank 1: shmem_long_wait_until ({marked('hang_shmem.c', 'wait')})" in text


@pytest.mark.slow
def test_serve_finds_a_hang_again_after_a_restart(build):
    with node() as there, launched([*there, *quiet(build, "none", "mpich")]):
        for _ in range(2):
            with serving(there) as served:
                until(lambda served=served: served.total("stuck_seconds"))
                assert served.total("oldest_call_age_seconds", rank="0", function="MPI_Recv", peer="1") >= 3
                assert served.stop().status == 0
