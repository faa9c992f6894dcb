"""When late ranks are late: all the time, in one stretch of it, or every so often."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from statistics import fmean, median_low
from typing import NamedTuple

from ebpf_trace.analysis import words
from ebpf_trace.analysis.course import Course, Span, course
from ebpf_trace.analysis.efficiency import RECENT_MS, Waiting
from ebpf_trace.analysis.transfer import long_waits
from ebpf_trace.profile.history import ENDS

_OUTSIDE = 0.2
"""Outside its stretch, a rank is late by less than this share of what it is inside."""
_FEWEST_OUTSIDE = 2
_ENDING_MS = 500
_EXACT_MS = 2000
_FEWEST_TIMES = 3
_RAREST_ALWAYS = 2.5
"""A rank that is late at more than one call in so many is not said to be late every so often."""


class Stretch(NamedTuple):
    first: int
    last: int
    level: float
    """The mean lateness in it."""


class When(NamedTuple):
    phrase: str = ""
    """It follows "arrives last"."""
    span: Span | None = None
    """This field and the next two are for lateness in one stretch."""
    from_start: bool = False
    to_end: bool = False
    throughout: bool = False
    level: float = 0
    """For a stretch or throughout, the mean lateness."""
    every_s: float | None = None
    every_calls: float = 0
    """It is late at one call in so many."""

    @property
    def evidence(self) -> dict[str, float]:
        found = {"every_s": self.every_s} if self.every_s else {}
        if self.span:
            found |= {"since": self.span.start_ms / 1000} | ({} if self.to_end else {"until": self.span.end_ms / 1000})
        return found


def best_stretch(lateness: Sequence[float]) -> Stretch:
    """The slices that fit a series best if it is level inside them and 0 outside."""
    sums = [0, *accumulate(lateness)]
    pairs = ((first, end) for end in range(len(sums)) for first in range(end))
    first, end = max(pairs, key=lambda pair: max(sums[pair[1]] - sums[pair[0]], 0) ** 2 / (pair[1] - pair[0]))
    return Stretch(first, end - 1, (sums[end] - sums[first]) / (end - first))


def when(late: Sequence[Waiting], others: Sequence[Waiting], function: str) -> When:
    """For lateness that is going on, it looks as far back as it must: through the last half minute, then the run."""
    waits = [*late, *others]
    whole = _in_course(course([wait.process.history for wait in waits]), len(late), now=late[0].is_recent)
    if not late[0].is_recent:
        return whole if whole.span else _by_calls(others, function) or whole
    if not (grid := course([wait.process.recent for wait in waits])):
        return whole
    found = _in_course(grid, len(late), now=True)
    if not (found.throughout or found.from_start):
        return found
    # The run's slices may be too long to show what has lasted for a minute or two.
    if whole.level >= found.level / 2 and (whole.throughout or whole.to_end) == found.throughout:
        return whole
    span = grid.span(0, len(grid.useful[0]) - 1)
    return When(f" since {grid.clock(span.start_ms)} or earlier", span, to_end=True) if found.throughout else When()


def _in_course(grid: Course | None, late: int, now: bool) -> When:
    """The first `late` ranks of the grid are the late ones. With `now`, only a stretch that ends the course counts."""
    if not grid:
        return When()
    by_slice = {}
    for index, column in enumerate(zip(*grid.useful, strict=True)):
        own, theirs = ([share for share in part if share is not None] for part in (column[:late], column[late:]))
        if own and theirs:
            by_slice[index] = fmean(own) - fmean(theirs)
    if len(by_slice) < 2 * _FEWEST_OUTSIDE:
        return When()
    indices, lateness = list(by_slice), list(by_slice.values())
    first, last, level = best_stretch(lateness)
    if level <= 0:
        return When()
    before, after = lateness[:first], lateness[last + 1 :]
    # A lull at either end means nothing if there are such lulls inside too.
    lulls = (
        len(list(run)) for is_lull, run in groupby(each < level / 2 for each in lateness[first : last + 1]) if is_lull
    )
    shortest = max(_FEWEST_OUTSIDE, 2 * max(lulls, default=0))
    from_start, to_end = (len(part) < shortest or fmean(part) >= _OUTSIDE * level for part in (before, after))
    # Finalize and the last slices, in which ranks end, are the end of the run.
    to_end = to_end or len(after) * grid.slice_ms <= _ENDING_MS
    if from_start and to_end:
        return _in_bursts(grid, lateness)
    span = grid.span(indices[0 if from_start else first], indices[-1 if to_end else last])
    start = "about " * (grid.slice_ms > _EXACT_MS) + grid.clock(span.start_ms)
    if to_end:
        return When(f" since {start}", span, from_start, to_end, level=level)
    if now and len(after) * grid.slice_ms > RECENT_MS:
        return When()
    return When(f" from {start} for {words.seconds(span.length_ns)}", span, from_start, level=level)


def _in_bursts(grid: Course, lateness: Sequence[float]) -> When:
    level = sum(each**2 for each in lateness if each > 0) / sum(each for each in lateness if each > 0)
    is_late = [each >= level / 2 for each in lateness]
    bursts = sum(key for key, _ in groupby(is_late))
    if fmean(is_late) >= 0.75:
        return When(throughout=True, level=fmean(lateness))
    if bursts < _FEWEST_TIMES or fmean(is_late) > 0.5 or fmean(lateness) > level / 2:
        return When()
    every_ns = len(lateness) * grid.slice_ms * 1e6 / bursts
    return When(f" about every {words.seconds(every_ns)}", every_s=every_ns / 1e9)


def _by_calls(others: Sequence[Waiting], function: str) -> When | None:
    """Where few of the others' calls hold their waiting, counts those."""
    wait = sorted(others, key=lambda each: each.by_function.get(function, 0))[len(others) // 2]
    row = next((row for row in wait.process.functions if row.name == function), None)
    if not row or row.sampled or row.category == "poll" or not row.total_ns or function in ENDS:
        return None
    (times,), typical_ns = long_waits([row.latency])
    sites = [site for site in wait.process.call_sites if site.name == function]
    calls = max(sites, key=lambda site: site.total_ns).calls if sites else row.calls
    # A step may make several such calls, and wait in only one of them.
    steps = min(calls, sum(each.count for each in wait.process.stints) or calls)
    if times < _FEWEST_TIMES or steps < _RAREST_ALWAYS * times or times * typical_ns < 0.7 * row.total_ns:
        return None
    every_ns = median_low(each.window_ns for each in others) / times
    phrase = f" at one call in {calls / times:,.0f}, about every {words.seconds(every_ns)}"
    return When(phrase, every_s=every_ns / 1e9, every_calls=calls / times)
