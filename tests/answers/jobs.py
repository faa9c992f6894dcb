"""Running the programs with planted faults under the real command."""

import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.harness import EBPF_TRACE, PATIENCE_S, attached, mpirun, running

OSHRUN = ["oshrun", "--mca", "osc", "^rdma", "--mca", "memory", "^patcher", "-x", "UCX_TLS=sm,self"]


def findings(run):
    """By kind."""
    assert run.profile, run.stderr
    return {finding["kind"]: finding for finding in run.profile["findings"]}


def command(*arguments, status=0):
    """What `ebpf-trace ARGUMENTS` prints."""
    done = subprocess.run([EBPF_TRACE, *map(str, arguments)], capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr * bool(status)


@dataclass
class Held:
    """A job of mpi_faults.c that has yet to begin its work."""

    pid: int
    ranks: dict[int, int]
    gate: Path

    def release(self):
        self.gate.touch()


@contextmanager
def held(build, folder, fault, mpi="openmpi", ranks=2):
    program = build("mpi_faults.c", compiler=f"mpicc.{mpi}")
    with running(*mpirun(mpi, program, fault, folder / "go", ranks=ranks)) as job:
        yield Held(job.pid, dict(map(int, job.stdout.readline().split()) for _ in range(ranks)), folder / "go")


def watch_hanging(job, *options):
    """Traces a held job until a call that it makes first is old enough to be stuck: 3 s, and half of the window."""
    began = time.monotonic()
    with attached("-p", job.pid, *options) as tracing:
        job.release()
        time.sleep(max(time.monotonic() - began, 3) + 2)
        return tracing.stop()
