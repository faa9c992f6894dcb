"""Starting the programs that hang, and finding the lines that they mark."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ebpf_trace.linux import procfs

PROGRAMS = Path(__file__).parents[1] / "programs"
MPIS = ("openmpi", "mpich")
ENVIRONMENT = os.environ | {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
}


class Running(NamedTuple):
    pid: int
    ranks: dict[int, int]
    """Each rank's PID."""


def mpirun(mpi: str, program: Path, *arguments: str, ranks: int = 2) -> list[str | Path]:
    return [f"mpirun.{mpi}", "-n", str(ranks), program, *arguments]


@contextmanager
def running(command: list[str | Path], ranks: int = 2, environment: dict[str, str] = ENVIRONMENT) -> Iterator[Running]:
    """The job, once each rank has printed its number and PID."""
    with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as job:
        try:
            pids = dict(map(int, job.stdout.readline().split()) for _ in range(ranks))
            time.sleep(0.1)
            yield Running(job.pid, pids)
        finally:
            # The launcher is left to reap its ranks and remove its shared memory.
            for pid in reversed(procfs.with_descendants([job.pid])[1:]):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            job.terminate()


def marked(source: str, mark: str) -> str:
    """Such as "hang.c:17", for the line with the comment "@mark"."""
    lines = (PROGRAMS / source).read_text().splitlines()
    [number] = [number for number, line in enumerate(lines, 1) if f"@{mark}" in line.split()]
    return f"{source}:{number}"
