"""Reads a call's arguments from the frames within it, where the library's functions have kept copies."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from ebpf_trace.binaries.dwarf.unwind import Frame
from ebpf_trace.linux.registers import NATIVE, PRESERVED, SP
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.stuck.argument_copies import argument_places, holdings
from ebpf_trace.stuck.holdings import Copy, Holdings, Place

_DEEPEST = 8


def kept_arguments(
    image: ProcessImage, frames: Sequence[Frame], entry: int, sizes: Mapping[int, int]
) -> dict[int, int]:
    """The values of those arguments in `sizes` that can be found. `sizes` has the bytes of each, by its number from 0.

    `frames` begins with the caller's, and goes inwards. The call entered the library at `entry`.
    """
    found: dict[int, int] = {}
    passed = {number: number for number in sizes}
    """For each argument of the function in hand, which of the first call's arguments it is."""
    start: int | None = entry
    for caller, frame in pairwise(frames[: _DEEPEST + 1]):
        top = frame.sp - caller.sp + NATIVE.pushed_bytes
        held = None if frame.exact else _held(image, frame, start)
        if held is None or held.get(SP, top) != top:
            break
        copies = {
            place: passed[each.argument]
            for place, each in held.items()
            if isinstance(each, Copy) and each.argument in passed and each.bytes >= sizes[passed[each.argument]]
        }
        here = set(_values(image, frame, caller.sp - NATIVE.pushed_bytes, copies, sizes))
        # Copies that differ show that we went wrong, as when a call through a pointer was passed on in another order.
        if any((found | dict(here))[number] != value or found.get(number, value) != value for number, value in here):
            break
        found |= here
        passed = {number: copies[place] for number, place in enumerate(argument_places(top)) if place in copies}
        if len(found) == len(sizes) or not passed:
            break
        start = image.callee(frame.pc)
    return found


def function_start(image: ProcessImage, frame: Frame) -> int | None:
    loaded = image.at(frame.inside)
    listing = loaded.module.listing(frame.inside - loaded.bias) if loaded else None
    return next(iter(listing.instructions), 0) + loaded.bias if loaded and listing else None


def _held(image: ProcessImage, frame: Frame, start: int | None) -> Holdings | None:
    """`start` is where the call that made the frame went. It is None after a call through a pointer."""
    own_start = function_start(image, frame)
    start = start or own_start
    if not start or not own_start or not (loaded := image.at(start)):
        return None
    onward = holdings(loaded.module, start - loaded.bias)
    if held := onward.calls.get(frame.pc - loaded.bias):
        return held
    for slot, at_jump in onward.jumps.items() if start != own_start else ():
        if image.number(slot + loaded.bias, 8) == own_start and (held := _held(image, frame, own_start)):
            return _in_terms_of(held, at_jump)
    return None


def _in_terms_of(held: Holdings, at_jump: Holdings) -> Holdings:
    """Turns copies of a function's arguments into copies of those of the function that jumped to it."""
    found: dict[Place, Copy | int] = {}
    for place, each in held.items():
        if not isinstance(each, Copy):
            found[place] = each
        elif isinstance(first := at_jump.get(argument_places(NATIVE.pushed_bytes)[each.argument]), Copy):
            found[place] = Copy(first.argument, min(first.bytes, each.bytes))
    return found


def _values(
    image: ProcessImage, frame: Frame, entry_sp: int, copies: Mapping[Place, int], sizes: Mapping[int, int]
) -> Iterator[tuple[int, int]]:
    for place, number in copies.items():
        if isinstance(place, int):
            value = image.number(entry_sp + place, sizes[number]) if entry_sp + place >= frame.sp else None
        else:
            value = frame.registers.get(place) if place in PRESERVED else None
        if value is not None:
            yield number, value % (1 << 8 * sizes[number])
