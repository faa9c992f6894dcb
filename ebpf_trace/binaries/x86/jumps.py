"""Finding the jumps to an address in x86-64 code, without disassembling the file.

The code is searched for the bytes of a jump. That misses no jump, but also finds a few byte sequences that are only
parts of other instructions.
"""

import re
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from ebpf_trace.binaries.effort import Effort
from ebpf_trace.binaries.elf.file import ElfFile

MAX_CODE_BYTES = 96 << 20
"""Indexing takes about a second for each 50 MB. libtorch has several times this much code."""
MAX_FAR_JUMPS = 2_000_000

_CHUNK_BYTES = 1 << 20
_PAGE_BITS = 12
_NEAR_BYTES = 2048
_MAX_TABLE_ENTRIES = 1024

# Each opcode has its own pattern, because `re` searches quickly only for a pattern that starts with a literal. Each
# match ends where the displacement begins.
_JUMPS = (rb"\xe9", rb"\x0f[\x80-\x8f]")
_NOT_NEAR = rb"(?!.[\x00-\x07]\0\0|.[\xf8-\xff]\xff\xff)(?=...[\x00-\x1f\xe0-\xff])"
_FAR = [re.compile(opcode + _NOT_NEAR, re.DOTALL) for opcode in _JUMPS]
_LONG = [re.compile(opcode + rb"(?=....)", re.DOTALL) for opcode in _JUMPS]
_NEAR = [re.compile(opcode + rb"(?=..(?:\0\0|\xff\xff))", re.DOTALL) for opcode in (*_JUMPS, rb"\xe8")]
_SHORT = re.compile(rb"[\x70-\x7f\xe0-\xe3\xeb](?=.)", re.DOTALL)
_JUMP_TO_REGISTER = re.compile(rb"\xff[\xe0-\xe7]")
_LEA_FROM_RIP = re.compile(rb"\x8d[\x05\x0d\x15\x1d\x25\x2d\x35\x3d](?=....)", re.DOTALL)
_JUMP_THROUGH_TABLE = re.compile(rb"\xff\x24[\xc5\xcd\xd5\xdd\xe5\xed\xf5\xfd](....)", re.DOTALL)

_REL32 = struct.Struct("<i").unpack_from


class Jumps:
    """One file's jumps. Each is given by the address of its end, because prefixes make its start uncertain."""

    def __init__(self, elf: ElfFile, effort: Effort) -> None:
        self._elf = elf
        self._effort = effort

    @property
    def complete(self) -> bool:
        """False for a file too large to index. In such a file, only the jumps near their targets are found."""
        return self._far is not None

    def into(self, low: int, high: int) -> Iterator[tuple[int, int]]:
        """The target and end of whatever looks like a jump, or a nearby call, to `low` <= target <= `high`."""
        segment = next(segment for segment in self._elf.code_segments if 0 <= low - segment.address < segment.size)
        base = max(low - _NEAR_BYTES - 8, segment.address)
        code = self._elf.read(base, high + _NEAR_BYTES + 8 - base)
        found = set(_relative(_NEAR, code, base))
        for match in _SHORT.finditer(code, max(low - base - 130, 0), high - base + 130):
            end = base + match.end() + 1
            found.add((end + (code[match.end()] ^ 0x80) - 0x80, end))
        for page in range(low >> _PAGE_BITS, (high >> _PAGE_BITS) + 1):
            if self._far and page in self._far:
                pairs, origin = self._far[page], page << _PAGE_BITS
                self._effort.spend(len(pairs) // 16)
                found.update(
                    (origin + target, origin + end)
                    for target, end in zip(pairs[::2], pairs[1::2], strict=True)
                    if low <= origin + target <= high
                )
        self._effort.spend(len(found))
        return (jump for jump in found if low <= jump[0] <= high)

    def through_tables(self, code: bytes, address: int) -> Iterator[int]:
        """Where the `switch` tables of this code may lead. A table's length is not known, so there may be too many."""
        self._effort.spend(len(code) // 16)
        for match in _JUMP_THROUGH_TABLE.findall(code):
            yield from self._table(int.from_bytes(match, "little"), "q", 0)
        if _JUMP_TO_REGISTER.search(code):
            for table in {table for table, _ in _relative([_LEA_FROM_RIP], code, address)}:
                yield from self._table(table, "i", table)

    def _table(self, address: int, entry_format: str, base: int) -> Iterator[int]:
        self._effort.spend(4)
        if not self._elf.is_loaded(address):
            return
        width = struct.calcsize(entry_format)
        data = self._elf.read(address, width * _MAX_TABLE_ENTRIES)
        for entry in memoryview(data)[: len(data) - len(data) % width].cast(entry_format):  # type: ignore[call-overload]
            if not self._elf.is_code(base + entry):
                return
            self._effort.spend(1)
            yield base + entry

    @cached_property
    def _far(self) -> "dict[int, array[int]] | None":
        """The index of far jumps, by their target's page. None if the file is too large.

        Each array alternates a jump's target and its end, both relative to that page.
        """
        if sum(segment.size for segment in self._elf.code_segments) > MAX_CODE_BYTES:
            return None
        low, high = self._elf.text_range
        pages: dict[int, array[int]] = defaultdict(lambda: array("i"))
        count = 0
        for segment in self._elf.code_segments:
            for base in range(segment.address, segment.address + segment.size, _CHUNK_BYTES):
                for target, end in _relative(_FAR, self._elf.read(base, _CHUNK_BYTES + 5), base):
                    count += 1
                    if low <= target < high:
                        origin = target >> _PAGE_BITS << _PAGE_BITS
                        pages[target >> _PAGE_BITS].extend((target - origin, end - origin))
                if count > MAX_FAR_JUMPS:
                    return None
        return pages


def long_jump_targets(code: bytes, address: int) -> set[int]:
    return {target for target, _ in _relative(_LONG, code, address)}


def _relative(patterns: list[re.Pattern[bytes]], code: bytes, address: int) -> Iterator[tuple[int, int]]:
    for pattern in patterns:
        for match in pattern.finditer(code):
            at = match.end()
            yield address + at + 4 + _REL32(code, at)[0], address + at + 4
