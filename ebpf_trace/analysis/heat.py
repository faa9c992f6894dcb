"""Ranks against time: the histories of a job's ranks on one grid of a bounded size."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from statistics import fmean, median
from typing import NamedTuple

from ebpf_trace.profile.history import History
from ebpf_trace.profile.model import Process

_LATELY_MS = 30_000
_LEAST_ACTIVE = 0.1
"""A cell has no value if its rank was active for less than this share of it. Histories are rounded to percents."""
_STANDS_OUT = 0.15


class Band(NamedTuple):
    """One row: a rank, or several neighbouring ones."""

    first: int
    last: int
    shares: tuple[float | None, ...]
    """For each column, the share of time in MPI and SHMEM. Of several ranks it is the least, so a late one shows."""
    late: int | None
    """Of several ranks, the one that waits clearly less than the job's others, at least for a while."""

    @property
    def title(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first}-{self.last}"


@dataclass(frozen=True, slots=True)
class HeatMap:
    start_ms: int
    column_ms: int
    columns: int
    ranks_per_band: int
    bands: tuple[Band, ...]

    @property
    def end_ms(self) -> int:
        return self.start_ms + self.columns * self.column_ms


def heat_map(processes: Sequence[Process], most_bands: int, most_columns: int, recent: bool = False) -> HeatMap | None:
    """Takes one job's processes in the order of their ranks. None unless two of them have a history.

    With `recent`, it covers only the last half minute.
    """
    histories = {
        process.rank: history
        for process in processes
        if process.rank is not None and (history := (recent and process.recent) or process.history) and history.active
    }
    if len(histories) < 2 or most_bands < 1 or most_columns < 2:
        return None
    start_ms = min(history.start_ms for history in histories.values())
    end_ms = max(history.end_ms for history in histories.values())
    start_ms = max(start_ms, end_ms - _LATELY_MS) if recent else start_ms
    column_ms = min(history.slice_ms for history in histories.values() if history.end_ms > start_ms)
    while (columns := -(-end_ms // column_ms) - start_ms // column_ms) > most_columns:
        column_ms *= 2
    start_ms -= start_ms % column_ms

    shares = {rank: _on_grid(history, start_ms, column_ms, columns) for rank, history in histories.items()}
    per_band = 1 << (ceil(len(shares) / most_bands) - 1).bit_length()
    usual = [median(_known(column) or [0]) for column in zip(*shares.values(), strict=True)]
    ranks = list(shares)
    bands = (
        _band({rank: shares[rank] for rank in ranks[first : first + per_band]}, usual)
        for first in range(0, len(ranks), per_band)
    )
    return HeatMap(start_ms, column_ms, columns, per_band, tuple(bands))


def _known(shares: Sequence[float | None]) -> list[float]:
    return [share for share in shares if share is not None]


def _on_grid(history: History, start_ms: int, column_ms: int, columns: int) -> list[float | None]:
    """A slice that is longer than a column is spread evenly over those that it covers."""
    active, communicating = [0] * columns, [0] * columns
    begin_ms = history.start_ms - start_ms
    for slice_active, slice_communicating in zip(history.active, history.communicating, strict=True):
        end_ms = begin_ms + history.slice_ms
        for column in range(max(begin_ms // column_ms, 0), -(-end_ms // column_ms)):
            overlap_ms = min(end_ms, (column + 1) * column_ms) - max(begin_ms, column * column_ms)
            active[column] += slice_active * overlap_ms
            communicating[column] += slice_communicating * overlap_ms
        begin_ms = end_ms
    least = _LEAST_ACTIVE * 100 * min(column_ms, history.slice_ms)
    return [min(part / whole, 1) if whole >= least else None for part, whole in zip(communicating, active, strict=True)]


def _band(shares: dict[int, list[float | None]], usual: Sequence[float]) -> Band:
    def shortfall(rank: int) -> float:
        """How far below the median rank it is, in the columns in which it is furthest below."""
        gaps = (middle - share for middle, share in zip(usual, shares[rank], strict=True) if share is not None)
        return fmean(sorted(gaps)[-max(len(usual) // 16, 2) :] or [0])

    least = tuple(min(_known(column), default=None) for column in zip(*shares.values(), strict=True))
    late = max(shares, key=shortfall)
    return Band(min(shares), max(shares), least, late if len(shares) > 1 and shortfall(late) >= _STANDS_OUT else None)
