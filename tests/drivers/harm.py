"""Steps the programs of tests/programs/harm/, each of which a careless probe would crash."""

import os
import resource
from collections import Counter
from contextlib import contextmanager, suppress

from tests.harness import PATIENCE_S, running

SONAMES = {"openmpi": "libmpi.so.40", "mpich": "libmpich.so.12"}
LINKS = ("session", "multi", "perf")
CALLS = {"MPI_Send": 10, "MPI_Barrier": 100}
STATUS = 7
FEW = ("--exclude", "MPI_[!SB]*")
"""Perf links close one at a time, in about 0.1 s each."""


class Stepped:
    def __init__(self, process):
        self._process = process
        self.pid = process.pid
        self._output = ""

    def _read_to(self, word):
        while line := self._process.stdout.readline():
            self._output += line
            if line == f"{word}\n":
                break

    def act(self):
        with suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), b"\n")
        self._read_to("done")

    def finish(self):
        """Its output and status."""
        rest, _ = self._process.communicate(timeout=PATIENCE_S)
        return self._output + rest, self._process.returncode


@contextmanager
def ready(command, env):
    """The program, once it has initialised MPI."""
    with running(*command, env=env) as process:
        resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
        job = Stepped(process)
        job._read_to("ready")
        yield job


def untraced(command, env):
    with ready(command, env) as job:
        output, status = job.finish()
    assert status == STATUS and output.count("\n") == CALLS["MPI_Send"] + 2, output
    return output, status


def pids(jobs):
    return ",".join(str(job.pid) for job in jobs)


def counted(run, **keys):
    """The exact counts among that process's CALLS. A call in which a thread has only just ended is still in flight."""
    counts = Counter({name: row["calls"] for name, row in run.rows(**keys).items() if row["exact"]})
    counts.update(call["name"] for call in run.process(**keys)["in_flight"])
    return {name: counts[name] for name in CALLS}
