"""The words for what the readers record of CUDA calls."""

import re
import struct

from ebpf_trace.catalog.readers import READERS
from ebpf_trace.kernel import bpf
from ebpf_trace.kernel.records import C
from ebpf_trace.profile.model import Location
from ebpf_trace.text import decode

DIRECTIONS = READERS["size"].choices["direction"]
"""By the ID of a DETAIL_DIRECTION."""
_STUB = re.compile(r"__device_stub_(_Z\w+)")


def kernel_at(place: Location, kernel_id: int) -> str:
    """For an ID that is no name: the address of a host stub, a return address in one, or a bare handle."""
    from ebpf_trace.binaries.demangle import demangle  # it loads libstdc++

    if not place.function:
        return f"kernel {kernel_id:#x}"
    if stub := _STUB.match(place.function):
        return demangle(stub[1])
    return f"kernel launched in {place.function}" if place.offset else place.function


class KernelNames:
    """Ask as soon as an ID is seen, and keep the answer: the kernel's table forgets its oldest names."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def name(self, kernel_id: int) -> str | None:
        """For the ID of a DETAIL_KERNEL. None if that is no name, but a host stub's address or a bare handle."""
        if not kernel_id & C.KERNEL_IS_NAMED:
            return None
        from ebpf_trace.binaries.demangle import demangle  # it loads libstdc++

        raw = bpf.lookup(self._fd, struct.pack("=Q", kernel_id), C.KERNEL_NAME_BYTES)
        if raw is None:
            return f"kernel #{kernel_id:x}"
        name = raw.partition(b"\0")[0]
        if len(name) == C.KERNEL_NAME_BYTES - 1:
            return f"{decode(name)}... #{kernel_id:x}"
        return demangle(decode(name))
