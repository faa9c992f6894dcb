"""Unwinding past a tracer's return probe.

The kernel has taken the return address, and left that of its trampoline. But further up the stack is the return address
of the calling function itself, and the call instruction there says which function that is. If just one call in that
function fits, and unwinding from it arrives at that same address, it is the call that was made.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from ebpf_trace.binaries.dwarf.unwind import Frame, Stack
from ebpf_trace.binaries.elf.file import BadElf
from ebpf_trace.catalog.model import Api
from ebpf_trace.stuck.place import Place
from ebpf_trace.stuck.space import Space

_SEARCHED_BYTES = 32 << 10
_MAX_GUESSES = 16


class Guess(NamedTuple):
    frame: Frame
    """The caller's, if the guess is right."""
    next_sp: int
    """Where its own caller's frame then starts."""


def guesses(space: Space, place: Place) -> list[Guess]:
    """Empty where no probe is in the way, or where too many calls fit to try them all."""
    hidden = place.stack.frames[-1]
    if hidden.exact or hidden.pc not in space.probe_area or not place.call or place.call.caller != hidden:
        return []
    found = list(islice(_guesses(space, place, place.call.api), _MAX_GUESSES + 1))
    return found if len(found) <= _MAX_GUESSES else []


def mended(place: Place, tried: list[tuple[Guess, Stack | None]]) -> Stack | None:
    """The whole stack, if exactly one of the guesses unwinds as it said."""
    right = [stack for guess, stack in tried if stack and len(stack.frames) > 1 and stack.frames[1].sp == guess.next_sp]
    return Stack(place.stack.frames[:-1] + right[0].frames, right[0].complete) if len(right) == 1 else None


def _guesses(space: Space, place: Place, api: Api) -> Iterator[Guess]:
    hidden = place.stack.frames[-1]
    above = place.snapshot.stack[hidden.sp - place.stack.frames[0].sp :][:_SEARCHED_BYTES]
    candidates = [hidden.registers]
    for index, word in enumerate(memoryview(above)[: len(above) // 8 * 8].cast("Q")):
        next_sp = hidden.sp + 8 * index + 8
        if word == hidden.pc:  # A Fortran binding has a probe of its own.
            candidates.append({"rsp": next_sp})
        elif space.at(word) and (function := _function_called(space, word)):
            for return_address in _calls_in(space, function, api):
                yield from (Guess(Frame(each | {"rip": return_address}, False), next_sp) for each in candidates)


def _function_called(space: Space, return_address: int) -> int | None:
    """The C library calls `main` through a variable."""
    caller = space.at(return_address)
    if callee := space.callee(return_address):
        return callee
    if caller and caller.module.is_system and caller.module.read(return_address - caller.bias - 2, 1) == b"\xff":
        for module, bias in space.loaded:
            with suppress(BadElf):
                if module.elf.is_executable and (main := module.elf.c_functions.get("main")):
                    return main.address + bias
    return None


def _calls_in(space: Space, function: int, api: Api) -> Iterator[int]:
    loaded = space.at(function)
    if loaded and loaded.module.is_users and (listing := loaded.module.listing(function - loaded.bias)):
        for instruction in listing.instructions.values():
            called = space.api_called(instruction.end + loaded.bias) if instruction.mnemonic == "call" else None
            if called and called.name == api.name:
                yield instruction.end + loaded.bias
