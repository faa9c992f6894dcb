"""One file's symbols and line table, as libdw reads them. This runs in a confined child."""

import bisect
import contextlib
import functools
import os
from collections.abc import Collection, Iterator, Mapping
from ctypes import c_int, c_uint64
from typing import Any

from ebpf_trace.binaries.demangle import demangle
from ebpf_trace.binaries.dwarf import libdw, zstd
from ebpf_trace.binaries.elf.file import BadElf, ElfFile

_MANY_SYMBOLS = 10_000
_MANY_ADDRESSES = 8


class DebugInfo:
    """Looks up addresses in one file. They are the addresses that it was linked at, before any relocation."""

    def __init__(self, fd: int, path: str) -> None:
        self._fd = fd
        self._module, self._segments = libdw.open_file(fd, path)
        self._functions: dict[int, tuple[str, int]] = {}

    def expect(self, offsets: Collection[int]) -> None:
        """libdw scans all symbols for each address. In a large file, one scan of our own for all of them is quicker."""
        with contextlib.suppress(BadElf):
            elf = ElfFile(self._fd)
            if elf.most_symbols >= _MANY_SYMBOLS and len(offsets) >= _MANY_ADDRESSES:
                self._functions = elf.functions_around(filter(None, map(self.address, offsets)))

    def address(self, offset: int) -> int | None:
        return libdw.address_of(self._segments, offset)

    def function(self, address: int) -> tuple[str, int] | None:
        """The symbol around an address, and where it starts."""
        if found := self._functions.get(address):
            return found
        into, symbol = c_uint64(), libdw.Symbol()
        name = libdw.symbol_at(self._module, address, into, symbol, None, None, None)
        # libdw falls back on the nearest label, which in a stripped file may be far from the code.
        if not name or into.value >= symbol.size:
            return None
        return name.decode(errors="backslashreplace").partition("@")[0], address - into.value

    def unit(self, address: int) -> tuple[int, int] | None:
        """The compilation unit around an address, and the address as that unit has it."""
        bias = c_uint64()
        unit = None if self._zstd_units else libdw.unit_at(self._module, address, bias)
        if not unit or libdw.has_address(unit, address - bias.value) != 1:
            index = bisect.bisect(self._unit_ranges, address, key=lambda each: each[0]) - 1
            if index < 0 or address >= self._unit_ranges[index][1]:
                return None
            _, _, unit, bias.value = self._unit_ranges[index]
        return unit, address - bias.value

    def line(self, address: int) -> tuple[str, int] | None:
        number, unit = c_int(), self.unit(address)
        row = unit and libdw.line_at(*unit)
        if not row or libdw.line_number(row, number) or not number.value:
            return None
        file = libdw.line_file(row, None, None)
        return (file.decode(errors="backslashreplace"), number.value) if file else None

    def place(self, address: int, exact: bool) -> tuple[str | None, int | None, str | None, int | None]:
        """The function, the offset into it, the source file and the line.

        Unless `exact`, the address is a return address, and the answer is for the call just before it.
        """
        inside = address if exact else address - 1
        function = self.function(inside)
        file, line = self.line(inside) or (None, None)
        if function is None:
            return None, None, file, line
        return demangle(function[0]), address - function[1], file, line

    @functools.cached_property
    def _unit_ranges(self) -> list[tuple[int, int, int, int]]:
        """Each compilation unit's address ranges. libdw's own look-up needs .debug_aranges, which clang omits."""
        ranges = []
        base, start, end = c_uint64(), c_uint64(), c_uint64()
        for unit, bias in self._zstd_units or self._units():
            position = 0
            while (position := libdw.next_range(unit, position, base, start, end)) > 0:
                if start.value:  # The linker leaves the code that it discarded at 0.
                    ranges.append((start.value + bias, end.value + bias, unit, bias))
        return sorted(ranges)

    def _units(self) -> Iterator[tuple[int, int]]:
        """Each compilation unit that libdw can read by itself, and what must be added to its addresses."""
        unit, bias = None, c_uint64()
        while unit := libdw.next_unit(self._module, unit, bias):
            yield unit, bias.value

    @functools.cached_property
    def _zstd_units(self) -> list[tuple[int, int]]:
        """The same for debug information that is compressed with zstd, in this file or in its separate debug file."""
        units = list(zstd.units(self._fd))
        if not units:
            next(self._units(), None)  # This makes libdw look for a separate debug file.
            if path := libdw.debug_file(self._module):
                units = list(zstd.units(os.open(path, os.O_RDONLY)))
        return [(unit, 0) for unit in units]


def answer(request: Mapping[str, Any]) -> Iterator[object]:
    """The child's entry point for `lines.locate`. It yields `DebugInfo.place` for each offset in turn."""
    info = DebugInfo(request["fd"], request["path"])
    back = 0 if request["exact"] else 1  # A call may be the last instruction of its segment.
    info.expect([offset - back for offset in request["offsets"]])
    for offset in request["offsets"]:
        address = info.address(offset - back)
        yield None if address is None else info.place(address + back, request["exact"])
