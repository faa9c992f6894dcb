"""The closing summary, which is also the text format of `report`."""

import errno
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import TextIO

from ebpf_trace.analysis import openmp, regions
from ebpf_trace.errors import TraceError
from ebpf_trace.profile.jobs import jobs_of
from ebpf_trace.profile.merge import coverage
from ebpf_trace.profile.model import Profile
from ebpf_trace.profile.sums import time_is_bound
from ebpf_trace.text import printable
from ebpf_trace.views import marks, requested, tables, units
from ebpf_trace.views.grid import Cell, Column, Line, Row, Table, joined, lay_out, name, plain
from ebpf_trace.views.times import Key, Usage, observed_ns, usage

_SECTION_ROWS = 10
_NARROWEST = 80
"""The summary is never fitted to fewer columns than this. A narrower terminal wraps the lines instead."""


def print_summary(profile: Profile, file: TextIO) -> None:
    """Prints the summary. On a terminal it is coloured and fitted to the width. Elsewhere it is plain and complete."""
    if file.isatty():
        from ebpf_trace.views.paint import Painter  # Imported late: it loads most of Rich.

        painter = Painter()
        width = max(os.get_terminal_size(file.fileno()).columns, _NARROWEST)
        text = "".join(painter.paint(line).rstrip() + "\n" for line in summary_lines(profile, width))
    else:
        text = summary_text(profile)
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


def summary_text(profile: Profile) -> str:
    return "".join(plain(line) + "\n" for line in summary_lines(profile, None))


def summary_lines(profile: Profile, width: int | None) -> Iterator[Line]:
    functions = usage(profile.processes)
    yield from _header(profile)
    if profile.findings:
        yield []
        yield from ([(printable(finding.text), "bold yellow")] for finding in profile.findings)
    if efficiency := [
        *map(marks.efficiency, profile.efficiency),
        *_openmp(profile),
        *regions.sentences(profile.processes),
    ]:
        yield []
        yield from ([(printable(sentence), "")] for sentence in efficiency)
    yield []
    if functions:
        table = _functions(profile, functions)
        yield from lay_out(table.columns, table.rows, width)
    else:
        yield [("No calls were recorded.", "")]

    peers, flows = tables.peers(profile, functions, _SECTION_ROWS)
    sections = {
        "Calls in flight": tables.in_flight(profile),
        "Call sites": tables.call_sites(profile, functions),
        "Kernels": tables.kernels(profile, functions),
        "Parallel regions": tables.parallel_regions(profile),
        "Regions": tables.regions(profile, functions),
        "Peers": peers,
        "Groups": requested.groups(used.row for used in functions.values()),
        "Logged values": requested.values(used.row for used in functions.values()),
    }
    used_marks = {mark for used in functions.values() for mark in marks.of(used.row)}
    for title, table in sections.items():
        rows = table.rows[: _SECTION_ROWS * (3 if title in ("Regions", "Groups", "Logged values") else 1)]
        if rows:
            total = flows if table is peers else len(table.rows)
            yield []
            yield [(title, "bold underline"), (f" ({len(rows)} of {total:,})" if total > len(rows) else "", "dim")]
            yield from lay_out(table.columns, rows, width)
            used_marks.update(row.cells[table.columns.index(tables.MARK)].text for row in rows)
    if caveats := list(_caveats(profile, functions, used_marks)):
        yield []
        yield from caveats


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
        tables.MARK,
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
    table = Table(columns, tuple(Row(key, _function_cells(used, whole_ns)) for key, used in functions.items()))
    return table if any(used.row.sampled for used in functions.values()) else table.without("est. calls", "est. time")


def _function_cells(used: Usage, whole_ns: int) -> tuple[Cell, ...]:
    row = used.row
    return (
        name(row.name, tables.library_style(row.lib)),
        marks.cell(marks.of(row)),
        name(row.lib, "dim"),
        tables.count(row.calls),
        tables.share(used.busy_ns, whole_ns, row.sampled, time_is_bound(row)),
        *map(tables.duration, (row.total_ns, row.self_ns, row.p50_ns, row.p99_ns, row.max_ns)),
        tables.count(row.errors, "bold red"),
        tables.size(row.bytes),
        *(Cell(text, marks.STYLE) for text in marks.whole_run(row)),
    )


def _caveats(profile: Profile, functions: Mapping[Key, Usage], used_marks: set[str]) -> Iterator[Line]:
    rows = [used.row for used in functions.values()]
    for mark, meaning in marks.MEANINGS.items():
        if mark in used_marks:
            untimed = f" ({sum(map(marks.untimed, rows)):,} in all)" if mark == marks.UNTIMED else ""
            yield [(mark, marks.STYLE), (f" {meaning}{untimed}", "dim")]
    for row in rows:
        if row.errors and row.error_codes:
            yield [("Errors: ", "bold red"), (f"{printable(row.name)} returned {marks.error_codes(row)}", "")]
    if lost := marks.lost(profile):
        yield [("Lost: ", "bold red"), (lost, "")]
    for note in (*marks.timing(profile), *profile.notes):
        yield [("Note: ", marks.STYLE), (printable(note), "")]
