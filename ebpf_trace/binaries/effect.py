"""What an instruction of a prologue does, on any machine."""

from typing import NamedTuple


class Effect(NamedTuple):
    """All that matters to a probe after the instruction."""

    pushed_bytes: int = 0
    overwritten_argument: int | None = None
