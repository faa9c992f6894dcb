"""How soon the tracer is ready and gone, and how large it is, with a whole library traced."""

import time
from collections.abc import Iterator, Sequence

from benchmarks import footprint, tracers
from benchmarks.bench import Bench, expect
from benchmarks.callers import caller
from benchmarks.figures import Figure, median
from ebpf_trace.cache import FOLDERS
from ebpf_trace.linux import procfs

_FUNCTIONS = {"mpi": "MPI_Comm_rank", "cuda": "cuCtxSynchronize"}
_CALLS = 100
_SETTLE_S = 1.2
"""Long enough for the tracer to have read its maps."""


def _once(bench: Bench, lib: str, processes: int, prefix: Sequence[str] = ()) -> tuple[float, float, float]:
    """Seconds until ready, seconds until gone, and resident megabytes."""
    with (
        caller(bench, lib, processes) as (target, _),
        tracers.ebpf_trace(bench, target.pid, "--lib", lib, prefix=prefix) as tracer,
    ):
        target.ask(_FUNCTIONS[lib], _CALLS)
        time.sleep(bench.size(_SETTLE_S, 0.3))
        resident_mb = footprint.resident_mb(procfs.with_descendants([tracer.process.pid]))
        gone_s = tracer.stop()
        expect("processes traced", len(tracer.profile()["processes"]), processes)
        expect("calls counted once ready", tracers.total(tracer.profile(), "calls")[_FUNCTIONS[lib]], _CALLS)
        return tracer.ready_s, gone_s, resident_mb


def _peers(bench: Bench) -> Iterator[Figure]:
    function = _FUNCTIONS["mpi"]
    with caller(bench, "mpi") as (target, library):
        for name, start in (
            ("bpftrace", tracers.bpftrace(bench, library, [function])),
            ("funclatency", tracers.funclatency(bench, library, function, target.pid)),
        ):
            with start as peer:
                yield Figure(f"{name}, on one function: ready", peer.ready_s, "s")
                yield Figure(f"{name}, on one function: resident", footprint.resident_mb([peer.process.pid]), "MB")
                peer.stop()


def run(bench: Bench) -> Iterator[Figure]:
    FOLDERS[0].mkdir(mode=0o700, exist_ok=True)
    nothing_compiled = tracers.after_mounting(f"mount -t tmpfs -o mode=700 none {FOLDERS[0]}")
    repeats = range(bench.size(3, 1))
    for lib in _FUNCTIONS:
        first = [_once(bench, lib, 1, nothing_compiled)[0] for _ in repeats]
        yield median(f"lib{lib}, with an empty cache: ready", first, "s", 1.5)
        _once(bench, lib, 1)  # The runs that follow find their programs compiled.
        for processes, ready_s, gone_s, resident_mb in ((1, 1.5, 0.5, 70), (128, 3, 1, None)):
            ready, gone, resident = zip(*(_once(bench, lib, processes) for _ in repeats), strict=True)
            label = f"lib{lib}, {processes} process{'es' if processes > 1 else ''}"
            yield median(f"{label}: ready", ready, "s", ready_s)
            yield median(f"{label}: gone", gone, "s", gone_s)
            yield median(f"{label}: resident", resident, "MB", resident_mb)
    yield from _peers(bench)
