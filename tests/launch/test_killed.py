"""SIGKILL of the tracer, at 200 seeded moments, leaves the job running, unstopped and unprobed.

A moment is a seeded delay after one of the tracer's milestones, so that a slow machine visits the same phases.
"""

import os
import random
import signal
import subprocess
import time
from contextlib import suppress

import pytest

from ebpf_trace.linux import procfs
from tests.harness import EBPF_TRACE, OMP, changed_bytes, ptracer_of, running, started, tracer_below, until

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

BATCHES = pytest.mark.parametrize("seed", range(10))
UNHARMED = "0 signals lost, 0 failures\n"


@pytest.fixture
def churn(build):
    return build("churn.c", "-pthread", "-lgomp")


def moments(seed):
    """(milestone, delay in seconds), the delays spread evenly over their orders of magnitude."""
    chance = random.Random(seed)
    milestones = ["starting", *["attaching", "tracing", "leaving"] * 3]
    return [(milestone, 10 ** chance.uniform(-4, -0.5 if milestone == "starting" else -1)) for milestone in milestones]


def kill(tracer, milestone, delay_s):
    """`tracer` is a pidfd."""
    with suppress(ProcessLookupError):
        if milestone == "leaving":
            signal.pidfd_send_signal(tracer, signal.SIGTERM)
        time.sleep(delay_s)
        signal.pidfd_send_signal(tracer, signal.SIGKILL)
    os.close(tracer)


def await_tracing(stderr):
    assert any(line.startswith("ebpf-trace: tracing") for line in stderr)


def assert_free(pid):
    until(lambda: not ptracer_of(pid) and not changed_bytes(pid))
    assert procfs.stat(pid).state in "RSD"


@pytest.mark.slow
@BATCHES
def test_attached(churn, env, seed):
    with running(churn, env=env) as job:
        pid = int(job.stdout.readline())
        for milestone, delay_s in moments(seed):
            with running(EBPF_TRACE, *OMP, "-p", pid, stderr=subprocess.PIPE) as tracer:
                if milestone == "attaching":
                    until(lambda: changed_bytes(pid, "gomp"))
                elif milestone != "starting":
                    await_tracing(tracer.stderr)
                kill(os.pidfd_open(tracer.pid), milestone, delay_s)
                tracer.wait()
            assert_free(pid)
        assert (job.communicate()[0], job.returncode) == (UNHARMED, 0)


@BATCHES
def test_started(churn, env, seed):
    for milestone, delay_s in moments(100 + seed):
        with started(churn, env=env) as command:
            tracer = os.pidfd_open(tracer_below(command.pid))
            if milestone == "attaching":
                until(lambda: any(map(ptracer_of, procfs.with_descendants([command.pid]))))
            elif milestone != "starting":
                await_tracing(command.stderr)
            kill(tracer, milestone, delay_s)
            if line := command.stdout.readline():
                assert_free(int(line))
                assert (command.communicate()[0], command.returncode) == (UNHARMED, 0)
            else:
                assert "the command was not run" in command.stderr.read() and command.wait() == 1
