"""The kernel's memory that tracing takes, as the kernel reports it for our objects and as the machine loses it."""

import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import footprint, tracers
from benchmarks.bench import MPICC, Bench, Worker, expect, using, worker
from benchmarks.figures import Figure, mean
from ebpf_trace.linux import procfs
from tests.harness import mpirun

_FUNCTIONS = 40
_SETTLE_S = 1.5
"""For every rank to make its calls and the sampler to load, or for the kernel to free what the last tracer had."""
_KERNELS_OWN = ("VmallocUsed", "SUnreclaim", "Percpu")


def _machine_mb() -> float:
    """It has maps, task storage, programs, links and uprobes, but no ring's pages."""
    sizes = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(sizes[name].split()[0]) for name in _KERNELS_OWN) * 1024 / 1e6


def _anonymous_mb(job: Worker) -> float:
    memories = (psutil.Process(pid).memory_info() for pid in procfs.with_descendants([job.pid]))
    return sum(memory.rss - memory.shared for memory in memories) / 1e6


def _once(bench: Bench, job: Worker, ranks: int) -> tuple[float, float, float]:
    time.sleep(_SETTLE_S)
    machine_mb, anonymous_mb = _machine_mb(), _anonymous_mb(job)
    with tracers.ebpf_trace(bench, job.pid) as tracer:
        time.sleep(_SETTLE_S)
        ours = [tracer.process.pid]
        taken_mb = _machine_mb() - machine_mb + footprint.rings_mb(ours)
        found = footprint.maps_mb(ours), taken_mb, (_anonymous_mb(job) - anonymous_mb) / ranks
        tracer.stop()
    active = [sum(row["calls"] > 0 for row in each["functions"]) for each in tracer.profile()["processes"]]
    expect(f"ranks with {_FUNCTIONS} functions counted", active.count(_FUNCTIONS), ranks)
    return found


def run(bench: Bench) -> Iterator[Figure]:
    program = bench.build("forty_functions.c", compiler=MPICC)
    for ranks, target_mb, rounds in bench.size([(4, 20, 7), (256, 100, 3)], [(4, 20, 2)]):
        env = using(bench.private("mpi")) | {"OMPI_MCA_btl_vader_backing_directory": str(bench.folder())}
        with worker(*mpirun("openmpi", program, ranks=ranks), env=env, stderr=subprocess.DEVNULL) as job:
            maps, taken, copied = zip(
                *(_once(bench, job, ranks) for _ in range(bench.rounds(rounds, rounds))), strict=True
            )
        yield mean(f"{ranks} ranks: the maps, by their memlock", maps, "MB", target_mb)
        yield mean(f"{ranks} ranks: all that the kernel allocated", taken, "MB", target_mb)
        yield Figure(f"{ranks} ranks: each rank's own copies of the probed pages", copied[0], "MB")
