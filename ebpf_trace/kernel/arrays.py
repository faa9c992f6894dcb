"""Tables of records by index, in the kernel's memory. Those that can be large take that memory as they need it."""

import ctypes
import errno
import mmap
import os
import struct
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Generic, TypeVar

from ebpf_trace.kernel import bpf
from ebpf_trace.kernel.bpf import MapType
from ebpf_trace.kernel.constants import SPILLED
from ebpf_trace.kernel.features import on_demand_flag
from ebpf_trace.kernel.memory import map_memory

R = TypeVar("R", bound=ctypes.Structure)

_INDEX = struct.Struct("=I")
_UPDATE_S = 0.0001


def _column(memory: mmap.mmap | bytes, record: type[ctypes.Structure], field: str, count: int) -> "memoryview[int]":
    """A view of one field, of 32 or 64 bits, of the first `count` records."""
    size, place = ctypes.sizeof(record), getattr(record, field)
    words = memoryview(memory).cast("Q") if place.size == 8 else memoryview(memory).cast("I")
    return words[place.offset // place.size : count * size // place.size : size // place.size]


class SharedArray(Generic[R]):
    """An array map, read and written in place. Only the part in use is mapped, and so counts as our memory."""

    def __init__(self, name: str, record: type[R], entries: int) -> None:
        self.record = record
        self.entries = entries
        self.size = ctypes.sizeof(record)
        self.fd = bpf.create_map(name, MapType.ARRAY, 4, self.size, entries, bpf.MMAPABLE)
        self._memory = map_memory(self.fd, self.size)

    def memory(self, count: int) -> mmap.mmap:
        """At least the first `count` records."""
        memory = self._memory
        if len(memory) < count * self.size:
            self._memory = memory = map_memory(self.fd, min(count + count // 4 + 16, self.entries) * self.size)
        return memory

    def __getitem__(self, index: int) -> R:
        """The live record. Keeping it keeps a mapping that a larger one may have replaced."""
        return self.record.from_buffer(self.memory(index + 1), index * self.size)

    def __setitem__(self, index: int, record: R) -> None:
        self.memory(index + 1)[index * self.size : (index + 1) * self.size] = bytes(record)

    def copy(self, index: int) -> R:
        return self.record.from_buffer_copy(self.memory(index + 1), index * self.size)

    def clear(self, index: int) -> None:
        self[index] = self.record()

    def column(self, field: str, count: int) -> list[int]:
        return _column(self.memory(count), self.record, field, count).tolist()


class ChunkedArray(Generic[R]):
    """A SharedArray that user space extends, before the probes can need more. `fd` is an array of its chunks.

    Only one thread may extend it.
    """

    def __init__(self, name: str, record: type[R], entries: int, chunk_entries: int) -> None:
        self.record = record
        self.entries = entries
        self._name = name
        self._each = chunk_entries
        first = SharedArray(name, record, chunk_entries)
        self._chunks: list[SharedArray[R]] = []
        self._views: dict[str, list[memoryview]] = {}
        self.fd = bpf.create_map(name, MapType.ARRAY_OF_MAPS, 4, 4, -(-entries // chunk_entries), inner=first.fd)
        self._add(first)

    def reserve(self, count: int) -> int:
        """Makes the first `count` records exist, as far as `entries` allows. Returns how many do."""
        while len(self._chunks) * self._each < min(count, self.entries):
            self._add(SharedArray(self._name, self.record, self._each))
        return min(len(self._chunks) * self._each, self.entries)

    def _add(self, chunk: SharedArray[R]) -> None:
        """The update takes effect at once, and then blocks for an RCU grace period. Another thread sits that out."""
        key = _INDEX.pack(len(self._chunks))

        def update() -> None:
            with suppress(OSError):
                bpf.update(self.fd, key, _INDEX.pack(chunk.fd))

        updater = threading.Thread(target=update, name="chunk", daemon=True)
        updater.start()
        while updater.is_alive() and not bpf.lookup(self.fd, key, 4):
            time.sleep(_UPDATE_S)
        if not bpf.lookup(self.fd, key, 4):
            os.close(chunk.fd)
            raise OSError(errno.ENOMEM, f"the table of {self._name} could not grow")
        self._chunks.append(chunk)

    def __getitem__(self, index: int) -> R:
        """The live record."""
        chunk = self._chunks[index // self._each]
        return self.record.from_buffer(chunk.memory(self._each), index % self._each * chunk.size)

    def __setitem__(self, index: int, record: R) -> None:
        self.reserve(index + 1)
        self._chunks[index // self._each][index % self._each] = record

    def copy(self, index: int) -> R:
        chunk = self._chunks[index // self._each]
        return self.record.from_buffer_copy(chunk.memory(self._each), index % self._each * chunk.size)

    def clear(self, index: int) -> None:
        self[index] = self.record()

    def _views_of(self, field: str, count: int) -> "list[memoryview[int]]":
        """Of the chunks that hold the first `count` records. The others stay unmapped."""
        views = self._views.get(field, [])
        if len(views) * self._each < count:
            chunks = self._chunks[: -(-count // self._each)]
            views = [_column(chunk.memory(self._each), self.record, field, self._each) for chunk in chunks]
            self._views[field] = views
        return views

    def column(self, field: str, count: int) -> list[int]:
        return list(islice(chain.from_iterable(map(memoryview.tolist, self._views_of(field, count))), count))

    def values(self, field: str, indices: Sequence[int]) -> list[int]:
        """One field of these records, many times faster than through the records themselves."""
        views, each = self._views_of(field, max(indices, default=-1) + 1), self._each
        return [views[index // each][index % each] for index in indices]

    def close_chunks(self) -> None:
        for chunk in self._chunks:
            os.close(chunk.fd)


class SpillingArray(Generic[R]):
    """A table whose need cannot be foreseen. Once its array is full, the probes put records in a hash map.

    The kernel allocates those as they come, so no burst can outrun it. Their indices have SPILLED set. The array's last
    record stays zero, as the first value of each.
    """

    def __init__(self, name: str, record: type[R], entries: int, in_array: int) -> None:
        self.in_array = min(in_array, entries)
        self.array = SharedArray(name, record, self.in_array + 1)
        spare = max(entries - self.in_array, 1)
        self.spill_fd = bpf.create_map(name, MapType.HASH, 4, self.array.size, spare, on_demand_flag())

    def __getitem__(self, index: int) -> R:
        """The live record, or a copy of a spilled one. That is all zero once it has been deleted."""
        if not index & SPILLED:
            return self.array[index]
        raw = bpf.lookup(self.spill_fd, _INDEX.pack(index), self.array.size)
        return self.array.record.from_buffer_copy(raw) if raw else self.array.record()

    def columns(self, used: int, *fields: str) -> list[tuple[int, ...]]:
        """Each record's index and these fields. `used` is how many of the array's records have ever been given out."""
        found = list(zip(range(used), *(self.array.column(field, used) for field in fields), strict=True))
        for keys, values in bpf.items(self.spill_fd, 4, self.array.size) if used == self.in_array else ():
            indices = memoryview(keys).cast("I")
            own = (_column(values, self.array.record, field, len(indices)) for field in fields)
            found += zip(indices, *own, strict=True)
        return found
