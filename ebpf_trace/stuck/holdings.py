"""What the registers and the stack are known to hold at one instruction: copies of the function's arguments."""

from collections.abc import Mapping
from typing import NamedTuple


class Copy(NamedTuple):
    argument: int
    """Counted from 0."""
    bytes: int


Place = str | int
"""A register, or a word of the stack by its distance from the stack pointer at the function's entry."""
Holdings = Mapping[Place, Copy | int]
"""What each place is known to hold: a copy, or an address in the stack, given as such a distance."""


def narrowed(value: Copy | int | None, size: int) -> Copy | int | None:
    if isinstance(value, Copy):
        return Copy(value.argument, min(value.bytes, size)) if size >= 4 else None
    return value if size == 8 else None


def overwrite(held: dict[Place, Copy | int], place: Place | None, size: int, value: Copy | int | None) -> None:
    if isinstance(place, int):
        for other, each in list(held.items()):
            if isinstance(other, int) and other < place + size and place < other + getattr(each, "bytes", 8):
                del held[other]
    if place is not None:
        held.pop(place, None)
        if (value := narrowed(value, size)) is not None:
            held[place] = value
