"""Makes a copy of an interpreter's ELF file that has only its headers and its exported symbols.

pystack searches the symbol table from its start at every read. In an unstripped interpreter that takes longer than all
the rest, and the few symbols that it wants are exported.
"""

import os
import struct

from ebpf_trace.linux.syscall import memfd_create

_HEADER, _SECTION = struct.Struct("=40xQ12xHH"), struct.Struct("=4xIQ8xQQ24x")
_SYMBOLS, _STRINGS, _EXPORTS = 2, 3, 11
_LOADED = 2
_HEADERS_BYTES = 4096
_MOST_BYTES = 16 << 20


def outline(fd: int) -> int:
    """A descriptor of the copy, which is sparse. It raises OSError or struct.error for a damaged file."""
    start = os.pread(fd, _HEADERS_BYTES, 0)
    table_at, count, names = _HEADER.unpack_from(start)
    table = bytearray(os.pread(fd, count * _SECTION.size, table_at))
    parts, room = {0: start}, _MOST_BYTES
    for index, (kind, flags, offset, size) in enumerate(_SECTION.iter_unpack(bytes(table))):
        if kind == _EXPORTS or (kind == _STRINGS and (flags & _LOADED or index == names)):
            parts[offset] = os.pread(fd, min(size, room), offset)
            room -= len(parts[offset])
        elif kind == _SYMBOLS:
            table[index * _SECTION.size : (index + 1) * _SECTION.size] = bytes(_SECTION.size)
    copy = memfd_create("outline")
    for offset, data in (*parts.items(), (table_at, bytes(table))):
        os.pwrite(copy, data, offset)
    return copy
