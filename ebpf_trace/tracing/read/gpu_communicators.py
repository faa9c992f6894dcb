"""A process's GPU collectives by communicator, and how many it has issued on each."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from struct import Struct
from typing import NamedTuple

from ebpf_trace.abi.gpu_objects import GpuObjects, Membership, membership
from ebpf_trace.kernel.constants import DetailKind
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.kernel.reader_records import GpuCommunicator
from ebpf_trace.process.handle import Gone, Unreadable
from ebpf_trace.profile import sums
from ebpf_trace.profile.communicators import Communicator
from ebpf_trace.profile.model import CommunicatorTime, FunctionRow
from ebpf_trace.tracing.read.in_flight import frames_of
from ebpf_trace.tracing.read.kernel_records import KernelRecords
from ebpf_trace.tracing.read.parties import whole_run_numbers
from ebpf_trace.tracing.traced_process import NumberedFunction, TracedProcess

_RECORD = Struct("=4Q")


class _Library(NamedTuple):
    """One build of a library of GPU collectives in a process."""

    lib: str
    objects: GpuObjects
    is_fully_probed: bool
    """Every function that begins a collective has a probe."""


def gpu_communicators(
    records: KernelRecords,
    maps: Maps,
    functions: Sequence[NumberedFunction],
    rows: Mapping[tuple[str, str], FunctionRow],
    is_whole: bool,
) -> tuple[CommunicatorTime, ...]:
    """`rows` are by library and name. `is_whole` says that the process has lost no call and made no pause."""
    traced = records.process.traced
    libraries = list(_libraries(traced))
    described = {
        number: GpuCommunicator.from_buffer_copy(_RECORD.pack(*words))
        for _, number, words in records.details[DetailKind.GPU_COMMUNICATOR]
    }
    members = {number: membership(each.hash, each.rank, each.size) for number, each in described.items()}
    times, issued, by_function = [], Counter[int](), Counter[tuple[str, str]]()
    for function, number, (calls, total_ns, _, _) in records.details[DetailKind.ON_GPU_COMMUNICATOR]:
        api = functions[function].api
        if calls and (row := rows.get((api.lib, api.name))):
            is_collective, numbers = api.category == "collective", whole_run_numbers(row, calls, total_ns)
            times.append(_row(api.lib, members.get(number), *numbers, is_collective, row.sampled))
            issued[number] += calls * is_collective
            by_function[api.lib, api.name] += calls
    if not libraries:
        return sums.combine(times)

    lib = libraries[0].lib
    launched = {} if traced.ended_ns else _launched(libraries, [each.address for each in described.values()])
    begun: dict[Membership, int | None] = defaultdict(int)
    # The rows were read last, so their counts also differ if a call has returned since the details were read.
    own = (row for row in rows.values() if row.lib == lib and row.category == "collective")
    saw_all = all(row.calls == by_function[lib, row.name] and not (row.sampled or row.errors) for row in own)
    if is_whole and saw_all and lib not in traced.inexact and all(each.is_fully_probed for each in libraries):
        issued.update(_in_flight(records, maps, functions))
        for number, member in members.items() if not issued[0] else ():
            so_far = begun[member]
            begun[member] = so_far + issued[number] if so_far is not None and described[number].is_new else None
    times += (_row(lib, member, 0, 0, False, False) for member in {*launched, *begun})
    counted = (
        replace(each, begun=begun.get(member), launched=launched.get(member))
        for each in sums.combine(times)
        for member in [Membership(each.communicator.context, each.rank or 0, each.communicator.size or 0)]
    )
    return tuple(sorted(counted, key=lambda each: (-each.total_ns, each.communicator.context or 0)))


def _row(
    lib: str, member: Membership | None, calls: int, total_ns: int, is_collective: bool, sampled: bool
) -> CommunicatorTime:
    communicator = Communicator(member.context, size=member.size) if member else Communicator()
    collective = (calls, total_ns) if is_collective else (0, 0)
    rank = member.rank if member else None
    return CommunicatorTime(communicator, calls, total_ns, *collective, sampled=sampled, lib=lib, rank=rank)


def _libraries(traced: TracedProcess) -> Iterator[_Library]:
    inspection = traced.inspection
    plans = {file: plan for file, plan in inspection.plans.items() if plan.layout and plan.layout.collectives}
    for code in inspection.space if plans else ():
        plan = plans.pop(code.file, None) if code.file else None
        if code.file and plan and plan.layout and plan.layout.collectives:
            apis = {index: each.api for index, each in enumerate(inspection.facts[code.file].functions)}
            found = {index: api for index, api in apis.items() if api.begins_gpu_collective}
            if found:
                objects = GpuObjects(traced.handle.read, plan.layout.collectives, plan.load_bias(code.mapping))
                yield _Library(next(iter(found.values())).lib, objects, all(map(plan.placements.get, found)))


def _launched(libraries: Sequence[_Library], addresses: Sequence[int]) -> dict[Membership, int]:
    """The library's own counts. With two builds in the process, we do not know whose an address is."""
    with suppress(Gone, Unreadable):
        return libraries[0].objects.launched(addresses) if len(libraries) == 1 else {}
    return {}


def _in_flight(records: KernelRecords, maps: Maps, functions: Sequence[NumberedFunction]) -> Iterator[int]:
    """The communicator of each collective that has not returned."""
    for index in records.threads:
        for frame in frames_of(maps.threads[index]):
            if (
                frame.detail_kind == DetailKind.ON_GPU_COMMUNICATOR
                and functions[frame.function].api.begins_gpu_collective
            ):
                yield frame.detail_id
