"""The page's tables."""

from collections.abc import Sequence
from operator import attrgetter

from ebpf_trace.analysis import openmp, stuck, words
from ebpf_trace.analysis.account import Callers
from ebpf_trace.analysis.callers import call_sites as sites_of
from ebpf_trace.analysis.regions import at_least, attribution
from ebpf_trace.profile import sums
from ebpf_trace.profile.model import FunctionRow, Process, Region
from ebpf_trace.profile.names import short_name, short_names
from ebpf_trace.views import marks, spent, units
from ebpf_trace.views.grid import Table
from ebpf_trace.views.html.markup import MOST_ROWS, Markup, join, note, table, tag
from ebpf_trace.views.times import Usage

_BY_TIME = attrgetter("total_ns")


def _marked(name: str, mark: str) -> str:
    return f"{name} {mark}" if mark else name


def _with_notes(text: str, notes: Sequence[str]) -> Markup:
    return join([text, *(tag("small", each) for each in notes)])


def from_grid(grid: Table) -> Markup | None:
    """One of the terminal's tables. A cell of a column with no title joins the row's first cell."""
    titled = [index for index, column in enumerate(grid.columns) if column.title]
    rows = []
    for row in grid.rows:
        untitled = (cell.text for cell, column in zip(row.cells, grid.columns, strict=True) if not column.title)
        first = _with_notes(_marked(row.cells[0].text, " ".join(filter(None, untitled))), row.notes)
        rows.append([first, *(row.cells[index].text for index in titled[1:])])
    columns = [grid.columns[index] for index in titled]
    header = [column.title[0].upper() + column.title[1:] for column in columns]
    return table(header, rows, [index for index, column in enumerate(columns) if column.left])


def functions(usages: Sequence[Usage], observed_ns: int) -> Markup | None:
    sampled = any(used.row.sampled for used in usages)
    names = short_names(used.row.name for used in usages)

    def cells(used: Usage) -> list[str]:
        row = used.row
        share = used.busy_ns / observed_ns if observed_ns and used.busy_ns is not None else None
        return [
            _marked(names[row.name], marks.of(row)),
            f"{row.lib} {row.category}",
            units.count(row.calls),
            units.duration(row.total_ns),
            *(marks.whole_run(row) if sampled else []),
            marks.of_time(units.percent(share), row),
            *map(units.duration, (row.p50_ns, row.p99_ns, row.max_ns)),
            units.size(row.bytes),
            units.count(row.errors),
        ]

    estimated = ["Est. calls", "Est. time"] if sampled else []
    header = ["Function", "Category", "Calls", "Time", *estimated, "Share", "p50", "p99", "Max", "Bytes", "Errors"]
    used_marks = {mark for used in usages for mark in marks.of(used.row)}
    return join(
        [
            table(header, list(map(cells, usages)), 2),
            *(note(f"{mark} {meaning}") for mark, meaning in marks.MEANINGS.items() if mark in used_marks),
            note("Shares include calls in flight.") if any(used.in_flight for used in usages) else None,
        ]
    )


def places(processes: Sequence[Process]) -> Markup | None:
    """The table of where each rank is. None unless some rank has been in one call for a while."""
    found = stuck.groups(processes)
    if not any(group.call for group in found) and not any(process.state for process in processes):
        return None
    rows = [
        (words.who(group.processes), group.place, marks.age(group.call) if group.call else units.UNKNOWN)
        for group in found
    ]
    return table(("Who", "Where", "For"), rows, 2)


def call_sites(processes: Sequence[Process], totals: Sequence[FunctionRow]) -> Markup | None:
    signs = {(row.lib, row.name): marks.completeness([row]) for row in totals}
    names, callers = short_names(row.name for row in totals), Callers(processes)
    rows = [
        (
            _marked(names.get(row.name, row.name), "" if row.site.sampled else signs.get((row.lib, row.name), "")),
            str(row.site),
            _with_notes(short_name(row.site.function or ""), spent.called_from(callers, row)),
            units.count(None if row.site.sampled else row.calls),
            marks.estimate(units.duration(row.total_ns), row.site.sampled),
            units.size(row.bytes),
        )
        for row in sorted(sites_of(processes), key=_BY_TIME, reverse=True)
    ]
    return table(("Function", "Called at", "In", "Calls", "Time", "Bytes"), rows, 3)


def regions(processes: Sequence[Process]) -> Markup | None:
    summed = sorted(sums.regions(processes), key=_BY_TIME, reverse=True)

    def spent_in(region: Region) -> str:
        shares = [(at_least(name, summed), share, name) for name, share in attribution(region, summed)[:3]]
        return ", ".join(
            f"{bound}{units.percent(share, 0)} {short_name(name)}"
            for bound, share, name in shares
            if share >= 0.01 or not bound
        )

    rows = [
        (
            _marked(" / ".join((*region.parents, region.name)), "" if region.exact else marks.INEXACT),
            spent_in(region) if index < MOST_ROWS else "",
            units.count(region.calls),
            units.duration(region.total_ns),
        )
        for index, region in enumerate(summed)
    ]
    return table(("Region", "Spent in", "Calls", "Time"), rows, 2)


def openmp_regions(processes: Sequence[Process]) -> Markup | None:
    rows = [
        (
            _marked(str(region.site), "" if region.exact else marks.INEXACT),
            units.count(region.calls),
            units.duration(region.total_ns),
            units.count(len(region.thread_ns) or None),
            units.percent(openmp.imbalance(region), 0),
        )
        for region in sorted(sums.parallel_regions(processes), key=_BY_TIME, reverse=True)
    ]
    usages = [use for process in processes if (use := openmp.usage(process))]
    serial = sum(use.window_ns - use.parallel_ns for use in usages) / max(sum(use.window_ns for use in usages), 1)
    summary = note(f"{units.percent(serial, 0)} of the time outside communication is serial.") if usages else None
    return join([summary, table(("Region", "Calls", "Time", "Threads", "Imbalance"), rows)])


def kernels(processes: Sequence[Process], totals: Sequence[FunctionRow]) -> Markup | None:
    summed = sorted(sums.kernels(processes), key=attrgetter("calls"), reverse=True)
    mark = marks.completeness(row for row in totals if row.category == "launch")
    names = short_names(kernel.name for kernel in summed)
    rows = [
        (_marked(names[kernel.name], mark), units.count(kernel.calls), units.duration(kernel.total_ns))
        for kernel in summed
    ]
    return table(("Kernel", "Launches", "Time to enqueue"), rows)


def libraries(processes: Sequence[Process]) -> Markup | None:
    found = {library for process in processes for library in process.libraries}
    rows = sorted((library.lib, library.version or units.UNKNOWN, library.path) for library in found)
    return table(("Library", "Version", "Path"), rows, 3)
