"""Limits an exporter's number of series, and shares them among users."""

from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Limits:
    series: int
    """The most series in one scrape, including the exporter's own."""
    bounds_ns: tuple[int, ...]
    """The histograms' `le`, rising. Each is the upper bound of a bucket of the latency scheme."""
    names: int
    """How many regions a job may have, and likewise kernels, and pairs of region and function."""


NODE = Limits(series=3_000, bounds_ns=tuple(1 << bits for bits in range(10, 35, 2)), names=20)
"""For an exporter on every node of a cluster: 1 us to 17 s, in steps of four."""

DETAILED = Limits(
    series=30_000,
    bounds_ns=(256, 512, *(step << bits for bits in range(8, 32) for step in (4, 5, 6, 7)), 1 << 34, 1 << 36, 1 << 38),
    names=200,
)
"""For one job that somebody is watching: four buckets to each doubling from 1 us to 17 s."""


class Quota:
    """Shares series among users. A user may hold up to a multiple of the series that are still free.

    So a user who is alone on the node gets most of them, and some are always left for the next user.
    """

    VITAL = 16
    """The multiple for jobs and ranks. Alerts need these series, so they still fit when functions no longer do."""
    DETAIL = 4

    def __init__(self, series: int) -> None:
        self._free = series
        self._held: Counter[int | None] = Counter()

    def take(self, uid: int | None, series: int, multiple: int) -> bool:
        if self._held[uid] + series > multiple * (self._free - series):
            return False
        self._held[uid] += series
        self._free -= series
        return True

    def give_back(self, uid: int | None, series: int) -> None:
        self._held -= Counter({uid: series})
        self._free += series
