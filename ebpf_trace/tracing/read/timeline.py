"""From the records in the timeline's ring to single calls, and single passes through regions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from ebpf_trace.abi.cuda import DIRECTIONS
from ebpf_trace.catalog.model import Api
from ebpf_trace.kernel.constants import DetailKind, FrameFlag
from ebpf_trace.kernel.records import CallRecord
from ebpf_trace.profile.model import REGIONS_LIB, Call
from ebpf_trace.tracing.read.collected_process import CollectedProcess
from ebpf_trace.tracing.read.entries import EntryBuilder
from ebpf_trace.tracing.read.kernel_records import is_address, site_of
from ebpf_trace.tracing.traced_process import NumberedFunction

_FLAGGED = (("bytes", FrameFlag.SIZED), ("peer", FrameFlag.PEER), ("tag", FrameFlag.TAG))


class CallSink(Protocol):
    def add(self, calls: Sequence[Call]) -> None: ...
    def name_process(self, pid: int, label: str) -> None: ...


def by_process(
    records: Iterable[CallRecord], processes: Mapping[int, CollectedProcess]
) -> dict[CollectedProcess, list[CallRecord]]:
    owned = defaultdict(list)
    for record in records:
        if process := processes.get(record.serial):
            owned[process].append(record)
    return owned


def addresses(records: Iterable[CallRecord]) -> Iterator[tuple[int, bool]]:
    for record in records:
        if record.detail_kind != DetailKind.REGION:
            yield record.caller, False
        elif (site := site_of(record.detail_id)) is not None:
            yield site, False
        if is_address(record.detail_kind, record.detail_id):
            yield record.detail_id, True


def calls_of(
    process: CollectedProcess, records: Iterable[CallRecord], functions: Sequence[NumberedFunction], names: EntryBuilder
) -> list[Call]:
    """Call it once the records' addresses have been looked up."""
    return [
        _pass(process, record, names)
        if record.detail_kind == DetailKind.REGION
        else _call(process, record, functions[record.function].api, names)
        for record in records
    ]


def deliver(process: CollectedProcess, rank: int | None, calls: Sequence[Call], sink: CallSink) -> None:
    sink.name_process(process.traced.handle.pid, process.comm if rank is None else f"rank {rank}: {process.comm}")
    sink.add(calls)


def _pass(process: CollectedProcess, record: CallRecord, names: EntryBuilder) -> Call:
    name = names.regions.name(process, record.detail_id)
    arguments = {"cut_short": 1} if record.result else {}
    pid = process.traced.handle.pid
    return Call(pid, record.tid, REGIONS_LIB, name, record.start_ns, record.duration_ns, arguments=arguments)


def _call(process: CollectedProcess, record: CallRecord, api: Api, names: EntryBuilder) -> Call:
    arguments: dict[str, int | str] = {name: getattr(record, name) for name, flag in _FLAGGED if record.flags & flag}
    if record.flags & FrameFlag.VALUE:
        arguments["value"] = record.value - (record.value >> 63 << 64) * bool(api.value and api.value.signed)
    if record.flags & FrameFlag.FAILED:
        arguments["error"] = names.error_name(api, record.result)
    match record.detail_kind:
        case DetailKind.KERNEL:
            arguments["kernel"] = names.kernel_name(process, record.detail_id)
        case DetailKind.DIRECTION:
            arguments["direction"] = DIRECTIONS[record.detail_id]
        case DetailKind.PARALLEL:
            arguments["region"] = str(process.location(record.detail_id, exact=True))
    pid, site = process.traced.handle.pid, process.location(record.caller)
    return Call(pid, record.tid, api.lib, api.name, record.start_ns, record.duration_ns, site, arguments)
