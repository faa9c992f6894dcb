"""From the kernel's records of a process's markers to its regions."""

import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from ebpf_trace.binaries.elf.file import BadElf
from ebpf_trace.catalog.model import Api
from ebpf_trace.kernel import bpf
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.kernel.records import C
from ebpf_trace.profile import sums
from ebpf_trace.profile.model import FunctionRow, Process, Region, RegionCall
from ebpf_trace.text import decode
from ebpf_trace.tracing.member import Member, Passes

Details = dict[int, list[tuple[int, int, tuple[int, ...]]]]
"""By kind: (function, ID, (calls, total_ns, bytes, unsized))."""


def paused_ns(process: Any, now_ns: int) -> int:
    """How long a process has paused recording, from its record."""
    pause: int = process.pause
    return max(now_ns - (pause ^ C.PAUSED), 0) if pause & C.PAUSED else pause


def open_passes(maps: Maps, member: Member, threads: Iterable[int], now_ns: int) -> Passes:
    """What the threads' open regions add to the records. One that is open when its thread ends was never closed."""
    found = Passes()
    for thread in map(maps.threads.__getitem__, threads):
        if not thread.region_depth or thread.marked_ns <= maps.control.markers_cut_ns:
            continue
        until_ns = thread.ended_ns or now_ns
        clock_ns = until_ns - paused_ns(maps.processes[member.slot], until_ns)
        for each in thread.passes[: thread.region_depth]:
            path = 0 if each.flags & C.PASS_UNRECORDED else each.path
            found.time_ns[path] += max(clock_ns - each.start_ns, 0)
            if thread.ended_ns or member.ended_ns:
                found.calls[path] += 1
                found.unpaired[path] += 0 if each.flags & C.PASS_LAPSES else 1 + each.reentries
    return found


class RegionReader:
    def __init__(self, maps: Maps, functions: Sequence[Api]) -> None:
        self._names = maps.fds[C.MAP_REGION_NAMES]
        self._functions = functions

    def regions(
        self, member: Member, details: Details, passes: Passes, rows: Iterable[FunctionRow], whole: bool
    ) -> tuple[tuple[Region, ...], int]:
        """With the number of markers that had no partner. `whole` says that no marker was missed."""
        records = {path: numbers for _, path, numbers in details[C.DETAIL_REGION]}
        unpaired = Counter({path: numbers[0] for _, path, numbers in details[C.DETAIL_UNPAIRED]}) + passes.unpaired
        flawed = sums.undertimed(rows)
        calls: dict[int, list[RegionCall]] = defaultdict(list)
        for function, path, (count, total_ns, _, _) in details[C.DETAIL_IN_REGION]:
            api = self._functions[function]
            calls[path].append(RegionCall(api.lib, api.name, count, total_ns, (api.lib, api.name) not in flawed))

        def names(path: int) -> Iterator[str]:
            for _ in range(C.MAX_REGION_DEPTH):
                if path in records:
                    _, _, name, path = records[path]
                    yield self._name(member, name & ~C.NAME_IS_PHASE)

        found = []
        for path, (count, total_ns, name, _) in records.items():
            *parents, own = reversed(list(names(path)))
            count, total_ns = count + passes.calls[path], total_ns + passes.time_ns[path]
            inside = tuple(sorted(calls[path], key=lambda call: -call.total_ns))
            phase, exact = bool(name & C.NAME_IS_PHASE), whole and not unpaired[path]
            if count or total_ns:
                found.append(Region(own, count, total_ns, tuple(parents), phase, exact, inside))
        # One name can have come as text, and by its address.
        summed = sums.regions([Process(None, "", regions=tuple(found))])
        return tuple(sorted(summed, key=lambda region: (*region.parents, region.name))), unpaired.total()

    def _name(self, member: Member, name: int) -> str:
        if name not in member.region_names:
            number = name & C.NAME_BITS
            match name & C.NAME_KIND:
                case C.NAME_TEXT:
                    raw = bpf.lookup(self._names, struct.pack("=Q", name), C.REGION_NAME_BYTES)
                    text = f"#{number:x}" if raw is None else _text(raw)
                case C.NAME_ADDRESS:
                    text = _constant(member, number) or f"{number:#x}"
                case C.NAME_HANDLE:
                    text = f"handle {number:#x}"
                case C.NAME_EVENT:
                    text = f"event {number}"
                case _:
                    text = "epoch"
            member.region_names[name] = text
        return member.region_names[name]


def _text(raw: bytes) -> str:
    return decode(raw[: C.REGION_NAME_BYTES - 1].partition(b"\0")[0]) or "(unnamed)"


def _constant(member: Member, address: int) -> str | None:
    """A page that a process has never touched is still as its file has it, even once the process has gone."""
    for mapping, file in reversed(list(member.mapped.items())):
        with suppress(BadElf):
            for code in file.elf.code_segments[:1] if file else ():
                within = address - (mapping.start - mapping.offset + code.offset - code.address)
                if file and file.elf.is_loaded(within):
                    return _text(file.elf.read(within, C.REGION_NAME_BYTES))
    return None


def follow_budget(maps: Maps, members: Iterable[Member], sampled: bool, now_ns: int) -> None:
    """While any marker is sampled none can be paired, so no region is open and no process is paused."""
    if sampled == bool(maps.control.markers_off):
        return
    maps.control.markers_off = sampled
    if sampled:
        maps.control.markers_cut_ns = now_ns
        for process in (maps.processes[member.slot] for member in members):
            process.pause = paused_ns(process, now_ns)
