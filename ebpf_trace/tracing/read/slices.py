"""Amounts of time, summed in a bounded number of slices of the wall clock."""

from array import array
from collections.abc import Hashable, Mapping, Sequence
from operator import add

from ebpf_trace.profile.history import MOST_SLICES


class Slices:
    """When there are too many slices, it doubles their length if it `grows`, and otherwise drops the oldest."""

    def __init__(self, slice_ms: int, grows: bool) -> None:
        self.slice_ns = slice_ms * 1_000_000
        self.first = self.count = 0
        """The first slice's number since the epoch, and how many there are."""
        self._grows = grows
        self._series: dict[Hashable, array[float]] = {}

    def __getitem__(self, name: Hashable) -> Sequence[float]:
        return self._series[name][: self.count] if name in self._series else [0.0] * self.count

    def __contains__(self, name: Hashable) -> bool:
        return name in self._series

    def add(self, begin_ns: int, end_ns: int, amounts: Mapping[Hashable, float]) -> None:
        """Spreads each amount evenly over a time. What falls before the first slice is left out."""
        if end_ns <= begin_ns:
            return
        if not self.count:
            self.first = begin_ns // self.slice_ns
        while (excess := (end_ns - 1) // self.slice_ns + 1 - self.first - MOST_SLICES) > 0:
            if self._grows:
                self._double()
            else:
                self._drop(excess)
        first, last = max(begin_ns // self.slice_ns, self.first), (end_ns - 1) // self.slice_ns
        self.count = max(self.count, last + 1 - self.first)
        for number in range(first, last + 1):
            inside_ns = min(end_ns, (number + 1) * self.slice_ns) - max(begin_ns, number * self.slice_ns)
            for name, amount in amounts.items():
                if amount:
                    if name not in self._series:
                        self._series[name] = _filled(())
                    self._series[name][number - self.first] += amount * inside_ns / (end_ns - begin_ns)

    def _double(self) -> None:
        odd = self.first % 2
        for name, series in self._series.items():
            values = [*[0.0] * odd, *series, 0.0]
            self._series[name] = _filled(list(map(add, values[::2], values[1::2])))
        self.count = (self.count + odd + 1) // 2
        self.first //= 2
        self.slice_ns *= 2

    def _drop(self, count: int) -> None:
        self._series = {name: _filled(series[count:]) for name, series in self._series.items()}
        self.first += count
        self.count = max(self.count - count, 0)


def _filled(values: Sequence[float]) -> "array[float]":
    return array("d", [*values, *[0.0] * (MOST_SLICES - len(values))])
