"""From the kernel's records of a process's markers to its regions."""

import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from ebpf_trace.binaries.elf.file import BadElf, ElfFile
from ebpf_trace.kernel import bpf
from ebpf_trace.kernel.constants import (
    MAX_REGION_DEPTH,
    NAME_ADDRESS_BITS,
    NAME_BITS,
    NAME_IS_PHASE,
    NAME_KIND,
    REGION_NAME_BYTES,
    DetailKind,
    MapId,
    NameKind,
    PassFlag,
)
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.kernel.records import CallRecord, ThreadRecord
from ebpf_trace.profile import sums
from ebpf_trace.profile.model import FunctionRow, Process, Region, RegionCall
from ebpf_trace.profile.names import UNNAMED_REGION
from ebpf_trace.text import decode
from ebpf_trace.tracing.read.collected_process import CollectedProcess, Passes
from ebpf_trace.tracing.read.kernel_records import KernelRecords, site_of
from ebpf_trace.tracing.traced_process import NumberedFunction, TracedProcess


def _with_open_passes(maps: Maps, traced: TracedProcess, threads: Iterable[int]) -> Iterator[ThreadRecord]:
    cut_ns = maps.processes[traced.slot.number].markers_cut_ns
    return (each for each in map(maps.threads.__getitem__, threads) if each.region_depth and each.marked_ns > cut_ns)


def open_passes(maps: Maps, traced: TracedProcess, threads: Iterable[int], now_ns: int) -> Passes:
    """What the threads' open regions add to the records. One that is open when its thread ends was never closed."""
    found, record = Passes(), maps.processes[traced.slot.number]
    for thread in _with_open_passes(maps, traced, threads):
        until_ns = thread.ended_ns or now_ns
        clock_ns = until_ns - record.paused_ns(until_ns)
        for each in thread.passes[: thread.region_depth]:
            path = 0 if each.flags & PassFlag.UNRECORDED else each.path
            found.time_ns[path] += max(clock_ns - each.start_ns, 0)
            if thread.ended_ns or traced.ended_ns:
                found.calls[path] += 1
                found.unpaired[path] += 0 if each.flags & PassFlag.LAPSES else 1 + each.reentries
    return found


def open_slices(maps: Maps, traced: TracedProcess, threads: Iterable[int], now_ns: int) -> Iterator[CallRecord]:
    """The timeline's records for the regions that are open when their threads end, or tracing does."""
    for thread in _with_open_passes(maps, traced, threads):
        for each in thread.passes[: thread.region_depth]:
            duration_ns = (thread.ended_ns or now_ns) - each.began_ns
            if duration_ns >= maps.control.slower_than_ns and not each.flags & PassFlag.UNRECORDED:
                lapsed = each.flags & PassFlag.LAPSES and (thread.ended_ns or traced.ended_ns)
                who = {"serial": traced.slot.serial, "tid": thread.tid}
                what = {"detail_kind": DetailKind.REGION, "detail_id": each.name, "result": not lapsed}
                yield CallRecord(start_ns=each.began_ns, duration_ns=duration_ns, **who, **what)


class RegionBuilder:
    def __init__(self, maps: Maps, functions: Sequence[NumberedFunction]) -> None:
        self._fds = maps.fds
        self._functions = functions

    def regions(
        self, kernel: KernelRecords, rows: Iterable[FunctionRow], whole: bool
    ) -> tuple[tuple[Region, ...], int]:
        """A process's regions, and how many markers had no partner. `whole` says that no marker was missed."""
        details, passes = kernel.details, kernel.passes
        records = {path: numbers for _, path, numbers in details[DetailKind.REGION]}
        unpaired = Counter({path: numbers[0] for _, path, numbers in details[DetailKind.UNPAIRED]}) + passes.unpaired
        whole = whole and not any(may_end for _, may_end, _ in details[DetailKind.UNREAD])
        flawed = sums.undertimed(rows)
        calls: dict[int, list[RegionCall]] = defaultdict(list)
        for function, path, (count, total_ns, _, _) in details[DetailKind.IN_REGION]:
            api = self._functions[function].api
            calls[path].append(RegionCall(api.lib, api.name, count, total_ns, (api.lib, api.name) not in flawed))

        def names(path: int) -> Iterator[str]:
            for _ in range(MAX_REGION_DEPTH):
                if path in records:
                    _, _, name, path = records[path]
                    yield self.name(kernel.process, name & ~NAME_IS_PHASE)

        found = []
        for path, (count, total_ns, name, _) in records.items():
            *parents, own = reversed(list(names(path)))
            count, total_ns = count + passes.calls[path], total_ns + passes.time_ns[path]
            inside = tuple(sorted(calls[path], key=lambda call: -call.total_ns))
            phase, exact = bool(name & NAME_IS_PHASE), whole and not unpaired[path] and site_of(name) is None
            if count or total_ns:
                found.append(Region(own, count, total_ns, tuple(parents), phase, exact, inside))
        # One name can have come as text, and by its address.
        summed = sums.regions([Process(None, "", regions=tuple(found))])
        return tuple(sorted(summed, key=lambda region: (*region.parents, region.name))), unpaired.total()

    def unread(self, kernel: KernelRecords) -> dict[str, int]:
        """By function, the markers that could not be read."""
        entries = kernel.details[DetailKind.UNREAD]
        return sums.counts({self._functions[function].api.name: numbers[0]} for function, _, numbers in entries)

    def name(self, process: CollectedProcess, name: int) -> str:
        """A name that is a call site must have been looked up."""
        if name not in process.region_names:
            number = name & NAME_BITS
            match name & NAME_KIND:
                case NameKind.TEXT:
                    raw = bpf.lookup(self._fds[MapId.REGION_NAMES], struct.pack("=Q", name), REGION_NAME_BYTES)
                    text = f"#{number:x}" if raw is None else _text(raw)
                case NameKind.ADDRESS:
                    length, address = divmod(number, 1 << NAME_ADDRESS_BITS)
                    text = _constant(process, address, (length - 1) % REGION_NAME_BYTES) or f"{address:#x}"
                case NameKind.SITE:
                    text = UNNAMED_REGION + str(process.location(number))
                case NameKind.HANDLE:
                    text = f"handle {number:#x}"
                case NameKind.EVENT:
                    text = f"event {number}"
                case _:
                    text = "epoch"
            process.region_names[name] = text
        return process.region_names[name]


def _text(raw: bytes) -> str:
    """Fortran pads a name with spaces."""
    return decode(raw[: REGION_NAME_BYTES - 1].partition(b"\0")[0].rstrip(b" ")) or "(unnamed)"


def _constant(process: CollectedProcess, address: int, most_bytes: int) -> str | None:
    """Reads a name from the file that holds it. A probe cannot read a page that the process has never touched."""
    for mapping, file in process.space:
        with suppress(BadElf, OSError):
            elf = ElfFile(file.fd) if file and file.is_unchanged() else None  # It reads only the headers.
            for code in elf.code_segments[:1] if elf else ():
                within = address - (mapping.start - mapping.offset + code.offset - code.address)
                if elf and elf.is_loaded(within):
                    return _text(elf.read(within, most_bytes))
    return None
