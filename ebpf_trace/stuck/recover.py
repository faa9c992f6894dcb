"""Recovers what a hung MPI call was given: its communicator, peer, tag and root, or its requests."""

import re
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_int
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from ebpf_trace.abi.objects import MpiObjects
from ebpf_trace.abi.requests import Requests
from ebpf_trace.analysis.calls import direction
from ebpf_trace.binaries.dwarf.unwind import Frame
from ebpf_trace.catalog.model import Api
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.linux.registers import PRESERVED
from ebpf_trace.process.handle import Unreadable
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.look import Look
from ebpf_trace.profile.communicators import Communicator
from ebpf_trace.profile.model import InFlight, Request
from ebpf_trace.stuck.kept_arguments import function_start, kept_arguments
from ebpf_trace.stuck.mpi_library import mpi_libraries
from ebpf_trace.stuck.replayed_arguments import is_world, replayed_arguments

_NUMBERS = ("source", "source_tag", "destination", "tag", "root")
_MOST_REQUESTS_READ = 4096
_MOST_REQUESTS_KEPT = 64
_WAITS_FOR_SEVERAL = frozenset({"MPI_Waitall", "MPI_Waitany", "MPI_Waitsome"})
_COMMUNICATOR_FIRST = re.compile(r"MPI_(Barrier|Comm_(split|dup|create)\w*|Cart_\w+|\w+raph_create\w*|File_open)")

_Arguments = Mapping[str, int | None]
"""Those that the function has, by the catalog's names for them. None where the value is not known."""


class _Entry(NamedTuple):
    """Where a call enters the library's C function, below any Fortran binding or tool's wrapper."""

    api: Api
    address: int
    frames: Sequence[Frame]
    """The caller's, and then those within the call."""


class _Place(NamedTuple):
    """What gives a call's ranks their meaning."""

    communicator: Communicator | None
    world_rank: Callable[[int], int | None]
    proc_null: int | None = None


def with_arguments(call: InFlight, image: ProcessImage, look: Look) -> InFlight:
    """`look` shows the thread in the call. What cannot be recovered is left as it is.

    A poll gets nothing, because its loop may go through several requests in turn.
    """
    if call.lib not in with_role(Role.MESSAGES) or call.polling or not look.call or look.call.api.name != call.name:
        return call
    entry = _entry(image, look, call.name)
    if not entry or not (positions := _positions(entry.api)):
        return call
    replayed = replayed_arguments(image, look.call)
    given = {name: replayed.arguments.get(at) for name, at in positions.items()}
    home = image.at(entry.address)
    if library := next((each for each in mpi_libraries(image) if (each.module, each.bias) == home), None):
        objects = library.objects()
        sizes = {at: {"comm": objects.handle_bytes, "requests": 8}.get(name, 4) for name, at in positions.items()}
        kept = kept_arguments(image, entry.frames, entry.address, sizes)
        # Fortran's handles are not those of C.
        arguments = {name: None if replayed.is_fortran and name not in _NUMBERS else given[name] for name in given}
        arguments |= {name: kept[at] for name, at in positions.items() if at in kept}
        if "requests" in arguments:
            return _with_requests(call, objects, arguments["requests"], arguments.get("count", 1))
        communicator = objects.communicator(handle := arguments["comm"] or 0)
        if communicator and communicator.members:
            place = _Place(communicator, partial(objects.world_rank, handle), objects.abi.proc_null)
            return _with_envelope(call, arguments, place, partial(_in_progress, objects, entry.frames))
        call = replace(call, communicator=communicator)
    in_world = is_world(image, given.get("comm"), replayed.is_fortran)
    return _with_envelope(call, given, _Place(call.communicator, lambda rank: rank if in_world else None))


def _positions(api: Api) -> dict[str, int]:
    """The arguments that say what the function waits for, with their numbers from 0."""
    if api.name == "MPI_Wait":
        return {"requests": 0}
    if api.name in _WAITS_FOR_SEVERAL:
        return {"count": 0, "requests": 1}
    if _COMMUNICATOR_FIRST.fullmatch(api.name):
        return {"comm": 0}
    settings = api.reader_config.settings if api.reader_config else {}
    return {name: settings[name] - 1 for name in (*_NUMBERS, "comm") if settings.get(name) and settings.get("comm")}


def _entry(image: ProcessImage, look: Look, name: str) -> _Entry | None:
    assert look.call
    frames = look.stack.frames[: look.stack.frames.index(look.call.caller) + 1][::-1]
    for depth, (caller, frame) in enumerate(pairwise(frames)):
        # The call instruction comes first, because a function that ends in a tail call leaves no frame of its own.
        for address in filter(None, (image.callee(caller.pc), function_start(image, frame))):
            loaded = image.at(address)
            api = loaded.module.apis.get(address - loaded.bias, (None,))[0] if loaded else None
            if api and api.name == name and not api.binding:
                return _Entry(api, address, frames[depth:])
    return None


def _with_requests(call: InFlight, objects: MpiObjects, array: int | None, count: int | None) -> InFlight:
    if array is None or count is None or not 0 < count < 1 << 31:
        return call
    requests, size = Requests(objects), objects.handle_bytes
    try:
        data = objects.read(array, size * min(count, _MOST_REQUESTS_READ))
    except Unreadable:
        return call
    handles = (int.from_bytes(data[at : at + size], "little") for at in range(0, len(data), size))
    incomplete = [handle for handle in handles if not requests.is_complete(handle)]
    known = tuple(filter(None, map(requests.pending, incomplete[:_MOST_REQUESTS_KEPT])))
    unknown = len(incomplete) - len(known) + max(0, count - _MOST_REQUESTS_READ)
    return replace(call, requests=known, unknown_requests=unknown)


def _with_envelope(
    call: InFlight, arguments: _Arguments, place: _Place, completed: Callable[[Request], Request] = lambda same: same
) -> InFlight:
    """`completed` tries to fill in a send or a receive whose peer or tag is not among the arguments."""
    numbers = {name: c_int(value).value for name, value in arguments.items() if value is not None}
    halves = []
    for name, peer_is, tag_is in (("MPI_Send", "destination", "tag"), ("MPI_Recv", "source", "source_tag")):
        peer, tag = numbers.get(peer_is), numbers.get(tag_is, -1)
        if peer_is in arguments and (peer is None or peer != place.proc_null):
            rank = None if peer is None or peer < 0 else place.world_rank(peer)
            wildcard = peer is not None and peer < 0 and place.proc_null is not None
            half = Request(name, rank, tag if tag >= 0 else None, wildcard, place.communicator)
            halves.append(half if peer_is in numbers and tag_is in numbers else completed(half))
    call = replace(call, communicator=place.communicator)
    if "destination" in arguments and "source" in arguments:
        return replace(call, requests=tuple(halves) if place.communicator else ())
    for half in halves:
        call = replace(call, peer=half.peer, tag=half.tag, wildcard=half.wildcard)
    return replace(call, root=place.world_rank(numbers["root"]) if numbers.get("root", -1) >= 0 else None)


def _in_progress(objects: MpiObjects, frames: Sequence[Frame], partly: Request) -> Request:
    """The request that the library made for a blocking call, if the registers of the call's frames hold just one."""
    held = {frame.registers[name] for frame in frames[1:] for name in PRESERVED if name in frame.registers}
    pending = filter(None, map(Requests(objects).pending, held - set(frames[0].registers.values())))
    found = {
        replace(each, name=partly.name, pending=None)
        for each in pending
        if (each.communicator, direction(each)) == (partly.communicator, direction(partly))
        and partly.peer in (None, each.peer)
        and partly.tag in (None, each.tag)
    }
    return found.pop() if len(found) == 1 else partly
