"""The tracer's own costs on a node full of real MPI ranks, while Prometheus would be scraping it."""

import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import footprint, tracers
from benchmarks.bench import MPICC, Bench, expect, using, worker
from benchmarks.figures import Figure, mean
from ebpf_trace.linux import procfs
from tests.harness import mpirun
from tests.prometheus_server import get

_FUNCTIONS = 40
_SCRAPE_EVERY_S = 15
_SETTLE_S = 2


def _scrape_s(address: str) -> float:
    began = time.perf_counter()
    expect("MPI_Alltoallv is in the scrape", 'function="MPI_Alltoallv"' in get(f"http://{address}/metrics"), True)
    return time.perf_counter() - began


def _measure(bench: Bench, program: Path, ranks: int, share: float, *options: str) -> Iterator[Figure]:
    """The targets are those of 256 ranks times `share`, above those of one process for starting and for memory."""
    env = using(bench.private("mpi")) | {"OMPI_MCA_btl_vader_backing_directory": str(bench.folder())}
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with (
        worker(*mpirun("openmpi", program, ranks=ranks), env=env, stderr=subprocess.DEVNULL) as job,
        tracers.ebpf_trace(bench, job.pid, "--listen", address, *options) as tracer,
    ):
        time.sleep(_SETTLE_S)
        ours = procfs.with_descendants([tracer.process.pid])
        _scrape_s(address)  # The first one also looks up call sites, and imports what it needs.
        began, cpu_s = time.monotonic(), footprint.cpu_s(ours)
        scrapes_s = []
        for _ in range(bench.rounds(4, 2)):
            time.sleep(_SCRAPE_EVERY_S)
            scrapes_s.append(_scrape_s(address))
        cpu_percent = 100 * (footprint.cpu_s(ours) - cpu_s) / (time.monotonic() - began)
        peak_mb, maps_mb = footprint.resident_mb(ours, peak=True), footprint.maps_mb(ours)
        tracer.stop()
    active = [sum(row["calls"] > 0 for row in each["functions"]) for each in tracer.profile()["processes"]]
    expect(f"ranks with {_FUNCTIONS} functions counted", active.count(_FUNCTIONS), ranks)

    label = ", ".join((f"{ranks} ranks", *options))
    yield Figure(f"{label}: ready", tracer.ready_s, "s", at_most=1.5 + share * (5 - 1.5))
    yield Figure(f"{label}: the tracer's share of one core", cpu_percent, "%", at_most=share * 3)
    yield Figure(f"{label}: peak resident", peak_mb, "MB", at_most=70 + share * (150 - 70))
    yield Figure(f"{label}: BPF maps, in the kernel", maps_mb, "MB")
    yield mean(f"{label}: a scrape", scrapes_s, "s", at_most=share * 1)


def run(bench: Bench) -> Iterator[Figure]:
    program = bench.build("forty_functions.c", compiler=MPICC)
    for ranks, share in bench.size([(256, 1), (25, 0.1)], [(25, 0.1)]):
        yield from _measure(bench, program, ranks, share)
        yield from _measure(bench, program, ranks, share, "--no-stacks")
