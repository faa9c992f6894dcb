"""What an instruction in a function's prologue does to the stack and the arguments, on any processor."""

from typing import NamedTuple


class Effect(NamedTuple):
    """The changes that a probe on a later instruction must allow for. An argument's index starts at 0."""

    pushed_bytes: int = 0
    overwritten_argument: int | None = None
