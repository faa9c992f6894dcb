"""A launcher that is known to make no traced call starts before the tracer is ready. Its ranks are still exact."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from tests.drivers.on_cue import barrier_counts
from tests.harness import EBPF_TRACE, OMP, changed_bytes, started, trace

pytestmark = pytest.mark.kernel


@pytest.fixture
def launcher(tmp_path):
    """A double: a shell under a launcher's name."""
    return shutil.copy("/bin/sh", tmp_path / "mpirun")


def test_only_the_first_run_holds_the_launcher(launcher, omp_at_once, env, tmp_path):
    output, was_held = tmp_path / "profile.json", []
    line = (launcher, "-c", 'echo $$; read _; "$0" & "$0"; wait', omp_at_once)
    for _ in range(2):
        with started(*line, options=(*OMP, "-o", output), env=env) as command:
            was_held.append(bool(changed_bytes(int(command.stdout.readline()), "ld-linux")))
            assert command.communicate("\n")[0] == "done\n" * 2
        assert barrier_counts(json.loads(output.read_text())) == [(6, True)] * 2
    assert was_held == [True, False]


def test_children_that_come_at_once_wait_and_a_bad_output_still_stops_it(launcher, omp_at_once, env):
    line = (launcher, "-c", '"$0" & "$0"; wait', omp_at_once)
    for _ in range(2):
        assert barrier_counts(trace(*line, options=OMP, env=env).profile) == [(6, True)] * 2
    refused = trace(*line, options=(*OMP, "-o", "/nowhere/profile.json"), env=env)
    assert (refused.status, refused.stdout) == (1, "")


def test_a_launcher_that_makes_calls_or_has_been_replaced_is_held(launcher, omp_at_once, env):
    assert trace(launcher, "-c", "true", options=OMP).status == 0
    shutil.copy(omp_at_once, launcher)
    for _ in range(2):
        assert barrier_counts(trace(launcher, options=OMP, env=env).profile) == [(6, True)]


def test_a_launcher_whose_fork_makes_calls_without_an_exec_is_held(tmp_path):
    launcher = shutil.copy(os.path.realpath(sys.executable), tmp_path / "mpirun")
    code = "import ctypes, os; os.wait() if os.fork() else ctypes.CDLL('libgomp.so.1').GOMP_barrier()"
    for _ in range(2):
        run = trace(launcher, "-c", code, options=OMP, env={"PYTHONHOME": sys.base_prefix})
        assert barrier_counts(run.profile) == [(1, True)]


def test_a_tracer_whose_supervisor_dies_before_the_handover_says_nothing():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    ours.close()
    with theirs:
        line = [EBPF_TRACE, "--started-by", str(theirs.fileno())]
        done = subprocess.run(line, pass_fds=[theirs.fileno()], capture_output=True, text=True, timeout=60)
    assert done.stdout + done.stderr == ""
