"""Each function's share of the observed time. Calls in flight count, so that a hung job does not look idle."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.profile.merge import totals
from ebpf_trace.profile.model import FunctionRow, InFlight, Process
from ebpf_trace.profile.sums import best_ns

Key = tuple[str, str]
"""A function's library and name."""
_SETTING_UP = 4


@dataclass(frozen=True, slots=True)
class Usage:
    """One function, over all processes."""

    row: FunctionRow
    busy_ns: int | None
    """The time in finished calls, in gaps between polls and in calls in flight. See `best_ns` for a sampled row."""
    in_flight: int


def identity(process: Process) -> Hashable:
    """A key that tells a process from all others, and stays the same in the next snapshot."""
    owner = tuple(process.labels.items()) if process.pid is None else None
    return process.host, process.pid, process.start_time, process.rank if process.pid is None else None, owner


def is_active(process: Process) -> bool:
    """Whether the process does the job's work. Launchers and shells are traced too, but their time is left out.

    So is that of a process in which a framework has only set its threads up, as PyTorch does wherever it is imported.
    """
    if process.rank is not None or process.in_flight or process.regions:
        return True
    if any(each.lib in with_role(Role.ASYNCHRONOUS) for each in process.libraries):
        return not all(map(_sets_threads_up, process.functions))
    return bool(process.functions)


def _sets_threads_up(row: FunctionRow) -> bool:
    return row.lib in with_role(Role.THREADS) and row.category == "other" and row.calls <= _SETTING_UP


def observed_ns(processes: Sequence[Process]) -> int:
    return sum(process.observed_ns for process in processes if is_active(process))


def age_ns(call: InFlight, process: Process) -> int:
    """The call's age. If that is unknown the call began before tracing did, so the observed time is a lower bound."""
    return process.observed_ns if call.age_ns is None else call.age_ns


def usage(processes: Sequence[Process]) -> dict[Key, Usage]:
    """Every function that was called or is being called, the busiest first."""
    found = {
        (row.lib, row.name): Usage(row, None if row.total_ns is None and not row.spin_ns else best_ns(row), 0)
        for row in totals(processes)
    }
    for process in processes:
        for call in process.in_flight:
            known = found.get((call.lib, call.name)) or Usage(
                FunctionRow(call.lib, call.name, call.category, exact=not call.sampled, sampled=call.sampled), None, 0
            )
            busy_ns = (known.busy_ns or 0) + unbooked_ns(call, process)
            found[call.lib, call.name] = Usage(known.row, busy_ns, known.in_flight + 1)
    return dict(sorted(found.items(), key=lambda item: -(item[1].busy_ns or 0)))


def unbooked_ns(call: InFlight, process: Process) -> int:
    """The part of a call in flight that is in no row yet.

    For a run of polls, the rows hold most of the time already.
    """
    booked_ns = sum(best_ns(row) for row in process.functions if row.category == "poll") if call.polling else 0
    return max(min(age_ns(call, process), process.observed_ns) - booked_ns, 0)
