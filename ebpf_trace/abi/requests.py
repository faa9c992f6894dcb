"""What a request of an MPI library is for, read from outside its process: its peer, its tag and its communicator."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count, dropwhile, islice, pairwise, takewhile

from ebpf_trace.abi.objects import MpiObjects, name_in
from ebpf_trace.process.handle import Unreadable
from ebpf_trace.profile.model import SOME_COLLECTIVE, Request

_SEND, _RECEIVE = "MPI_Isend", "MPI_Irecv"
_PAGE = 4096


class Requests:
    """Any number may be given as a handle. It keeps what it has read, as `objects` does, and may raise Gone."""

    def __init__(self, objects: MpiObjects) -> None:
        self._objects = objects
        self._reader = _Mpich(objects) if objects.is_mpich else _OpenMpi(objects)

    def is_complete(self, handle: int) -> bool:
        """Whether it is certainly a request that needs no waiting for: null, inactive or complete."""
        with suppress(Unreadable):
            return self._objects.is_pending(handle) is False and self._reader.is_request(handle)
        return False

    def pending(self, handle: int) -> Request | None:
        """None if it is complete, or nothing is known of it. Its name is that of the commonest call of its kind."""
        with suppress(Unreadable):
            if self._objects.is_pending(handle) and (address := self._objects.request_address(handle)):
                return self._reader.at(address)
        return None


def _message(objects: MpiObjects, name: str, communicator_at: int, peer: int | None, tag: int | None) -> Request:
    """A `peer` of None is a wildcard."""
    rank = None if peer is None else objects.world_rank_at(communicator_at, peer)
    return Request(name, rank, tag, peer is None, objects.communicator_at(communicator_at), pending=True)


class _OpenMpi:
    """An object begins with its class, which has a name, a parent and a size. The sizes show where the fields are."""

    _PARENT_AT, _SIZE_AT, _DEEPEST = 8, 56, 8
    _COLLECTIVE = 4
    _TYPE_BEFORE_COMPLETE, _PEER_FROM_END, _ANY = 32, 24, -1

    def __init__(self, objects: MpiObjects) -> None:
        self._objects = objects
        self._classes: dict[int, dict[str | None, int]] = {}

    def is_request(self, handle: int) -> bool:
        return "ompi_request_t" in self._sizes(handle)

    def at(self, address: int) -> Request | None:
        objects, sizes = self._objects, self._sizes(address)
        if "ompi_request_t" not in sizes:
            return None
        communicator_at = objects.word(address + sizes["ompi_request_t"] - 8)
        if not (communicator := objects.communicator_at(communicator_at)):
            return None
        if objects.int32(address + objects.abi.complete_at - self._TYPE_BEFORE_COMPLETE) == self._COLLECTIVE:
            return Request(SOME_COLLECTIVE, communicator=communicator, pending=True)
        for name, its_class in ((_SEND, "mca_pml_base_send_request_t"), (_RECEIVE, "mca_pml_base_recv_request_t")):
            if its_class in sizes and "mca_pml_base_request_t" in sizes:
                at = address + sizes["mca_pml_base_request_t"] - self._PEER_FROM_END
                peer, tag = objects.int32(at), objects.int32(at + 4)
                # The library's own messages, within collectives, have negative tags.
                if self._ANY <= peer < (communicator.size or 0) and tag >= self._ANY:
                    source, wanted = (None if each == self._ANY else each for each in (peer, tag))
                    return _message(objects, name, communicator_at, source, wanted)
        return None

    def _sizes(self, address: int) -> Mapping[str | None, int]:
        """Of the object's class and its ancestors, by name."""
        word = self._objects.word
        first = its_class = word(address)
        if first not in self._classes:
            sizes = {}
            for _ in range(self._DEEPEST):
                if its_class:
                    sizes[name_in(self._objects.read(word(its_class), 32))] = word(its_class + self._SIZE_AT)
                    its_class = word(its_class + self._PARENT_AT)
            self._classes[first] = sizes
        return self._classes[first]


class _Mpich:
    """MPICH leaves a message's envelope to its network layer. Of those layers, this knows UCX.

    MPICH's request points just past UCX's. That holds 64 bits to match: the context, the sender's rank and the tag.
    """

    _KIND_AT, _COMMUNICATOR_AT, _UNION_AT = 8, (40, 32), 64
    _SEND, _RECEIVE, _PERSISTENT, _COLLECTIVE = 1, 2, (3, 4), 10
    _REQUEST_KIND = 11
    _UCX_WORDS = 40
    _SEND_ENDPOINT, _SEND_BITS = -31, -12
    """Words of UCX 1.13's send request, from its end."""
    _TAG = (1 << 28) - 1
    _BUILTIN, _DIRECT, _INDIRECT = 0x44000000, 0x84000000, 0xC4000000
    _MOST_COMMUNICATORS = 2048
    _VARIABLES_BYTES = 256 << 10

    def __init__(self, objects: MpiObjects) -> None:
        self._objects = objects

    def is_request(self, handle: int) -> bool:
        return bool(self._objects.abi.standard_abi) or handle >> 26 & 15 == self._REQUEST_KIND

    def at(self, address: int, started_by_another: bool = False) -> Request | None:
        objects = self._objects
        kind = objects.int32(address + self._KIND_AT)
        if kind == self._COLLECTIVE:
            found = (objects.communicator_at(objects.word(address + at)) for at in self._COMMUNICATOR_AT)
            communicator = next(filter(None, found), None)
            return Request(SOME_COLLECTIVE, communicator=communicator, pending=True) if communicator else None
        for pointer in self._words(address + self._UNION_AT, objects.abi.requests.stride - self._UNION_AT):
            with suppress(Unreadable):
                if kind in self._PERSISTENT and not started_by_another:
                    if objects.int32(pointer) >> 26 & 15 == self._REQUEST_KIND and pointer != address:
                        return self.at(pointer, started_by_another=True)
                elif kind == self._SEND and objects.word(pointer) == address:
                    return self._send(self._before(pointer))
                elif kind == self._RECEIVE and (request := self._receive(address, self._before(pointer))):
                    return request
        return None

    def _receive(self, address: int, words: Sequence[int]) -> Request | None:
        """UCX's request points back to MPICH's. Later come the bits, and a mask that leaves out any wildcard."""
        for bits, mask in pairwise(dropwhile(address.__ne__, words)):
            rank_mask, tag_mask = mask >> 32 & 0xFFFF, mask & self._TAG
            is_mask = mask >> 48 == 0xFFFF and rank_mask in (0, 0xFFFF) and tag_mask in (0, self._TAG)
            # The mask never covers MPICH's two error bits, so it is no mere -1.
            if is_mask and mask >> 28 & 15 == 9 and not bits & ~mask and (at := self._by_context.get(bits >> 48)):
                peer, tag = bits >> 32 & 0xFFFF if rank_mask else None, bits & self._TAG if tag_mask else None
                return _message(self._objects, _RECEIVE, at, peer, tag)
        return None

    def _send(self, words: Sequence[int]) -> Request | None:
        objects, bits = self._objects, words[self._SEND_BITS]
        peer = self._rank_behind(words[self._SEND_ENDPOINT])
        at = self._by_context.get(bits >> 48)
        if peer is None or not at or objects.int32(at + objects.abi.rank_at) != bits >> 32 & 0xFFFF:
            return None
        communicator = objects.communicator_at(at)
        if not communicator or not communicator.has(peer):
            return None
        return Request(_SEND, peer, bits & self._TAG, communicator=communicator, pending=True)

    def _rank_behind(self, endpoint: int) -> int | None:
        ranks = {table.index(endpoint) for table in self._endpoint_tables if endpoint in table}
        return ranks.pop() if len(ranks) == 1 else None

    @cached_property
    def _endpoint_tables(self) -> list[list[int]]:
        """Candidates for the table of each world rank's endpoint: the world's size, and then two words for each rank.

        No symbol leads to it, but one of the library's variables points to it, and the world is among those.
        """
        objects, pointers, tables = self._objects, set[int](), []
        size, middle = objects.int32(objects.world + objects.abi.size_at), objects.world & -_PAGE
        for page in range(middle - self._VARIABLES_BYTES, middle + self._VARIABLES_BYTES, _PAGE):
            with suppress(Unreadable):
                pointers.update(word for word in self._words(page, _PAGE) if _PAGE < word < 1 << 48 and not word & 7)
        for pointer in pointers:
            with suppress(Unreadable):
                if 0 < size <= 1 << 16 and objects.int32(pointer + 8) == size:
                    endpoints = self._words(pointer + 16, 16 * size)[::2]
                    if len({each for each in endpoints if each > _PAGE}) == size:
                        tables.append(endpoints)
        return tables

    @cached_property
    def _by_context(self) -> dict[int, int | None]:
        """The address of each communicator, by its context ID."""
        found: dict[int, int | None] = {}
        for address in islice(self._communicators(), self._MOST_COMMUNICATORS):
            communicator = self._objects.communicator_at(address)
            if communicator and communicator.context is not None:
                found[communicator.context] = None if communicator.context in found or communicator.inter else address
        return found

    def _communicators(self) -> Iterator[int]:
        for first in (self._BUILTIN, self._DIRECT, self._INDIRECT):
            addresses = map(self._objects.communicator_address, count(first))
            yield from filter(None, takewhile(bool, islice(addresses, 2 if first == self._BUILTIN else None)))

    def _before(self, address: int) -> list[int]:
        return self._words(address - 8 * self._UCX_WORDS, 8 * self._UCX_WORDS)

    def _words(self, address: int, size: int) -> list[int]:
        return memoryview(self._objects.read(address, max(size, 0) & -8)).cast("Q").tolist()
