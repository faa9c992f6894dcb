"""What each pane lists, filtered and sorted as the user asked."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import lru_cache, partial

from ebpf_trace.analysis import account, stuck
from ebpf_trace.profile.jobs import jobs_of
from ebpf_trace.profile.model import Process
from ebpf_trace.profile.names import short_name, short_names
from ebpf_trace.text import printable
from ebpf_trace.views import marks, spent, tables, units, waits
from ebpf_trace.views.grid import Cell, Column, Row, Table, name
from ebpf_trace.views.live import charts
from ebpf_trace.views.live.frame import Frame, Rank
from ebpf_trace.views.live.state import Pane, Place, State
from ebpf_trace.views.times import Key

KEYS = (
    ("0-9, Tab, Left, Right", "Choose a pane; 0 is the time by communicator and by peer"),
    ("Up, Down, j, k", "Move; also PgUp, PgDn, Home and End"),
    ("Enter", "Show the function's histograms, or where the rank's time goes"),
    ("s, >, <", "Sort by the next or the previous column"),
    ("r", "Reverse the order"),
    ("/", "Filter by a part of a name or a glob; Esc clears it"),
    ("t", "Show the whole run in the heat map, or the last half minute"),
    ("p, Space", "Pause the view; tracing goes on"),
    ("q", "Quit"),
)
_COLUMNS = (
    ("calls/s, share", "Since the last refresh"),
    ("waiting, now", "Over the span of the findings; the rest cover the whole run"),
    ("share", "Of the time, calls in flight included; threads add up"),
    ("latency", "The histogram, on one logarithmic axis for all rows"),
    ("waiting", "Time in communication; a late rank waits least"),
    ("for others, transfer", "The two parts of waiting, estimated"),
    ("last overall", "The rank's share of the whole run's last arrivals"),
    (units.UNKNOWN, "Unknown"),
)
_SPARKLINE_MOST = 40


def listing(frame: Frame | None, state: State, width: int) -> Table:
    if state.pane is Pane.HELP:
        return _help()
    if frame is None:
        return Table((), ())
    if state.pane is Pane.FINDINGS:
        return _findings(frame, width)
    return arranged(frame, state.owner, state.filter, state.place.sort, state.place.reverse)


def preview(frame: Frame, state: State, pane: Pane) -> Table:
    place = state.places.get(pane, Place())
    return arranged(frame, pane, state.filter, place.sort, place.reverse)


@lru_cache(maxsize=len(Pane))
def arranged(frame: Frame, pane: Pane, pattern: str, sort: str | None, reverse: bool) -> Table:
    table = whole(frame, pane)
    if pattern:
        table = Table(table.columns, tuple(row for row in table.rows if _matches(row, pattern.casefold())))
    if sort and sort in (column.title for column in table.columns):
        return tables.ordered(table, sort, reverse)
    return Table(table.columns, table.rows[::-1]) if reverse else table


def _matches(row: Row, pattern: str) -> bool:
    return any(pattern in (text := part.casefold()) or fnmatchcase(text, pattern) for part in (*row.key, *row.notes))


@lru_cache(maxsize=len(Pane))
def whole(frame: Frame, pane: Pane) -> Table:
    """Builds a pane's table before filtering. It is cached and built on demand, so keys stay quick on a large job."""
    match pane:
        case Pane.RANKS:
            return _ranks(frame)
        case Pane.IN_FLIGHT:
            return tables.in_flight(frame.profile)
        case Pane.SITES:
            called_from = partial(spent.called_from, account.Callers(frame.profile.processes))
            return tables.call_sites(frame.profile, frame.functions, called_from)
        case Pane.KERNELS:
            return tables.kernels(frame.profile, frame.functions)
        case Pane.REGIONS:
            return _regions(frame)
        case Pane.COMMUNICATORS:
            return _communicators(frame)
    return _functions(frame)


def _functions(frame: Frame) -> Table:
    axis = charts.axis_of(used.row.latency for used in frame.functions.values())
    failing = any(used.row.errors for used in frame.functions.values())
    columns = (
        Column("function", left=True, cut=24, least=14),
        marks.COLUMN,
        Column("lib", left=True, drop=13),
        Column("calls/s", least=7, drop=1),
        Column("share", least=6),
        Column("", left=True, least=8, most=24, drop=8),
        Column("p50", least=7, drop=2),
        Column("p99", least=7, drop=4),
        Column("max", least=7, drop=6),
        Column("errors", drop=3 if failing else 7),
        Column("calls", least=9, drop=10),
        Column("total", least=7, drop=11),
        Column("bytes", least=8, drop=9),
        Column("bytes/s", least=8, drop=12),
        Column("in flight", drop=14),
        Column("latency", left=True, least=7, most=_SPARKLINE_MOST, drop=5),
    )
    # Sort by whole percents and then by the run's totals, so that nearly equal rows do not keep swapping places.
    keys = sorted(frame.functions, key=lambda key: -round(frame.paces[key].share or 0, 2))
    names = short_names(function for _, function in keys)
    return Table(columns, tuple(Row(key, _function_cells(frame, key, names[key[1]], axis)) for key in keys))


def _function_cells(frame: Frame, key: Key, title: str, axis: charts.Axis | None) -> tuple[Cell, ...]:
    used, pace = frame.functions[key], frame.paces[key]
    row = used.row
    style = tables.library_style(row.lib)
    return (
        name(title, style),
        marks.cell(marks.of(row)),
        name(row.lib, "dim"),
        tables.number(pace.calls_per_s, marks.of_calls(units.rate(pace.calls_per_s), row)),
        tables.number(pace.share, marks.of_time(units.percent(pace.share), row), "bold"),
        Cell(draw=partial(charts.bar, pace.share, style=style)),
        *map(tables.duration, (row.p50_ns, row.p99_ns, row.max_ns)),
        tables.number(row.errors, units.compact(row.errors), "bold red"),
        tables.count(row.calls),
        tables.duration(row.total_ns),
        tables.size(row.bytes),
        tables.number(pace.bytes_per_s, units.size(pace.bytes_per_s)),
        tables.count(used.in_flight),
        Cell(draw=partial(charts.sparkline, row.latency, axis)),
    )


def _ranks(frame: Frame) -> Table:
    columns = (
        Column("rank", left=True),
        Column("job", left=True, cut=12, drop=2),
        Column("host", left=True, cut=12, drop=3),
        Column("PID", drop=11),
        Column("command", left=True, drop=12),
        Column("waiting", least=7),
        Column("", left=True, least=10, most=30, drop=8),
        Column("for others", drop=4),
        Column("transfer", drop=5),
        Column("overall", least=7, drop=6),
        Column("last overall", drop=7),
        Column("mostly in", left=True, least=13, cut=16, drop=9),
        Column("mostly for", left=True, drop=10),
        Column("helpers", left=True, drop=13),
        Column("now", left=True, least=22, cut=22, drop=1),
    )
    late = next((straggler.late for straggler in spent.stragglers(frame.profile)), None)
    start = next((index for index, rank in enumerate(frame.ranks) if rank.process is late), 0)
    jobs = jobs_of(frame.profile)
    helpers = {id(each): spent.sampled_helpers(job, each) for job in jobs for each in job.processes}
    table = Table(columns, tuple(_rank_row(rank, helpers[id(rank.process)]) for rank in frame.ranks), start)
    table = table if any(helpers.values()) else table.without("helpers")
    table = waits.without_unknown(table, "for others", "transfer", "last overall", "mostly for")
    varying = {"job": {rank.job for rank in frame.ranks}, "host": {rank.process.host for rank in frame.ranks}}
    return table.without(*(title for title, values in varying.items() if len(values) < 2))


def _rank_row(rank: Rank, helpers: Sequence[Process]) -> Row:
    process = rank.process
    now = process.state or ("ended" if process.ended else "")
    if not process.ended and (running := stuck.waits_of(process)):
        now = f"{short_name(running[0].name)}, {marks.age(running[0])}"
    number = units.UNKNOWN if process.rank is None else str(process.rank)
    for_others, transfer, last = waits.split_cells(rank.judged if process.history else None)
    cells = (
        Cell(number, "bold", process.rank),
        name(rank.job or units.UNKNOWN),
        name(process.host or units.UNKNOWN),
        Cell(str(process.pid or units.UNKNOWN), "dim", process.pid),
        name(process.comm, "dim"),
        tables.number(rank.share, marks.estimate(units.percent(rank.share, 0), rank.sampled, rank.bound), "bold"),
        Cell(draw=partial(charts.bar, rank.share, style=charts.heat(rank.share or 0))),
        for_others,
        transfer,
        tables.number(rank.overall, marks.estimate(units.percent(rank.overall, 0), rank.sampled, rank.bound)),
        last,
        name(rank.mostly or units.UNKNOWN),
        waits.main_peer(process),
        Cell(spent.helpers_in_brief([each for each in helpers if not each.ended]), "dim"),
        name(now),
    )
    return Row(key_of(rank), cells)


def key_of(rank: Rank) -> tuple[str, ...]:
    process = rank.process
    number = units.UNKNOWN if process.rank is None else process.rank
    return f"rank {number}", rank.job or "", process.host or "", f"PID {process.pid}", process.comm


def _regions(frame: Frame) -> Table:
    """The program's own regions, and then its OpenMP regions in the same columns."""
    marked = tables.regions(frame.profile, frame.functions)
    rows = list(marked.rows)
    for row in tables.parallel_regions(frame.profile).rows:
        site, mark, calls, total, share, threads, balance = row.cells
        about = Cell(f"{threads.text} threads, balance {balance.text}", "dim")
        rows.append(
            Row(("parallel", *row.key), (name(f"parallel {site.text}", site.style), mark, calls, total, share, about))
        )
    return Table(marked.columns, tuple(rows))


def _communicators(frame: Frame) -> Table:
    """The communicators, and then the peers that were waited for in the same columns."""
    table = waits.communicators(frame.profile)
    rows = list(table.rows)
    for row in waits.peers_waited_for(frame.profile).rows:
        peer, mark, by, *figures = row.cells
        rows.append(Row(("waits", *row.key), (name(f"waits for {peer.text}"), mark, by, *figures, Cell())))
    titles = {"communicator": "communicator or peer", "members": "ranks"}
    return Table(tuple(replace(each, title=titles.get(each.title, each.title)) for each in table.columns), tuple(rows))


def _findings(frame: Frame, width: int) -> Table:
    """The findings pane: all findings, losses and notes in full, with a row for each line of text."""
    profile = frame.profile
    said = [(finding.kind, finding.text, "bold yellow") for finding in profile.findings]
    said += [
        ("" if number else "efficiency", line, "")
        for pop in profile.efficiency
        for number, line in enumerate(marks.efficiency_lines(pop))
    ]
    said += [("overhead", excess, "")] if (excess := marks.why_over_budget(profile)) else []
    said += [("coverage", f"Only {frame.coverage} are seen.", marks.STYLE)] if frame.coverage else []
    said += [("lost", lost, "bold red")] if (lost := marks.lost(profile)) else []
    said += [("note", note, "") for note in (*marks.timing(profile), *profile.notes)]
    if not profile.findings:
        said.insert(0, ("", "No findings.", "green"))
    room = max(width - max(len(printable(kind)) for kind, _, _ in said) - 4, 10)
    rows = (
        Row((str(number), str(place)), (name("" if place else kind, "dim"), Cell(line, style)))
        for number, (kind, text, style) in enumerate(said)
        for place, line in enumerate(textwrap.wrap(printable(text), room))
    )
    return Table((Column("", left=True), Column("", left=True)), tuple(rows))


def _help() -> Table:
    meanings = ((mark, text[0].upper() + text[1:]) for mark, text in marks.SHORT_MEANINGS.items())
    entries = enumerate((*KEYS, ("", ""), *_COLUMNS, *meanings))
    rows = tuple(Row((str(number),), (Cell(term, "bold cyan"), Cell(text))) for number, (term, text) in entries)
    return Table((Column("", left=True), Column("", left=True)), rows)
