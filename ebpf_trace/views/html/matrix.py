"""The rank-by-rank matrix of bytes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from math import ceil, log

from ebpf_trace.analysis.traffic import Pair, Traffic, traffic
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.profile.jobs import Job
from ebpf_trace.views import units
from ebpf_trace.views.html import png
from ebpf_trace.views.html.markup import Markup, box, join, label, legend, note, plot, table, tag

_MOST_DRAWN = 32
"""A matrix with more ranks than this is drawn as a PNG, not with an SVG shape for each cell."""
_MOST_CELLS = 128
_MOST_LABELLED = 8
_LEFT, _TOP = 70, 44
_EMPTY, _UNSIZED = "#f4f6f8", "#e8912d"
_SCALE = ("#b3d1ee", "#8ab7e2", "#5f9ad2", "#3b7cbe", "#235e9e", "#123f75")


def matrix(job: Job) -> Markup | None:
    flows = traffic(job)
    unmapped = None
    if flows.unmapped_calls:
        size = "of unknown size" if flows.unmapped_bytes is None else f"with {units.size(flows.unmapped_bytes)}"
        unmapped = note(f"Not shown: {units.plural(flows.unmapped_calls, 'call')} {size}, whose peer is not known.")
    if not flows.calls:
        return unmapped

    ranks = max(job.world_size or 0, max(map(max, flows.calls)) + 1)
    per_cell = ceil(ranks / _MOST_CELLS)
    cells: Counter[Pair] = Counter()
    for (source, target), size_bytes in flows.bytes.items():
        cells[source // per_cell, target // per_cell] += size_bytes
    least, most = min(filter(None, cells.values()), default=1), max(max(cells.values(), default=1), 1)
    # A narrow range is not stretched over the whole scale, or nearly equal traffic would look uneven.
    least = min(least, ceil(most / 64))
    colours = {cell: _colour(size_bytes, least, most) for cell, size_bytes in cells.items()}
    for source, target in flows.unsized:
        if not cells[cell := (source // per_cell, target // per_cell)]:
            colours[cell] = _UNSIZED

    side = min(ranks * 72, 512)
    shapes = (
        list(_cells(flows, colours, ranks, side)) if ranks <= _MOST_DRAWN else [_image(colours, ranks, per_cell, side)]
    )
    shapes += _axes(ranks, side)
    bounds = (least * (most / least) ** (step / len(_SCALE)) for step in range(1, len(_SCALE) + 1))
    keys = [(colour, f"up to {units.size(bound)}") for colour, bound in zip(_SCALE, bounds, strict=True)]
    drawing = plot("Bytes from each rank to each rank", _TOP + side + 8, shapes, _LEFT + side + 16)
    partial = any(
        not row.exact and row.sized_bytes
        for process in job.processes
        for row in process.functions
        if row.lib in with_role(Role.RANKS)
    )
    busiest = [
        (*pair, _size(flows, pair), units.count(flows.calls[pair])) for pair, _ in Counter(flows.bytes).most_common(10)
    ]
    return join(
        [
            legend(keys + [(_UNSIZED, "size unknown")] * (_UNSIZED in colours.values())),
            tag("div", drawing, table(("From", "To", "Bytes", "Calls"), busiest, 0), class_="beside"),
            note(f"Each cell sums {per_cell} by {per_cell} ranks.") if per_cell > 1 else None,
            unmapped,
            note("Some calls were sampled or missed, so there was more traffic than this.") if partial else None,
        ]
    )


def _colour(size_bytes: int, least: int, most: int) -> str:
    position = log(max(size_bytes, least) / least) / log(most / least) if most > least else 1
    return _SCALE[min(int(position * len(_SCALE)), len(_SCALE) - 1)]


def _size(flows: Traffic, pair: Pair) -> str:
    if pair not in flows.unsized:
        return units.size(flows.bytes[pair])
    return f"≥{units.size(flows.bytes[pair])}" if flows.bytes[pair] else "unknown"


def _cells(flows: Traffic, colours: Mapping[Pair, str], ranks: int, side: int) -> Iterator[Markup]:
    step = side / ranks
    yield box(_LEFT, _TOP, side, side, _EMPTY)
    for pair, colour in colours.items():
        x, y = _LEFT + pair[1] * step, _TOP + pair[0] * step
        tip = f"rank {pair[0]} to rank {pair[1]}: {_size(flows, pair)} in {units.plural(flows.calls[pair], 'call')}"
        yield box(x + 0.5, y + 0.5, step - 1, step - 1, colour, tip)
        if ranks <= _MOST_LABELLED:
            ink = "fill:#fff" if colour in _SCALE[3:] else "fill:#111"
            yield tag("text", _size(flows, pair), x=x + step / 2, y=y + step / 2 + 4, text_anchor="middle", style=ink)


def _axes(ranks: int, side: int) -> Iterator[Markup]:
    yield label(_LEFT + side / 2, 14, "to rank", "middle")
    yield tag("text", "from rank", transform=f"translate(14 {_TOP + side / 2}) rotate(-90)", text_anchor="middle")
    for rank in range(0, ranks, 1 if ranks <= 16 else ceil(ranks / 8)):
        middle = (rank + 0.5) / ranks * side
        yield label(_LEFT + middle, _TOP - 7, str(rank), "middle")
        yield label(_LEFT - 7, _TOP + middle + 4, str(rank), "end")


def _image(colours: Mapping[Pair, str], ranks: int, per_cell: int, side: int) -> Markup:
    cells = range(ceil(ranks / per_cell))
    return png.image(
        [[colours.get((row, column), _EMPTY) for column in cells] for row in cells], _LEFT, _TOP, side, side
    )
