"""The kernel's tables start small, and no burst outruns them."""

import os
import signal

import pytest

from benchmarks.footprint import maps_mb
from ebpf_trace.linux import procfs
from tests.harness import OMP, attached, running, until

pytestmark = pytest.mark.kernel

THREADS, CALLS = 2000, 5


def step(job, answer):
    print(file=job.stdin, flush=True)
    assert job.stdout.readline() == f"{answer}\n"


def test_thousands_of_new_threads_are_counted_while_the_tracer_cannot_run(build, own_libgomp):
    with running(build("burst.c", "-fopenmp", "-pthread"), THREADS, CALLS, env=own_libgomp) as job:
        job.stdout.readline()
        with attached("-p", job.pid, *OMP) as tracing:
            tracer = tracing.process.pid
            assert maps_mb([tracer]) < 10
            os.kill(tracer, signal.SIGSTOP)
            step(job, "called")
            step(job, "ready")
            os.kill(tracer, signal.SIGCONT)
            assert maps_mb([tracer]) < 15, "the threads' records are given back"
            step(job, "called")
            until(lambda: all(procfs.stat(job.pid, thread).state == "S" for thread in procfs.threads(job.pid)))
            run = tracing.stop()
    assert not any(run.profile["lost"].values())
    row = run.rows(pid=job.pid)["GOMP_barrier"]
    assert (row["calls"], row["exact"]) == (2 * THREADS * CALLS, True)
    waiting = {call["thread"] for call in run.process(pid=job.pid)["in_flight"] if call["name"] == "omp_set_lock"}
    assert len(waiting) == THREADS


def test_the_limit_on_threads_holds_past_the_array(build, own_libgomp):
    threads, limit = os.cpu_count() + 300, os.cpu_count() + 200
    with running(build("burst.c", "-fopenmp", "-pthread"), threads, CALLS, env=own_libgomp) as job:
        job.stdout.readline()
        with attached("-p", job.pid, *OMP, "--func", "GOMP_barrier", "--max-threads", limit) as tracing:
            step(job, "called")
            run = tracing.stop()
    counted = run.calls()["GOMP_barrier"]
    assert counted + run.profile["lost"]["threads_full"] == threads * CALLS
    assert counted == limit * CALLS
