"""A process's wall time, divided among the categories of its calls."""

from ebpf_trace.analysis.efficiency import START_AND_END
from ebpf_trace.analysis.stuck import waits_of
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.profile.model import FunctionRow, InFlight, Process
from ebpf_trace.profile.sums import best_ns

Category = tuple[str, str]
"""A library and one of its categories."""

COMPUTE: Category = ("", "compute")
START: Category = ("", "start and end")

_USER_CODE = frozenset({"parallel", "task"})
"""In a threading runtime, the self time of these categories is the program's own work."""


def _category(call: FunctionRow | InFlight) -> Category:
    return START if call.name in START_AND_END else (call.lib, call.category)


def own_ns(row: FunctionRow) -> float:
    """Like `best_ns`, but without the time of the traced calls inside the function."""
    if row.self_ns is None or not row.total_ns:
        return best_ns(row)
    return best_ns(row) * (row.self_ns + row.spin_ns) / (row.total_ns + row.spin_ns)


def breakdown(process: Process) -> dict[Category, float]:
    """Divides the observed time among categories, with calls in flight. Time in no call goes to `COMPUTE`."""
    team = max((len(region.thread_ns) for region in process.parallel_regions), default=1) or 1
    times_ns: dict[Category, float] = {}
    for row in process.functions:
        category = _category(row)
        times_ns[category] = times_ns.get(category, 0) + own_ns(row)
    for call in waits_of(process):
        category = _category(call)
        known_ns, age_ns = times_ns.get(category, 0), call.age_ns or 0
        times_ns[category] = max(known_ns, age_ns) if call.polling else known_ns + age_ns
    threading = with_role(Role.THREADS)
    times_ns = {
        category: time_ns / team if category[0] in threading else time_ns
        for category, time_ns in times_ns.items()
        if time_ns and not (category[0] in threading and category[1] in _USER_CODE)
    }
    in_calls_ns = sum(times_ns.values())
    if in_calls_ns > process.observed_ns > 0:
        # Several threads were in calls at once, so scale the times down to fit.
        return {category: time_ns * process.observed_ns / in_calls_ns for category, time_ns in times_ns.items()}
    return times_ns | {COMPUTE: max(process.observed_ns - in_calls_ns, 0)}


def is_communication(category: Category) -> bool:
    return category[0] in with_role(Role.RANKS, Role.GPU_COLLECTIVES)
