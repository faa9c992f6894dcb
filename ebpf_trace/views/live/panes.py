"""The body of the screen, one pane at a time."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import zip_longest
from statistics import median

from ebpf_trace.profile import histogram
from ebpf_trace.profile.histogram import LATENCY, SIZE
from ebpf_trace.profile.model import FunctionRow
from ebpf_trace.profile.names import short_name
from ebpf_trace.text import printable
from ebpf_trace.views import gpus, marks, tables, units
from ebpf_trace.views.grid import Line, Row, Table, apart, fit, joined, lay_out, width_of
from ebpf_trace.views.live import charts
from ebpf_trace.views.live.frame import Frame
from ebpf_trace.views.live.heat import heat_panel
from ebpf_trace.views.live.listings import key_of, listing, preview
from ebpf_trace.views.live.state import Pane, Place, State, cursor
from ebpf_trace.views.live.time_pane import time_pane

Panel = Callable[[int, int], list[Line]]
"""A function that draws a panel within a width and a height."""

_EMPTY = {
    Pane.FUNCTIONS: "No calls yet.",
    Pane.RANKS: "No process has made a call yet.",
    Pane.IN_FLIGHT: "No call is in flight.",
    Pane.SITES: "No call site is known.",
    Pane.KERNELS: "No kernel launch is known.",
    Pane.REGIONS: "No marked or parallel region has ended.",
    Pane.COMMUNICATORS: "No call on a communicator has ended.",
}
_PANEL_WIDTH = 58
_PANEL_HEIGHT = 6
_PANEL_HEIGHT_MOST = 14
_GUTTER = 3


def body(frame: Frame, state: State, width: int, height: int) -> list[Line]:
    above: list[Line] = []
    if state.pane is Pane.KERNELS and _gpus(frame).rows and height >= _PANEL_HEIGHT:
        above = [*([(" ", ""), *line] for line in _gpus_panel(frame, width - 1, max(2 * height // 3, 3))), []]
    return above + _listed(frame, state, width, height - len(above))


@lru_cache(maxsize=1)
def _gpus(frame: Frame) -> Table:
    return gpus.table(frame.profile, recent=True)


def _gpus_panel(frame: Frame, width: int, height: int) -> list[Line]:
    return _titled("GPUs, lately", _gpus(frame), width, height)


def _listed(frame: Frame, state: State, width: int, height: int) -> list[Line]:
    table = listing(frame, state, width)
    if not table.rows:
        nothing = f"Nothing matches '{state.filter}'. Esc clears the filter." if state.filter else _EMPTY[state.owner]
        notes = frame.profile.notes if state.pane is Pane.FUNCTIONS else ()
        return [[], [(f" {nothing}", "")], *([(f" {printable(note)}", "dim")] for note in notes)]
    match state.pane:
        case Pane.FUNCTIONS:
            return _overview(frame, state, table, width, height)
        case Pane.DETAIL:
            return _histograms(_chosen(frame, state, table), width, height)
        case Pane.TIME:
            key = table.rows[cursor(state.place, table)].key
            rank = next(rank for rank in frame.ranks if key_of(rank) == key)
            return [[(" ", ""), *line] for line in time_pane(frame, rank, width - 1, height)]
        case Pane.SITES if (most := max(len(row.notes) for row in table.rows)) and height > 2 * (most + 2):
            below = _callers(table.rows[cursor(state.place, table)], width - 1)
            return [*_scrolled(table, state.place, width, height - most - 2), [], *below]
        case Pane.RANKS if pictures := _pictures_of_ranks(frame, state, width - 1, height):
            above = [*([(" ", ""), *line] for line in pictures), []]
            return above + _scrolled(table, state.place, width, height - len(above))
    return _scrolled(table, state.place, width, height)


def _pictures_of_ranks(frame: Frame, state: State, width: int, height: int) -> list[Line]:
    """The heat map. The strip takes its place if there is no history, and joins it if its rows hold several ranks."""
    strip = _strip(frame, width, min(height // 2, 18))
    room = max(2 * height // 3 - 1, height - len(frame.ranks) - 2)
    if not (history := heat_panel(frame, state.whole_run, width, room)):
        return strip
    if len(history) > len(frame.ranks):
        return history
    if room - len(strip) > _PANEL_HEIGHT + 4:
        return [*heat_panel(frame, state.whole_run, width, room - len(strip) - 1), [], *strip]
    return [*history, *strip[-1:]]


def _scrolled(table: Table, place: Place, width: int, height: int) -> list[Line]:
    """The page of a table that holds the cursor."""
    headed = height > 1 and any(column.title for column in table.columns)
    more = len(table.rows) > height - headed > 2
    room = max(height - headed - more, 1)
    at = cursor(place, table)
    first = max(min(at - room // 2, len(table.rows) - room), 0)
    rows = table.rows[first : first + room]
    sort = (place.sort, "▲" if place.reverse else "▼") if place.sort else None
    heading, *lines = lay_out(table.columns, rows, width - 1, sort)
    shown: list[Line] = [[(" ", ""), *heading]] if headed else []
    for number, line in enumerate(lines, first):
        chosen = number == at and (headed or len(table.rows) > room)
        shown.append(
            [("▶", "cyan"), *((text, f"{style} bold") for text, style in line)] if chosen else [(" ", ""), *line]
        )
    if more:
        shown.append([(f" {first + 1:,}-{first + len(rows):,} of {len(table.rows):,}", "dim")])
    return shown


def _callers(site: Row, width: int) -> list[Line]:
    title = charts.rule([("callers of ", "bold"), (f"{site.cells[0].text} at {site.cells[2].text}", "bold")], width)
    lines: list[Line] = [[(note, "")] for note in site.notes] or [[("None has been sampled.", "dim")]]
    return [[(" ", ""), *line] for line in (title, *lines)]


def _chosen(frame: Frame, state: State, table: Table) -> FunctionRow:
    lib, name = table.rows[cursor(state.place, table)].key
    return frame.functions[lib, name].row


def _overview(frame: Frame, state: State, table: Table, width: int, height: int) -> list[Line]:
    """Draws the table of functions, and fills the room below it with previews of the other panes."""
    panels: list[Panel] = []
    if len(frame.ranks) > 1 and any(rank.overall is not None for rank in frame.ranks):
        panels.append(partial(_ranks_panel, frame, state))
    if _gpus(frame).rows:
        panels.append(partial(_gpus_panel, frame))
    if (row := _chosen(frame, state, table)).latency:
        panels.append(partial(_latency_panel, row))
    # A tall screen reserves room for one row of panels, even if the table could fill it.
    reserved = min(height // 3, _PANEL_HEIGHT_MOST) if panels and height >= 30 else 0
    lines = _scrolled(table, state.place, width, height - reserved)
    across = min(max(width // _PANEL_WIDTH, 1), 2)
    spare = height - len(lines)
    room = across * (spare // (_PANEL_HEIGHT + 1))
    for pane in (Pane.SITES, Pane.KERNELS, Pane.REGIONS, Pane.IN_FLIGHT):
        # The panel of calls in flight stays even when it is empty, or it would flicker.
        if len(panels) < room and ((other := preview(frame, state, pane)).rows or pane is Pane.IN_FLIGHT):
            panels.append(partial(_table_panel, pane, other))
    rows = [panels[start : start + across] for start in range(0, min(len(panels), room), across)]
    each_width = (width - 1 - _GUTTER * (across - 1)) // across
    for number, side_by_side in enumerate(rows):
        left, later = height - len(lines), len(rows) - number - 1
        # The first row has the charts, which gain most from height.
        each_height = (
            left // (later + 1) - 1 if number else min(left - 1 - later * (_PANEL_HEIGHT + 1), _PANEL_HEIGHT_MOST)
        )
        lines += [[], *_beside([panel(each_width, each_height) for panel in side_by_side], each_width)]
    return lines


def _beside(blocks: list[list[Line]], width: int) -> list[Line]:
    gutter = (" " * _GUTTER, "")
    return [[(" ", ""), *joined((fit(line or [], width) for line in lines), gutter)] for lines in zip_longest(*blocks)]


def _table_panel(pane: Pane, table: Table, width: int, height: int) -> list[Line]:
    return _titled(pane.value, table, width, height) + [[(_EMPTY[pane], "dim")]] * (not table.rows)


def _titled(title: str, table: Table, width: int, height: int) -> list[Line]:
    rows = table.rows[: height - 2]
    aside = f"{len(rows)} of {len(table.rows):,}" if len(rows) < len(table.rows) else ""
    lines = lay_out(table.columns, rows, width) if rows else []
    return [charts.rule([(title, "bold")], width, aside), *lines]


def _latency_panel(row: FunctionRow, width: int, height: int) -> list[Line]:
    title = [("latency of ", "bold"), (printable(short_name(row.name)), f"bold {tables.library_style(row.lib)}")]
    aside = f"{units.plural(histogram.count(row.latency), 'call')}{', sampled' * row.sampled}"
    return [charts.rule(title, width, aside), *charts.latency_chart(row.latency, width, height - 1)]


def _ranks_panel(frame: Frame, state: State, width: int, height: int) -> list[Line]:
    if len(frame.ranks) <= height - 2 and (history := heat_panel(frame, state.whole_run, width, height)):
        return history
    table = preview(frame, state, Pane.RANKS)
    if len(frame.ranks) < height - 1 and table.rows:
        return [charts.rule([("ranks", "bold")], width), *lay_out(table.columns, table.rows, width)]
    return _strip(frame, width, height)


def _strip(frame: Frame, width: int, height: int) -> list[Line]:
    """The heat strip under its scale, with the ranks at both extremes named below."""
    ranks = [(rank.process.rank, rank) for rank in frame.ranks if rank.process.rank is not None]
    known = sorted((rank.share, number) for number, rank in ranks if rank.share is not None)
    if len(known) < 2 or height < 3:
        return []
    sampled, bound = any(rank.sampled for _, rank in ranks), any(rank.bound for _, rank in ranks)
    strip, per_cell = charts.heat_strip([(number, rank.share) for number, rank in ranks], width, height - 2)
    span = f", {frame.span}" if frame.span and all(rank.process.history for _, rank in ranks) else ""
    title = f"waiting by rank{span}" + (f", least of each {per_cell}" if per_cell > 1 else "")

    def figure(what: str, share: float, who: str = "") -> Line:
        return [(f"{what} ", "dim"), (marks.estimate(units.percent(share, 0), sampled, bound), "bold"), (who, "")]

    figures = [
        figure("least", known[0][0], f" rank {known[0][1]}"),
        figure("median", median(share for share, _ in known)),
        figure("most", known[-1][0], f" rank {known[-1][1]}"),
    ]
    return [charts.with_heat_scale(title, width), *strip, joined(figures, ("   ", ""))]


def _histograms(row: FunctionRow, width: int, height: int) -> list[Line]:
    title = [
        (printable(short_name(row.name)), f"bold {tables.library_style(row.lib)}"),
        (f" {marks.of(row)}", marks.STYLE),
    ]
    lines = [apart(title, [(printable(f"{row.lib}, {row.category}"), "dim")], width - 1), *_facts(row, width - 1)]
    wanted = {
        "latency": (row.latency, LATENCY, units.duration),
        "size": (row.sizes, SIZE, units.size),
        "logged value": (row.values, SIZE, units.compact),
    }
    known = {title: parts for title, parts in wanted.items() if parts[0]}
    lines = [[(" ", ""), *line] for line in (*lines, [])]
    if not known:
        return [*lines, [(" No call has been timed.", "dim")]]
    each_width = (width - 1 - _GUTTER * (len(known) - 1)) // len(known)
    blocks = [
        [
            charts.rule([(title, "bold")], each_width),
            *charts.histogram_rows(*parts, each_width, height - len(lines) - 1),
        ]
        for title, parts in known.items()
    ]
    return lines + _beside(blocks, each_width)


def _facts(row: FunctionRow, width: int) -> list[Line]:
    times = {"total": row.total_ns, "self": row.self_ns, "min": row.min_ns}
    times |= {"p50": row.p50_ns, "p99": row.p99_ns, "max": row.max_ns}
    facts = {"calls": units.count(row.calls)} | {title: units.duration(ns) for title, ns in times.items()}
    facts |= {"bytes": units.size(row.bytes), "errors": marks.error_codes(row) or units.count(row.errors)}
    facts |= {printable(direction): units.size(nbytes) for direction, nbytes in row.bytes_by_direction.items()}
    optional = {"untimed calls": marks.untimed(row), "calls of unknown size": row.unsized_calls}
    facts |= {title: units.count(number) for title, number in optional.items() if number}
    if row.spin_ns:
        facts["between polls"] = units.duration(row.spin_ns)
    if row.sampled:
        facts["estimated calls"], facts["estimated time"] = marks.whole_run(row)
    lines: list[Line] = [[]]
    for title, text in facts.items():
        fact = [(f"{title} ", "dim"), (text, "")]
        if lines[-1] and width_of(lines[-1]) + width_of(fact) > width:
            lines.append([])
        lines[-1] += [*fact, ("   ", "")]
    return [line[:-1] for line in lines]
