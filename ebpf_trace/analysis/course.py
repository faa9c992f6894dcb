"""The histories of a job's ranks, on one grid of time."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ebpf_trace.profile.history import MOST_SLICES, History

_WHOLE = 80
"""A rank is judged in a slice only if it was active for this percentage of it."""
_DAY_MS = 86_400_000


class Span(NamedTuple):
    """Milliseconds since the epoch."""

    start_ms: int
    end_ms: int

    @property
    def length_ns(self) -> int:
        return (self.end_ms - self.start_ms) * 1_000_000


class Course(NamedTuple):
    start_ms: int
    slice_ms: int
    useful: list[list[float | None]]
    """For each rank and slice, the share of its time outside MPI and SHMEM. None where it was not active."""

    def span(self, first: int, last: int) -> Span:
        return Span(self.start_ms + first * self.slice_ms, self.start_ms + (last + 1) * self.slice_ms)

    def clock(self, time_ms: int) -> str:
        """The local time of day, with the date if the course is too long to do without."""
        is_long = len(self.useful[0]) * self.slice_ms > _DAY_MS / 2
        return time.strftime("%b %d %H:%M:%S" if is_long else "%H:%M:%S", time.localtime(time_ms // 1000))


def course(histories: Sequence[History | None], coarser: int = 1) -> Course | None:
    """None unless every rank has a history. `coarser` makes the slices so many times as long as they could be."""
    known = [history for history in histories if history and history.active]
    if not known or len(known) < len(histories):
        return None
    start_ms, end_ms = min(each.start_ms for each in known), max(each.end_ms for each in known)
    slice_ms = max(each.slice_ms for each in known) * coarser
    while (end_ms - start_ms) // slice_ms > 2 * MOST_SLICES:
        slice_ms *= 2
    start_ms -= start_ms % slice_ms
    count = -((start_ms - end_ms) // slice_ms)
    return Course(start_ms, slice_ms, [_useful(each, start_ms, slice_ms, count) for each in known])


def _useful(history: History, start_ms: int, slice_ms: int, count: int) -> list[float | None]:
    active, communicating = [0] * count, [0] * count
    for index, (percent, inside) in enumerate(zip(history.active, history.communicating, strict=True)):
        at = (history.start_ms + index * history.slice_ms - start_ms) // slice_ms
        active[at] += percent
        communicating[at] += inside
    least = _WHOLE * slice_ms / history.slice_ms
    return [
        max(1 - ns / all_ns, 0) if all_ns >= least else None for all_ns, ns in zip(active, communicating, strict=True)
    ]


def within(history: History, spans: Iterable[Span]) -> list[int]:
    """The slices whose middles lie in these spans."""
    found: set[int] = set()
    for span in spans:
        first, end = (-((history.start_ms + history.slice_ms // 2 - ms) // history.slice_ms) for ms in span)
        found.update(range(max(first, 0), min(end, len(history.active))))
    return sorted(found)


def since(history: History, start_ms: int) -> History:
    """Without the slices that end by that time."""
    skip = max((start_ms - history.start_ms) // history.slice_ms, 0)
    return replace(
        history,
        start_ms=history.start_ms + skip * history.slice_ms,
        active=history.active[skip:],
        communicating=history.communicating[skip:],
        states={state: series[skip:] for state, series in history.states.items()},
    )
