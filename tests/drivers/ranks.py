"""Starts the programs with planted faults, mpi_faults.c and hang*.c. Each of their ranks prints its number and PID."""

import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import psutil

from ebpf_trace.linux import procfs
from tests.harness import attached, mpirun, running, until

_SPIN_S = 0.04


@dataclass
class Launch:
    pid: int
    ranks: dict[int, int]
    """Each rank's PID."""
    output: TextIO

    def await_hang(self):
        """Returns once each rank has reached the place where it stays. The ranks must have printed their last line.

        From that line to that place is a few microseconds' work. So a thread is there once it sleeps, or has used far
        more CPU time than that, however busy the machine is.
        """
        before = {pid: _cpu_times(pid) for pid in self.ranks.values()}

        def has_arrived(pid):
            spinning = {thread for thread, now in _cpu_times(pid).items() if now > before[pid].get(thread, 0) + _SPIN_S}
            others = filter(None, (procfs.stat(pid, thread) for thread in set(procfs.threads(pid)) - spinning))
            return all(each.state != "R" for each in others)

        for pid in before:
            until(lambda pid=pid: has_arrived(pid))


def _cpu_times(pid):
    with suppress(psutil.NoSuchProcess):
        return {each.id: each.user_time + each.system_time for each in psutil.Process(pid).threads()}
    return {}


@dataclass
class GatedLaunch(Launch):
    gate: Path

    def release(self):
        self.gate.touch()

    def hang(self):
        """Releases a job whose fault is a hang, and returns once it hangs."""
        self.release()
        lines = [self.output.readline() for _ in self.ranks]
        assert lines == ["hanging\n"] * len(self.ranks), lines
        self.await_hang()


@contextmanager
def launched(command, ranks=2, env=None):
    """The running command, once each rank has printed its line."""
    with running(*command, env=env) as launcher:
        pids = dict(map(int, launcher.stdout.readline().split()) for _ in range(ranks))
        yield Launch(launcher.pid, pids, launcher.stdout)


@contextmanager
def gated(build, folder, fault, mpi="openmpi", ranks=2):
    """A job of mpi_faults.c that has initialised MPI. It begins its work when it is released."""
    program, gate = build("mpi_faults.c", compiler=f"mpicc.{mpi}"), folder / "go"
    with launched(mpirun(mpi, program, fault, gate, ranks=ranks), ranks) as job:
        yield GatedLaunch(job.pid, job.ranks, job.output, gate)


def watch_hanging(job, *options):
    """Traces a gated job until a call that it makes first is old enough to be stuck: 3 s, and half of the window."""
    began = time.monotonic()
    with attached("-p", job.pid, *options) as tracing:
        job.hang()
        time.sleep(max(time.monotonic() - began, 3) + 2)  # The call's age is what is being tested.
        return tracing.stop()
