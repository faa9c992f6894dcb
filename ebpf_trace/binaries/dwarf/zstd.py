"""Reads debug sections that are compressed with zstd, which elfutils cannot do before 0.189.

We decompress them in memory, and give libdw an ELF descriptor in which they look as if they never were compressed.
"""

import ctypes
import mmap
from collections.abc import Iterator
from ctypes import POINTER, c_int, c_size_t, c_uint32, c_uint64, c_void_p

from ebpf_trace.binaries.dwarf import libdw

_ELF_C_READ_MMAP_PRIVATE = 11
_DWARF_C_READ = 0
_SHF_COMPRESSED = 0x800
_ELFCOMPRESS_ZSTD = 2


class _SectionHeader(ctypes.Structure):
    """GElf_Shdr."""

    _fields_ = (("name_and_type", c_uint64), ("flags", c_uint64), ("rest", c_uint64 * 6))


class _CompressionHeader(ctypes.Structure):
    """GElf_Chdr."""

    _fields_ = (("type", c_uint32), ("size", c_uint64), ("align", c_uint64))


class _Data(ctypes.Structure):
    """The start of Elf_Data."""

    _fields_ = (("bytes", c_void_p), ("type_and_version", c_uint64), ("size", c_size_t))


_Die = c_uint64 * 4
"""Dwarf_Die."""

_decompress = ctypes.CFUNCTYPE(c_size_t, *[c_void_p, c_size_t] * 2)(("ZSTD_decompress", ctypes.CDLL("libzstd.so.1")))
_elf_begin = libdw.function("elf_begin", c_void_p, c_int, c_int, c_void_p)
_next_section = libdw.function("elf_nextscn", c_void_p, c_void_p, c_void_p)
_get_header = libdw.function("gelf_getshdr", c_void_p, c_void_p, POINTER(_SectionHeader))
_set_header = libdw.function("gelf_update_shdr", c_int, c_void_p, POINTER(_SectionHeader))
_get_compression = libdw.function("gelf_getchdr", c_void_p, c_void_p, POINTER(_CompressionHeader))
_get_data = libdw.function("elf_getdata", POINTER(_Data), c_void_p, c_void_p)
_dwarf_begin = libdw.function("dwarf_begin_elf", c_void_p, c_void_p, c_int, c_void_p)
_next_unit = libdw.function("dwarf_get_units", c_int, c_void_p, c_void_p, POINTER(c_void_p), *[c_void_p] * 4)

_kept: list[object] = []
"""The buffers that libdw points into. They live as long as the confined child."""


def units(fd: int) -> Iterator[int]:
    """The address of each compilation unit's Dwarf_Die. There are none unless the file has a zstd section."""
    elf, section, found = _elf_begin(fd, _ELF_C_READ_MMAP_PRIVATE, None), None, False
    while section := _next_section(elf, section):
        found |= _decompress_section(section)
    dwarf, unit = found and _dwarf_begin(elf, _DWARF_C_READ, None), c_void_p()
    while dwarf and _next_unit(dwarf, unit, unit, None, None, die := _Die(), None) == 0:
        _kept.append(die)
        yield ctypes.addressof(die)


def _decompress_section(section: int) -> bool:
    """False if the section is not compressed with zstd, is damaged, or would not fit in the child's memory."""
    header, compression = _SectionHeader(), _CompressionHeader()
    if not _get_compression(section, compression) or compression.type != _ELFCOMPRESS_ZSTD:
        return False
    try:
        plain = (ctypes.c_char * compression.size).from_buffer(mmap.mmap(-1, compression.size, mmap.MAP_PRIVATE))
    except (OSError, OverflowError):
        return False
    data, skipped = _get_data(section, None).contents, ctypes.sizeof(compression)
    if _decompress(plain, len(plain), data.bytes + skipped, max(data.size - skipped, 0)) != len(plain):
        return False
    _kept.append(plain)
    data.bytes, data.size = ctypes.addressof(plain), len(plain)
    _get_header(section, header)
    header.flags &= ~_SHF_COMPRESSED
    _set_header(section, header)
    return True
