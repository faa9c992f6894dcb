"""A process's wall time, divided among the categories of its calls."""

from ebpf_trace.analysis.account import split
from ebpf_trace.analysis.efficiency import START_AND_END
from ebpf_trace.analysis.stuck import waits_of
from ebpf_trace.catalog.roles import PARALLEL, Role, with_role
from ebpf_trace.profile.model import FunctionRow, InFlight, Process
from ebpf_trace.profile.stacks import STATES
from ebpf_trace.profile.sums import best_ns

Category = tuple[str, str]
"""A library and one of its categories."""

COMPUTE: Category = ("", "compute")
START: Category = ("", "start and end")
BY_STATE: dict[Category, str] = {("", state): state for state in STATES}
"""The parts of `COMPUTE` in a process that was sampled. Its `waiting` is that in calls which no probe counted."""

_NOISE = 0.05
"""Probes and samples may disagree by this share of the time."""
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


def breakdown_by_state(process: Process) -> dict[Category, float]:
    """Like `breakdown`, but with `COMPUTE` divided among the states that samples found outside waits.

    It stays whole if other traced calls, such as libc's, take much time: the samples do not tell their time from it.
    """
    times_ns, sampled = breakdown(process), split(process)
    noise_ns = _NOISE * process.observed_ns
    others_ns = sum(time_ns for (lib, _), time_ns in times_ns.items() if lib and lib not in with_role(*PARALLEL))
    if sampled is None or not times_ns.get(COMPUTE) or others_ns > noise_ns:
        return times_ns
    parts_ns = {state: sampled.share(state) * process.observed_ns for state in STATES if state != "waiting"}
    if (uncounted_ns := times_ns[COMPUTE] - sum(parts_ns.values())) > noise_ns:
        parts_ns["waiting"] = uncounted_ns
    if not (whole_ns := sum(parts_ns.values())):
        return times_ns
    scale = times_ns.pop(COMPUTE) / whole_ns
    return times_ns | {("", state): time_ns * scale for state, time_ns in parts_ns.items() if time_ns}


def is_communication(category: Category) -> bool:
    return category[0] in with_role(Role.RANKS, Role.GPU_COLLECTIVES)
