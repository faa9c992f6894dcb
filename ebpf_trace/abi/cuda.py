"""Names for what the readers record of GPU calls: the directions of copies, and kernels."""

import re
import struct
from collections.abc import Callable

from ebpf_trace.catalog.readers import READERS
from ebpf_trace.kernel import bpf
from ebpf_trace.kernel.constants import KERNEL_NAME_BYTES, MapId
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.lru import Lru
from ebpf_trace.profile.model import Location
from ebpf_trace.text import decode

DIRECTIONS = READERS["size"].choices["direction"]
"""By the ID of a DETAIL_DIRECTION."""
_KEPT_CHARACTERS = 16 << 20
_CHARACTERS_PER_ENTRY = 128
_STUB = re.compile(r"__device_stub_(_Z\w+)")
_CLANG_STUB = "__device_stub__"
"""Clang puts this before the last part of the kernel's own name."""


def kernel_at(place: Location, kernel_id: int, demangle: Callable[[str], str]) -> str:
    """Names a kernel whose ID is not a name's hash. It is then an address in a host stub, or a bare handle."""
    if not place.function:
        return f"kernel {kernel_id:#x}"
    if stub := _STUB.match(place.function):
        return demangle(stub[1])
    function = place.function.replace(_CLANG_STUB, "", 1)
    return f"kernel launched in {function}" if place.offset else function


class KernelNames:
    """The kernel's table forgets its oldest names, so each is kept here from the first time that it is asked for."""

    def __init__(self, maps: Maps) -> None:
        self._maps = maps
        self._known: Lru[int, str] = Lru(_KEPT_CHARACTERS)

    def name(self, kernel_id: int, demangle: Callable[[str], str]) -> str:
        """For an ID that has KERNEL_IS_NAMED."""
        if (name := self._known.get(kernel_id)) is None:
            name = self._look_up(kernel_id, demangle)
            self._known.put(kernel_id, name, len(name) + _CHARACTERS_PER_ENTRY)
        return name

    def _look_up(self, kernel_id: int, demangle: Callable[[str], str]) -> str:
        raw = bpf.lookup(self._maps.fds[MapId.KERNEL_NAMES], struct.pack("=Q", kernel_id), KERNEL_NAME_BYTES)
        if raw is None:
            return f"kernel #{kernel_id:x}"
        name = raw.partition(b"\0")[0]
        if len(name) == KERNEL_NAME_BYTES - 1:
            return f"{decode(name)}... #{kernel_id:x}"
        return demangle(decode(name))
