"""Small pictures made of block characters. Height or length carries each value, so colour is never needed."""

from collections.abc import Callable, Iterable, Sequence
from math import ceil

from ebpf_trace.profile.histogram import LATENCY, Buckets, Scheme
from ebpf_trace.views import units
from ebpf_trace.views.grid import Line, Span, width_of

_HEIGHTS = " ▁▂▃▄▅▆▇█"
_HEAT = tuple(f"color({number})" for number in (33, 39, 44, 43, 78, 113, 149, 185, 220, 214, 208, 203))
_NO_VALUE = "·"
_STRIP_GROUP = 8
_GUTTER = 7

ASCII = str.maketrans("▁▂▃▄▅▆▇█━╸·…─┬└▼▲▶◀●↑↓", "__.-=+*#=-.>-+|v^><*^v")
"""Replaces the block characters, for a terminal that cannot show them."""

Axis = tuple[int, int]
"""The first and the last bucket."""


def heat(fraction: float) -> str:
    """A style from cool to hot."""
    return _HEAT[min(max(int(fraction * len(_HEAT)), 0), len(_HEAT) - 1)]


def latency_style(index: int) -> str:
    """The same latency has the same colour everywhere: cool at a microsecond, hot at a second."""
    coolest, hottest = LATENCY.index(1_000), LATENCY.index(10**9)
    return heat((index - coolest) / (hottest - coolest))


def bar(fraction: float | None, width: int, style: str) -> Line:
    if not fraction:
        return []
    whole, half = divmod(max(round(min(fraction, 1) * width * 2), 1), 2)
    return [("━" * whole + "╸" * half, style)]


def axis_of(histograms: Iterable[Buckets]) -> Axis | None:
    ends = [(buckets[0][0], buckets[-1][0]) for buckets in histograms if buckets]
    return (min(first for first, _ in ends), max(last for _, last in ends)) if ends else None


def _bins(buckets: Buckets, axis: Axis, width: int) -> tuple[list[int], int]:
    """Returns the counts in at most `width` bins, and how many buckets make a bin.

    All bins are equally wide, because unequal ones would show false peaks.
    """
    first, last = axis
    step = ceil((last - first + 1) / width)
    counts = [0] * ((last - first) // step + 1)
    for index, number in buckets:
        counts[(index - first) // step] += number
    return counts, step


def sparkline(buckets: Buckets, axis: Axis | None, width: int) -> Line:
    """Draws a latency histogram on a logarithmic axis that all rows share. Even a single slow call is visible."""
    if not buckets or axis is None or width < 1:
        return []
    counts, step = _bins(buckets, axis, width)
    most = max(counts) or 1
    return [
        (_HEIGHTS[ceil(7 * number / most)], latency_style(axis[0] + place * step) if number else "")
        for place, number in enumerate(counts)
    ]


def latency_chart(buckets: Buckets, width: int, height: int) -> list[Line]:
    """Upright bars over a logarithmic axis, in `height` lines."""
    room, rows = width - _GUTTER, height - 2
    if not buckets or rows < 1 or room < 1:
        return []
    # A narrow distribution is given some empty buckets around it, or it would fill the chart.
    margin = max(((4 << LATENCY.sub_bits) - (buckets[-1][0] - buckets[0][0])) // 2, 0)
    first, last = max(buckets[0][0] - margin, 0), min(buckets[-1][0] + margin, LATENCY.overflow)
    counts, step = _bins(buckets, (first, last), room)
    thickness, most = room // len(counts), max(counts) or 1
    lines: list[Line] = []
    for row in reversed(range(rows)):
        line = [(f"{units.compact(most) if row == rows - 1 else '':>{_GUTTER - 1}} ", "dim")]
        for place, number in enumerate(counts):
            eighths = min(max(ceil(8 * rows * number / most) - 8 * row, 0), 8)
            line.append((_HEIGHTS[eighths] * thickness, latency_style(first + place * step) if eighths else ""))
        lines.append(line)

    rule = labels = ""
    for label, ns in _ticks(cells_per_doubling=(thickness << LATENCY.sub_bits) / step):
        index = LATENCY.index(ns)
        column = (index - first) // step * thickness
        if first <= index <= last and column >= len(labels) and column + len(label) <= room:
            rule, labels = rule.ljust(column, "─") + "┬", labels.ljust(column) + label + " "
    indent = " " * _GUTTER
    return [*lines, [(indent + rule.ljust(len(counts) * thickness, "─"), "dim")], [(indent + labels.rstrip(), "dim")]]


def _ticks(cells_per_doubling: float) -> list[tuple[str, int]]:
    leads = (1, 2, 5) if cells_per_doubling >= 8 else (1, 3) if cells_per_doubling >= 5 else (1,)
    return [
        (f"{lead * tens} {unit}", lead * tens * 1000**power)
        for power, unit in enumerate(("ns", "us", "ms", "s"))
        for tens in (1, 10, 100)
        for lead in leads
    ]


def histogram_rows(
    buckets: Buckets, scheme: Scheme, unit: Callable[[int | None], str], width: int, height: int
) -> list[Line]:
    """A line for each range of values, with its count, in at most `height` lines."""
    axis = axis_of([buckets])
    if axis is None or height < 1:
        return []
    counts, step = _bins(buckets, axis, height)
    most = max(counts) or 1
    digits = len(units.count(most))
    lines: list[Line] = []
    for place, number in enumerate(counts):
        index = axis[0] + place * step
        bound = scheme.upper(min(index + step - 1, scheme.overflow))
        label = f" > {unit(scheme.lower(index) - 1):>8}" if bound is None else f"<= {unit(bound):>8}"
        style = latency_style(index) if scheme is LATENCY else "cyan"
        lines.append([(label, "dim"), (f"  {number:>{digits},} ", "" if number else "dim")])
        lines[-1] += bar(number / most, max(width - len(label) - digits - 3, 1), style)
    return lines


def heat_strip(ranks: Sequence[tuple[int, float | None]], width: int, height: int) -> tuple[list[Line], int]:
    """A cell for each rank's share of waiting, in rows that start with their first rank's number.

    If ranks must share a cell, it shows the one that waits least, since the others are waiting for that one.
    The second result is how many ranks share a cell.
    """
    gutter = len(str(max(rank for rank, _ in ranks))) + 1
    groups = max((width - gutter + 1) // (_STRIP_GROUP + 1), 1)
    across = _STRIP_GROUP << (groups.bit_length() - 1)
    per_cell = 1 << (ceil(len(ranks) / (across * height)) - 1).bit_length()
    cells = [
        (ranks[start][0], min((s for _, s in ranks[start : start + per_cell] if s is not None), default=None))
        for start in range(0, len(ranks), per_cell)
    ]
    thickness = min(max((width - gutter) // len(cells) - 1, 1), 4)
    group = _STRIP_GROUP if thickness == 1 else 1
    lines: list[Line] = []
    for start in range(0, len(cells), across):
        lines.append([(f"{cells[start][0]:>{gutter - 1}}", "dim")])
        for place, (_, share) in enumerate(cells[start : start + across]):
            gap = " " * (place % group == 0)
            glyph, style = heat_cell(share)
            lines[-1].append((gap + glyph * thickness, style))
    return lines, per_cell


def rule(title: Line, width: int, aside: str = "") -> Line:
    right: Line = [(f" {aside}", "dim")] if aside and width_of(title) + len(aside) + 4 <= width else []
    return [*title, (" " + "─" * (width - width_of(title) - width_of(right) - 1), "dim"), *right]


def with_heat_scale(title: str, width: int) -> Line:
    """A title and a rule, with the scale of heat cells at its end."""
    scale: Line = [(" 0% ", "dim"), *(heat_cell(step / 6) for step in range(7)), (" 100%", "dim")]
    return [*rule([(title, "bold")], width - width_of(scale)), *scale]


def heat_cell(share: float | None) -> Span:
    # Never a full block, so that rows stay apart.
    return (_NO_VALUE, "dim") if share is None else (_HEIGHTS[1 + round(share * 6)], heat(share))
