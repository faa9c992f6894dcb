"""Starts the programs with planted faults, mpi_faults.c and hang*.c. Each of their ranks prints its number and PID."""

import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.harness import attached, mpirun, running


@dataclass
class Launch:
    pid: int
    ranks: dict[int, int]
    """Each rank's PID."""


@dataclass
class GatedLaunch(Launch):
    gate: Path

    def release(self):
        self.gate.touch()


@contextmanager
def launched(command, ranks=2, env=None):
    """The running command, once each rank has printed its line."""
    with running(*command, env=env) as launcher:
        yield Launch(launcher.pid, dict(map(int, launcher.stdout.readline().split()) for _ in range(ranks)))


@contextmanager
def gated(build, folder, fault, mpi="openmpi", ranks=2):
    """A job of mpi_faults.c that has initialised MPI. It begins its work when it is released."""
    program, gate = build("mpi_faults.c", compiler=f"mpicc.{mpi}"), folder / "go"
    with launched(mpirun(mpi, program, fault, gate, ranks=ranks), ranks) as job:
        yield GatedLaunch(job.pid, job.ranks, gate)


def watch_hanging(job, *options):
    """Traces a gated job until a call that it makes first is old enough to be stuck: 3 s, and half of the window."""
    began = time.monotonic()
    with attached("-p", job.pid, *options) as tracing:
        job.release()
        time.sleep(max(time.monotonic() - began, 3) + 2)
        return tracing.stop()
