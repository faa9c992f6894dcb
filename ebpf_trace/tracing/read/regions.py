"""From the kernel's records of a process's markers to its regions."""

import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from ebpf_trace.binaries.elf.file import BadElf, ElfFile
from ebpf_trace.kernel import bpf
from ebpf_trace.kernel.constants import (
    MAX_REGION_DEPTH,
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
from ebpf_trace.profile import sums
from ebpf_trace.profile.model import FunctionRow, Process, Region, RegionCall
from ebpf_trace.text import decode
from ebpf_trace.tracing.read.collected_process import CollectedProcess, Passes
from ebpf_trace.tracing.read.kernel_records import KernelRecords
from ebpf_trace.tracing.traced_process import NumberedFunction, TracedProcess


def open_passes(maps: Maps, traced: TracedProcess, threads: Iterable[int], now_ns: int) -> Passes:
    """What the threads' open regions add to the records. One that is open when its thread ends was never closed."""
    found, record = Passes(), maps.processes[traced.slot.number]
    for thread in map(maps.threads.__getitem__, threads):
        if not thread.region_depth or thread.marked_ns <= record.markers_cut_ns:
            continue
        until_ns = thread.ended_ns or now_ns
        clock_ns = until_ns - record.paused_ns(until_ns)
        for each in thread.passes[: thread.region_depth]:
            path = 0 if each.flags & PassFlag.UNRECORDED else each.path
            found.time_ns[path] += max(clock_ns - each.start_ns, 0)
            if thread.ended_ns or traced.ended_ns:
                found.calls[path] += 1
                found.unpaired[path] += 0 if each.flags & PassFlag.LAPSES else 1 + each.reentries
    return found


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
        flawed = sums.undertimed(rows)
        calls: dict[int, list[RegionCall]] = defaultdict(list)
        for function, path, (count, total_ns, _, _) in details[DetailKind.IN_REGION]:
            api = self._functions[function].api
            calls[path].append(RegionCall(api.lib, api.name, count, total_ns, (api.lib, api.name) not in flawed))

        def names(path: int) -> Iterator[str]:
            for _ in range(MAX_REGION_DEPTH):
                if path in records:
                    _, _, name, path = records[path]
                    yield self._name(kernel.process, name & ~NAME_IS_PHASE)

        found = []
        for path, (count, total_ns, name, _) in records.items():
            *parents, own = reversed(list(names(path)))
            count, total_ns = count + passes.calls[path], total_ns + passes.time_ns[path]
            inside = tuple(sorted(calls[path], key=lambda call: -call.total_ns))
            phase, exact = bool(name & NAME_IS_PHASE), whole and not unpaired[path]
            if count or total_ns:
                found.append(Region(own, count, total_ns, tuple(parents), phase, exact, inside))
        # One name can have come as text, and by its address.
        summed = sums.regions([Process(None, "", regions=tuple(found))])
        return tuple(sorted(summed, key=lambda region: (*region.parents, region.name))), unpaired.total()

    def _name(self, process: CollectedProcess, name: int) -> str:
        if name not in process.region_names:
            number = name & NAME_BITS
            match name & NAME_KIND:
                case NameKind.TEXT:
                    raw = bpf.lookup(self._fds[MapId.REGION_NAMES], struct.pack("=Q", name), REGION_NAME_BYTES)
                    text = f"#{number:x}" if raw is None else _text(raw)
                case NameKind.ADDRESS:
                    text = _constant(process, number) or f"{number:#x}"
                case NameKind.HANDLE:
                    text = f"handle {number:#x}"
                case NameKind.EVENT:
                    text = f"event {number}"
                case _:
                    text = "epoch"
            process.region_names[name] = text
        return process.region_names[name]


def _text(raw: bytes) -> str:
    return decode(raw[: REGION_NAME_BYTES - 1].partition(b"\0")[0]) or "(unnamed)"


def _constant(process: CollectedProcess, address: int) -> str | None:
    """Reads a name from the file that holds it. A probe cannot read a page that the process has never touched."""
    for mapping, file in process.space:
        with suppress(BadElf, OSError):
            elf = ElfFile(file.fd) if file and file.is_unchanged() else None  # It reads only the headers.
            for code in elf.code_segments[:1] if elf else ():
                within = address - (mapping.start - mapping.offset + code.offset - code.address)
                if elf and elf.is_loaded(within):
                    return _text(elf.read(within, REGION_NAME_BYTES))
    return None
