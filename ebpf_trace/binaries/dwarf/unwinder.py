"""The part of `unwind` that runs in the confined child. It walks stacks, and has libdw read each rule on the way."""

import ctypes
import functools
import os
from collections.abc import Iterator, Mapping
from ctypes import POINTER, c_bool, c_int, c_int64, c_size_t, c_uint8, c_uint64, c_void_p
from typing import Any

from ebpf_trace.binaries.dwarf import libdw
from ebpf_trace.binaries.dwarf.unwind import (
    FRAME_ADDRESS,
    PLUS_CONSTANT,
    REGISTERS,
    Code,
    Expression,
    Frame,
    Rule,
    Start,
    walk,
)
from ebpf_trace.linux.registers import NATIVE, PC, PRESERVED

if NATIVE.link:
    from ebpf_trace.binaries.aarch64.untabled import rule_without_table

_IN_REGISTER = 0x90
"""DW_OP_regx."""


class _Operation(ctypes.Structure):
    """Dwarf_Op."""

    _fields_ = (("code", c_uint8), ("first", c_int64), ("second", c_int64), ("offset", c_uint64))


_OPERATIONS = (POINTER(POINTER(_Operation)), POINTER(c_size_t))
_TABLES = [libdw.function(f"dwfl_module_{kind}_cfi", c_void_p, c_void_p, POINTER(c_uint64)) for kind in ("eh", "dwarf")]
"""They give .eh_frame and .debug_frame."""
_row_at = libdw.function("dwarf_cfi_addrframe", c_int, c_void_p, c_uint64, POINTER(c_void_p))
_extent = libdw.function("dwarf_frame_info", c_int, c_void_p, POINTER(c_uint64), POINTER(c_uint64), POINTER(c_bool))
_frame_address = libdw.function("dwarf_frame_cfa", c_int, c_void_p, *_OPERATIONS)
_register = libdw.function("dwarf_frame_register", c_int, c_void_p, c_int, POINTER(_Operation), *_OPERATIONS)

_open = functools.cache(libdw.open_file)
_indexed = functools.cache(libdw.indexed_frames)


def _expression(function: Any, *arguments: object) -> Expression | None:
    """None if the register still has the caller's value. Empty if that value is lost."""
    operations, count = POINTER(_Operation)(), c_size_t()
    if function(*arguments, operations, count):
        return ()
    return tuple((each.code, each.first, each.second) for each in operations[: count.value]) if operations else None


def _find_row(fd: int, module: int | None, address: int, row: c_void_p) -> int | None:
    """Fills in `row` from the quickest table that has the address. Returns what is added to that table's addresses."""
    if not _row_at(_indexed(fd), address, row):
        return 0
    bias = c_uint64()
    for table in _TABLES:
        if not _row_at(table(module, bias), address - bias.value, row):
            return bias.value
    return None


def _read_rule(fd: int, path: str, offset: int) -> Rule:
    module, segments = _open(fd, path)
    address, row = libdw.address_of(segments, offset), c_void_p()
    if address is None or (bias := _find_row(fd, module, address, row)) is None:
        rule = rule_without_table(fd, path, offset) if NATIVE.link else None
        return rule or Rule(offset, offset + 1, (), (), False)
    start, end, interrupted = c_uint64(), c_uint64(), c_bool()
    return_column = _extent(row, start, end, interrupted)
    saved: list[tuple[str, int | str | Expression]] = []
    for name in REGISTERS if interrupted else (*PRESERVED, PC):
        number = return_column if name == PC else REGISTERS.index(name)
        match _expression(_register, row, number, (_Operation * 3)()):
            case None if name == PC and NATIVE.link and 0 <= number < len(REGISTERS):
                saved.append((name, REGISTERS[number]))
            case [(code, other, _)] if (
                code == _IN_REGISTER and name == PC and NATIVE.link and 0 <= other < len(REGISTERS)
            ):
                saved.append((name, REGISTERS[other]))
            case [(first, _, _), (second, distance, _)] if (first, second) == (FRAME_ADDRESS, PLUS_CONSTANT):
                saved.append((name, distance))
            case [(code, _, _)] if code == FRAME_ADDRESS:
                saved.append((name, 0))
            case where if where:
                saved.append((name, where))
    # After DW_CFA_restore_state, libdw gives the start of the row that was remembered. So only the end is believed.
    to_offset = offset - address + bias
    return Rule(offset, end.value + to_offset, _expression(_frame_address, row) or (), tuple(saved), interrupted.value)


def answer(request: Mapping[str, Any]) -> Iterator[tuple[int, Rule]]:
    """Yields each rule that the stacks need, with its file's descriptor."""
    spaces = {key: tuple(Code(*code) for code in space) for key, space in request["spaces"].items()}
    rules: dict[tuple[int, int], Rule] = {}
    new: list[tuple[int, Rule]] = []

    def rule_at(code: Code, offset: int) -> Rule:
        if (code.fd, offset) not in rules:
            rules[code.fd, offset] = _read_rule(code.fd, code.path, offset)
            new.append((code.fd, rules[code.fd, offset]))
        return rules[code.fd, offset]

    for key, frame, taken, offset, size in request["threads"]:
        walk(Start(spaces[key], Frame(*frame), os.pread(request["memory"], size, offset), taken), rule_at)
        yield from new
        new.clear()
