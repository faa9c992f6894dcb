"""What tracing adds to a kernel launch, on a late attach. Without a GPU the launches fail, and the figures say so."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from benchmarks import tracers
from benchmarks.bench import Bench, Worker, expect, using, worker
from benchmarks.callers import CALLS, added_ns, rounds
from benchmarks.figures import Figure, mean
from benchmarks.rounds import OURS, UNTRACED, race
from tests.gpu.machine import driver
from tests.paths import PROGRAMS

_LONG_ROUND = 50_000


def run(bench: Bench) -> Iterator[Figure]:
    # A machine's own driver is used where it lies. It belongs with its kernel module.
    env = {} if driver().version else using(bench.private("cuda"))
    launch = "A launch" if driver().gpus else "A launch that fails, with no GPU"
    with ExitStack() as stack:
        command = sys.executable, PROGRAMS / "gpu/launcher.py"
        untraced, traced = (stack.enter_context(worker(*command, env=env)) for _ in range(2))
        yield Figure(f"{launch}: untraced, from Python", _best_ns(untraced), "ns")

        with tracers.ebpf_trace(bench, traced.pid, "--lib", "cuda", "--exact") as tracer:
            cost_ns = added_ns("launch", untraced, {"ours": traced}, rounds(bench))["ours"]
            tracer.stop()
            expect(
                "the count of launches",
                tracers.total(tracer.profile(), "calls")["cuLaunchKernel"],
                CALLS * rounds(bench),
            )
        yield Figure(f"{launch}: what `--exact` adds", cost_ns, "ns")

        with tracers.ebpf_trace(bench, traced.pid, "--lib", "cuda"):
            loops = {
                OURS: partial(traced.ask, "launch", _LONG_ROUND),
                UNTRACED: partial(untraced.ask, "launch", _LONG_ROUND),
            }
            pairs = zip(*race(loops, bench.rounds(41, 11)).values(), strict=True)
        yield mean(f"{launch}: a loop of them, under the budget", [ours / plain for ours, plain in pairs], "x")


def _best_ns(launcher: Worker) -> float:
    return min(launcher.ask("launch", CALLS) for _ in range(100))
