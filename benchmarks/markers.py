"""The cost of one of our own region markers in C, with the loop around it."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import tracers
from benchmarks.bench import Bench, expect, worker
from benchmarks.figures import Figure, mean
from ebpf_trace import include

_UNTRACED_PAIRS, _TRACED_PAIRS = 10_000_000, 10_000


def run(bench: Bench) -> Iterator[Figure]:
    rounds = range(bench.size(21, 3))
    with worker(bench.build("markers.c", f"-I{Path(include.__file__).parent}")) as program:
        yield mean("A marker when nobody traces", [program.ask(_UNTRACED_PAIRS) for _ in rounds], "ns", at_most=5)
        with tracers.ebpf_trace(bench, program.pid, "--exact") as ours:
            costs_ns = [program.ask(_TRACED_PAIRS) for _ in rounds]
            ours.stop()
            [process] = ours.profile()["processes"]
            expect("the passes", [region["calls"] for region in process["regions"]], [_TRACED_PAIRS * len(rounds)])
        yield mean("A marker that is traced", costs_ns, "ns")
