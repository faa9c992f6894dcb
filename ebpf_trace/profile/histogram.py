"""Histograms and their bucket schemes. probes/buckets.h computes the same indices in the kernel."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil
from operator import itemgetter

Buckets = tuple[tuple[int, int], ...]
"""(index, count) for each bucket that is not empty, in rising order of index."""


@dataclass(frozen=True, slots=True)
class Scheme:
    """Log-linear buckets with inclusive upper bounds.

    Bucket 0 holds the value 0. Each doubling is cut into 2**sub_bits equal buckets, none narrower than 1. Values
    over 2**top_bits go to one last bucket that has no bound.
    """

    sub_bits: int
    top_bits: int

    @property
    def overflow(self) -> int:
        """The index of the last bucket."""
        return ((self.top_bits - self.sub_bits + 1) << self.sub_bits) + 1

    def index(self, value: int) -> int:
        if value <= 0:
            return 0
        shift = max((value - 1).bit_length() - 1 - self.sub_bits, 0)
        return min((shift << self.sub_bits) + ((value - 1) >> shift) + 1, self.overflow)

    def upper(self, index: int) -> int | None:
        """The largest value in a bucket, or None for the last bucket."""
        if index >= self.overflow:
            return None
        shift = max(((index - 1) >> self.sub_bits) - 1, 0)
        return (index - (shift << self.sub_bits)) << shift

    def lower(self, index: int) -> int:
        """The smallest value in a bucket."""
        return (self.upper(index - 1) or 0) + 1 if index else 0

    def of(self, values: Iterable[int]) -> Buckets:
        return tuple(sorted(Counter(map(self.index, values)).items()))

    def percentile(self, buckets: Buckets, percent: float, least: int | None, most: int | None) -> int | None:
        """The middle of the bucket that holds the percentile, kept within the extremes that were seen."""
        wanted = max(ceil(count(buckets) * percent / 100), 1)
        for index, number in buckets:
            wanted -= number
            if wanted <= 0:
                lower = self.lower(index)
                middle = (lower + (self.upper(index) or most or lower)) // 2 if index else 0
                return max(least or 0, middle if most is None else min(middle, most))
        return None


LATENCY = Scheme(sub_bits=3, top_bits=44)
"""Nanoseconds up to 4.9 hours. A bucket's middle is within 6.25% of anything in it."""

SIZE = Scheme(sub_bits=0, top_bits=40)
"""Bytes, or a logged value, in powers of two."""


def count(buckets: Buckets) -> int:
    return sum(map(itemgetter(1), buckets))


def add(histograms: Iterable[Buckets]) -> Buckets:
    totals: defaultdict[int, int] = defaultdict(int)
    for buckets in histograms:
        for index, number in buckets:
            totals[index] += number
    return tuple(sorted(totals.items()))
