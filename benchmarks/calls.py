"""The cost of one traced call, beside empty probes, bpftrace and BCC's funclatency."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import NamedTuple

from benchmarks import intervals, tracers
from benchmarks.bench import Bench, expect
from benchmarks.callers import CALLS, added_ns, caller
from benchmarks.figures import CONTROL_CONFIDENCE, Figure, mean
from benchmarks.rounds import OURS

_EMPTY, _CONTROL = "empty probes", "empty probes again"
_PEERS = ("bpftrace", "funclatency")
_PAYLOAD_BYTES = 64
_ROUNDS = 150


class _Call(NamedTuple):
    functions: tuple[str, ...]
    is_sized: bool = False
    times_cheaper: float | None = None
    """Than the faster peer."""


_CALLS = {
    "mpi": (_Call(("MPI_Comm_rank",)), _Call(("MPI_Allreduce",), True), _Call(("MPI_Send", "MPI_Recv"), True)),
    "omp": (_Call(("GOMP_barrier",), times_cheaper=4),),
    "cuda": (_Call(("cuCtxSynchronize",), times_cheaper=5),),
}


def _sitting(bench: Bench, lib: str, with_peers: bool) -> dict[_Call, dict[str, float]]:
    """Each call's cost in nanoseconds under each contestant. Peers record no bytes, so they trace only the first."""
    calls = _CALLS[lib]
    [plain] = calls[0].functions
    with ExitStack() as stack:
        untraced, _ = stack.enter_context(caller(bench, lib))
        workers, libraries = {}, {}
        for name in (OURS, _EMPTY, _CONTROL, *_PEERS * with_peers):
            workers[name], libraries[name] = stack.enter_context(caller(bench, lib))
        ours = stack.enter_context(tracers.ebpf_trace(bench, workers[OURS].pid, "--lib", lib, "--exact"))
        functions = [name for call in calls for name in call.functions]
        for name in (_EMPTY, _CONTROL):
            stack.enter_context(tracers.empty_probes(libraries[name], functions, workers[name].pid))
        if with_peers:
            bpftrace = stack.enter_context(tracers.bpftrace(bench, libraries["bpftrace"], [plain]))
            funclatency = stack.enter_context(
                tracers.funclatency(bench, libraries["funclatency"], plain, workers["funclatency"].pid)
            )

        costs = {}
        for call in calls:
            racing = {name: each for name, each in workers.items() if not (call.is_sized and name in _PEERS)}
            turn_ns = added_ns("+".join(call.functions), untraced, racing, _ROUNDS)
            costs[call] = {name: cost / len(call.functions) for name, cost in turn_ns.items()}

        made = CALLS * _ROUNDS
        ours.stop()
        for call in calls:
            for name in call.functions:
                expect(f"ebpf-trace's count of {name}", tracers.total(ours.profile(), "calls")[name], made)
                sent = made * _PAYLOAD_BYTES * call.is_sized
                expect(f"the bytes of {name}", tracers.total(ours.profile(), "bytes")[name], sent)
        if with_peers:
            bpftrace.stop()
            expect("bpftrace's count", tracers.bpftrace_calls(bpftrace), made)
            funclatency.stop()
            expect("funclatency's count", tracers.funclatency_calls(funclatency), made)
    return costs


def _figures(call: _Call, sittings: list[Mapping[str, float]]) -> Iterator[Figure]:
    label = " and ".join(f"`{name}`" for name in call.functions) + ", with bytes" * call.is_sized
    for name in sittings[0]:
        if name != _CONTROL:
            yield mean(f"{label}: {name}", [costs[name] for costs in sittings if name in costs], "ns")
    control = intervals.mean([costs[_CONTROL] / costs[_EMPTY] for costs in sittings], CONTROL_CONFIDENCE)
    yield Figure(f"{label}: control", control, "x", straddles=1)
    ratios = [2 * costs[OURS] / (costs[_EMPTY] + costs[_CONTROL]) for costs in sittings]
    yield mean(f"{label}: ebpf-trace over empty probes", ratios, "x", 1.35 if call.is_sized else 1.15)
    if leads := [min(map(costs.__getitem__, _PEERS)) / costs[OURS] for costs in sittings if _PEERS[0] in costs]:
        yield Figure(
            f"{label}: the faster peer over ebpf-trace", intervals.mean(leads), "x", at_least=call.times_cheaper
        )


def run(bench: Bench) -> Iterator[Figure]:
    """Where a process's pages lie moves its cost by a percent or so, which only new processes average out."""
    for lib, calls in _CALLS.items():
        sittings = [_sitting(bench, lib, with_peers=number % 2 == 0) for number in range(bench.rounds(6, 2))]
        for call in calls:
            yield from _figures(call, [costs[call] for costs in sittings])
