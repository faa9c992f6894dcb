"""A profile as CSV: a line for each function, and for each region, of each process."""

import csv
import io
import re
from dataclasses import replace
from functools import lru_cache
from operator import attrgetter

from ebpf_trace.profile.columns import NotInCsv, columns_of
from ebpf_trace.profile.merge import coverage
from ebpf_trace.profile.model import FunctionRow, Profile, Region
from ebpf_trace.text import printable

_NUMBERS = (
    *("calls", "errors", "bytes", "total_ns", "self_ns", "min_ns", "p50_ns", "p99_ns", "max_ns", "spin_ns"),
    *("observed_ns", "estimated_calls", "estimated_ns"),
)
_FIXED = (
    *("host", "job", "pid", "rank", "comm", "state", "lib", "name", "category"),
    *_NUMBERS,
    *("exact", "sampled", "in_flight_ns", "coverage", "lost"),
)
"""Scripts may rely on the positions of these columns."""
_ADDED = tuple(
    column.name
    for column in columns_of(FunctionRow)
    if column.hint in (int, float) and column.name not in _FIXED and not column.declared(NotInCsv)
)
"""Any other number of a function's row gets a column at the end."""
COLUMNS = (*_FIXED, *_ADDED)
_OF_REGIONS = ("region", "region_calls", "region_total_ns", "region_phase", "region_exact")
"""Only a profile with regions has these."""
_NO_FUNCTION = FunctionRow("", "", "", total_ns=0, self_ns=0)
"""Fills the other columns of a region's line. A region's time holds its calls', so it must stay out of their sums."""
_VALUE = re.compile(r"[ ($.]*\d[-+\d ,.:/%)e]*| *(true|false) *|#.*[!?]|#n/a|'.*", re.IGNORECASE)
"""What a spreadsheet turns into a number, a date, a truth value or an error, or strips of a quote."""


@lru_cache(maxsize=4096)
def _text(text: str | None) -> str:
    """Defuses formulas. A spreadsheet runs a cell that starts like one, and may start a new cell at a semicolon."""

    def defused(part: str) -> str:
        return f"'{part}" if part.lstrip(' "').startswith(("=", "+", "-", "@")) else part

    return ";".join(map(defused, printable(text or "").split(";")))


def _truth(value: bool) -> str:
    return "true" if value else "false"


def _cells(region: Region) -> tuple[object, ...]:
    path = "/".join((*region.parents, region.name))
    name = "'" * bool(_VALUE.fullmatch(path)) + _text(path)
    return name, region.calls, region.total_ns, _truth(region.phase), _truth(region.exact)


def to_csv(profile: Profile) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    of_regions = _OF_REGIONS * any(process.regions for process in profile.processes)
    no_region: tuple[object, ...] = (None,) * len(of_regions)
    writer.writerow((*COLUMNS, *of_regions))
    numbers = attrgetter(*_NUMBERS)
    caveats = (_text(coverage(profile)), sum(profile.lost.values()))
    for process in profile.processes:
        host, job = _text(process.host or profile.host), _text(process.job or profile.job)
        who = (host, job, process.pid, process.rank, _text(process.comm), _text(process.state))
        rows = {(row.lib, row.name): row for row in process.functions}
        ages_ns = {}
        for call in sorted(process.in_flight, key=lambda call: call.age_ns or 0):
            rows.setdefault(
                (call.lib, call.name), FunctionRow(call.lib, call.name, call.category, exact=not process.state)
            )
            ages_ns[call.lib, call.name] = call.age_ns
        lines = [(row, ages_ns.get(key), no_region) for key, row in rows.items()]
        lines += ((replace(_NO_FUNCTION, exact=region.exact), None, _cells(region)) for region in process.regions)
        for row, age_ns, region_cells in lines:
            names = (_text(row.lib), _text(row.name), _text(row.category))
            marks = (_truth(row.exact), _truth(row.sampled))
            added = [getattr(row, name) for name in _ADDED]
            writer.writerow((*who, *names, *numbers(row), *marks, age_ns, *caveats, *added, *region_cells))
        if process.state and not rows:
            blanks = [None] * (len(_FIXED) - len(who) - len(caveats))
            writer.writerow((*who, *blanks, *caveats, *[None] * len(_ADDED), *no_region))
    return text.getvalue()
