"""Region markers for Python, read by ebpf-trace. This file needs only Python 3.8's library, so it may be copied.

    with phase("step"), region("solve"):
        ...

Each also decorates a function. Where the marker cannot be loaded, they do nothing.
"""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, contextmanager

__all__ = ["ignored", "phase", "region"]

_BEGIN, _END, _PHASE, _PAUSE, _RESUME = range(5)
_CODE = {"x86_64": (62, bytes.fromhex("90c3")), "aarch64": (183, bytes.fromhex("1f2003d5c0035fd6"))}
"""ELF's number for each machine, and `nop; ret` there."""
_CLOSE_ON_EXEC = 1


def _library(machine: int, code: bytes) -> bytes:
    """A shared library that exports `code` as the marker. A probe needs machine code in a file, and a symbol."""
    dynamic, hashes, symbols, names, text, size = 0x140, 0x1A0, 0x1C0, 0x200, 0x240, 0x280
    writable = 0x10000  # The same bytes again, as older loaders write to the dynamic section.
    strings = b"\0ebpf_trace_marker\0"
    segment = struct.Struct("<IIQQ8xQQQ").pack
    parts = {
        0: struct.pack("<16sHHI8xQ12xHHH6x", b"\x7fELF\x02\x01\x01", 3, machine, 1, 64, 64, 56, 4)
        + segment(1, 5, 0, 0, size, size, writable)  # PT_LOAD, read and execute
        + segment(1, 6, 0, writable, size, size, writable)  # PT_LOAD, read and write
        + segment(2, 6, dynamic, writable + dynamic, 96, 96, 8)  # PT_DYNAMIC
        + segment(0x6474E551, 6, 0, 0, 0, 0, 16),  # PT_GNU_STACK, or the stack would be made executable
        # DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ and DT_SYMENT
        dynamic: struct.pack("<10Q", 4, hashes, 5, names, 6, symbols, 10, len(strings), 11, 24),
        hashes: struct.pack("<5I", 1, 2, 1, 0, 0),  # one bucket, which holds the one symbol
        symbols: struct.pack("<24xIBxHQQ", 1, 0x12, 1, text, len(code)),  # a global function
        names: strings,
        text: code,
    }
    image = bytearray(size)
    for offset, part in parts.items():
        image[offset : offset + len(part)] = part
    return bytes(image)


def _load() -> Callable[[int, bytes], object]:
    try:
        image = _library(*_CODE[os.uname().machine])
        # conda's Python has no os.memfd_create. The file stays open, as the loader knows a library by its path.
        fd = ctypes.CDLL(None).memfd_create(b"ebpf_trace_regions", _CLOSE_ON_EXEC)
        os.write(fd, image)
        marker = ctypes.PyDLL(f"/proc/self/fd/{fd}").ebpf_trace_marker
    except (AttributeError, KeyError, OSError):  # Not Linux, or memory files may not be executed.
        return lambda action, name: None
    marker.restype = None
    return marker


_marker = _load()
_pauses = 0
_pauses_lock = threading.Lock()


class _Region(ContextDecorator):
    def __init__(self, action: int, name: str) -> None:
        self._action, self._name = action, name.encode(errors="backslashreplace")

    def __enter__(self) -> None:
        _marker(self._action, self._name)

    def __exit__(self, *_: object) -> None:
        _marker(_END, self._name)


def region(name: str) -> _Region:
    """Regions nest, and belong to the thread that begins them."""
    return _Region(_BEGIN, name)


def phase(name: str) -> _Region:
    """A region that is one iteration of a main loop."""
    return _Region(_PHASE, name)


@contextmanager
def ignored() -> Iterator[None]:
    """While any thread is inside one, nothing that the process does is counted."""
    _count_pause(1)
    try:
        yield
    finally:
        _count_pause(-1)


def _count_pause(change: int) -> None:
    global _pauses
    with _pauses_lock:
        _pauses += change
        _marker(_PAUSE if _pauses else _RESUME, b"")
