"""An MPI library's communicators and requests, read from outside its process. probes/readers/mpi/ does it from inside.

Any number may be given as a handle. What is read is checked, and None stands for whatever does not add up.
"""

import re
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

from ebpf_trace.kernel.constants import COMM_NAME_BYTES, MpiFamily
from ebpf_trace.kernel.reader_records import MpiAbi, MpichPool
from ebpf_trace.process.handle import Unreadable
from ebpf_trace.profile.communicators import Communicator, runs_of
from ebpf_trace.text import printable

Read = Callable[[int, int], bytes]
"""Returns exactly so many bytes of a process's memory at an address, or raises Unreadable."""

_MADE_UP_NAME = re.compile(rb"MPI COMM(UNICATOR)? [\d.:]+ ")
_MOST_RANKS = 1 << 22
_BUILTIN, _DIRECT, _INDIRECT = 1, 2, 3
_COMM, _GROUP, _REQUEST = 1, 2, 11
_MPICH_WORLD, _MPICH_WORLD_GROUP = 0x44000000, 0x48000001
_STANDARD_WORLD, _STANDARD_SELF, _STANDARD_FIRST_POINTER = 0x101, 0x102, 0x1000
_MODE_DIRECT, _MODE_OFFSET, _MODE_STRIDE, _MODE_BLOCKS, _MODE_TABLE = 1, 3, 5, 7, 9
_RANK_MAP, _MPICH_GROUP = struct.Struct("<6i2Q"), struct.Struct("<4iB7xQq")
_OPEN_MPI_COMPLETE = 1


class _Implausible(Exception):
    """The memory is not what it should be, or the layout does not say where to look."""


def _expect(condition: object) -> None:
    if not condition:
        raise _Implausible


def name_in(raw: bytes) -> str | None:
    """Open MPI makes up a name for its own messages, which MPI_Comm_get_name does not give. Neither does this."""
    if _MADE_UP_NAME.match(raw):
        return None
    return printable(raw.partition(b"\0")[0].decode(errors="replace")) or None


class MpiObjects:
    """It keeps what it has read, so make a new one for each look at a process. Its methods may raise Gone."""

    def __init__(self, read: Read, abi: MpiAbi) -> None:
        self.abi = abi
        self.read = read
        self.is_mpich = abi.family == MpiFamily.MPICH
        self._peers: dict[int, Sequence[int | None]] = {}
        self._communicators: dict[int, Communicator | None] = {}

    @property
    def handle_bytes(self) -> int:
        return 4 if self.is_mpich and not self.abi.standard_abi else 8

    def communicator(self, handle: int) -> Communicator | None:
        return self.communicator_at(self.communicator_address(handle) or 0)

    def communicator_address(self, handle: int) -> int | None:
        return self._pooled(self.abi.comms, _COMM, handle) if self.is_mpich else handle

    def communicator_at(self, address: int) -> Communicator | None:
        """The one whose object is at this address, as a request holds it."""
        if address not in self._communicators:
            self._communicators[address] = None
            with suppress(Unreadable, _Implausible):
                self._communicators[address] = self._describe(address)
        return self._communicators[address]

    def world_rank(self, handle: int, rank: int) -> int | None:
        """Of a peer in a communicator. In an intercommunicator, a peer is of the remote group."""
        return self.world_rank_at(self.communicator_address(handle) or 0, rank)

    def world_rank_at(self, address: int, rank: int) -> int | None:
        peers = self._peers.get(address, ()) if self.communicator_at(address) else ()
        return peers[rank] if 0 <= rank < len(peers) else None

    def request_address(self, handle: int) -> int | None:
        return self._pooled(self.abi.requests, _REQUEST, handle) if self.is_mpich else handle

    def is_pending(self, handle: int) -> bool | None:
        """Whether the library holds a request as incomplete. A null or an inactive request is not pending."""
        with suppress(Unreadable):
            if self.is_mpich and self._own_handle(handle) >> 30 < _DIRECT:
                return False
            if self.abi.complete_at and (address := self.request_address(handle)):
                word = self.word(address + self.abi.complete_at)
                return self.int32(word) != 0 if self.is_mpich else word != _OPEN_MPI_COMPLETE
        return None

    def word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), "little")

    def int32(self, address: int) -> int:
        return int.from_bytes(self.read(address, 4), "little", signed=True)

    def _describe(self, address: int) -> Communicator:
        _expect(address and self.abi.rank_at)
        rank = self.int32(address + self.abi.rank_at)
        size, remote_size = self._mpich_sizes(address) if self.is_mpich else self._open_mpi_sizes(address)
        _expect(0 <= rank < size <= _MOST_RANKS and (remote_size is None or 0 < remote_size <= _MOST_RANKS))
        members: list[int | None] = [None]
        with suppress(Unreadable, _Implausible):
            numbering = self._mpich_ranks if self.is_mpich else self._open_mpi_ranks
            local = numbering(address, size, False, remote_size is not None)
            # A numbering is trusted only if it gives this process its own world rank.
            _expect(local[rank] == self._world_rank)
            remote = numbering(address, remote_size, True, True) if remote_size else ()
            self._peers[address] = remote or local
            members = [*local, *remote]
        known = [member for member in members if member is not None and 0 <= member < _MOST_RANKS]
        context, name = self._mpich_label(address) if self.is_mpich else self._open_mpi_label(address)
        runs = runs_of(known) if len(known) == len(members) else ()
        return Communicator(context, runs, size + (remote_size or 0), name, remote_size is not None)

    @cached_property
    def world(self) -> int:
        if not self.is_mpich:
            return self.word(self.abi.world_at)
        return self.word(self.abi.comms.builtin) if self.abi.comms.builtin_in_got else self.abi.comms.builtin

    @cached_property
    def _world_rank(self) -> int:
        return self.int32(self.world + self.abi.rank_at)

    def _open_mpi_sizes(self, address: int) -> tuple[int, int | None]:
        """The sizes of the local group and, in an intercommunicator, of the remote one."""
        abi = self.abi
        _expect(self.word(address) == self.word(self.world))  # An object begins with its class.
        local, remote = self.word(address + abi.size_at), self.word(address + abi.remote_at)
        return self.int32(local + abi.group_size_at), None if remote == local else self.int32(
            remote + abi.group_size_at
        )

    def _open_mpi_ranks(self, address: int, size: int, remote: bool, _inter: bool) -> Sequence[int | None]:
        abi = self.abi
        group = self.word(address + (abi.remote_at if remote else abi.size_at))
        world_group = self.word(self.world + abi.size_at)
        if group == world_group:
            return range(size)
        _expect(abi.group_members_at)
        job, _ = self._member(self.word(self.word(world_group + abi.group_members_at) + 8 * self._world_rank))
        entries = memoryview(self.read(self.word(group + abi.group_members_at), 8 * size)).cast("Q")
        return [rank if its_job == job else None for its_job, rank in map(self._member, entries)]

    def _member(self, entry: int) -> tuple[int, int]:
        """The job and the world rank of a group's entry. An odd entry is those two, packed, until its first use."""
        name = entry & ~0xFFFF | (entry & 0xFFFF) >> 1 if entry & 1 else self.word(entry + self.abi.member_name_at)
        return name & 0xFFFFFFFF, name >> 32

    def _open_mpi_label(self, address: int) -> tuple[int | None, str | None]:
        abi = self.abi
        if not abi.context_at:
            return None, None
        if not abi.extended_contexts:
            return self.int32(address + abi.context_at) % 2**32, name_in(
                self.read(address + abi.name_at, COMM_NAME_BYTES)
            )
        base, part = self.word(address + abi.context_at), self.word(address + abi.context_at + 8)
        name = self.word(address + abi.name_at)
        context = (part + (base + (part >> 32)) * 0x9E3779B1) % 2**32
        return context, name_in(self.read(name, COMM_NAME_BYTES)) if name else None

    def _own_handle(self, handle: int) -> int:
        """MPICH's own handle for the one that the program has."""
        if not self.abi.standard_abi:
            return handle % 2**32
        if handle in (_STANDARD_WORLD, _STANDARD_SELF):
            return _MPICH_WORLD + handle - _STANDARD_WORLD
        return 0 if handle < _STANDARD_FIRST_POINTER else self.int32(handle) % 2**32

    def _pooled(self, pool: MpichPool, kind: int, handle: int) -> int | None:
        with suppress(Unreadable):
            handle = self._own_handle(handle)
            where, index = handle >> 30, handle & 0x3FFFFFF
            if handle >> 26 & 15 != kind or not where:
                return None
            if where == _INDIRECT:
                blocks = self.word(pool.blocks) + pool.blocks_at if pool.blocks_at else pool.blocks
                base, index = self.word(self.word(blocks) + (index >> 12) * 8), index & 0xFFF
            elif where == _DIRECT:
                base = self.word(pool.direct) if pool.direct_in_got else pool.direct
            else:
                base = self.word(pool.builtin) if pool.builtin_in_got else pool.builtin
            if self.int32(base + index * pool.stride) % 2**32 == handle:
                return base + index * pool.stride
        return None

    def _mpich_sizes(self, address: int) -> tuple[int, int | None]:
        abi = self.abi
        handle = self.int32(address) % 2**32
        _expect(handle >> 26 & 15 == _COMM and handle >> 30 and self.int32(address + 4) > 0)  # Its references follow.
        is_inter = self.int32(address + abi.kind_at) == abi.inter_kind
        return self.int32(address + abi.size_at), self.int32(address + abi.remote_at) if is_inter else None

    def _mpich_ranks(self, address: int, size: int, remote: bool, inter: bool) -> Sequence[int | None]:
        if address == self.world:
            return range(size)
        if self._group_at:
            group = self.word(address + ((self.abi.remote_at + 11) & ~7 if remote else self._group_at))
            handle, _, count, _, has_table, start, stride = _MPICH_GROUP.unpack(self.read(group, _MPICH_GROUP.size))
            _expect(handle >> 26 & 15 == _GROUP and count == size)
            if has_table:
                return [None if each >> 31 else each for each in memoryview(self.read(start, 8 * size)).cast("Q")]
            return [start + rank * stride for rank in range(size)]
        _expect(self._rank_map_at)
        # An intercommunicator's first map is of the remote group.
        at = address + self._rank_map_at + (_RANK_MAP.size if inter and not remote else 0)
        mode, world, count, offset, stride, block, _, table = _RANK_MAP.unpack(self.read(at, _RANK_MAP.size))
        mode |= 1
        _expect(not world and count == size and _MODE_DIRECT <= mode <= _MODE_TABLE)
        if mode == _MODE_TABLE:
            return memoryview(self.read(table, 4 * size)).cast("i").tolist()
        offset, stride = 0 if mode == _MODE_DIRECT else offset, stride if mode >= _MODE_STRIDE else 1
        block = max(block, 1) if mode == _MODE_BLOCKS else 1
        return [offset + rank // block * stride + rank % block for rank in range(size)]

    @cached_property
    def _group_at(self) -> int:
        """Where a communicator of MPICH 5 has its group. See mpich_find_numbering in probes/readers/mpi/mpich.h."""
        for at in range(8, 128, 8):
            with suppress(Unreadable):
                if self.int32(self.word(self.world + at)) == _MPICH_WORLD_GROUP:
                    return at
        return 0

    @cached_property
    def _rank_map_at(self) -> int:
        stride = self.abi.comms.stride
        own = self.read(self.world + stride, stride)
        at = own.rfind(struct.pack("<4i", _MODE_OFFSET, 0, 1, self._world_rank))
        while at > 0 and self.word(self.world + at) != _MODE_DIRECT:
            at = own.rfind(own[at : at + 16], 0, at)
        return max(at, 0)

    def _mpich_label(self, address: int) -> tuple[int | None, str | None]:
        """MPI_COMM_SELF shows how wide the two context IDs are, and whether the name is where we expect it."""
        abi, context, name = self.abi, None, None
        own = self.world + abi.comms.stride
        for pair in map(struct.Struct, ("<2H", "<2I")):
            sends, receives = pair.unpack(self.read(own + abi.context_at - pair.size, pair.size))
            if sends and sends == receives:
                # The two sides of an intercommunicator have these the other way round.
                context = min(pair.unpack(self.read(address + abi.context_at - pair.size, pair.size)))
                break
        if self.read(own + abi.name_at, 8) == b"MPI_COMM":
            name = name_in(self.read(address + abi.name_at, COMM_NAME_BYTES))
        return context, name
