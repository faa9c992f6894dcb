"""The tables that the summary and the live view share. They cover the whole run, and hold counts only."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Mapping
from dataclasses import replace
from heapq import nlargest

from ebpf_trace.analysis import callers, calls, words
from ebpf_trace.analysis.openmp import imbalance
from ebpf_trace.analysis.regions import attribution
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.profile import sums
from ebpf_trace.profile.jobs import jobs_of
from ebpf_trace.profile.model import CallSite, InFlight, Process, Profile, Region
from ebpf_trace.profile.names import short_name, short_names
from ebpf_trace.views import marks, units
from ebpf_trace.views.grid import Cell, Column, Row, Table, name
from ebpf_trace.views.times import Key, Usage, observed_ns

_ROLE_STYLES = {
    Role.MESSAGES: "cyan",
    Role.RANKS: "blue",
    Role.THREADS: "magenta",
    Role.GPU_RUNTIME: "green",
    Role.GPU_COLLECTIVES: "green",
}
"""A library has the colour of the first of these roles that it has."""
_ARGUMENTS_TOLD_APART = 4
_FUNCTIONS_OF_A_REGION = 3


def library_style(lib: str) -> str:
    return next((style for role, style in _ROLE_STYLES.items() if lib in with_role(role)), "")


def number(value: float | None, text: str, style: str = "") -> Cell:
    return Cell(text, style if value else "dim", value)


def count(value: int | None, style: str = "") -> Cell:
    return number(value, units.count(value), style)


def duration(ns: int | None) -> Cell:
    return number(ns, units.duration(ns))


def size(nbytes: int | None) -> Cell:
    return number(nbytes, units.size(nbytes))


def share(part: int | None, whole: int, sampled: bool = False, bound: bool = False) -> Cell:
    fraction = part / whole if part is not None and whole > 0 else None
    return number(fraction, marks.estimate(units.percent(fraction), sampled, bound))


def in_flight(profile: Profile) -> Table:
    """The table of calls in flight, oldest first. Calls at the same place share a line, so the odd ones stand out."""
    rows = []
    for job in jobs_of(profile):
        places: defaultdict[Hashable, list[tuple[Process, InFlight]]] = defaultdict(list)
        for process in job.processes:
            for call in process.in_flight:
                places[call.lib, call.name, str(call.site), call.polling, process.ended].append((process, call))
        for members in places.values():
            alike = defaultdict(list)
            for process, call in members:
                alike[calls.arguments(call)].append((process, call))
            parts = alike.values() if len(alike) <= _ARGUMENTS_TOLD_APART else [members]
            rows += [_in_flight_row(job.name, part) for part in parts]
    columns = (
        Column("function", left=True, cut=24),
        marks.COLUMN,
        Column("age", least=7),
        Column("who", left=True, cut=20),
        Column("threads", drop=3),
        Column("arguments", left=True, cut=24, drop=2),
        Column("call site", left=True, cut=20, drop=1),
        Column("", left=True, drop=4),
    )
    return ordered(Table(columns, tuple(rows)), "age")


def _in_flight_row(job: str | None, members: list[tuple[Process, InFlight]]) -> Row:
    process, call = max(members, key=lambda member: member[1].age_ns or 0)
    who = words.who([process for process, _ in members]) + (f" of {job}" if job else "")
    arguments = calls.arguments(calls.shared([call for _, call in members]))
    if any(calls.arguments(call) != arguments for _, call in members):
        arguments = f"various, {arguments}" if arguments else "various"
    states = {"polling": call.polling, "running user code": call.runs_user_code, "never returned": process.ended}
    site = str(call.site or units.UNKNOWN)
    cells = (
        name(short_name(call.name), library_style(call.lib)),
        marks.cell(marks.SAMPLED * any(call.sampled for _, call in members)),
        number(call.age_ns, marks.age(call)),
        name(who),
        count(len(members)),
        name(arguments or units.UNKNOWN),
        name(site),
        Cell(", ".join(state for state, holds in states.items() if holds), "dim"),
    )
    return Row((call.name, who, site), cells)


def call_sites(
    profile: Profile, functions: Mapping[Key, Usage], called_from: Callable[[CallSite], tuple[str, ...]]
) -> Table:
    """The table of call sites. A row's notes are its callers."""
    whole_ns = observed_ns(profile.processes)
    names = short_names(function for _, function in functions)
    rows = []
    for site in callers.call_sites(profile.processes):
        used = functions.get((site.lib, site.name))
        caller = site.site.function if site.site.file and site.site.line else None
        is_sampled = site.site.sampled
        times = duration(site.total_ns), share(site.total_ns, whole_ns)
        cells = (
            name(names.get(site.name, site.name), library_style(site.lib)),
            marks.cell(marks.SAMPLED if is_sampled else marks.of(used.row) if used else ""),
            name(str(site.site)),
            name(short_name(caller or units.UNKNOWN), "dim"),
            count(None if is_sampled else site.calls),
            *(replace(each, text=marks.estimate(each.text, is_sampled and each.text[0] != "<")) for each in times),
            size(site.bytes),
        )
        key = site.lib, site.name, str(site.site), site.site.function or ""
        rows.append(Row(key, cells, called_from(site)))
    columns = (
        Column("function", left=True, cut=22),
        marks.COLUMN,
        Column("call site", left=True, cut=20),
        Column("in", left=True, cut=16, drop=4),
        Column("calls", drop=1),
        Column("total", least=7),
        Column("share", least=6, drop=2),
        Column("bytes", drop=3),
    )
    return ordered(Table(columns, tuple(rows)), "total")


def kernels(profile: Profile, functions: Mapping[Key, Usage], short: bool = False) -> Table:
    mark = marks.cell(marks.completeness(used.row for used in functions.values() if used.row.category == "launch"))
    summed = sums.kernels(profile.processes)
    names = short_names(kernel.name for kernel in summed if short)
    rows = tuple(
        Row(
            (kernel.name,),
            (
                count(kernel.calls),
                mark,
                duration(kernel.total_ns),
                duration(kernel.total_ns // kernel.calls if kernel.calls else None),
                name(names.get(kernel.name, kernel.name), library_style(kernel.lib)),
            ),
        )
        for kernel in summed
    )
    # A demangled name can run to hundreds of characters, so it comes last.
    columns = (
        Column("launches"),
        marks.COLUMN,
        Column("enqueue", least=7, drop=1),
        Column("mean", least=7, drop=2),
        Column("kernel", left=True, cut=30),
    )
    return ordered(Table(columns, rows), "launches")


def parallel_regions(profile: Profile) -> Table:
    whole_ns = observed_ns(profile.processes)
    rows = []
    for region in sums.parallel_regions(profile.processes):
        balance = None if (uneven := imbalance(region)) is None else 1 - uneven
        cells = (
            name(str(region.site), _ROLE_STYLES[Role.THREADS]),
            marks.cell("" if region.exact else marks.INEXACT),
            count(region.calls),
            duration(region.total_ns),
            share(region.total_ns, whole_ns),
            count(len(region.thread_ns) or None),
            number(balance, units.percent(balance, 0)),
        )
        rows.append(Row((str(region.site),), cells))
    columns = (
        Column("parallel region", left=True, cut=24),
        marks.COLUMN,
        Column("calls", drop=2),
        Column("total", least=7),
        Column("share", least=6, drop=1),
        Column("threads", drop=4),
        Column("balance", drop=3),
    )
    return ordered(Table(columns, tuple(rows)), "total")


def regions(profile: Profile, functions: Mapping[Key, Usage]) -> Table:
    """The table of regions. Each has its whole path, and comes below the region around it."""
    whole_ns = observed_ns(profile.processes)
    found = {(*region.parents, region.name): region for region in sums.regions(profile.processes)}
    nested = defaultdict(list)
    for path, region in found.items():
        for depth in range(1, len(path)):
            nested[path[:depth]].append(region)
    flawed = {used.row.name for used in functions.values() if marks.of(used.row)}

    def place(path: tuple[str, ...]) -> list[tuple[int, str]]:
        around = (path[:depth] for depth in range(1, len(path) + 1))
        return [(-found[outer].total_ns if outer in found else 0, outer[-1]) for outer in around]

    rows = []
    for path in sorted(found, key=place):
        region = found[path]
        cells = (
            name("/".join(path) + " (phase)" * region.phase),
            marks.cell("" if region.exact else marks.INEXACT),
            count(region.calls),
            duration(region.total_ns),
            share(region.total_ns, whole_ns),
            name(_inside(region, nested[path], flawed), "dim"),
        )
        rows.append(Row(path, cells))
    columns = (
        Column("region", left=True, cut=24),
        marks.COLUMN,
        Column("calls", drop=3),
        Column("total", least=7),
        Column("share", least=6, drop=2),
        Column("of which", left=True, cut=24, drop=1),
    )
    return Table(columns, tuple(rows))


def _inside(region: Region, nested: list[Region], flawed: Container[str]) -> str:
    """The functions that take a region's time, as in "40% MPI_Allreduce, 3% MPI_Wait"."""
    shares = attribution(region, nested)[:_FUNCTIONS_OF_A_REGION]
    shares = [(name, part) for name, part in shares if part >= 0.01 or name not in flawed]
    parts = (f"{'at least ' * (name in flawed)}{units.percent(part, 0)} {short_name(name)}" for name, part in shares)
    return ", ".join(parts) or units.UNKNOWN


def peers(profile: Profile, functions: Mapping[Key, Usage], most: int) -> tuple[Table, int]:
    """The table of the `most` heaviest flows, and the number of all flows. A large job has millions."""
    flows = (
        (job.name, process, peer) for job in jobs_of(profile) for process in job.processes for peer in process.peers
    )
    rows = []
    for job, process, peer in nlargest(most, flows, key=lambda flow: (flow[2].bytes or 0, flow[2].calls)):
        ends = [words.who([process]), "unmapped" if peer.rank is None else f"rank {peer.rank}"]
        ends[0] += f" of {job}" if job else ""
        source, sink = reversed(ends) if peer.inbound else ends
        carriers = (used.row for used in functions.values() if used.row.lib == peer.lib and used.row.sized_bytes)
        mark = marks.cell(marks.completeness(row for row in carriers if row.category != "collective"))
        cells = (name(source), name(sink), name(peer.lib), mark, count(peer.calls), size(peer.bytes))
        rows.append(Row((source, sink), cells))
    left = (Column(title, left=True) for title in ("from", "to", "lib"))
    table = Table((*left, marks.COLUMN, Column("calls"), Column("bytes")), tuple(rows))
    return table, sum(len(process.peers) for process in profile.processes)


def ordered(table: Table, title: str, reverse: bool = False) -> Table:
    """Sorts a table by one column. Numbers fall and names rise, unless `reverse` is set. Unknown values come last."""
    index = [column.title for column in table.columns].index(title)
    known = [(order, row) for row in table.rows if (order := row.cells[index].order) is not None]
    known.sort(key=lambda pair: pair[0], reverse=reverse == table.columns[index].left)
    unknown = (row for row in table.rows if row.cells[index].order is None)
    return Table(table.columns, (*(row for _, row in known), *unknown))
