"""Steering the programs that these tests trace, and looking at them from outside."""

import os
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from ebpf_trace.linux import procfs
from ebpf_trace.process.handle import ProcessHandle, Unmapped, Unreadable
from tests.harness import EBPF_TRACE, running, until

OMP = ("--exact", "--lib", "omp")
MPI = ("--exact", "--lib", "mpi")
SYSTEM_PYTHON = "/usr/bin/python3"


def system_library(name):
    return Path(subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()).resolve()


class Cued:
    """A running tests/programs/on_cue.c. `pid` is that of the process that answered last, in its own namespace."""

    def __init__(self, process):
        self.process = process
        self.pid = int(process.stdout.readline())

    def __call__(self, *words):
        print(*words, file=self.process.stdin, flush=True)
        self.pid = int(self.process.stdout.readline())
        return self.pid

    def end(self):
        self.process.stdin.close()
        assert self.process.wait() == 0


@contextmanager
def cued(*command, **popen):
    with running(*command, errors="surrogateescape", **popen) as process:
        yield Cued(process)


@contextmanager
def started(*command, options=OMP, prefix=(), **popen):
    """`ebpf-trace -- COMMAND`, still running."""
    with running(*prefix, EBPF_TRACE, *options, "--", *command, **{"stderr": subprocess.PIPE} | popen) as process:
        yield process


def patched(pid, name=""):
    """The mapped files, with `name` in their path, whose code in this process is not what is on disk."""
    with ProcessHandle(pid) as target:
        found = set()
        for mapping in target.mappings(executable_only=True):
            if name in mapping.path and not _is_as_on_disk(target, mapping):
                found.add(mapping.path)
        return found


def _is_as_on_disk(target, mapping):
    """False for one that goes while it is read, so that a test which waits for clean code looks again."""
    with suppress(Unmapped, Unreadable), open(target.open(mapping), "rb") as file:
        code = os.pread(file.fileno(), mapping.end - mapping.start, mapping.offset)
        return target.read(mapping.start, len(code)) == code
    return False


def await_probe(pid, name="gomp"):
    """Traced with `--func GOMP_barrier`, a process's calls count from here on."""
    until(lambda: patched(pid, name))
    time.sleep(0.25)  # Its slot is switched on just after the probe is placed.


def is_running(pid):
    found = procfs.stat(pid)
    return bool(found and found.state not in "ZX")


def barriers(process):
    """(calls, exact) of one of a profile's processes."""
    return next(((row["calls"], row["exact"]) for row in process["functions"] if row["name"] == "GOMP_barrier"), None)


def barrier_counts(profile):
    return sorted(filter(None, map(barriers, profile["processes"])))


def ptracer_of(pid):
    """The process that holds this one, or 0."""
    thread = int(procfs.status(pid).get(b"TracerPid", [0])[0])
    return thread and int(procfs.status(thread).get(b"Tgid", [0])[0])
