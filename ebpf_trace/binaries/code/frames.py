"""Dividing a file's code into pieces by its unwind tables, which even a stripped file has.

A *piece* is a function, or a cold part: rarely run code that the compiler moved out of its function. Only the encodings
that the usual compilers and linkers write are understood. Anything else is reported as unknown, and never guessed.
"""

import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ebpf_trace.binaries.effort import Effort
from ebpf_trace.binaries.elf.file import MAX_READ_BYTES, ElfFile

_INDEX_HEADER = bytes((1, 0x1B, 0x03, 0x3B))  # version; then pointers that are 4 bytes, relative to the index
_MAX_RECORD_BYTES = 1 << 16
_RECORD_START = struct.Struct("<IIi")
_AT_ENTRY = {"x86_64": (7, 8), "aarch64": (31, 0)}
"""The stack pointer's DWARF number, and the bytes that a call pushes."""

# For call frame instructions that leave the frame's address alone: how many LEB128 operands to skip.
_OPERANDS = {0x00: 0, 0x05: 2, 0x06: 1, 0x07: 1, 0x08: 1, 0x09: 2, 0x11: 2, 0x14: 2, 0x15: 2, 0x2D: 0, 0x2E: 1}
_ADVANCE_BYTES = {0x02: 1, 0x03: 2, 0x04: 4}


@dataclass(frozen=True)
class Piece:
    start: int
    end: int
    has_handlers: bool = False  # the unwinder may enter it at a landing pad
    program: bytes | None = None  # call frame instructions
    next_record: int | None = None
    at_entry: tuple[int, int] = (0, 0)  # the register and offset that give the frame's address
    step_bytes: int = 1  # the unit in which the program advances

    def has_frame(self, address: int) -> bool | None:
        """Whether the function has anything on the stack just before the instruction at `address`. None if unknown."""
        if self._rows is None:
            return None
        return self._rows[bisect_right(self._rows, (address, True)) - 1][1]

    @cached_property
    def _rows(self) -> list[tuple[int, bool]] | None:
        try:
            return None if self.program is None else _run(self.program, self.start, self.at_entry, self.step_bytes)
        except (IndexError, KeyError):  # cut short, or an instruction that compilers do not write
            return None


class Frames:
    """Looks pieces up in one file's .eh_frame_hdr, or in an index of our own where the linker wrote none."""

    def __init__(self, elf: ElfFile, effort: Effort) -> None:
        self._elf = elf
        self._effort = effort
        self._base = 0
        self._starts: Sequence[int] = ()
        self._records: Sequence[int] = ()
        if index := elf.frame_index:
            data = elf.read(index.address, index.size)
            if data.startswith(_INDEX_HEADER) and len(data) >= 12:
                count = min(int.from_bytes(data[8:12], "little"), (len(data) - 12) // 8)
                table = memoryview(data)[12 : 12 + 8 * count].cast("i")
                self._base, self._starts, self._records = index.address, table[::2], table[1::2]
        elif elf.is_loaded(first := elf.section_addresses.get(".eh_frame", -1)):  # as after `gcc -static`
            pairs = sorted(self._scan(first))
            self._starts, self._records = [start for start, _ in pairs], [record for _, record in pairs]

    def _scan(self, first: int) -> Iterator[tuple[int, int]]:
        """The start of each piece in .eh_frame, and the address of its record."""
        data = self._elf.read(first, MAX_READ_BYTES)
        at = 0
        while at + _RECORD_START.size <= len(data):
            length, to_common, to_start = _RECORD_START.unpack_from(data, at)
            if not length:
                return
            self._effort.spend(1)
            if to_common:
                yield first + at + 8 + to_start, first + at
            at += 4 + length

    def piece_at(self, address: int) -> Piece | None:
        position = bisect_right(self._starts, address - self._base) - 1
        piece = self._piece(self._base + self._records[position]) if position >= 0 else None
        return piece if piece and piece.start <= address < piece.end else None

    def cold_part(self, piece: Piece) -> Piece | None:
        """A function's cold part, if it can be recognised.

        GCC writes its unwind record straight after the function's. No function starts with a frame on the stack, so a
        next piece that does must be a cold part.
        """
        following = None if piece.next_record is None else self._piece(piece.next_record)
        return following if following and following.has_frame(following.start) else None

    def _piece(self, record: int) -> Piece | None:
        if not self._elf.is_loaded(record):
            return None
        head = self._elf.read(record, 17)
        if len(head) < 17:
            return None
        length, to_common, to_start, size, extra_bytes = struct.unpack("<IIiIB", head)
        common = record + 4 - to_common
        if not to_common or not 13 + extra_bytes <= length <= _MAX_RECORD_BYTES or not self._elf.is_loaded(common):
            return None
        start = record + 8 + to_start
        # A "z" in the common record means that this one gives the length of its extra data. If pointers had another
        # encoding than the one assumed here, `start` would not lie in the code.
        augmentation, _, factors = self._elf.read(common, 20)[9:].partition(b"\0")
        if not augmentation.startswith(b"z") or not factors or not self._elf.is_code(start):
            return None
        self._effort.spend(length)
        rest = self._elf.read(record, 4 + length)[17:]
        has_handlers, program, at_entry = any(rest[:extra_bytes]), rest[extra_bytes:], _AT_ENTRY[self._elf.machine]
        return Piece(start, start + size, has_handlers, program, record + 4 + length, at_entry, factors[0])


def _run(program: bytes, address: int, at_entry: tuple[int, int], step_bytes: int) -> list[tuple[int, bool]]:
    """Interpret call frame instructions. Gives each address where the frame changes, and whether one exists there."""
    at = 0

    def number() -> int:
        nonlocal at
        value = 0
        for shift in range(0, 70, 7):
            value |= (program[at] & 0x7F) << shift
            at += 1
            if program[at - 1] < 0x80:
                break
        return value

    register, offset = at_entry
    remembered = []
    rows = {address: False}
    while at < len(program):
        opcode = program[at]
        at += 1
        if opcode >> 6 == 1:  # advance_loc
            address += step_bytes * (opcode & 0x3F)
        elif opcode >> 6 == 2:  # offset
            number()
        elif opcode in _ADVANCE_BYTES:
            address += step_bytes * int.from_bytes(program[at : at + _ADVANCE_BYTES[opcode]], "little")
            at += _ADVANCE_BYTES[opcode]
        elif opcode == 0x0A:  # remember_state
            remembered.append((register, offset))
        elif opcode == 0x0B:  # restore_state
            register, offset = remembered.pop()
        elif opcode == 0x0C:  # def_cfa
            register, offset = number(), number()
        elif opcode == 0x0D:  # def_cfa_register
            register = number()
        elif opcode == 0x0E:  # def_cfa_offset
            offset = number()
        elif opcode >> 6 != 3:  # not restore. An expression, as in a PLT, is among those left unknown.
            for _ in range(_OPERANDS[opcode]):
                number()
        rows[address] = (register, offset) != at_entry
    return list(rows.items())
