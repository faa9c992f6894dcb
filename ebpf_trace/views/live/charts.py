"""Small pictures made of block characters. Height or length carries each value, so colour is never needed."""

from collections.abc import Callable, Iterable, Sequence
from math import ceil

from ebpf_trace.profile.histogram import LATENCY, Buckets, Scheme
from ebpf_trace.views import units
from ebpf_trace.views.grid import Line, Span

_HEIGHTS = " ▁▂▃▄▅▆▇█"
_LENGTHS = " ▏▎▍▌▋▊▉█"
_HEAT = tuple(f"color({number})" for number in (33, 39, 44, 43, 78, 113, 149, 185, 220, 214, 208, 203))
_NO_VALUE = "·"
_STRIP_GROUP = 8
_LABEL_WIDTH = 11

ASCII = str.maketrans(dict(zip("▁▂▃▄▅▆▇█▏▎▍▌▋▊▉·…─▼▲▶●↑↓└", "__.-=+*#||||###.>-v^>*^v|", strict=True)))
"""For a terminal that cannot show them."""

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
    whole, part = divmod(max(round(min(fraction, 1) * width * 8), 1), 8)
    return [(_LENGTHS[8] * whole + _LENGTHS[part].strip(), style)]


def axis_of(histograms: Iterable[Buckets]) -> Axis | None:
    ends = [(buckets[0][0], buckets[-1][0]) for buckets in histograms if buckets]
    return (min(first for first, _ in ends), max(last for _, last in ends)) if ends else None


def _bins(buckets: Buckets, axis: Axis, width: int) -> tuple[list[int], int]:
    """The counts in at most `width` bins, and the buckets to a bin. Bins of unequal size would invent peaks."""
    first, last = axis
    step = ceil((last - first + 1) / width)
    counts = [0] * ((last - first) // step + 1)
    for index, number in buckets:
        counts[(index - first) // step] += number
    return counts, step


def sparkline(buckets: Buckets, axis: Axis | None, width: int) -> Line:
    """A latency histogram on a logarithmic axis that all rows share. One slow call is enough to show."""
    if not buckets or axis is None or width < 1:
        return []
    counts, step = _bins(buckets, axis, width)
    most = max(counts) or 1
    return [
        (_HEIGHTS[ceil(7 * number / most)], latency_style(axis[0] + place * step) if number else "")
        for place, number in enumerate(counts)
    ]


def histogram(
    buckets: Buckets, scheme: Scheme, unit: Callable[[int | None], str], width: int, height: int
) -> list[Line]:
    """Upright bars over an axis, in exactly `height` lines."""
    gutter = 7
    if not buckets or height < 3 or width <= gutter + 1:
        return [[] for _ in range(height)]
    room = width - gutter
    # A narrow distribution is given some empty buckets around it, or it would fill the chart.
    margin = max(((4 << scheme.sub_bits) - (buckets[-1][0] - buckets[0][0])) // 2, 0)
    axis = (max(buckets[0][0] - margin, 0), min(buckets[-1][0] + margin, scheme.overflow))
    counts, step = _bins(buckets, axis, room)
    thickness = min(room // len(counts), _LABEL_WIDTH)
    ink = thickness - (thickness > 2)
    most, rows = max(counts) or 1, height - 2
    styles = [latency_style(axis[0] + place * step) if scheme is LATENCY else "cyan" for place in range(len(counts))]
    eighths = [ceil(8 * rows * number / most) for number in counts]
    lines: list[Line] = []
    for row in reversed(range(rows)):
        label = units.compact(most) if row == rows - 1 else ""
        bars = (_HEIGHTS[min(max(eighth - 8 * row, 0), 8)] * ink for eighth in eighths)
        lines.append([(f"{label:>{gutter - 1}} ", "dim")])
        lines[-1] += [
            (text.ljust(thickness), style * (text[0] != " ")) for text, style in zip(bars, styles, strict=True)
        ]
    every = ceil(_LABEL_WIDTH / thickness)
    rule = labels = ""
    for place in range(0, len(counts), every):
        bound = scheme.upper(min(axis[0] + (place + 1) * step - 1, scheme.overflow))
        label = "more" if bound is None else unit(bound)
        rule += "└".ljust(every * thickness, "─")
        labels += label.ljust(every * thickness) if len(labels) + len(label) <= room else ""
    indent = " " * gutter
    return [*lines, [(indent + rule[: len(counts) * thickness], "dim")], [(indent + labels.rstrip(), "dim")]]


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

    Where ranks must share a cell, it shows the one that waits least, since the others are waiting for that one.
    Also returns how many share a cell.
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
            glyph, style = _heat_cell(share)
            lines[-1].append((gap + glyph * thickness, style))
    return lines, per_cell


def heat_scale() -> Line:
    return [_heat_cell(step / 6) for step in range(7)]


def _heat_cell(share: float | None) -> Span:
    # Never a full block, so that rows stay apart.
    return (_NO_VALUE, "dim") if share is None else (_HEIGHTS[1 + round(share * 6)], heat(share))
