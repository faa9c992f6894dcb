"""The cost of one traced call as more processes are traced."""

from collections.abc import Iterator
from contextlib import ExitStack

from benchmarks import tracers
from benchmarks.bench import Bench, expect
from benchmarks.callers import CALLS, added_ns, caller, rounds
from benchmarks.figures import Figure

_FUNCTION = "MPI_Comm_rank"


def run(bench: Bench) -> Iterator[Figure]:
    with ExitStack() as stack:
        untraced, _ = stack.enter_context(caller(bench, "mpi"))
        workers, ours = {}, {}
        for count in (1, 16, 64, 128):
            started, _ = stack.enter_context(caller(bench, "mpi", count))
            workers[str(count)] = started
            ours[count] = stack.enter_context(tracers.ebpf_trace(bench, started.pid, "--lib", "mpi", "--exact"))
        costs = added_ns(_FUNCTION, untraced, workers, rounds(bench))
        for count, tracer in ours.items():
            tracer.stop()
            expect("processes traced", len(tracer.profile()["processes"]), count)
            expect("calls counted", tracers.total(tracer.profile(), "calls")[_FUNCTION], CALLS * rounds(bench))
    alone = costs.pop("1")
    yield Figure(f"`{_FUNCTION}` with one process traced", alone, "ns")
    yield from (Figure(f"with {count} over with one", cost / alone, "x", at_most=1.2) for count, cost in costs.items())
