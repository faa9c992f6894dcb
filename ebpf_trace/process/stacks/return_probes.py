"""Unwinds past a tracer's return probe.

A return probe replaces the function's return address with that of the kernel's trampoline, so unwinding stops there.
But the calling function's own return address is still further up the stack, and the call instruction before that
address names the calling function. We then guess each call in that function that leads to the probed one, and unwind
from it. If exactly one guess arrives at the same place on the stack, it is the call that was made.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from ebpf_trace.binaries.dwarf.unwind import Frame, Stack
from ebpf_trace.binaries.elf.file import BadElf
from ebpf_trace.catalog.model import Api
from ebpf_trace.linux.registers import NATIVE, PC, SP
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.look import Look

_SEARCHED_BYTES = 32 << 10
_MAX_GUESSES = 16


class Guess(NamedTuple):
    frame: Frame
    """The caller's frame, if the guess is right."""
    next_slot: int
    """Where the next frame's return address must then be."""


def guesses(image: ProcessImage, look: Look) -> list[Guess]:
    """The frames that a return probe may be hiding. Empty if the stack has no probe, or there are too many to try."""
    hidden = look.stack.frames[-1]
    if hidden.exact or hidden.pc not in image.probe_area or not look.call or look.call.caller != hidden:
        return []
    found = list(islice(_guesses(image, look, look.call.api), _MAX_GUESSES + 1))
    return found if len(found) <= _MAX_GUESSES else []


def completed(look: Look, tried: list[tuple[Guess, Stack | None]]) -> Stack | None:
    """The whole stack, if exactly one of the guesses unwound as it predicted."""
    right = [
        stack for guess, stack in tried if stack and len(stack.frames) > 1 and stack.frames[1].slot == guess.next_slot
    ]
    return Stack(look.stack.frames[:-1] + right[0].frames, right[0].complete) if len(right) == 1 else None


def _guesses(image: ProcessImage, look: Look, api: Api) -> Iterator[Guess]:
    hidden = look.stack.frames[-1]
    above = look.snapshot.stack[hidden.sp - look.stack.frames[0].sp :][:_SEARCHED_BYTES]
    candidates = [hidden.registers]
    words = memoryview(above)[: len(above) // 8 * 8].cast("Q")
    for index, signed in enumerate(words):
        slot, word = hidden.sp + 8 * index, signed & NATIVE.address_mask
        if word == hidden.pc:  # A Fortran binding has a probe of its own.
            # On aarch64 the caller's frame pointer comes before it, and that is usually the caller's stack pointer too.
            sp = words[index - 1] if NATIVE.link else slot + 8
            if slot < sp < hidden.sp + len(above):
                candidates.append({SP: sp, "x29": sp} if NATIVE.link else {SP: sp})
        elif image.at(word) and (function := _function_called(image, word)):
            for return_address in _calls_in(image, function, api):
                yield from (Guess(Frame(each | {PC: return_address}, False), slot) for each in candidates)


def _function_called(image: ProcessImage, return_address: int) -> int | None:
    """The function that the call before an address leads to. An indirect call in the C library is taken for `main`."""
    caller = image.at(return_address)
    if callee := image.callee(return_address):
        return callee
    if caller and caller.module.is_system and image.call_before(return_address) == (None, None):
        for module, bias in image.loaded:
            with suppress(BadElf):
                if module.elf.is_executable and (main := module.elf.c_functions.get("main")):
                    return main.address + bias
    return None


def _calls_in(image: ProcessImage, function: int, api: Api) -> Iterator[int]:
    """The return address of each call to `api` in a function of the user's."""
    loaded = image.at(function)
    if loaded and loaded.module.is_users and (listing := loaded.module.listing(function - loaded.bias)):
        for instruction in listing.instructions.values():
            called = image.api_called(instruction.end + loaded.bias) if instruction.is_call else None
            if called and called.name == api.name:
                yield instruction.end + loaded.bias
