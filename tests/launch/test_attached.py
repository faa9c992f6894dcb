"""-p, --job and --cgroup pick up what comes later, stop nothing, and mark what they may have missed."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from ebpf_trace.linux import procfs
from tests.drivers.on_cue import await_probe, barrier_counts, barriers, cued
from tests.harness import MPIS, OMP, attached, changed_bytes, mpirun, ptracer_of, running, trace, until
from tests.paths import SYSTEM_PYTHON

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

BARRIER = (*OMP, "--func", "GOMP_barrier")
JOB = str(900_000_000 + os.getpid())
WAITING = "ebpf-trace: "


@pytest.fixture
def cgroup():
    listing = subprocess.check_output(["findmnt", "-rno", "TARGET", "-t", "cgroup2"], text=True)
    folder = Path(listing.split()[0]) / f"ebpf-trace-test-{os.getpid()}"
    folder.mkdir()
    yield folder
    until(lambda: not (folder / "cgroup.procs").read_text())
    folder.rmdir()


@pytest.fixture(params=["-p", "--job", "--cgroup"])
def selector(request):
    """(the words that start a process inside the selection, a function from its PID to the options that name it)."""
    if request.param == "--cgroup":
        folder = request.getfixturevalue("cgroup")
        return ("sh", "-c", f'echo $$ > {folder}/cgroup.procs && exec "$@"', "sh"), lambda _: ("--cgroup", folder)
    if request.param == "--job":
        return ("env", f"SLURM_JOB_ID={JOB}"), lambda _: ("--job", JOB)
    return (), lambda pid: ("-p", pid)


def test_later_libraries_and_children_are_picked_up_and_marked(on_cue, gomp, selector):
    inside, naming = selector
    with cued(*inside, on_cue) as job, cued(on_cue, gomp) as neighbour:
        parent = job.pid
        with attached(*naming(parent), *BARRIER, ready=WAITING) as tracing:
            await_probe(job("load", gomp))
            job("call", 10)
            child = job("fork")
            job("exec")
            await_probe(job("load", gomp))
            job("call", 20)
            neighbour("call", 1000)
            assert not ptracer_of(parent) and not ptracer_of(child) and not changed_bytes(neighbour.pid)
            job.end()
            run = tracing.wait()
    assert run.status == 0 and "ebpf-trace: tracing" in run.stderr
    assert {each["pid"]: barriers(each) for each in run.processes if barriers(each)} == {
        parent: (10, False),
        child: (20, False),
    }


def test_what_was_there_at_the_start_is_exact(on_cue, gomp, selector):
    inside, naming = selector
    with cued(*inside, on_cue, gomp) as job, attached(*naming(job.pid), *BARRIER) as tracing:
        job("call", 10)
        job.end()
        assert barrier_counts(tracing.wait().profile) == [(10, True)]


def test_a_process_that_joins_from_outside_is_picked_up(on_cue, gomp, selector):
    inside, naming = selector
    with cued(*inside, on_cue, gomp) as first, attached(*naming(first.pid), *BARRIER) as tracing:
        with cued(*inside, on_cue, gomp) as second:
            if inside:
                await_probe(second.pid)
            second("call", 10)
            first("call", 1)
        assert barrier_counts(tracing.stop().profile) == ([(1, True), (10, False)] if inside else [(1, True)])


def test_a_running_process_that_is_moved_into_the_cgroup(on_cue, gomp, cgroup):
    with cued(on_cue, gomp) as first, cued(on_cue, gomp) as second:
        (cgroup / "cgroup.procs").write_text(str(first.pid))
        with attached("--cgroup", cgroup, *BARRIER) as tracing:
            (cgroup / "cgroup.procs").write_text(str(second.pid))
            await_probe(second.pid)
            second("call", 10)
            assert barriers(tracing.stop().process(pid=second.pid)) == (10, False)


def test_a_forked_child_is_counted_apart(on_cue, gomp):
    with cued(on_cue, gomp) as job, attached("-p", job.pid, *BARRIER) as tracing:
        parent = job("call", 10)
        child = job("fork")
        job("call", 1)
        job("exit")
        job.end()
        run = tracing.wait()
    assert barriers(run.process(pid=parent)) == (10, True)
    for each in run.processes:
        assert each["pid"] == parent or (
            each["pid"] == child and barriers(each) in (None, (1, True), (1, False), (0, False))
        )


def test_an_orphan_stays_selected(on_cue, gomp):
    with cued(on_cue, gomp) as job, attached("-p", job.pid, *BARRIER) as tracing:
        job("fork")
        job("exec")
        await_probe(job("load", gomp))
        os.kill(job.process.pid, signal.SIGKILL)
        job("call", 10)
        job.process.stdin.close()
        assert (10, False) in barrier_counts(tracing.wait().profile)


def test_a_target_that_never_loads_a_library(on_cue):
    with cued(on_cue) as job, attached("-p", job.pid, *OMP, ready="libc.so") as tracing:
        job.end()
        run = tracing.wait()
    assert run.status == 1 and "Traceback" not in run.stderr


@pytest.mark.parametrize("when", ["before", "during"])
def test_the_main_thread_exits_and_the_others_go_on(on_cue, gomp, when):
    def retire():
        job("retire")
        until(lambda: procfs.stat(job.pid).state == "Z")

    with cued(on_cue, gomp) as job:
        if when == "before":
            retire()
        with attached("-p", job.pid, *BARRIER, ready=WAITING) as tracing:
            if when == "during":
                tracing.await_words("ebpf-trace: tracing")
                retire()
            tracing.await_words("ebpf-trace: tracing")
            job("call", 10)
            job.end()
            run = tracing.wait()
    assert barrier_counts(run.profile) == [(10, True)] or "main thread" in run.notes


def test_a_library_loaded_after_the_main_thread_has_exited(on_cue, gomp):
    run = trace("sh", "-c", 'printf "$1" | "$0"', on_cue, f"retire\nload {gomp}\ncall 10\n", options=OMP)
    assert run.status == 0 and (barrier_counts(run.profile) == [(10, True)] or "main thread" in run.notes)


@pytest.mark.parametrize("mpi", MPIS)
def test_a_job_started_by_a_script_beside_another(on_cue, gomp, mpi, public):
    # Each rank reads a FIFO of its own, as a launcher gives its input to rank 0 alone.
    rank = f'exec "$0" {gomp} <> "$1/$PMI_RANK$OMPI_COMM_WORLD_RANK"'
    for name in ("ours", "theirs"):
        (public / name).mkdir()
        for number in range(2):
            os.mkfifo(public / name / str(number))

    def script(name):
        return running("sh", "-c", '"$@"; exit', "sh", *mpirun(mpi, "sh", "-c", rank, on_cue, public / name))

    def ranks(job):
        return {int(job.stdout.readline()) for _ in range(2)}

    with script("ours") as ours:
        pids = ranks(ours)
        with script("theirs") as theirs:
            others = ranks(theirs)
            with attached("-p", ours.pid, *BARRIER) as tracing:
                assert not any(map(changed_bytes, others))
                for name, calls in (("theirs", 1000), ("ours", 10)):
                    for fifo in (public / name).iterdir():
                        fifo.write_text(f"call {calls}\nexit\n")
                run = tracing.wait()
            assert ours.wait() == theirs.wait() == 0
    assert {each["pid"]: barriers(each) for each in run.processes} == dict.fromkeys(pids, (10, True))
    assert sorted((each["rank"], each["world_size"]) for each in run.processes) == [(0, 2), (1, 2)]


TRAINER = """
import ctypes, multiprocessing, os, sys

def work(calls):
    for _ in range(calls):
        ctypes.CDLL("libgomp.so.1").GOMP_barrier()

if __name__ == "__main__":
    work(10 + int(os.environ["RANK"]))
    for method in ("fork", "spawn"):
        loader = multiprocessing.get_context(method).Process(target=work, args=(5,))
        loader.start()
        loader.join()
"""


def test_torchruns_workers_are_ranks_and_their_data_loaders_are_not(env, tmp_path):
    (tmp_path / "train.py").write_text(TRAINER)
    torchrun_double = tmp_path / "torchrun"
    torchrun_double.write_text(
        f"#!/bin/sh\nfor n in 0 1; do RANK=$n WORLD_SIZE=2 {SYSTEM_PYTHON} {tmp_path}/train.py & done; wait\n"
    )
    torchrun_double.chmod(0o755)
    run = trace(torchrun_double, options=OMP, env=env)
    found = sorted((*barriers(each), each["rank"]) for each in run.processes if barriers(each))
    assert found == [(5, True, None)] * 4 + [(10, True, 0), (11, True, 1)]
    assert run.profile["world_size"] == 2
