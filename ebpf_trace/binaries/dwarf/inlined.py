"""Names the functions at an address, with those that were inlined there. This runs in a confined child."""

import ctypes
import functools
import os
from bisect import bisect
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_ssize_t, c_uint64, c_void_p
from typing import Any

from ebpf_trace.binaries.code.frames import Frames
from ebpf_trace.binaries.demangle import demangle
from ebpf_trace.binaries.dwarf import libdw
from ebpf_trace.binaries.dwarf.debuginfo import DebugInfo
from ebpf_trace.binaries.effort import Effort
from ebpf_trace.binaries.elf.file import BadElf, ElfFile

_Die = ctypes.c_uint64 * 4
"""Dwarf_Die, an entry of the debug information. A Dwarf_Attribute fits in one too.

`_attribute` returns a pointer into the one that it is given, so that one must be kept.
"""
_BLOCK, _INLINED = 0x0B, 0x1D
_CALL_FILE, _CALL_LINE, _LINKAGE_NAME = 0x58, 0x59, 0x6E

_Visitor = CFUNCTYPE(c_int, POINTER(_Die), c_void_p)
_functions = libdw.function("dwarf_getfuncs", c_ssize_t, c_void_p, _Visitor, c_void_p, c_ssize_t)
_child = libdw.function("dwarf_child", c_int, c_void_p, c_void_p)
_sibling = libdw.function("dwarf_siblingof", c_int, c_void_p, c_void_p)
_tag = libdw.function("dwarf_tag", c_int, c_void_p)
_name = libdw.function("dwarf_diename", c_char_p, c_void_p)
_attribute = libdw.function("dwarf_attr_integrate", c_void_p, c_void_p, c_int, c_void_p)
_text = libdw.function("dwarf_formstring", c_char_p, c_void_p)
_number = libdw.function("dwarf_formudata", c_int, c_void_p, POINTER(c_uint64))
_files = libdw.function("dwarf_getsrcfiles", c_int, c_void_p, POINTER(c_void_p), POINTER(c_size_t))
_file = libdw.function("dwarf_filesrc", c_char_p, c_void_p, c_size_t, c_void_p, c_void_p)

Named = tuple[str, str, int]
"""A function, a source file and a line. Each is empty where it is not known."""


class _File:
    def __init__(self, fd: int, path: str, offsets: Collection[int]) -> None:
        self._fd = fd
        self._name = os.path.basename(path)
        self._info = DebugInfo(fd, path)
        self._info.expect(offsets)
        self._units: dict[int, list[tuple[int, int, Any]]] = {}

    def frames(self, offset: int, with_lines: bool) -> list[Named]:
        """Outermost first. Each but the last has the line that calls the next."""
        address = self._info.address(offset)
        if address is None:
            return []
        symbol = self._info.function(address)
        functions = [demangle(symbol[0]) if symbol else f"{self._name}+{self._start_of(address):#x}"]
        if not with_lines:
            return [(functions[0] if symbol else "", "", 0)]
        lines, attribute = [], _Die()
        if unit := self._info.unit(address):
            for die in self._inlined_at(*unit):
                name = _text(_attribute(die, _LINKAGE_NAME, attribute)) or _name(die) or b"?"
                functions.append(demangle(name.decode(errors="backslashreplace")))
                lines.append(_called_at(die, unit[0]))
        lines.append(self._info.line(address) or ("", 0))
        return [(function, *line) for function, line in zip(functions, lines, strict=True)]

    def _start_of(self, address: int) -> int:
        """Where a function with no symbol begins, so that all its time has one name."""
        with suppress(BadElf):
            if piece := self._pieces.piece_at(address):
                return piece.start
        return address

    @functools.cached_property
    def _pieces(self) -> Frames:
        return Frames(ElfFile(self._fd), Effort())

    def _inlined_at(self, unit: int, address: int) -> Iterator[Any]:
        """libdw's dwarf_getscopes would search the whole unit for each address."""
        if unit not in self._units:
            self._units[unit] = _functions_in(unit)
        ranges = self._units[unit]
        index = bisect(ranges, address, key=lambda each: each[0]) - 1
        die = _Die()
        status = _child(ranges[index][2], die) if index >= 0 and address < ranges[index][1] else 1
        while status == 0:
            tag = _tag(die)
            if tag in (_BLOCK, _INLINED) and libdw.has_address(die, address) == 1:
                if tag == _INLINED:
                    yield _Die(*die)
                status = _child(die, die)
            else:
                status = _sibling(die, die)


def _functions_in(unit: int) -> list[tuple[int, int, Any]]:
    """Each range of code, with its function's entry."""
    ranges = []
    base, start, end = c_uint64(), c_uint64(), c_uint64()

    def visit(die: Any, _: object) -> int:
        position = 0
        while (position := libdw.next_range(die, position, base, start, end)) > 0:
            ranges.append((start.value, end.value, _Die(*die.contents)))
        return 0

    _functions(unit, _Visitor(visit), None, 0)
    return sorted(ranges, key=lambda each: each[0])


def _called_at(die: Any, unit: int) -> tuple[str, int]:
    index, line, files, attribute = c_uint64(), c_uint64(), c_void_p(), _Die()
    wanted = ((_CALL_FILE, index), (_CALL_LINE, line))
    missing = any(_number(_attribute(die, name, attribute), value) for name, value in wanted)
    path = None if missing or _files(unit, files, None) else _file(files, index.value, None, None)
    return (path.decode(errors="backslashreplace"), line.value) if path else ("", 0)


def answer(request: Mapping[str, Any]) -> Iterator[list[Named]]:
    """The child's entry point for `lines.name_frames`."""
    for fd, path, offsets, with_lines in request["files"]:
        file = _File(fd, path, offsets)
        yield from (file.frames(offset, with_lines) for offset in offsets)
