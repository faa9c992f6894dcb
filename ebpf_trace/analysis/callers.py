"""Where processes call a traced function from: a call site of their machine code, or a sampled line of their Python."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ebpf_trace.profile import sums
from ebpf_trace.profile.model import CallSite, Location, Process

_UNPLACED = 0.1
"""A smaller share of a function's time is within the error of the estimates."""


def called_from(processes: Iterable[Process], function: str) -> str | None:
    """The place with the most time in the function, such as "solver.py:31". It is never an address in a binding."""
    times_ns: list[tuple[str, float]] = []
    for process in processes:
        sites = [row for row in process.call_sites if row.name == function]
        own = [(str(row.site), row.total_ns) for row in sites if not row.site.binding]
        times_ns += own
        if len(own) < len(sites) or not sites:
            times_ns += ((str(row.site), row.time_ns) for row in process.python_callers if row.name == function)
    by_place = sums.by_key(times_ns)
    return max(by_place, key=by_place.__getitem__, default=None)


def call_sites(processes: Sequence[Process]) -> list[CallSite]:
    """The sums over the processes, with the Python callers as sites that are `sampled` and have no count of calls.

    They take the place of a function's sites in a binding. Where it has none, those sites become the package's name,
    and so does a large part of their time that no look has placed.
    """
    callers = sums.combine(row for process in processes for row in process.python_callers)
    rows = [CallSite(row.lib, row.name, replace(row.site, sampled=True), 0, row.time_ns) for row in callers]
    placed_ns = sums.by_key(((row.lib, row.name), row.time_ns) for row in callers)
    bound = []
    for row in sums.call_sites(processes):
        if row.site.binding:
            bound.append(replace(row, site=Location(row.site.binding)))
        else:
            rows.append(row)
    bound_ns = sums.by_key(((row.lib, row.name), row.total_ns) for row in bound)
    for row in sums.combine(bound):
        if (key := (row.lib, row.name)) not in placed_ns:
            rows.append(row)
        elif (rest := 1 - placed_ns[key] / max(bound_ns[key], 1)) >= _UNPLACED:
            rows.append(CallSite(*key, replace(row.site, sampled=True), 0, round(rest * row.total_ns)))
    return rows
