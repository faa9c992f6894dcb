"""Runs causes.c, with each rank on a CPU of its own."""

import json
import os
import re
import shlex
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ebpf_trace.linux import procfs
from ebpf_trace.profile.file import from_json
from tests import harness

CPUS = sorted(os.sched_getaffinity(0))[:2]


def job(build, mpi, cause, steps=80, late_rank_first=":", flags=(), prefixes=((), ())):
    """`late_rank_first` is a shell command that rank 1 runs before the program. Each rank has one of `prefixes`."""
    rank = "${OMPI_COMM_WORLD_RANK:-$PMI_RANK}"
    early, late = (shlex.join(map(str, ("taskset", "-c", CPUS[-n], *prefixes[n]))) for n in (0, 1))
    script = f'if [ {rank} = 1 ]; then {late_rank_first}; exec {late} "$@"; fi; exec {early} "$@"'
    return harness.mpirun(
        mpi, "sh", "-c", script, "sh", build("causes.c", *flags, compiler=f"mpicc.{mpi}"), cause, steps
    )


def late_pid(process):
    return int(re.fullmatch(r"late (\d+)\n", process.stdout.readline())[1])


def profile_of(run):
    return from_json(json.dumps(run.profile))


def on_disk():
    """A temporary folder. /tmp may be in memory."""
    return tempfile.TemporaryDirectory(dir="/var/tmp")


@contextmanager
def hogs(folder, prefix=(), count=2):
    """Processes named `backup` that spin on rank 1's CPU."""
    program = folder / "backup"
    program.symlink_to("/bin/sh")
    with ExitStack() as stack:
        line = (*prefix, "taskset", "-c", CPUS[-1], program, "-c", "while :; do :; done")
        yield [stack.enter_context(harness.running(*line)) for _ in range(count)]


@contextmanager
def cpu_cgroup(name, share=None, weight=1):
    """Yields the `cgroup.procs` of a new cgroup with at most `share` of a CPU, and `weight` times the usual claim."""
    version_1 = Path("/sys/fs/cgroup/cpu")
    quota_us = share and round(20_000 * share)
    if version_1.is_dir():
        own = re.search(r"^\d+:(?:\w+,)*cpu(?:,\w+)*:/(.*)", procfs.read("/proc/self/cgroup").decode(), re.MULTILINE)[1]
        folder = version_1 / own
        limits = {"cpu.cfs_period_us": 20_000, "cpu.cfs_quota_us": quota_us or -1, "cpu.shares": 1024 * weight}
    else:
        folder, limits = Path("/sys/fs/cgroup"), {"cpu.max": f"{quota_us or 'max'} 20000", "cpu.weight": 100 * weight}
        (folder / "cgroup.subtree_control").write_text("+cpu")
    folder /= f"ebpf-trace-{name}-{os.getpid()}"
    folder.mkdir()
    try:
        for file, value in limits.items():
            (folder / file).write_text(str(value))
        yield folder / "cgroup.procs"
    finally:
        harness.until(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


@contextmanager
def quota(share):
    """Yields a shell command that moves its shell into a cgroup with this share of one CPU."""
    with cpu_cgroup("quota", share) as members:
        yield f"echo $$ > {members}"
