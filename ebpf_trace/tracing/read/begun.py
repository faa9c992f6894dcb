"""How many collectives a process has begun on each communicator. A rank that has skipped one has a lower count."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from ebpf_trace.kernel.constants import DetailKind
from ebpf_trace.profile.model import CommunicatorTime, FunctionRow
from ebpf_trace.tracing.read.kernel_records import KernelRecords
from ebpf_trace.tracing.traced_process import NumberedFunction, TracedProcess


def with_begun(
    times: Sequence[CommunicatorTime],
    records: KernelRecords,
    functions: Sequence[NumberedFunction],
    rows: Mapping[tuple[str, str], FunctionRow],
) -> tuple[CommunicatorTime, ...]:
    """Fills in `begun`, if every collective was seen. It adds the communicators whose first call is in flight.

    Call it only for a process that was traced from before MPI_Init, and has lost no call and made no pause.
    """
    process = records.process
    if process.collectives is None:
        process.collectives = _probed_collectives(process.traced)
    finished: Counter[tuple[str, str]] = Counter()
    begun: Counter[Hashable] = Counter()
    for function, packed, (calls, *_) in records.details[DetailKind.PARTY]:
        api, communicator = functions[function].api, process.communicators.party(packed).communicator
        if (api.lib, api.name) in process.collectives:
            finished[api.lib, api.name] += calls
            begun[communicator and communicator.identity] += calls
    waiting = [call.communicator for call, _ in records.in_flight if (call.lib, call.name) in process.collectives]
    begun.update(communicator and communicator.identity for communicator in waiting)

    # The rows were read last, so their counts also differ if a call has returned since the details were read.
    # A library that was probed late has inexact rows, but nothing is missing from them if MPI_Init was seen.
    complete = all(
        row.calls == finished[key] and not row.sampled and (row.exact or row.lib in process.traced.late)
        for key, row in rows.items()
        if key in process.collectives
    )
    if not (process.collectives and complete) or begun[None]:
        return tuple(times)
    new = set(waiting).difference(each.communicator for each in times)
    every = (*times, *(CommunicatorTime(communicator, 0, 0) for communicator in new if communicator))
    return tuple(
        replace(each, begun=begun[identity]) if (identity := each.communicator.identity) else each for each in every
    )


def _probed_collectives(traced: TracedProcess) -> frozenset[tuple[str, str]]:
    """The library and name of each function that begins a collective on a communicator. Empty if any is not probed."""
    found = set()
    for file, plan in traced.inspection.plans.items():
        for index, function in enumerate(traced.inspection.facts[file].functions if plan.layout else ()):
            if function.api.begins_collective:
                if not plan.placements.get(index):
                    return frozenset()
                found.add((function.api.lib, function.api.name))
    return frozenset(found)
