"""A rank's time, slice by slice. Slices begin at multiples of their length on the wall clock, so nodes line up."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

SHORTEST_SLICE_MS = 125
"""Every slice's length is this times a power of two."""
RECENT_SLICE_MS = 500
MOST_SLICES = 64
STARTS = frozenset({"MPI_Init", "MPI_Init_thread", "MPI_Session_init", "shmem_init", "shmem_init_thread", "start_pes"})
ENDS = frozenset({"MPI_Finalize", "shmem_finalize"})
"""A rank is active from the return of one of the first to the return of one of these."""

Percent = Annotated[int, Meta(ge=0, le=100)]
Series = Annotated[tuple[Percent, ...], Meta(max_length=MOST_SLICES)]
"""For each slice, a share of its whole length."""


@dataclass(frozen=True, slots=True)
class History:
    start_ms: Annotated[int, Meta(ge=0, le=2**45)]
    """When the first slice begins, in milliseconds since the epoch."""
    slice_ms: Annotated[int, Meta(ge=1, le=2**40)]
    active: Series
    """The rank was traced, between Init and Finalize."""
    communicating: Series
    """It was in MPI or SHMEM."""
    states: Mapping[str, Series] = field(default_factory=dict)
    """By sampling, its time outside waits in those of `stacks.STATES` that occur."""

    def __post_init__(self) -> None:
        if any(len(series) != len(self.active) for series in (self.communicating, *self.states.values())):
            raise ValueError("the series of a history differ in length")

    @property
    def end_ms(self) -> int:
        return self.start_ms + len(self.active) * self.slice_ms

    @property
    def active_until_ns(self) -> int:
        """When the rank was last active, to a hundredth of a slice."""
        last = max((index for index, percent in enumerate(self.active) if percent), default=0)
        return (self.start_ms + last * self.slice_ms) * 10**6 + sum(self.active[last:]) * self.slice_ms * 10**4
