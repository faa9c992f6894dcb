"""Who is late in a job whose ranks wait in their GPUs' syncs, where the host's calls can tell.

A sync also waits for the rank's own kernels. If one rank has more GPU work, all wait for it equally long. A rank whose
host is busy for longer waits less, but holds nobody up while its own GPU still has work. So it is late for certain only
if it hardly waits for its GPU at all, or if the driver shows that GPU to be idle meanwhile.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median_high

from ebpf_trace.analysis import words
from ebpf_trace.analysis.efficiency import Waiting
from ebpf_trace.analysis.gpu_waits import GPU_WAIT, gpu_layer
from ebpf_trace.analysis.late import late_ranks
from ebpf_trace.analysis.noise import LATE_SHARE
from ebpf_trace.analysis.slow_gpu import leaves_gpu_idle
from ebpf_trace.catalog.gpu import gpu_runtime
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.profile import sums
from ebpf_trace.profile.model import Efficiency, Finding, FunctionRow

_HARDLY = 0.15
"""A rank hardly waits if it does so for this part of a typical rank's time."""
_WORTH_SAYING = 0.2
_SHORTEST_NS = 1_000_000_000
_FEWEST_POLLS = 100


def late_with_gpus(waits: Sequence[Waiting], metrics: Efficiency) -> list[Finding]:
    """Takes the place of `late_ranks`. If nobody is late for certain, and ranks wait much, a finding says so."""
    found = [each for each in late_ranks(waits, metrics) if _is_certain(each, waits)]
    return found or _on_the_hosts(waits, metrics) or _cannot_tell(waits)


def without_settled_doubts(findings: Sequence[Finding]) -> list[Finding]:
    """One job's findings. They say that nobody can be named only once, and only if none of them names anybody."""
    doubts = [each for each in findings if each.kind == GPU_WAIT]
    is_settled = any(each.kind in ("straggler", "behind") for each in findings)
    return [each for each in findings if each.kind != GPU_WAIT or (each is doubts[-1] and not is_settled)]


def _is_certain(finding: Finding, waits: Sequence[Waiting]) -> bool:
    ranks = set(finding.ranks)
    late = [wait for wait in waits if wait.process.rank in ranks]
    others = [wait for wait in waits if wait.process.rank not in ranks]
    if finding.kind != "straggler" or not others:
        return False
    typical = sorted(others, key=lambda wait: wait.share)[len(others) // 2]
    return all(leaves_gpu_idle(wait, typical) for wait in late) or all(
        _least_share(wait, finding) + _other_share(wait) - _other_share(typical) <= _HARDLY * typical.share
        and _polls(wait) <= 2 * _polls(typical) + _FEWEST_POLLS
        for wait in late
    )


def _least_share(wait: Waiting, finding: Finding) -> float:
    """Its share of waiting while it was late."""
    history, since = wait.history, finding.evidence.get("since")
    if history and since is not None:
        until = finding.evidence.get("until", history.end_ms / 1000)
        first, end = (round((moment * 1000 - history.start_ms) / history.slice_ms) for moment in (since, until))
        inside = slice(max(first + 1, 0), max(end - 1, 0))
        if active := sum(history.active[inside]):
            return sum(history.communicating[inside]) / active
    return wait.share


def _runtime_rows(wait: Waiting) -> Sequence[FunctionRow]:
    return gpu_layer([row for row in wait.process.functions if row.lib in with_role(Role.GPU_RUNTIME)])


def _other_share(wait: Waiting) -> float:
    """A host can also wait for its GPU in a copy, in a free, in a launch into a full queue, or in a collective."""
    rows = [row for row in _runtime_rows(wait) if row.name not in wait.by_function]
    rows += (row for row in wait.process.functions if row.lib in with_role(Role.GPU_COLLECTIVES))
    return sum(sums.best_ns(row) + sums.unknown_ns(row) for row in rows) / (wait.process.observed_ns or 1)


def _polls(wait: Waiting) -> int:
    return sum(sums.best_calls(row) for row in _runtime_rows(wait) if row.name in gpu_runtime(row.lib).queries)


def _on_the_hosts(waits: Sequence[Waiting], metrics: Efficiency) -> list[Finding]:
    """Ranks that also meet on their hosts, as in MPI, wait there for one whose GPU is slow. Its syncs are work then."""
    if not any(wait.gpu_ns for wait in waits):
        return []
    hosts = [
        replace(
            wait,
            process=replace(wait.process, history=None, recent=None, stints=()),
            waiting_ns=wait.waiting_ns - wait.gpu_ns,
            by_function={name: ns for name, ns in wait.by_function.items() if name not in wait.gpu_functions},
            gpu_functions=frozenset(),
            history=None,
        )
        for wait in waits
    ]
    return late_ranks(hosts, metrics)


def _cannot_tell(waits: Sequence[Waiting]) -> list[Finding]:
    share = median_high(wait.gpu_ns / wait.window_ns for wait in waits)
    if share < _WORTH_SAYING or median_high(wait.gpu_ns for wait in waits) < _SHORTEST_NS:
        return []
    processes = [wait.process for wait in waits]
    times_ns = sums.by_key((name, wait.by_function[name]) for wait in waits for name in wait.gpu_functions)
    function = max(times_ns, key=times_ns.__getitem__)
    text = (
        f"the ranks wait for their GPUs for {words.percent(share)} of the time, in {function}"
        f"{words.site(processes, function)}. The host's calls cannot tell whether a rank is late, because that wait is "
        "for a rank's own kernels as well as for its collectives"
    )
    least = min(waits, key=lambda wait: wait.share)
    if (own := least.gpu_ns / least.window_ns) <= share - 2 * LATE_SHARE:
        who = words.who([least.process]).capitalize()
        text += f". {who} waits least ({words.percent(own)}), but its GPU may have work meanwhile"
    return [words.finding(GPU_WAIT, text, (), any(wait.sampled for wait in waits), waiting_share=share)]
