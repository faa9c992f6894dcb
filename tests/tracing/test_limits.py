"""Full tables say so, and give back what has ended."""

import subprocess

import pytest

from ebpf_trace.profile.model import FunctionRow, Process
from ebpf_trace.tracing.read.archive import Archive
from tests.harness import EBPF_TRACE, attached, running, trace
from tests.tracing.conftest import Obedient


def started(program, env, *words, options):
    return trace(program, *words, options=("--exact", *options), env=env, stdin=subprocess.DEVNULL)


@pytest.mark.kernel
def test_processes_past_the_limit_are_counted_as_lost(program, own_libgomp):
    run = started(program, own_libgomp, "children 3 10", options=("--max-processes", "1"))
    assert run.profile["lost"]["table_full"] == 30
    assert "--max-processes" in run.notes
    assert not run.calls()["GOMP_barrier"]


@pytest.mark.kernel
def test_rows_past_the_limit_are_lost_and_the_others_marked(job):
    with attached("-p", job.pid, "--exact", "--max-rows", "1") as tracing:
        job.do("barriers", 4)
        job.do("ask", 6)
        run = tracing.stop()
    assert (run.calls(), run.profile["lost"]["table_full"]) == ({"GOMP_barrier": 4}, 6)
    assert not run.rows(pid=job.pid)["GOMP_barrier"]["exact"]
    assert "--max-rows" in run.notes


@pytest.mark.kernel
def test_threads_past_the_limit_are_lost_and_ended_ones_give_their_records_back(job):
    with attached("-p", job.pid, "--exact", "--max-threads", "1") as tracing:
        for _ in range(5):
            job.do("threads", 1, 10)
        job.do("barriers", 1)
        job.do("threads", 1, 7)
        run = tracing.stop()
    assert run.calls()["GOMP_barrier"] + run.profile["lost"]["threads_full"] == 58
    assert run.calls()["GOMP_barrier"] > 10 and run.profile["lost"]["threads_full"]
    assert "--max-threads" in run.notes


@pytest.mark.kernel
def test_small_tables_serve_many_processes_in_turn(program, own_libgomp):
    tight = ("--max-processes", "4", "--max-rows", "8", "--max-threads", "8")
    run = started(program, own_libgomp, "children 300 10", options=tight)
    assert run.calls()["GOMP_barrier"] == 3000
    assert not any(run.profile["lost"].values())
    assert sum(process["folded"] or 1 for process in run.processes) == 301 > len(run.processes)


@pytest.mark.kernel
def test_processes_killed_inside_a_call_are_reported_and_reclaimed(program, own_libgomp, tmp_path):
    tight = ("--exact", "--max-processes", "4", "--max-threads", "6", "-o", tmp_path / "profile.json")
    with running(EBPF_TRACE, *tight, "--", program, env=own_libgomp, stderr=subprocess.PIPE) as process:
        job = Obedient(process)
        for _ in range(20):
            child = job.do("hang")
            job.await_sleepers(child)
            job.do("kill", child)
        process.communicate()
    report = subprocess.check_output([EBPF_TRACE, "report", "--format", "json", tmp_path], text=True)
    assert report.count('"name":"omp_set_lock","age_ns"') == 20
    assert '"threads_full":0' in report and '"table_full":0' in report


@pytest.mark.kernel
def test_a_low_soft_limit_on_descriptors_is_raised(start):
    with start("sleepers", 30) as job, attached("-p", job.pid, prefix=("prlimit", "--nofile=48:")) as tracing:
        job.do("barriers", 3)
        run = tracing.stop()
    assert (len(run.processes), run.calls()) == (31, {"GOMP_barrier": 3})


@pytest.mark.kernel
def test_a_limit_that_cannot_be_raised_fails_at_once(start):
    bound = ("prlimit", "--nofile=48:48", "setpriv", "--bounding-set=-sys_resource")
    with start("sleepers", 30) as job, attached("-p", job.pid, prefix=bound, ready="ulimit -n") as tracing:
        run = tracing.wait()
    assert run.status == 1 and "ebpf-trace: tracing" not in run.stderr


def test_the_archive_folds_the_oldest_by_owner_and_keeps_the_totals():
    archive = Archive(most_ranks=2)
    row = FunctionRow("mpi", "MPI_Send", calls=1)
    archive.add(Process(pid, "app", rank=pid, job=str(pid % 2), functions=(row,), ended=True) for pid in range(10))
    assert [(process.pid, process.job, process.functions[0].calls) for process in archive] == [
        (8, "0", 1),
        (9, "1", 1),
        (None, "0", 4),
        (None, "1", 4),
    ]
    archive.forget(lambda process: process.job == "0")
    assert {process.job for process in archive} == {"1"}
