"""Takes a waiting call apart into the sends, receives and collectives that it waits for."""

import re
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from ebpf_trace.analysis.calls import direction
from ebpf_trace.profile.communicators import Communicator
from ebpf_trace.profile.history import ENDS
from ebpf_trace.profile.model import SOME_COLLECTIVE, InFlight, Request

_CONSTRUCTOR = (
    r"MPI_(Comm_(split(_type)?|dup(_with_info)?|create)|Cart_(create|sub)|(Dist_g|G)raph_create\w*"
    r"|Win_(create|allocate)\w*|File_open)"
)
_OF_ALL_PES = r"shmem_(barrier_all|sync_all|malloc\w*|calloc|realloc|align|free)"
_COLLECTIVE = (
    r"(?i:MPIX?_I?(barrier|bcast|(neighbor_)?(all)?(gather|scatter|toall|reduce)(v|w|_scatter(_block)?)?|(ex)?scan)"
    r"(_init)?)|(all_(reduce|gather|to_all)|reduce_scatter)\w*|broadcast|reduce|gather|scatter|(monitored_)?barrier"
)
_SYNCHRONISING = r"MPI_(Barrier|Allreduce|Allgather|Alltoall|Reduce_scatter_block)|shmem_(barrier|sync|team_sync)"
_MESSAGE = r"(?i:MPI_I?([srp]?send|p?recv|m?probe)(_init)?)|send|recv"
_ON_MEMORY = r"shmemx?_(\w+_)?(wait|wait_until\w*|set_lock)"
_NEEDS_ALL = r"MPI_(Wait|Waitall|Test|Testall|Sendrecv\w*)|Work\.wait|finalize_backward"


class Kind(Enum):
    SEND = auto()
    RECEIVE = auto()
    COLLECTIVE = auto()
    END = auto()
    MEMORY = auto()
    """A wait for a variable that any other PE may write."""
    UNKNOWN = auto()


class Operation(NamedTuple):
    rank: int
    call: InFlight
    part: InFlight | Request
    """The call itself, or one of its requests."""
    kind: Kind
    communicator: Communicator | None
    """The world, for a call that always involves it."""

    @property
    def is_blocking(self) -> bool:
        return self.part is self.call

    @property
    def party_name(self) -> str:
        """Ranks may wait for nonblocking collectives in any order, so those are not told apart."""
        return self.part.name if self.is_blocking else SOME_COLLECTIVE


def operations(rank: int, call: InFlight, world_size: int | None) -> list[Operation]:
    """Every operation that the call may be waiting for. One of kind UNKNOWN stands for all that are not known."""
    if call.requests or call.unknown_requests:
        parts = (each for each in call.requests if each.pending is not False)
        found = [Operation(rank, call, each, _kind(each), each.communicator) for each in parts]
        if call.unknown_requests or not found:
            found.append(Operation(rank, call, call, Kind.UNKNOWN, None))
        return found
    if call.name in ENDS or _matches(_OF_ALL_PES, call.name):
        world = Communicator(-1, ((0, world_size, 1),), world_size) if world_size else None
        return [Operation(rank, call, call, Kind.END if call.name in ENDS else Kind.COLLECTIVE, world)]
    kind = Kind.COLLECTIVE if call.category == "collective" else _kind(call)
    return [Operation(rank, call, call, kind, call.communicator)]


def needs_all(call: InFlight) -> bool:
    """Whether the call returns only when all of its requests are complete."""
    return _matches(_NEEDS_ALL, call.name)


def synchronises(name: str) -> bool:
    """Whether no member can leave this collective before every member has entered it."""
    return _matches(f"{_SYNCHRONISING}|{_CONSTRUCTOR}|{_OF_ALL_PES}", name)


def moves_no_data(name: str) -> bool:
    """Whether the collective ends at once when every member has entered it."""
    return _matches(rf"MPI_Barrier|shmem_(barrier|sync|team_sync)|{_OF_ALL_PES}", name)


def _kind(part: InFlight | Request) -> Kind:
    if _matches(_MESSAGE, part.name):
        return Kind.SEND if direction(part) == "to" else Kind.RECEIVE
    if part.name == SOME_COLLECTIVE or _matches(f"{_COLLECTIVE}|{_CONSTRUCTOR}", part.name):
        return Kind.COLLECTIVE
    return Kind.MEMORY if _matches(_ON_MEMORY, part.name) else Kind.UNKNOWN


@lru_cache(maxsize=4096)
def _matches(pattern: str, name: str) -> bool:
    return re.fullmatch(pattern, name) is not None
