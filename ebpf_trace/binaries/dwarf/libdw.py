"""The parts of elfutils' libdw that we call. Importing this loads it, so only a confined child does."""

import ctypes
import mmap
import os
import resource
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_ssize_t, c_uint32, c_uint64, c_void_p
from typing import Any, cast

_LIBRARY = ctypes.CDLL("libdw.so.1")

ROOT = "/proc/self/cwd"
"""The traced process's root directory, which is the confined child's working directory."""


class Segment(ctypes.Structure):
    """GElf_Phdr."""

    _fields_ = (
        ("type", c_uint32),
        ("flags", c_uint32),
        *((name, c_uint64) for name in ("offset", "address", "physical", "file_size", "memory_size", "align")),
    )


class Symbol(ctypes.Structure):
    """GElf_Sym."""

    _fields_ = (("name", c_uint32), ("info_and_section", c_uint32), ("value", c_uint64), ("size", c_uint64))


class _Callbacks(ctypes.Structure):
    """Dwfl_Callbacks."""

    _fields_ = (
        ("find_elf", c_void_p),
        ("find_debuginfo", c_void_p),
        ("section_address", c_void_p),
        ("debuginfo_path", POINTER(c_char_p)),
    )


def function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, _LIBRARY))


_begin = function("dwfl_begin", c_void_p, POINTER(_Callbacks))
_report_elf = function("dwfl_report_elf", c_void_p, c_void_p, c_char_p, c_char_p, c_int, c_uint64, c_bool)
_report_end = function("dwfl_report_end", c_int, c_void_p, c_void_p, c_void_p)
module_elf = function("dwfl_module_getelf", c_void_p, c_void_p, POINTER(c_uint64))
_segment = function("gelf_getphdr", c_void_p, c_void_p, c_int, POINTER(Segment))
symbol_at = function(
    "dwfl_module_addrinfo", c_char_p, c_void_p, c_uint64, POINTER(c_uint64), POINTER(Symbol), *[c_void_p] * 3
)
unit_at = function("dwfl_module_addrdie", c_void_p, c_void_p, c_uint64, POINTER(c_uint64))
next_unit = function("dwfl_module_nextcu", c_void_p, c_void_p, c_void_p, POINTER(c_uint64))
has_address = function("dwarf_haspc", c_int, c_void_p, c_uint64)
next_range = function("dwarf_ranges", c_ssize_t, c_void_p, c_ssize_t, *[POINTER(c_uint64)] * 3)
line_at = function("dwarf_getsrc_die", c_void_p, c_void_p, c_uint64)
line_number = function("dwarf_lineno", c_int, c_void_p, POINTER(c_int))
line_file = function("dwarf_linesrc", c_char_p, c_void_p, c_void_p, c_void_p)
_module_info = function("dwfl_module_info", c_void_p, *[c_void_p] * 7, POINTER(c_char_p))
_in_memory = function("elf_memory", c_void_p, c_void_p, c_size_t)
_frames_of = function("dwarf_getcfi_elf", c_void_p, c_void_p)
_map = function("mmap", c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_ssize_t)
_protect = function("mprotect", c_int, c_void_p, c_size_t, c_int)
_segment_count = function("elf_getphdrnum", c_int, c_void_p, POINTER(c_size_t))

# Where separate debug files are looked for: beside the file, in .debug beside it, in the traced process's
# /usr/lib/debug, and in the tracer's.
_DEBUG_PATH = c_char_p(f":.debug:{ROOT}/usr/lib/debug:/usr/lib/debug".encode())
_CALLBACKS = _Callbacks(
    find_debuginfo=ctypes.cast(_LIBRARY.dwfl_standard_find_debuginfo, c_void_p),
    debuginfo_path=ctypes.pointer(_DEBUG_PATH),
)
_PT_LOAD = 1
_SECTION_FIELDS = ((0x28, 8), (0x3C, 4))
"""The offset and length of e_shoff, and of e_shnum with e_shstrndx."""


def _do_without_debuginfod() -> None:
    """Where a file has no debug information, libdw loads debuginfod's client, and with it curl and thirty libraries.

    It tries only once. So it is made to try now, while no file can be opened. Before 0.188 there is no way to ask.
    """
    if hasattr(_LIBRARY, "dwfl_get_debuginfod_client"):
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        function("dwfl_get_debuginfod_client", c_void_p, c_void_p)(_begin(_CALLBACKS))
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


_do_without_debuginfod()


def open_file(fd: int, path: str) -> tuple[int | None, list[Segment]]:
    """Starts a libdw session on one file. Returns its module, or None for a bad ELF file, and its loaded segments."""
    session = _begin(_CALLBACKS)
    own, name = os.dup(fd), os.fsencode(ROOT + path)
    module: int | None = _report_elf(session, name, name, own, 0, True)
    _report_end(session, None, None)
    if module is None:
        os.close(own)
    return module, _loaded_segments(module) if module else []


def indexed_frames(fd: int) -> int | None:
    """A file's .eh_frame, as its program headers lead to it. None if they do not.

    libdw goes through the sections in order, and so misses an index that follows the table, as gold writes it. It then
    reads every record up to the one that it wants, and libtorch has 300,000. So it is shown a file without sections.
    """
    size = os.fstat(fd).st_size
    image = _map(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, fd, 0)
    if _protect(image, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE):  # It also fails where mmap has.
        return None
    for offset, length in _SECTION_FIELDS:
        ctypes.memset(image + offset, 0, length)
    return cast(int | None, _frames_of(_in_memory(image, size)))


def address_of(segments: list[Segment], offset: int) -> int | None:
    """From an offset in a file to the address that the file was linked at."""
    for segment in segments:
        if 0 <= offset - segment.offset < segment.file_size:
            return int(offset - segment.offset + segment.address)
    return None


def debug_file(module: int | None) -> bytes | None:
    """The path of the module's separate debug file, if libdw has looked for one and found it."""
    path = c_char_p()
    _module_info(module, *[None] * 6, path)
    return path.value


def _loaded_segments(module: int) -> list[Segment]:
    elf, count = module_elf(module, c_uint64()), c_size_t()
    _segment_count(elf, count)
    segments = (Segment() for _ in range(count.value))
    return [each for index, each in enumerate(segments) if _segment(elf, index, each) and each.type == _PT_LOAD]
