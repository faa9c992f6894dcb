"""Reads a BPF ring buffer whose records all begin with one structure."""

import ctypes
import mmap
from typing import Generic, TypeVar

from ebpf_trace.kernel import bpf
from ebpf_trace.kernel.memory import map_memory

R = TypeVar("R", bound=ctypes.Structure)

_HEADER_BYTES = 8
_BUSY, _DISCARDED = 1 << 31, 1 << 30


class Ring(Generic[R]):
    def __init__(self, name: str, record: type[R], size: int) -> None:
        self.record = record
        self._size = size
        self.fd = bpf.create_map(name, bpf.MapType.RINGBUF, 0, 0, size)
        self._consumer = ctypes.c_uint64.from_buffer(map_memory(self.fd, mmap.PAGESIZE))
        # The kernel maps the data twice in a row, so a record that wraps around is still contiguous.
        self._data = map_memory(self.fd, mmap.PAGESIZE + 2 * size, offset=mmap.PAGESIZE, writable=False)

    def read(self) -> list[R]:
        return list(map(self.record.from_buffer_copy, self.read_bytes()))

    def read_bytes(self) -> list[bytes]:
        records = []
        position, end = self._consumer.value, memoryview(self._data).cast("Q")[0]
        headers = memoryview(self._data).cast("I")
        while position < end:
            at = mmap.PAGESIZE + position % self._size
            header = headers[at // 4]
            if header & _BUSY:
                break
            size = header & ~_DISCARDED
            if not header & _DISCARDED:
                records.append(self._data[at + _HEADER_BYTES : at + _HEADER_BYTES + size])
            position += (_HEADER_BYTES + size + 7) & ~7
        self._consumer.value = position
        return records
