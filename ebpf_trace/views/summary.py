"""The closing summary, which is also the text format of `report`."""

import errno
import os
import stat
import textwrap
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple, TextIO

from ebpf_trace.analysis import openmp, regions
from ebpf_trace.catalog.roles import catalog_files
from ebpf_trace.errors import TraceError
from ebpf_trace.profile.jobs import jobs_of
from ebpf_trace.profile.merge import coverage
from ebpf_trace.profile.model import Profile
from ebpf_trace.profile.names import short_name, short_names
from ebpf_trace.profile.sums import time_is_bound
from ebpf_trace.text import printable
from ebpf_trace.views import marks, requested, tables, units
from ebpf_trace.views.grid import Cell, Column, Line, Row, Table, fit, joined, lay_out, name, plain
from ebpf_trace.views.times import Key, Usage, is_active, observed_ns, usage

_SECTION_ROWS = 10
_SHORT_SECTION_ROWS = 5
_SMALL = 0.001
"""Rows with less than this share are folded into one line."""
_USUAL_WIDTH = 100
_NARROWEST = 80
"""The summary is never fitted to fewer columns than this. A narrower terminal wraps the lines instead."""


def print_summary(profile: Profile, file: TextIO, all_rows: bool = False) -> None:
    """Prints the summary. On a terminal it is coloured and fitted to the width. Elsewhere it has every column."""
    if file.isatty():
        from ebpf_trace.views.paint import Painter  # Imported late: it loads most of Rich.

        painter = Painter()
        width = max(os.get_terminal_size(file.fileno()).columns, _NARROWEST)
        text = "".join(painter.paint(line).rstrip() + "\n" for line in summary_lines(profile, width, all_rows))
    else:
        text = summary_text(profile, all_rows)
    encoding = file.encoding or "utf-8"
    try:
        file.write(text.encode(encoding, "replace").decode(encoding))
        file.flush()
    except OSError as error:
        hung_up = error.errno == errno.EIO and stat.S_ISCHR(os.fstat(file.fileno()).st_mode)
        # Python would flush the rest again at exit, and print an error.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), file.fileno())
        if not hung_up and not isinstance(error, BrokenPipeError):
            raise TraceError(f"cannot write the summary: {error.strerror}") from None


def summary_text(profile: Profile, all_rows: bool = False) -> str:
    return "".join(plain(line) + "\n" for line in summary_lines(profile, None, all_rows))


def summary_lines(profile: Profile, width: int | None, all_rows: bool = False) -> Iterator[Line]:
    functions = usage(profile.processes)
    yield from _header(profile)
    if excess := marks.why_over_budget(profile):
        yield from _sentences([excess], "dim", width)
    if profile.findings:
        yield []
        yield from _sentences((finding.text for finding in profile.findings), "bold yellow", width)
    if efficiency := [
        *(line for pop in profile.efficiency for line in marks.efficiency_lines(pop)),
        *_openmp(profile),
        *regions.sentences(profile.processes),
    ]:
        yield []
        yield from _sentences(efficiency, "", width)
    yield []
    unseen = {} if all_rows else _unseen(functions)
    table = _functions(profile, {key: used for key, used in functions.items() if key not in unseen})
    wanted = {key for key, used in functions.items() if _is_wanted(used)}
    large, small = (list(table.rows), []) if all_rows else _split_off_small(table, wanted)
    if functions:
        yield from lay_out(table.columns, large, width)
    else:
        yield [("No calls were recorded.", "")]
    if small:
        calls = units.plural(sum(functions[row.key[0], row.key[1]].row.calls for row in small), "call")
        start = f"{len(small):,} more, each under {_SMALL:.1%} ({calls}; see --all-rows)"
        yield _folded(start, (row.cells[0].text for row in small), width)
    if unseen:
        yield _folded(f"{len(unseen):,} more were sampled, and no call was seen", unseen.values(), width)

    used_marks = {mark for used in functions.values() for mark in marks.of(used.row)}
    for title, aside, table, most in _sections(profile, functions, {*unseen, *(row.key for row in small)}, all_rows):
        large, small = (list(table.rows), []) if all_rows or title == "Regions" else _split_off_small(table, wanted)
        if rows := large[: None if all_rows else most]:
            cut = f"{len(rows)} of {len(table.rows):,}" if len(rows) < len(large) else ""
            aside = ", ".join(filter(None, [cut, aside]))
            yield []
            yield [(title, "bold underline"), (f" ({aside})" if aside else "", "dim")]
            yield from _with_notes(table, rows, width)
            if small and not cut:
                yield [(f"{len(small):,} more, each under {_SMALL:.1%}", "dim")]
            if marks.COLUMN in table.columns:
                used_marks.update(row.cells[table.columns.index(marks.COLUMN)].text for row in rows)
    if caveats := list(_caveats(profile, functions, used_marks, width)):
        yield []
        yield from caveats


class _Section(NamedTuple):
    title: str
    aside: str
    table: Table
    most: int | None = _SECTION_ROWS


def _sections(
    profile: Profile, functions: Mapping[Key, Usage], folded: set[tuple[str, ...]], all_rows: bool
) -> Iterator[_Section]:
    # Imported late, so that the tracer starts without them.
    from ebpf_trace.analysis import account
    from ebpf_trace.views import gpus, spent, waits

    ranks, count = spent.by_rank(profile, every=all_rows or profile.only_ranks is not None)
    asides = [f"{len(ranks.rows)} of {count:,}, by waiting"] * (len(ranks.rows) < count)
    asides += ["estimated"] * any(process.thread_times for process in profile.processes)
    has_ranks = any(process.rank is not None for process in profile.processes)
    yield _Section(f"Time by {'rank' if has_ranks else 'process'}", ", ".join(asides), ranks, None)
    ranks, count = waits.by_rank(profile, every=all_rows or profile.only_ranks is not None)
    part = f"{len(ranks.rows)} of {count:,}, " * (len(ranks.rows) < count)
    yield _Section("Waiting and transfer", f"{part}estimated", ranks, None)
    communicators = waits.communicators(profile)
    if all_rows or len(communicators.rows) > 1:
        yield _Section("Time by communicator", "", communicators, _SHORT_SECTION_ROWS)
    yield _Section("Time by peer waited for", "", waits.peers_waited_for(profile), _SHORT_SECTION_ROWS)
    stacks = account.stacks_of(filter(is_active, profile.processes))
    yield _Section("Time in the program's own code", "estimated", spent.own_code(stacks))
    extremes = spent.extremes(profile, functions)
    unfolded = tuple(row for row in extremes.rows if row.key not in folded)
    yield _Section("Least and greatest rank", "", Table(extremes.columns, unfolded))
    yield _Section("Calls in flight", "", tables.in_flight(profile))
    called_from = partial(spent.called_from, account.Callers(profile.processes))
    yield _Section("Call sites", "", tables.call_sites(profile, functions, called_from))
    yield _Section("GPUs", "", gpus.table(profile), 2 * _SECTION_ROWS)
    yield _Section("Kernels", "", tables.kernels(profile, functions, short=True))
    yield _Section("Parallel regions", "", tables.parallel_regions(profile))
    yield _Section("Regions", "", tables.regions(profile, functions), 3 * _SECTION_ROWS)
    peers, flows = tables.peers(profile, functions, _SECTION_ROWS)
    yield _Section("Peers", f"{len(peers.rows)} of {flows:,}" if flows > len(peers.rows) else "", peers)
    rows = [used.row for used in functions.values()]
    yield _Section("Groups", "", requested.groups(rows), 3 * _SECTION_ROWS)
    yield _Section("Logged values", "", requested.values(rows), 3 * _SECTION_ROWS)


def _sentences(texts: Iterable[str], style: str, width: int | None) -> Iterator[Line]:
    for text in map(printable, texts):
        lines = textwrap.wrap(text, width, subsequent_indent="  ", break_on_hyphens=False) if width else [text]
        yield from ([(line, style)] for line in lines)


def _with_notes(table: Table, rows: Sequence[Row], width: int | None) -> Iterator[Line]:
    heading, *lines = lay_out(table.columns, rows, width)
    yield heading
    for row, line in zip(rows, lines, strict=True):
        yield line
        notes: list[Line] = [[(f"  {note}", "dim")] for note in row.notes]
        yield from (fit(note, width) if width else note for note in notes)


def _is_wanted(used: Usage) -> bool:
    """Whether a function matters for more than its time: it failed, it is running, or it is the user's own."""
    row = used.row
    return bool(row.errors or used.in_flight or row.group or row.values or row.lib not in catalog_files())


def _split_off_small(table: Table, wanted: Container[tuple[str, ...]]) -> tuple[list[Row], list[Row]]:
    """The rows to show, and those to fold into one line. A marked row stays, as its true share may be larger."""
    if "share" not in (titles := [column.title for column in table.columns]):
        return list(table.rows), []
    mark = table.columns.index(marks.COLUMN) if marks.COLUMN in table.columns else None
    large: list[Row] = []
    small: list[Row] = []
    stands_out = False
    for row in table.rows:
        share = row.cells[titles.index("share")].order
        is_small = isinstance(share, float) and share < _SMALL
        stands_out |= share is not None and not is_small
        stays = not is_small or row.key[:2] in wanted or (mark is not None and row.cells[mark].text)
        (large if stays else small).append(row)
    return (large, small) if len(small) > 1 and stands_out else (list(table.rows), [])


def _unseen(functions: Mapping[Key, Usage]) -> dict[Key, str]:
    """The names of the functions that have a row only because their probes were off, if they would crowd the rest."""
    rows = {key: used.row for key, used in functions.items() if not _is_wanted(used)}
    unseen = {key: printable(short_name(row.name)) for key, row in rows.items() if row.sampled and not row.calls}
    return unseen if 1 < len(unseen) < len(functions) else {}


def _folded(start: str, names: Iterable[str], width: int | None) -> Line:
    return [(textwrap.shorten(f"{start}: {', '.join(names)}", width or _USUAL_WIDTH, placeholder=" ..."), "dim")]


def _header(profile: Profile) -> Iterator[Line]:
    partial = coverage(profile)
    host = marks.where(profile)
    facts: list[Line] = [[(printable(partial), marks.STYLE) if partial else (marks.seen(profile), "")]]
    facts[0].append((f" on {host}" if host else "", ""))
    if profile.start_time and profile.end_time >= profile.start_time:
        facts.append([(units.duration((profile.end_time - profile.start_time) * 1e9), "")])
    overhead = f"estimated overhead {units.percent(marks.overhead(profile))}"
    budget = "" if profile.max_overhead is None else f" (budget {profile.max_overhead * 100:g}%)"
    lost = sum(profile.lost.values())
    facts.append([(overhead + budget, "")])
    facts.append([(f"lost {units.count(lost if profile.lost else None)}", "bold red" if lost else "")])
    yield [("ebpf-trace summary", "bold cyan"), (f": {printable(profile.target)}" if profile.target else "", "bold")]
    yield joined(facts, (", ", ""))


def _openmp(profile: Profile) -> Iterator[str]:
    """One line for each job that uses OpenMP, with the means over its processes."""
    for job in jobs_of(profile):
        usages = [use for process in job.processes if process.pid is not None and (use := openmp.usage(process))]
        if not usages:
            continue
        sampled = any(row.sampled for use in usages for row in use.rows)
        parts = [f"serial fraction {_serial_fraction(usages, sampled)}"]
        for title, category in (("at barriers", "barrier"), ("at locks", "lock")):
            # A share of a time that is itself only a lower bound could err either way.
            users = [use for use in usages if use.of(category) and not use.is_bound("parallel")]
            if shares := [share for use in users if (share := use.waiting_share(category)) is not None]:
                bound = any(use.is_bound(category) for use in users)
                parts.append(f"{title} {marks.estimate(units.percent(fmean(shares), 0), sampled, bound)}")
        yield f"OpenMP{f' in {printable(job.name)}' if job.name else ''}: {', '.join(parts)}"


def _serial_fraction(usages: Sequence[openmp.Usage], sampled: bool) -> str:
    text = units.percent(fmean(use.serial_fraction for use in usages), 0)
    return f"at most {text}" if any(use.is_bound("parallel") for use in usages) else marks.estimate(text, sampled)


def _functions(profile: Profile, functions: Mapping[Key, Usage]) -> Table:
    whole_ns = observed_ns(profile.processes)
    columns = (
        Column("function", left=True, cut=28),
        marks.COLUMN,
        Column("lib", left=True, drop=9),
        Column("calls"),
        Column("share"),
        Column("total", drop=2),
        Column("self", drop=8),
        Column("p50", drop=4),
        Column("p99", drop=5),
        Column("max", drop=7),
        Column("errors", drop=1 if any(used.row.errors for used in functions.values()) else 10),
        Column("bytes", drop=6),
        Column("est. calls", drop=3),
        Column("est. time", drop=8),
    )
    names = short_names(function for _, function in functions)
    rows = (Row(key, _function_cells(used, names[used.row.name], whole_ns)) for key, used in functions.items())
    table = Table(columns, tuple(rows))
    return table if any(used.row.sampled for used in functions.values()) else table.without("est. calls", "est. time")


def _function_cells(used: Usage, title: str, whole_ns: int) -> tuple[Cell, ...]:
    row = used.row
    return (
        name(title, tables.library_style(row.lib)),
        marks.cell(marks.of(row)),
        name(row.lib, "dim"),
        tables.count(row.calls),
        tables.share(used.busy_ns, whole_ns, row.sampled, time_is_bound(row)),
        *map(tables.duration, (row.total_ns, row.self_ns, row.p50_ns, row.p99_ns, row.max_ns)),
        tables.count(row.errors, "bold red"),
        tables.size(row.bytes),
        *(Cell(text, marks.STYLE) for text in marks.whole_run(row)),
    )


def _caveats(
    profile: Profile, functions: Mapping[Key, Usage], used_marks: set[str], width: int | None
) -> Iterator[Line]:
    rows = [used.row for used in functions.values()]
    for mark, meaning in marks.MEANINGS.items():
        if mark in used_marks:
            untimed = f" ({sum(map(marks.untimed, rows)):,} in all)" if mark == marks.UNTIMED else ""
            yield [(mark, marks.STYLE), (f" {meaning}{untimed}", "dim")]
    for row in rows:
        if row.errors and row.error_codes:
            returned = f"{short_name(row.name)} returned {marks.error_codes(row)}"
            yield from _labelled("Errors: ", "bold red", returned, width)
    if lost := marks.lost(profile):
        yield from _labelled("Lost: ", "bold red", lost, width)
    for note in (*marks.timing(profile), *profile.notes):
        yield from _labelled("Note: ", marks.STYLE, note, width)


def _labelled(label: str, style: str, text: str, width: int | None) -> list[Line]:
    [(first, _)], *rest = _sentences([label + text], "", width)
    return [[(label, style), (first[len(label) :], "")], *rest]
