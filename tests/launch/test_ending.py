"""The status may come back before the kernel has closed the links. Whatever comes next must not notice."""

import json
import os
import select
import subprocess
import sys
from contextlib import contextmanager, nullcontext

import pytest

from ebpf_trace.linux import procfs
from tests.drivers.on_cue import barrier_counts
from tests.harness import EBPF_TRACE, ENVIRONMENT, OMP, delayed, ptracer_of, started

pytestmark = pytest.mark.kernel


@contextmanager
def slow_to_exit(tracer):
    """The tracer stays for as long as the block does."""
    pidfd = os.pidfd_open(tracer)
    with delayed([tracer], "exit_group", "100s"):
        yield
    assert select.select([pidfd], [], [], 60)[0]
    os.close(pidfd)


@pytest.fixture
def lingers(gomp):
    """Whether the tracer may outlast the command here: its files and the job's are all on PID 1's root."""
    one_device = len({os.stat(path).st_dev for path in ("/", "/usr", gomp, EBPF_TRACE, sys.executable)}) == 1
    return one_device and procfs.read("/proc/1/mountinfo") == procfs.read("/proc/self/mountinfo")


def test_all_is_written_and_let_go_when_the_status_comes_back(omp_at_once, gomp, env, tmp_path, lingers):
    output = tmp_path / "profile.json"
    line = ("sh", "-c", 'echo $$; read _; exec "$0"', omp_at_once)
    with started(*line, options=(*OMP, "-o", output), env=env, cwd=tmp_path) as command:
        tracer = ptracer_of(int(command.stdout.readline()))
        with slow_to_exit(tracer) if lingers else nullcontext():
            stdout, stderr = command.communicate("\n", timeout=60)  # It reads both pipes to their ends.
            assert (command.returncode, stdout) == (0, "done\n") and "GOMP_barrier" in stderr
            assert barrier_counts(json.loads(output.read_text())) == [(6, True)]
            os.close(os.open(gomp, os.O_WRONLY | os.O_NONBLOCK))  # A lease would make this fail.
            assert not lingers or os.readlink(f"/proc/{tracer}/cwd") == "/"


@pytest.mark.root
@pytest.mark.parametrize("folder", [".", "/"])
def test_what_the_command_ran_from_can_be_unmounted_at_once(omp_at_once, tmp_path, folder):
    script = f"""
        mount -t tmpfs none {tmp_path}; cp {omp_at_once} {tmp_path}/app
        cd {tmp_path}; cd {folder}; {EBPF_TRACE} -- {tmp_path}/app; cd /; umount {tmp_path}
    """
    done = subprocess.run(["unshare", "--mount", "sh", "-ec", script], env=ENVIRONMENT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr
