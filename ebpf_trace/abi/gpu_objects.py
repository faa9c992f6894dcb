"""Reading the communicators of a library of GPU collectives from outside a live process."""

import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from ebpf_trace.abi.layout import CollectivesLayout
from ebpf_trace.kernel.constants import COMMS_OF_A_PROCESS
from ebpf_trace.process.handle import Unreadable

_CONTEXT_BITS = 48
"""Every reader of JSON can hold a number of this size."""
_MOST_RANKS = 1 << 24
_COUNTS = "=5Q"
"""Broadcast, reduce, all-gather, reduce-scatter and all-reduce."""
_MOST_COLLECTIVES = 1 << 48


class Membership(NamedTuple):
    context: int | None
    """The low bits of the hash that all the members share. None if the communicator has none."""
    rank: int
    size: int


def membership(shared_hash: int, rank: int, size: int) -> Membership:
    return Membership(shared_hash % (1 << _CONTEXT_BITS) or None, rank, size)


@dataclass(frozen=True, slots=True)
class GpuObjects:
    read: Callable[[int, int], bytes]
    layout: CollectivesLayout
    load_bias: int

    def launched(self, addresses: Iterable[int]) -> dict[Membership, int]:
        """How many collectives the library has launched on each live communicator. Empty if it keeps no such counts.

        `addresses` are used only if it has no table of its communicators, as one of them may have been destroyed.
        """
        found: dict[Membership, int] = {}
        for address in (self._listed() or set(addresses)) if self.layout.counts_at else ():
            with suppress(Unreadable):
                member = self._membership(address)
                count = sum(self._unpack(_COUNTS, address + (self.layout.counts_at or 0)))
                if member.context and member.rank < member.size <= _MOST_RANKS and count < _MOST_COLLECTIVES:
                    found[member] = count
        return found

    def _listed(self) -> set[int]:
        if not self.layout.listed:
            return set()
        table_at, length_at = (address + self.load_bias for address in self.layout.listed)
        (table,), (length,) = self._unpack("=Q", table_at), self._unpack("=I", length_at)
        return set(self._unpack(f"={min(length, COMMS_OF_A_PROCESS)}Q", table)) - {0} if table and length else set()

    def _membership(self, address: int) -> Membership:
        layout = self.layout
        (shared_hash,) = self._unpack("=Q", address + layout.rank_at - 8) if layout.has_hash else (0,)
        (rank,), (size,) = (self._unpack("=I", address + offset) for offset in (layout.rank_at, layout.size_at))
        return membership(shared_hash, rank, size)

    def _unpack(self, shape: str, address: int) -> tuple[int, ...]:
        return struct.unpack(shape, self.read(address, struct.calcsize(shape)))
