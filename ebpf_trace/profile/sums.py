"""Adds up rows. Each field of the model names one of the rules here, and `add` applies them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from heapq import nlargest
from itertools import chain, zip_longest
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

from ebpf_trace.profile import histogram, stacks
from ebpf_trace.profile.columns import Rule, absent_values, columns_of

if TYPE_CHECKING:  # The model imports the rules.
    from ebpf_trace.profile.model import CallSite, FunctionRow, Kernel, ParallelRegion, Peer, Process, Region

Key = TypeVar("Key", bound=Hashable)
Row = TypeVar("Row")


def add(rows: Sequence[Row], **given: Any) -> Row:
    """One row for all of them. `given` has the values of the fields whose rule is `BY_CALLER`."""
    cls: Any = type(rows[0])
    rules = rules_of(cls)
    columns = zip(*map(attrgetter(*rules), rows), strict=True)
    totals = {name: rule.add(values, rows) for (name, rule), values in zip(rules.items(), columns, strict=True)}
    if missing := [name for name, rule in rules.items() if rule is BY_CALLER and name not in given]:
        raise TypeError(f"the sum of {cls.__name__} needs a value for {', '.join(missing)}")
    known = {name: total for name, total in totals.items() if total is not None}
    row: Row = cls(**absent_values(cls) | known | given)
    return row


def combine(rows: Iterable[Row]) -> tuple[Row, ...]:
    """Adds the rows that agree in all their `KEY` fields, and keeps the order in which keys first appear."""
    rows = list(rows)
    if len(rows) < 2:
        return tuple(rows)
    cls: type = type(rows[0])
    key = _key_of(cls)
    groups: dict[Hashable, list[Row]] = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return tuple(group[0] if len(group) == 1 else add(group) for group in groups.values())


def onto(base: Process, processes: Sequence[Process]) -> Process:
    """Keeps what describes `base`, and replaces all that was measured by the sums over `processes`."""
    total = add(processes, ended=base.ended, folded=base.folded)
    cls: type = type(base)
    measured = [name for name, rule in rules_of(cls).items() if not rule.describes]
    return replace(base, **{name: getattr(total, name) for name in measured})


@cache
def rules_of(cls: type) -> Mapping[str, Rule]:
    """Raises TypeError for a field with no rule, since any value that we chose for it could be wrong."""
    rules = {}
    for column in columns_of(cls):
        if (rule := column.declared(Rule)) is None:
            raise TypeError(f"{cls.__name__}.{column.name} does not declare how it adds up")
        rules[column.name] = rule
    return rules


@cache
def _key_of(cls: type) -> Callable[[Any], Hashable]:
    return attrgetter(*(name for name, rule in rules_of(cls).items() if rule is KEY))


def counts(mappings: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: dict[str, int] = {}
    for mapping in mappings:
        for key, number in mapping.items():
            total[key] = total.get(key, 0) + number
    return total


def by_key(amounts: Iterable[tuple[Key, float]]) -> dict[Key, float]:
    total: dict[Key, float] = {}
    for key, amount in amounts:
        total[key] = total.get(key, 0) + amount
    return total


def least_by_bucket(pairs: Iterable[tuple[int, int]]) -> dict[int, int]:
    return dict(sorted(pairs, reverse=True))


def best_ns(row: FunctionRow) -> int:
    """A row's time over the whole run, with the gaps between polls: counted, estimated, or else a lower bound."""
    return row.estimated_ns if row.sampled and row.estimated_ns is not None else least_ns(row)


def best_calls(row: FunctionRow) -> int:
    """A row's calls over the whole run: counted, estimated, or else a lower bound."""
    return row.estimated_calls if row.sampled and row.estimated_calls is not None else least_calls(row)


def least_ns(row: FunctionRow) -> int:
    return row.least_ns if row.sampled and row.least_ns is not None else (row.total_ns or 0) + row.spin_ns


def least_calls(row: FunctionRow) -> int:
    return row.least_calls if row.sampled and row.least_calls is not None else row.calls


def time_is_bound(row: FunctionRow) -> bool:
    """Whether `best_ns` is only a lower bound, because the row's samples support no estimate."""
    return row.sampled and row.estimated_ns is None


def calls_are_bound(row: FunctionRow) -> bool:
    """The same for `best_calls`."""
    return row.sampled and row.estimated_calls is None


def unknown_ns(row: FunctionRow) -> int:
    """How much more time than `best_ns` a row with no estimate may have taken. 0 if the row does not say."""
    return max(row.most_ns - best_ns(row), 0) if time_is_bound(row) and row.most_ns is not None else 0


def undertimed(rows: Iterable[FunctionRow]) -> set[tuple[str, str]]:
    """The functions, by library and name, whose counted time is only a lower bound."""
    return {(row.lib, row.name) for row in rows if not row.exact or row.untimed_calls}


def _of_known(function: Callable[[list[Any]], Any]) -> Rule:
    """Leaves out the values that are None. If all are, so is the result."""
    return Rule(lambda values, _: function(known) if (known := [each for each in values if each is not None]) else None)


def _common(values: Sequence[Any]) -> Any:
    return values[0] if values and all(each == values[0] for each in values) else None


KEY = Rule(lambda values, _: values[0], describes=True)
"""Only rows with equal values here are added together."""
FIRST = Rule(lambda values, _: values[0], describes=True)
"""The value follows from the key."""
COMMON = Rule(lambda values, _: _common(values), describes=True)
"""The value that all rows share, if they do."""
COMMON_IF_KNOWN = Rule(lambda values, _: _common(list(filter(None, values))), describes=True)
DROPPED = Rule(lambda *_: None, describes=True)
"""The value is true of one row only, so a sum has none."""
BY_CALLER = Rule(lambda *_: None, describes=True)
"""The value depends on why the rows are added, so the caller of `add` must give it."""

SUM = Rule(lambda values, _: sum(values))
SUM_OF_KNOWN = _of_known(sum)
SUM_IF_ALL_KNOWN = Rule(lambda values, _: None if None in values else sum(values))
SUM_BY_KEY = Rule(lambda values, _: counts(values))
SUM_BY_POSITION = Rule(lambda values, _: tuple(map(sum, zip_longest(*values, fillvalue=0))))
MIN = _of_known(min)
MAX = _of_known(max)
EARLIEST = Rule(lambda values, _: min(filter(None, values), default=None))
"""A time of 0 is unknown."""
ALL = Rule(lambda values, _: all(values))
ANY = Rule(lambda values, _: any(values))
HISTOGRAM = Rule(lambda values, _: histogram.add(values))
LEAST_BY_BUCKET = Rule(lambda values, _: tuple(sorted(least_by_bucket(chain.from_iterable(values)).items())))
UNION = Rule(lambda values, _: tuple(dict.fromkeys(chain.from_iterable(values))))
TABLE = Rule(lambda values, _: combine(chain.from_iterable(values)))
"""Each value is a tuple of rows, which are added by their own keys and rules."""
MOST_NEIGHBOURS = 6
LARGEST = Rule(
    lambda values, _: tuple(nlargest(MOST_NEIGHBOURS, combine(chain.from_iterable(values)), attrgetter("time_ns")))
)
"""A table that keeps only its rows with the most time."""
STACKS = _of_known(stacks.add)

# These rules are for FunctionRow, and depend on its other columns.

LATENCIES = Rule(
    lambda values, rows: histogram.add(values) if all(row.latency or not row.total_ns for row in rows) else ()
)
"""If one row has a time but no histogram, the percentiles of the sum would be wrong, so it gets no histogram."""


def _of_sampled(value: Callable[[FunctionRow], int], unknown: Callable[[FunctionRow], bool] = lambda _: False) -> Rule:
    """The sum of `value` if any row is sampled. It has no value if a sampled row's is `unknown`."""

    def total(_: Sequence[Any], rows: Sequence[FunctionRow]) -> int | None:
        sampled = [row for row in rows if row.sampled]
        return sum(map(value, rows)) if sampled and not any(map(unknown, sampled)) else None

    return Rule(total)


ESTIMATED_CALLS = _of_sampled(best_calls, calls_are_bound)
ESTIMATED_TIME = _of_sampled(best_ns, time_is_bound)
LEAST_CALLS = _of_sampled(least_calls)
LEAST_TIME = _of_sampled(least_ns)
MOST_TIME = _of_sampled(lambda row: max(row.most_ns or 0, least_ns(row)), lambda row: row.most_ns is None)


def calls_without(column: str) -> Rule:
    """For a count of the calls that `column` leaves out. If only some rows know `column`, all calls of the rest are."""

    def total(values: Sequence[int], rows: Sequence[FunctionRow]) -> int:
        unknown = [getattr(row, column) is None for row in rows]
        if all(unknown):
            return sum(values)
        return sum(row.calls if lacks else value for row, value, lacks in zip(rows, values, unknown, strict=True))

    return Rule(total)


def functions(processes: Iterable[Process]) -> tuple[FunctionRow, ...]:
    return combine(row for process in processes for row in process.functions)


def call_sites(processes: Iterable[Process]) -> tuple[CallSite, ...]:
    """One row for each source line, at its lowest offset. A compiler that unrolls a loop copies the line's call."""
    lines: dict[Hashable, list[CallSite]] = defaultdict(list)
    for row in combine(row for process in processes for row in process.call_sites):
        site = row.site
        lines[row.lib, row.name, site.module, site.function, site.file, site.line or site].append(row)
    return tuple(rows[0] if len(rows) == 1 else _at_lowest_offset(rows) for rows in lines.values())


def _at_lowest_offset(rows: Sequence[CallSite]) -> CallSite:
    return replace(add(rows), site=min((row.site for row in rows), key=lambda site: site.offset or 0))


def peers(processes: Iterable[Process]) -> tuple[Peer, ...]:
    return combine(row for process in processes for row in process.peers)


def kernels(processes: Iterable[Process]) -> tuple[Kernel, ...]:
    return combine(row for process in processes for row in process.kernels)


def parallel_regions(processes: Iterable[Process]) -> tuple[ParallelRegion, ...]:
    return combine(row for process in processes for row in process.parallel_regions)


def regions(processes: Iterable[Process]) -> tuple[Region, ...]:
    return combine(row for process in processes for row in process.regions)
