"""Finds GPUs that are idle because their host gives them too little to do."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from ebpf_trace.analysis import account, words
from ebpf_trace.analysis.culprit import named
from ebpf_trace.analysis.efficiency import waiting
from ebpf_trace.analysis.loader import loader_clause
from ebpf_trace.analysis.slow_gpu import gpus_of
from ebpf_trace.catalog.gpu import gpu_runtime
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.profile.jobs import Job
from ebpf_trace.profile.model import Finding, FunctionRow, Process
from ebpf_trace.profile.sums import best_calls, best_ns, unknown_ns

STARVED_SHARE = 0.8
"""Of the host's time, outside the GPU's library, where the GPU's use is not known."""
IDLE_SHARE = 0.5
"""Where it is known, the GPU must be idle, and the host outside the library, for this share each."""
STARVED_NS = 1_000_000_000
STARVED_LAUNCHES = 5
_POLLS_PER_LAUNCH = 10
_MAIN_PLACE = 0.4


class _Host(NamedTuple):
    process: Process
    launches: int
    window_ns: int
    """Without start-up and waits for other ranks, as the GPU may well work meanwhile."""
    outside_ns: int
    use: float | None
    """Of its busiest GPU."""
    sampled: bool


def starved(job: Job, users: Sequence[tuple[Process, Sequence[FunctionRow]]]) -> Iterator[Finding]:
    """Each process comes with its calls to one layer of a GPU platform."""
    hosts = [host for process, rows in users if (host := _starving(process, rows))]
    for is_measured in (True, False):
        if group := [host for host in hosts if (host.use is not None) == is_measured]:
            yield _finding(job, group)


def _starving(process: Process, rows: Sequence[FunctionRow]) -> _Host | None:
    launches = sum(best_calls(row) for row in rows if row.category == "launch")
    timed = all(row.total_ns is not None for row in rows if row.category in ("launch", "sync", "copy"))
    if launches < STARVED_LAUNCHES or not timed:
        return None
    wait = waiting(process)
    # A wait for other ranks that is also a wait for the GPU is among the rows.
    for_ranks = (wait.waiting_ns - wait.gpu_ns) / wait.window_ns if wait else 0
    window_ns = round((1 - for_ranks) * (wait.window_ns if wait else process.observed_ns))
    window_ns -= sum(best_ns(row) for row in rows if row.name in gpu_runtime(row.lib).start_up)
    inside_ns = sum(best_ns(row) for row in rows if row.name not in gpu_runtime(row.lib).start_up)
    inside_ns += sum(map(unknown_ns, rows)) + (round(wait.unknown_ns) if wait else 0)
    running = (call for call in process.in_flight if call.lib in with_role(Role.GPU_RUNTIME))
    outside_ns = window_ns - inside_ns - max((call.age_ns or 0 for call in running), default=0)
    measured = [gpu for gpu in gpus_of(process) if gpu.use is not None]
    if busiest := max(measured, key=lambda gpu: gpu.use or 0, default=None):
        idle = 1 - (busiest.use or 0) - for_ranks
        is_idle = idle >= max(IDLE_SHARE * (1 - for_ranks), STARVED_NS / busiest.observed_ns)
        is_starved = is_idle and outside_ns >= max(STARVED_NS, IDLE_SHARE * window_ns)
    else:
        # A host that keeps its GPU busy mostly waits for it: in a sync, a copy, a launch into a full queue, or polls.
        polls = sum(best_calls(row) for row in rows if row.name in gpu_runtime(row.lib).queries)
        is_starved = polls <= _POLLS_PER_LAUNCH * launches and outside_ns >= max(STARVED_NS, STARVED_SHARE * window_ns)
    use, sampled = busiest.use if busiest else None, any(row.sampled for row in rows)
    return _Host(process, launches, window_ns, outside_ns, use, sampled) if is_starved else None


def _finding(job: Job, hosts: Sequence[_Host]) -> Finding:
    processes, window_ns = [host.process for host in hosts], sum(host.window_ns for host in hosts)
    share = sum(host.outside_ns for host in hosts) / window_ns
    rate = sum(host.launches for host in hosts) * 1e9 / window_ns
    evidence = {"outside_share": share, "launches_per_s": rate}
    verdict = "looks starved:"
    if hosts[0].use is not None:
        evidence["gpu_use"] = use = fmean(host.use or 0 for host in hosts)
        verdict = f"is starved: it is busy {words.percent(use)} of the time, and"
    text = (
        f"the GPU of {words.who(processes)} {verdict} for {share:.0%} of the time the host neither submits "
        f"work nor waits for it ({rate:,.{1 if rate < 10 else 0}f} launches a second){_whereabouts(job, processes)}"
    )
    return words.finding("gpu_starved", text, processes, any(host.sampled for host in hosts), **evidence)


def _whereabouts(job: Job, processes: Sequence[Process]) -> str:
    """A sentence on the function that has much of the hosts' time outside waits, if one has."""
    functions = account.by_function(processes)
    if not functions or not (main := functions[0]).frame.own:
        return ""
    if main.time_ns < _MAIN_PLACE * sum(each.time_ns for each in functions):
        return ""
    state = max(main.times_ns, key=main.times_ns.__getitem__)
    workers = [helper for process in processes for helper in job.helpers_of(process)]
    in_loader = loader_clause(processes, main.frame, workers) if state == "sleep" else None
    verb = {"sleep": "sleeps", "io": "waits for I/O", "user": "computes"}.get(state, "is")
    return f". For much of that time, the host {in_loader or f'{verb} in {named(main.frame)}'}"
