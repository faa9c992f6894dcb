"""A profile as CSV: a line for each function of each process."""

import csv
import io
from functools import lru_cache
from operator import attrgetter

from ebpf_trace.profile.columns import NotInCsv, columns_of
from ebpf_trace.profile.merge import coverage
from ebpf_trace.profile.model import FunctionRow, Profile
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


@lru_cache(maxsize=4096)
def _text(text: str | None) -> str:
    """Defuses formulas. A spreadsheet runs a cell that starts like one, and may start a new cell at a semicolon."""

    def defused(part: str) -> str:
        return f"'{part}" if part.lstrip(' "').startswith(("=", "+", "-", "@")) else part

    return ";".join(map(defused, printable(text or "").split(";")))


def to_csv(profile: Profile) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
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
        for key, row in rows.items():
            names = (_text(row.lib), _text(row.name), _text(row.category))
            marks = ("true" if row.exact else "false", "true" if row.sampled else "false")
            added = [getattr(row, name) for name in _ADDED]
            writer.writerow((*who, *names, *numbers(row), *marks, ages_ns.get(key), *caveats, *added))
        if process.state and not rows:
            blanks = [None] * (len(_FIXED) - len(who) - len(caveats))
            writer.writerow((*who, *blanks, *caveats, *[None] * len(_ADDED)))
    return text.getvalue()
