"""Finds, in a function's instructions, a loop that does nothing but poll."""

from typing import NamedTuple

from ebpf_trace.binaries.code.processors import Instruction
from ebpf_trace.binaries.dwarf.unwind import Frame
from ebpf_trace.catalog.model import Api
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.profile.waits import WaitsFor

_MAX_INSTRUCTIONS = 400
_CLOCKS = frozenset({"MPI_Wtime", "omp_get_wtime"})


class Loop(NamedTuple):
    poll: Api
    return_address: int
    """The return address of the loop's first poll."""
    exits: frozenset[int]
    """The thread does nothing but poll, sleep and read the clock until it runs one of these instructions."""


class _Walk(NamedTuple):
    cycle: list[Instruction]
    """The instructions that lead back to where the walk began."""
    polls: dict[int, Api]
    """By return address in the file."""
    exits: frozenset[int]
    bias: int


def is_poll(api: Api) -> bool:
    """Whether the function polls. One that has a result for "not ready", as CUDA's queries do, counts too."""
    return api.category == "poll" or bool(api.benign) or api.name.startswith("omp_test_")


def loop_around(image: ProcessImage, frame: Frame) -> Loop | None:
    """The polling loop that a frame is in. It follows each path that only polls, sleeps or reads a clock."""
    walk = _walk(image, frame)
    first = min(walk.polls.keys() & {each.end for each in walk.cycle}, default=None) if walk else None
    return Loop(walk.polls[first], first + walk.bias, walk.exits) if walk and first is not None else None


def waiting_loop(image: ProcessImage, frame: Frame) -> WaitsFor | None:
    """Whether a frame is in a loop that counts nothing, and makes no call but a nap. A second call may be a clock's."""
    walk = _walk(image, frame)
    cycle = walk.cycle if walk else []
    calls = sum(each.is_call for each in cycle)
    if not cycle or calls > 1 or not all(each.is_jump or each.is_repeatable for each in cycle):
        return None
    return WaitsFor.SLEEP if calls and all(each.always_jumps for each in cycle if each.is_jump) else WaitsFor.FLAG


def _walk(image: ProcessImage, frame: Frame) -> _Walk | None:
    called = None if frame.exact else image.api_called(frame.pc)
    if not (frame.exact or (called and is_poll(called)) or is_idle(image, frame.pc)):
        return None
    loaded = image.at(frame.inside)
    listing = loaded.module.listing(frame.inside - loaded.bias) if loaded else None
    if not loaded or not listing:
        return None
    start = frame.pc - loaded.bias
    polls: dict[int, Api] = {}
    exits = set()
    sources: dict[int, list[int]] = {}
    pending = [start]
    for at in pending:
        instruction = listing.instructions.get(at)
        following: list[int] = []
        if instruction is None or instruction.is_return or instruction.is_system_call or instruction.is_trap:
            pass
        elif instruction.is_call:
            api = image.api_called(instruction.end + loaded.bias)
            if api and is_poll(api):
                polls[instruction.end] = api
            if instruction.end in polls or is_idle(image, instruction.end + loaded.bias):
                following = [instruction.end]
        elif not instruction.is_jump:
            following = [instruction.end]
        elif instruction.target is not None:
            following = [instruction.target] if instruction.always_jumps else [instruction.target, instruction.end]
        if not following:
            exits.add(at + loaded.bias)
        for address in following:
            if address not in sources and address != start:
                pending.append(address)
            sources.setdefault(address, []).append(at)
        if len(pending) > _MAX_INSTRUCTIONS:
            return None

    cycle = list(sources.get(start, ()))
    for at in cycle:
        cycle += [source for source in sources.get(at, ()) if source not in cycle]
    return _Walk([listing.instructions[at] for at in cycle], polls, frozenset(exits), loaded.bias)


def is_idle(image: ProcessImage, return_address: int) -> bool:
    """Whether the call before an address only sleeps, yields or reads a clock."""
    if api := image.api_called(return_address):
        return api.name in _CLOCKS
    target = image.callee(return_address)
    return bool(target and (loaded := image.at(target)) and target - loaded.bias in loaded.module.idle)
