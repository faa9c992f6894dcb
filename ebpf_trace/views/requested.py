"""The tables of what a user's probe file asks for: logged values, and groups of functions."""

from collections import defaultdict
from collections.abc import Iterable

from ebpf_trace.profile import histogram
from ebpf_trace.profile.histogram import SIZE
from ebpf_trace.profile.model import FunctionRow
from ebpf_trace.profile.names import short_name, short_names
from ebpf_trace.views import marks, tables, units
from ebpf_trace.views.grid import Column, Row, Table, name

_BUCKETS_SHOWN = 6


def _range(first: int, last: int) -> str:
    lower, upper = SIZE.lower(first), SIZE.upper(last)
    if upper is None:
        return f"{lower:,} or more"
    return f"{lower:,}" if lower == upper else f"{lower:,} to {upper:,}"


def values(functions: Iterable[FunctionRow]) -> Table:
    """The table of logged values. It shows each histogram's fullest buckets, in rising order."""
    rows = []
    logged = [row for row in functions if row.values]
    names = short_names(row.name for row in logged)
    for row in logged:
        fullest = sorted(sorted(row.values, key=lambda bucket: -bucket[1])[:_BUCKETS_SHOWN])
        parts = [f"{_range(index, index)}: {units.count(number)}" for index, number in fullest]
        cells = (
            name(names[row.name], tables.library_style(row.lib)),
            marks.cell(marks.completeness([row])),
            name(_range(row.values[0][0], row.values[-1][0])),
            name("; ".join(parts + ["..."] * (len(row.values) > _BUCKETS_SHOWN)), "dim"),
            tables.count(histogram.count(row.values)),
        )
        rows.append(Row((row.lib, row.name), cells))
    columns = (
        Column("function", left=True, cut=24),
        marks.COLUMN,
        Column("within", left=True, cut=16),
        Column("how many of each", left=True, cut=24, drop=1),
        Column("logged"),
    )
    return tables.ordered(Table(columns, tuple(rows)), "logged")


def groups(functions: Iterable[FunctionRow]) -> Table:
    """The table of groups. It adds the functions' self times, because one may run inside another."""
    members = defaultdict(list)
    for row in functions:
        if row.group:
            members[row.group].append(row)
    rows = []
    for group, parts in members.items():
        times_ns = [part.self_ns for part in parts if part.self_ns is not None]
        cells = (
            name(group),
            marks.cell(marks.completeness(parts)),
            name(", ".join(sorted({short_name(part.name) for part in parts})), "dim"),
            tables.count(sum(part.calls for part in parts)),
            tables.duration(sum(times_ns) if times_ns else None),
        )
        rows.append(Row((group,), cells))
    columns = (
        Column("group", left=True, cut=16),
        marks.COLUMN,
        Column("functions", left=True, cut=24, drop=1),
        Column("calls"),
        Column("self"),
    )
    return tables.ordered(Table(columns, tuple(rows)), "calls")
