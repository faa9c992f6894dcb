"""An MPI communicator, described so that all its members name it alike, on whichever node they are."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Annotated

from msgspec import Meta

from ebpf_trace.profile.columns import Count

Run = tuple[Count, Annotated[int, Meta(ge=1, le=2**24)], Annotated[int, Meta(ge=1)]]
"""World ranks at equal distances: the first, how many, and the step."""


@dataclass(frozen=True, slots=True)
class Communicator:
    context: Count | None = None
    """The library's context ID. The parts of one split share it, and it is used again after a free."""
    members: tuple[Run, ...] = ()
    """As `runs_of` gives them, with both groups of an intercommunicator. Empty if they are not known."""
    size: Count | None = None
    name: str | None = None
    """Each member names it for itself, so the name is no part of its identity."""
    inter: bool = False

    @property
    def identity(self) -> Hashable | None:
        """What its members agree on. None if it cannot be told from other communicators."""
        return (self.context, self.members) if self.members and self.context is not None else None

    def ranks(self) -> Iterator[int]:
        return chain.from_iterable(map(ranks_in, self.members))

    def has(self, rank: int) -> bool:
        return any(rank in ranks_in(run) for run in self.members)


def ranks_in(run: Run) -> range:
    first, count, step = run
    return range(first, first + count * step, step)


def size_of(runs: Iterable[Run]) -> int:
    return sum(count for _, count, _ in runs)


def runs_of(ranks: Iterable[int]) -> tuple[Run, ...]:
    """The one way to write a set of world ranks as runs."""
    runs: list[Run] = []
    for rank in sorted(set(ranks)):
        first, count, step = runs[-1] if runs else (0, 0, 1)
        if count == 1:
            runs[-1] = first, 2, rank - first
        elif count and rank == first + count * step:
            runs[-1] = first, count + 1, step
        else:
            runs.append((rank, 1, 1))
    return tuple(runs)
