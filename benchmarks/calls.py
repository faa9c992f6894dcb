"""The cost of one traced call, beside empty probes, bpftrace and BCC's funclatency."""

from collections.abc import Iterator
from contextlib import ExitStack

from benchmarks import tracers
from benchmarks.bench import Bench, expect
from benchmarks.callers import CALLS, added_ns, caller, rounds
from benchmarks.figures import Figure

_OURS, _EMPTY = "ebpf-trace", "empty probes"
_PAYLOAD_BYTES = 64


def _costs_ns(bench: Bench, lib: str, functions: list[str], sized: bool) -> dict[str, float]:
    """Peers record no bytes, so they sit out the calls that have some."""
    with ExitStack() as stack:
        names = [_OURS, _EMPTY] if sized else [_OURS, _EMPTY, "bpftrace", "funclatency"]
        untraced, _ = stack.enter_context(caller(bench, lib))
        workers, libraries = {}, {}
        for name in names:
            workers[name], libraries[name] = stack.enter_context(caller(bench, lib))
        ours = stack.enter_context(tracers.ebpf_trace(bench, workers[_OURS].pid, "--lib", lib, "--exact"))
        stack.enter_context(tracers.empty_probes(libraries[_EMPTY], functions, workers[_EMPTY].pid))
        if not sized:
            bpftrace = stack.enter_context(tracers.bpftrace(bench, libraries["bpftrace"], functions))
            funclatency = stack.enter_context(
                tracers.funclatency(bench, libraries["funclatency"], functions[0], workers["funclatency"].pid)
            )

        costs = added_ns(bench, "+".join(functions), untraced, workers)

        calls = CALLS * rounds(bench)
        ours.stop()
        for name in functions:
            expect(f"ebpf-trace's count of {name}", tracers.total(ours.profile(), "calls")[name], calls)
            if sized:
                expect(f"the bytes of {name}", tracers.total(ours.profile(), "bytes")[name], calls * _PAYLOAD_BYTES)
        if not sized:
            bpftrace.stop()
            expect("bpftrace's count", tracers.bpftrace_calls(bpftrace), calls)
            funclatency.stop()
            expect("funclatency's count", tracers.funclatency_calls(funclatency), calls)
    return {name: cost / len(functions) for name, cost in costs.items()}


def run(bench: Bench) -> Iterator[Figure]:
    for lib, function, times_cheaper in (
        ("mpi", "MPI_Comm_rank", None),
        ("omp", "GOMP_barrier", 4),
        ("cuda", "cuCtxSynchronize", 5),
    ):
        costs = _costs_ns(bench, lib, [function], sized=False)
        yield from (Figure(f"`{function}`: {name}", cost, "ns") for name, cost in costs.items())
        yield Figure(f"`{function}`: ebpf-trace over empty probes", costs[_OURS] / costs[_EMPTY], "x", at_most=1.3)
        peer = min(costs["bpftrace"], costs["funclatency"])
        yield Figure(f"`{function}`: the faster peer over ebpf-trace", peer / costs[_OURS], "x", at_least=times_cheaper)


def run_with_bytes(bench: Bench) -> Iterator[Figure]:
    for functions in (["MPI_Allreduce"], ["MPI_Send", "MPI_Recv"]):
        label = " and ".join(f"`{name}`" for name in functions)
        costs = _costs_ns(bench, "mpi", functions, sized=True)
        yield from (Figure(f"{label}: {name}", cost, "ns") for name, cost in costs.items())
        yield Figure(f"{label}: ebpf-trace over empty probes", costs[_OURS] / costs[_EMPTY], "x", at_most=1.45)
