"""Counts that are known by construction, with each kind of link. `make test-kernels` runs this on other kernels."""

import subprocess

import pytest

from ebpf_trace.kernel.constants import KNOWN_THREADS
from tests.harness import attached, mpirun, trace

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]
MS = 1_000_000


@pytest.mark.parametrize("returns", ["always", "never"])
def test_threads_are_counted_exactly(job, links, returns):
    with attached("-p", job.pid, "--exact", "--return-probes", returns, *links) as tracing:
        job.do("threads", 8, 2000)
        run = tracing.stop()
    row = run.rows(pid=job.pid)["GOMP_barrier"]
    assert (run.status, row["calls"], row["exact"]) == (0, 16_000, True)
    assert sum(count for _, count in row["latency"]) + row["untimed_calls"] == 16_000
    assert not any(run.profile["lost"].values())


def test_processes_with_alike_or_reused_ids_keep_their_own_counts(build):
    run = trace(build("same_ids.c", "-lgomp"), KNOWN_THREADS)
    assert run.status == 0, run.stderr
    assert sorted(row["calls"] for each in run.processes for row in each["functions"]) == [4, 5, 7, 11]


def test_a_region_holds_the_barrier_inside_it(program, links):
    run = trace(program, "region", options=("--exact", *links), stdin=subprocess.DEVNULL)
    rows = run.rows(comm="obedient")
    region, barrier = rows["GOMP_parallel"], rows["GOMP_barrier"]
    assert (region["calls"], barrier["calls"]) == (1, 2)
    assert region["total_ns"] >= 100 * MS
    assert region["min_ns"] == region["max_ns"] == region["p50_ns"] == region["total_ns"]
    assert region["total_ns"] - region["self_ns"] in (barrier["min_ns"], barrier["max_ns"])
    assert "GOMP_parallel_end" not in rows


def test_calls_past_the_depth_limit_are_lost_and_said_to_be(job, links):
    with attached("-p", job.pid, "--exact", *links) as tracing:
        job.do("nest", 100)
        job.do("barriers", 5)
        run = tracing.stop()
    rows = run.rows(pid=job.pid)
    # Past 64 the kernel leaves return addresses alone, but still reports each entry.
    assert rows["GOMP_parallel"]["calls"] + run.profile["lost"]["too_deep"] == 100
    assert run.profile["lost"]["too_deep"] and not rows["GOMP_parallel"]["exact"]
    assert (rows["GOMP_barrier"]["calls"], rows["GOMP_barrier"]["exact"]) == (5, True)
    assert "nested more than" in run.notes


def test_a_call_in_flight_is_shown_and_one_from_before_gets_no_latency(job, links):
    job.do("block")
    job.await_sleepers()
    with attached("-p", job.pid, "--exact", *links) as tracing:
        job.do("unblock")
        job.do("block")
        job.await_sleepers()
        run = tracing.stop()
    [call] = run.process(pid=job.pid)["in_flight"]
    assert (call["name"], call["site"]["function"]) == ("omp_set_lock", "wait_for_lock")
    assert 0 < call["age_ns"] <= run.process(pid=job.pid)["observed_ns"]
    assert run.rows(pid=job.pid)["omp_set_lock"]["calls"] == 1


def test_forked_workers_are_counted_from_their_first_call(program, own_libgomp, links):
    options = ("--exact", "--exclude", "[!G]*,GOMP_[!b]*", *links)
    run = trace(program, "children 8 50", options=options, env=own_libgomp, stdin=subprocess.DEVNULL)
    rows = [row for process in run.processes for row in process["functions"]]
    assert [(row["name"], row["calls"], row["exact"]) for row in rows] == [("GOMP_barrier", 50, True)] * 8


def test_a_process_that_is_not_selected_is_not_counted(start, links):
    with start() as job, start() as other, attached("-p", job.pid, "--exact", *links) as tracing:
        other.do("barriers", 7)
        job.do("barriers", 3)
        run = tracing.stop()
    assert run.calls() == {"GOMP_barrier": 3}


def test_mpi_calls_carry_their_bytes_errors_and_peers(build, links):
    run = trace(*mpirun("mpich", build("ping.c", compiler="mpicc.mpich")), options=("--exact", *links))
    assert run.status == 0, run.stderr
    for rank, name in enumerate(["MPI_Send", "MPI_Recv"]):
        rows = run.rows(rank=rank)
        assert (rows[name]["calls"], rows[name]["bytes"], rows[name]["errors"]) == (100, 80_000, 0)
        assert (rows["MPI_Bcast"]["calls"], rows["MPI_Bcast"]["errors"]) == (1, 1)
        assert rows["MPI_Barrier"]["calls"] == 1
    [peer] = run.process(rank=0)["peers"]
    assert (peer["rank"], peer["bytes"]) == (1, 80_000)
