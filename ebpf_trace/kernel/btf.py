"""Finds the offsets of kernel structures' fields in BTF, the kernel's description of its own types.

Documentation/bpf/btf.rst in the kernel's source defines the format.
"""

import struct
from array import array
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

VMLINUX = "/sys/kernel/btf/vmlinux"

_HEADER = struct.Struct("=H2xIIIII")  # magic, the header's length, and the offset and length of types and of names
_MAGIC = 0xEB9F
_STRUCT, _UNION, _FUNCTION = 4, 5, 12
_LOW_24_BITS = 0xFFFFFF
# A type's record is three words: its name, its kind with its number of members, and its size. These are the words that
# follow them, and the words for each member, by kind.
_MORE_WORDS = {1: 1, 3: 3, 14: 1, 17: 1}  # int, array, variable, declaration tag
_MEMBER_WORDS = {_STRUCT: 3, _UNION: 3, 6: 2, 13: 2, 15: 3, 19: 3}  # then enum, prototype, section, 64-bit enum
_KINDS = range(1, 20)


class BadBtf(Exception):
    """The BTF is malformed, or does not describe a field that was asked for."""


def field_offsets(btf: bytes, fields: Collection[tuple[str, str]]) -> list[int]:
    """The offset in bytes of each (structure, field). A field may have several names, with `|` between them."""
    try:
        types = _Types(btf, {structure for structure, _ in fields})
        return [types.offset(structure, field) for structure, field in fields]
    except (struct.error, IndexError) as error:
        raise BadBtf("it is malformed") from error


def optional_offsets(btf: bytes, fields: Collection[tuple[str, str]], function: str) -> tuple[list[int], int]:
    """Like `field_offsets`, with -1 for a field that this kernel lacks. Also returns a function's type ID."""
    try:
        types = _Types(btf, {structure for structure, _ in fields})
        offsets = []
        for structure, field in fields:
            offsets.append(-1)
            with suppress(BadBtf):
                offsets[-1] = types.offset(structure, field)
        return offsets, types.function(function)
    except (struct.error, IndexError) as error:
        raise BadBtf("it is malformed") from error


class _Types:
    """The table of types. Its records vary in length, so we walk it from the start, but only as far as needed."""

    def __init__(self, btf: bytes, structures: Iterable[str]) -> None:
        magic, start, types_at, types_size, names_at, names_size = _HEADER.unpack_from(btf)
        if magic != _MAGIC:
            raise BadBtf("it is not BTF")
        if len(btf) < start + max(types_at + types_size, names_at + names_size) or types_size % 4:
            raise BadBtf("it is truncated")
        self._words = memoryview(btf)[start + types_at :][:types_size].cast("I")
        self._names = btf[start + names_at : start + names_at + names_size]
        self._starts = array("I", [0])
        """Where each type's record starts, by type ID. ID 0 is void, which has no record."""
        # The kernel's BTF stores each name once, so comparing offsets compares names.
        self._wanted = {at: name for name in structures if (at := self._names.find(f"\0{name}\0".encode()) + 1)}
        self._found: dict[str, int] = {}
        self._walk = self._walk_records()

    def offset(self, structure: str, field: str) -> int:
        while structure not in self._found:
            if not next(self._walk, False):
                raise BadBtf(f"it does not describe struct {structure}")
        names = tuple(f"{name}\0".encode() for name in field.split("|"))
        # Where the kernel's layouts are randomised, the fields are in a nameless inner structure.
        pending = [(self._found[structure], 0)]
        for type_id, base_bits in pending:
            for name_at, member_type, bits in self._members(type_id):
                if not name_at:
                    pending.append((member_type, base_bits + bits))
                elif self._names.startswith(names, name_at):
                    return (base_bits + bits) // 8
        raise BadBtf(f"its struct {structure} has no field {field}")

    def function(self, name: str) -> int:
        deque(self._walk, maxlen=0)
        name_at, words = self._names.find(f"\0{name}\0".encode()) + 1, self._words
        for type_id, at in enumerate(self._starts):
            if words[at] == name_at and words[at + 1] >> 24 & 0x7F == _FUNCTION:
                return type_id
        raise BadBtf(f"it does not describe the function {name}")

    def _members(self, type_id: int) -> Iterator[tuple[int, int, int]]:
        """The name, type ID and offset in bits of each member of a structure or union."""
        while type_id >= len(self._starts) and next(self._walk, False):
            pass
        at = self._starts[type_id]
        info = self._words[at + 1]
        if type_id and info >> 24 & 0x7F in (_STRUCT, _UNION):
            for member in range(at + 3, at + 3 + 3 * (info & _LOW_24_BITS), 3):
                yield self._words[member], self._words[member + 1], self._words[member + 2] & _LOW_24_BITS

    def _walk_records(self) -> Iterator[bool]:
        """Fills `_starts` and `_found`, and yields after each structure or union. It runs for some 150,000 types."""
        words, starts, end = self._words, self._starts, len(self._words)
        lengths: dict[int, int] = {}
        at = 0
        while at < end:
            starts.append(at)
            info = words[at + 1]
            if length := lengths.get(info):
                at += length
                continue
            kind = info >> 24 & 0x7F
            if kind not in _KINDS:
                raise BadBtf(f"it has a type of the unknown kind {kind}")
            length = 3 + _MORE_WORDS.get(kind, 0) + _MEMBER_WORDS.get(kind, 0) * (info & _LOW_24_BITS)
            if kind == _STRUCT and words[at] in self._wanted:
                self._found.setdefault(self._wanted[words[at]], len(starts) - 1)
            if kind in (_STRUCT, _UNION):
                yield True
            else:
                lengths[info] = length
            at += length
