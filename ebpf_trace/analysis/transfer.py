"""Splits time in MPI and SHMEM into transfer and waiting for others, from latencies alone. No clock is shared.

A rank that arrives last waits for nobody. So the fastest calls of a function show what its transfer takes, and any
time above that is waiting.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

from ebpf_trace.analysis.operations import synchronises
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.profile import histogram, sums
from ebpf_trace.profile.histogram import LATENCY, Buckets
from ebpf_trace.profile.model import FunctionRow, Process

T = TypeVar("T")

_MOST_POOLED = 64
_NEVER_WAIT = ("put", "get", "atomic", "I/O")
_ONLY_STARTS = re.compile(r"MPI_(I(?!nit|nter)[a-z]\w*|Start|Startall|Put|Get|Accumulate|R(put|get|accumulate))")
_BETWEEN_TWO = ("point-to-point", "wait", "lock")
"""Every call of such a function may have waited, so even the fastest is held to what a slow network takes."""
_LONGEST_LATENCY_NS = 200_000
_MOST_NS_PER_BYTE = 20
_LONG_WAIT = 0.5
"""A wait is long if it lasts this share of the one in the middle of all the waiting time."""


class Transfers:
    """What each function's transfer takes in one job."""

    def __init__(self, ranks: Sequence[Process]) -> None:
        """`ranks` is in order of waiting, the least first. Of a large job, an even choice of ranks is read."""
        by_name: dict[str, list[FunctionRow]] = defaultdict(list)
        for process in _some(ranks):
            for row in communication(process):
                by_name[row.name].append(row)
        self._fastest = {
            name: sums.least_by_bucket(pair for row in rows for pair in row.fastest) for name, rows in by_name.items()
        }
        self._call_ns = {name: _of_last_arrival_ns(rows) for name, rows in by_name.items()}

    def of(self, row: FunctionRow, moved_bytes: int) -> int:
        """`moved_bytes` is all that the rank moved outside collectives. A call with no size may have finished that."""
        time_ns = sums.best_ns(row)
        if row.category == "poll":
            return 0
        if _never_waits(row.name, row.category) or only_starts(row):
            return time_ns
        counted_ns = row.calls * self._call_ns.get(row.name, row.min_ns or 0)
        if row.fastest:
            own, least = dict(row.fastest), self._fastest.get(row.name, {})
            by_size = (calls * min(own.get(size, 0), least.get(size, time_ns)) for size, calls in row.sizes)
            counted_ns = max(counted_ns, sum(by_size))
        if row.category in _BETWEEN_TWO:
            size = moved_bytes if row.bytes is None else row.bytes
            counted_ns = min(counted_ns, row.calls * _LONGEST_LATENCY_NS + size * _MOST_NS_PER_BYTE)
        return min(time_ns * counted_ns // (row.total_ns or 1), time_ns)


def communication(process: Process) -> list[FunctionRow]:
    libs = with_role(Role.RANKS)
    return [row for row in process.functions if row.lib in libs and row.total_ns is not None]


def only_starts(row: FunctionRow) -> bool:
    """Whether the function's library leaves it to a later wait to finish every operation."""
    return row.lib in with_role(Role.ASYNCHRONOUS) and row.category in ("collective", "point-to-point")


def _some(ranks: Sequence[T]) -> Sequence[T]:
    return ranks[:: -(-len(ranks) // _MOST_POOLED) or 1]


@lru_cache(maxsize=1024)
def _never_waits(name: str, category: str) -> bool:
    return category in _NEVER_WAIT or bool(_ONLY_STARTS.fullmatch(name))


def _of_last_arrival_ns(rows: Sequence[FunctionRow]) -> int:
    """Of n ranks' calls, one in n is a last arrival. This is the median of those."""
    least_ns = min(row.min_ns or 0 for row in rows)
    return LATENCY.percentile(histogram.add(row.latency for row in rows), 50 / len(rows), least_ns, None) or least_ns


class LongWaits(NamedTuple):
    """The calls that make up most of a waiting time."""

    counts: list[int]
    """For each of the histograms."""
    typical_ns: int


def long_waits(histograms: Sequence[Buckets]) -> LongWaits:
    pooled = histogram.add(_some(histograms))
    times_ns = [(lower_ns := LATENCY.lower(index), lower_ns * calls) for index, calls in pooled]
    left_ns, typical_ns = sum(total_ns for _, total_ns in times_ns) / 2, 0
    while left_ns > 0:
        typical_ns, total_ns = times_ns.pop()
        left_ns -= total_ns
    first = LATENCY.index(round(typical_ns * _LONG_WAIT))
    return LongWaits([sum(calls for index, calls in each if index >= first) for each in histograms], typical_ns)


def meetings(process: Process) -> list[FunctionRow]:
    """Its rows of the collectives that no rank leaves before all have come."""
    return [row for row in communication(process) if row.category == "collective" and synchronises(row.name)]


def long_meetings(ranks: Sequence[Process]) -> LongWaits | None:
    """How often each rank waited long at such a collective. None if that is not known."""
    rows = [meetings(process) for process in ranks]
    if len(ranks) < 2 or not all(rows) or any(row.sampled for each in rows for row in each):
        return None
    return long_waits([tuple(pair for row in each for pair in row.latency) for each in rows])


def last_arrivals(ranks: Sequence[Process]) -> list[float] | None:
    """Each rank's share of the last arrivals at the collectives in which ranks waited long. None if that is not known.

    At each such collective all ranks but one wait, so a rank was last as often as it did not wait.
    """
    if not (waits := long_meetings(ranks)):
        return None
    counts = waits.counts
    collectives = max(*counts, sum(counts) / (len(counts) - 1))
    total = collectives * len(counts) - sum(counts)
    return [(collectives - count) / total for count in counts] if total > 0 else None
