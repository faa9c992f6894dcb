"""How soon the tracer is ready and gone, and how large it is, with a whole library traced."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from benchmarks import footprint, tracers
from benchmarks.bench import Bench, Worker, expect
from benchmarks.callers import caller
from benchmarks.figures import Figure, mean
from benchmarks.rounds import race
from ebpf_trace.linux import procfs

_FUNCTIONS = {"mpi": "MPI_Comm_rank", "cuda": "cuCtxSynchronize"}
_CALLS = 100
_SETTLE_S = 1.2
"""Long enough for the tracer to have read its maps."""


class _Attachment(NamedTuple):
    ready_s: float
    gone_s: float
    resident_mb: float


def _once(
    bench: Bench, lib: str, target: Worker, processes: int = 1, prefix: Sequence[str] = (), settle_s: float = 0
) -> _Attachment:
    with tracers.ebpf_trace(bench, target.pid, "--lib", lib, prefix=prefix) as tracer:
        target.ask(_FUNCTIONS[lib], _CALLS)
        time.sleep(settle_s)
        resident_mb = footprint.resident_mb(procfs.with_descendants([tracer.process.pid]))
        gone_s = tracer.stop()
        expect("processes traced", len(tracer.profile()["processes"]), processes)
        expect("calls counted once ready", tracers.total(tracer.profile(), "calls")[_FUNCTIONS[lib]], _CALLS)
        return _Attachment(tracer.ready_s, gone_s, resident_mb)


def run_ready(bench: Bench) -> Iterator[Figure]:
    caches = {"ready": (), "first since boot": tracers.AFTER_BOOT, "first ever": tracers.NEVER_RUN}
    targets = {"ready": 0.35, "first since boot": 1}
    for lib in _FUNCTIONS:
        with caller(bench, lib, is_private=False) as (target, _):
            _once(bench, lib, target, settle_s=_SETTLE_S)  # It fills the caches.
            contestants = {name: partial(_once, bench, lib, target, prefix=prefix) for name, prefix in caches.items()}
            runs = race(contestants, 2, bench.seconds(10), guests=["first ever"], guests_every=3)
        for name, own in runs.items():
            yield mean(f"lib{lib}: {name}", [run.ready_s for run in own], "s", targets.get(name))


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
    """Each library is a new copy, so nothing is known of it."""
    for lib in _FUNCTIONS:
        for processes, ready_s, gone_s, resident_mb in ((1, 1.5, 0.5, 70), (128, 3, 1, None)):
            runs = []
            for _ in range(bench.rounds(5, 2)):
                with caller(bench, lib, processes) as (target, _):
                    runs.append(_once(bench, lib, target, processes, settle_s=bench.size(_SETTLE_S, 0.3)))
            ready, gone, resident = zip(*runs, strict=True)
            label = f"lib{lib}, {processes} process{'es' if processes > 1 else ''}"
            yield mean(f"{label}: ready", ready, "s", ready_s)
            yield mean(f"{label}: gone", gone, "s", gone_s)
            yield mean(f"{label}: resident", resident, "MB", resident_mb)
    yield from _peers(bench)
