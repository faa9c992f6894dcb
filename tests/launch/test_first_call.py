"""A started command and its descendants are exact from their first call."""

import json
import subprocess

import pytest

from tests.drivers.on_cue import await_probe, barrier_counts
from tests.harness import ENVIRONMENT, MPI, MPIS, OMP, mpirun, started, trace
from tests.paths import SYSTEM_PYTHON

pytestmark = pytest.mark.kernel


def test_a_region_opened_before_main(omp_at_once, env):
    run = trace(omp_at_once, options=OMP, env=env)
    assert (run.status, run.stdout) == (0, "done\n")
    assert run.calls() == {"GOMP_parallel": 3, "GOMP_barrier": 6}
    assert all(row["exact"] for row in run.rows(comm="omp_at_once").values())
    assert run.stderr.count("ebpf-trace: tracing") == 1 and "GOMP_parallel" in run.stderr


@pytest.mark.parametrize(
    ("oddity", "counts", "stdout"),
    [
        ("plain", [100], ""),
        ("thread", [100], ""),
        ("exec", [100], ""),
        ("fork", [50, 100], ""),
        ("handler", [100], "2\n"),
    ],
)
def test_calls_straight_after_dlopen(dlopen_then_call, env, oddity, counts, stdout):
    run = trace(dlopen_then_call, oddity, options=OMP, env=env)
    assert (run.status, run.stdout) == (0, stdout)
    assert barrier_counts(run.profile) == [(count, True) for count in counts]


@pytest.mark.parametrize("how", ["fork", "vfork"])
def test_a_crowd_of_short_descendants(build, omp_at_once, env, how):
    run = trace("sh", "-c", '"$@"; exit', "sh", build("spawns.c"), how, 20, omp_at_once, options=OMP, env=env)
    assert (run.status, run.stdout) == (0, "done\n" * 20)
    assert run.calls() == {"GOMP_parallel": 60, "GOMP_barrier": 120}
    assert all(exact for _, exact in barrier_counts(run.profile))


@pytest.mark.parametrize("mpi", MPIS)
def test_every_rank_under_a_launcher(build, mpi):
    run = trace(*mpirun(mpi, build("barriers_at_once.c", compiler=f"mpicc.{mpi}"), ranks=4), options=MPI)
    assert (run.status, run.stdout) == (0, "")
    assert sorted((each["rank"], each["world_size"]) for each in run.processes) == [(rank, 4) for rank in range(4)]
    for rank in range(4):
        rows = run.rows(rank=rank)
        assert [rows[name]["calls"] for name in ("MPI_Init", "MPI_Barrier", "MPI_Finalize")] == [1, 25, 1]
        assert all(row["exact"] for row in rows.values())


def test_mpi4py():
    script = "from mpi4py import MPI\nfor _ in range(25): MPI.COMM_WORLD.Barrier()"
    run = trace(*mpirun("openmpi", SYSTEM_PYTHON, "-c", script), options=MPI)
    assert run.status == 0
    for rank in range(2):
        rows = run.rows(rank=rank)
        assert [rows[name]["calls"] for name in ("MPI_Init_thread", "MPI_Barrier", "MPI_Finalize")] == [1, 25, 1]
        assert all(row["exact"] for row in rows.values())


def test_a_library_is_loaded_dropped_and_loaded_again(on_cue, gomp):
    cues = f"load {gomp}\ncall 3\nunload\n" * 4
    run = trace("sh", "-c", 'printf "$1" | "$0"', on_cue, cues, options=OMP)
    assert barrier_counts(run.profile) == [(12, True)]


def test_a_thread_that_blocks_the_signal_is_marked(dlopen_then_call, env, tmp_path):
    options = (*OMP, "--func", "GOMP_barrier", "-o", tmp_path / "profile.json")
    with started("sh", "-c", 'echo $$; exec "$0" blocked', dlopen_then_call, options=options, env=env) as command:
        pid = int(command.stdout.readline())
        assert command.stdout.readline() == "loaded\n"
        await_probe(pid)
        command.communicate("\n")
    [(calls, exact)] = barrier_counts(json.loads((tmp_path / "profile.json").read_text()))
    assert 100 <= calls <= 200 and not exact


def test_a_signal_blocked_only_during_dlopen_never_reaches_the_program(dlopen_then_call, env):
    run = trace(dlopen_then_call, "unblocked", options=OMP, env=env)
    [(calls, exact)] = barrier_counts(run.profile)
    assert run.stdout == "0\n" and 100 <= calls <= 200 and not exact


@pytest.mark.parametrize("arguments", [(), ("leak",)])
def test_leak_sanitizer_gives_its_verdict(build, env, arguments):
    program = build("leak.c", "-fsanitize=address", "-lgomp")
    untraced = subprocess.run([program, *arguments], env=ENVIRONMENT | env, capture_output=True, text=True)
    run = trace(program, *arguments, options=OMP, env=env)
    assert run.status == untraced.returncode == len(arguments)
    assert ("detected memory leaks" in run.stderr) == bool(arguments)
    assert barrier_counts(run.profile) == [(10, True)]


def test_a_debugger_can_trace_its_own_child(omp_at_once, env, tmp_path):
    run = trace("strace", "-f", "-o", tmp_path / "calls", omp_at_once, options=OMP, env=env)
    assert (run.status, run.stdout) == (0, "done\n")
    assert 'write(1, "done\\n", 5)' in (tmp_path / "calls").read_text()
    assert all(count == (6, True) or not count[1] for count in barrier_counts(run.profile))


def test_without_ptrace_it_says_so_and_follows(on_cue, gomp, tmp_path):
    options = (*OMP, "--func", "GOMP_barrier", "-o", tmp_path / "profile.json")
    prefix = ("strace", "-f", "--seccomp-bpf", "-e", "trace=reboot", "-o", "/dev/null")
    with started(on_cue, gomp, options=options, prefix=prefix) as command:
        await_probe(int(command.stdout.readline()))
        _, said = command.communicate("call 7\n")
    assert command.returncode == 0 and "cannot be held" in said
    assert barrier_counts(json.loads((tmp_path / "profile.json").read_text())) == [(7, False)]
