"""Finds stragglers: the ranks that the others wait for, while they wait for nobody."""

from collections.abc import Sequence
from dataclasses import replace
from math import sqrt
from statistics import fmean, median_high, median_low

from ebpf_trace.analysis import equals, waited, words
from ebpf_trace.analysis.cause import cause_of
from ebpf_trace.analysis.efficiency import Waiting
from ebpf_trace.analysis.loader import AS_BUSY
from ebpf_trace.analysis.noise import LATE_NS, LATE_SHARE, is_noise
from ebpf_trace.analysis.slow_gpu import gpu_cause
from ebpf_trace.analysis.when import When, when
from ebpf_trace.profile import sums
from ebpf_trace.profile.history import ENDS
from ebpf_trace.profile.model import Efficiency, Finding

LATE_ONCE_NS = 500_000_000
"""The limit if one single wait explains it all."""
AT_THE_START = (1_000_000_000, 0.2)
"""The two limits if that wait may be the job's first, which is often for one rank to read the input."""
_AMONG_THE_LATEST = 0.5
"""A rank that is less late than this share of the latest waits for that one itself."""
_WORTH_SAYING = 0.05


def straggler(waits: Sequence[Waiting], metrics: Efficiency) -> Finding | None:
    """`waits` are ranks with the same task."""
    limit_ns = max(LATE_NS, LATE_SHARE * median_low(wait.window_ns for wait in waits))
    waits = equals.involved(waits, limit_ns)
    if len(waits) < 2:
        return None
    window_ns = median_low(wait.window_ns for wait in waits)
    lateness_ns = _lateness_ns(waits)
    late_ns = max(lateness_ns)
    limit_ns = max(limit_ns, limit_ns / 2 + sqrt(2) * max(wait.doubt_ns for wait in waits))
    least_ns = max(limit_ns, _AMONG_THE_LATEST * late_ns)
    late = [wait for wait, time_ns in zip(waits, lateness_ns, strict=True) if time_ns >= least_ns]
    others = [wait for wait, time_ns in zip(waits, lateness_ns, strict=True) if time_ns < least_ns]
    if not late:
        return None
    function = waited.function(others, late)
    timing = when(late, others, function)
    if _is_a_slip(late_ns, limit_ns, window_ns, late, others, function, timing):
        return None

    late_processes, many = [wait.process for wait in late], len(late) > 1
    arrives = f"{words.who(late_processes)}{_host(late, others)} arrive{'s' * (not many)} last{timing.phrase}"
    waiting = waited.sentence(others, function, metrics, "the other")
    lateness = min(time_ns for time_ns in lateness_ns if time_ns >= least_ns) / window_ns
    typical_share = median_high(wait.share for wait in waits)
    others.sort(key=lambda wait: (abs(wait.share - typical_share), wait.process.rank))
    cause = gpu_cause(late, others, lateness, cause_of(late, others, lateness, timing.span))
    if is_noise(late_ns / window_ns, others, cause, timing):
        return None
    # Without the late ranks, the job would wait for the slowest of the others.
    cost = min(late_ns / window_ns, min(wait.share for wait in others) - min(wait.share for wait in late))
    traced = words.seconds(median_low(wait.process.active_ns or 0 for wait in waits))
    throughout = f" It has been so for all {traced} traced." * timing.throughout
    text, evidence = f"{arrives}: {waiting}", timing.evidence
    if cause:
        cost = min(cost, cause.most_cost)
        is_costly = cost >= _WORTH_SAYING and cause.most_cost > AS_BUSY
        costs = f", and cost{'s' * (not many)} the job {cost:.0%}" * is_costly
        text = f"{arrives}{costs}: {cause.text}.{throughout} {waiting[0].upper()}{waiting[1:]}"
        evidence |= {"extra_share": cause.extra_share, "typical_rank": cause.typical_rank or 0}
    found = words.finding(
        "straggler",
        text,
        late_processes,
        any(wait.sampled for wait in waits),
        cost=max(cost, 0),
        **evidence,
        late_ns=round(late_ns),
        others_waiting_share=fmean(wait.share for wait in others),
        own_waiting_share=fmean(wait.share for wait in late),
        load_balance=metrics.load_balance,
        communication_efficiency=metrics.communication_efficiency,
        parallel_efficiency=metrics.parallel_efficiency,
    )
    if cause:
        return replace(found, text=f"{found.text} {cause.cure}".rstrip(), cause=cause.name)
    return replace(found, text=found.text + throughout)


def _lateness_ns(waits: Sequence[Waiting]) -> list[float]:
    """A late rank works more, waits less, and is waited for. One that was only traced for another time is not."""
    typical_waiting_ns = median_high(wait.waiting_ns for wait in waits)
    typical_useful_ns = median_low(wait.useful_ns for wait in waits)
    typical_share = median_high(wait.share for wait in waits)
    window_ns = median_low(wait.window_ns for wait in waits)
    behind_ns = [
        min(
            typical_waiting_ns - wait.waiting_ns,
            wait.useful_ns - typical_useful_ns,
            (typical_share - wait.share) * window_ns,
        )
        for wait in waits
    ]
    least_ns = _AMONG_THE_LATEST * max(behind_ns)
    behind = {wait.process.rank for wait, time_ns in zip(waits, behind_ns, strict=True) if time_ns >= least_ns}
    return [
        min(time_ns, 2 * awaited_ns) - _unseen_wait_ns(wait)
        for wait, time_ns, awaited_ns in zip(waits, behind_ns, equals.waited_for_ns(waits, behind), strict=True)
    ]


def _is_a_slip(
    late_ns: float,
    limit_ns: float,
    window_ns: int,
    late: Sequence[Waiting],
    others: Sequence[Waiting],
    function: str,
    timing: When,
) -> bool:
    """Whether one wait explains the lateness, and is too short to speak of."""
    # A stall in which the late ranks waited too explains none of their lateness.
    theirs_ns, own_ns = (median_low(_longest_ns(wait, function) for wait in part) for part in (others, late))
    is_once = late_ns - (theirs_ns - own_ns) < limit_ns / 2
    if not is_once or others[0].is_recent or function in ENDS or (timing.span and timing.to_end):
        return False
    if timing.span and not timing.from_start:
        return late_ns < LATE_ONCE_NS
    return late_ns < max(AT_THE_START[0], AT_THE_START[1] * window_ns)


def _longest_ns(wait: Waiting, function: str) -> int:
    finished = [row.max_ns or 0 for row in wait.process.functions if row.name == function]
    running = [call.age_ns or 0 for call in wait.process.in_flight if call.name == function]
    return max(finished + running, default=0)


def _unseen_wait_ns(wait: Waiting) -> float:
    """The waiting that may be hidden in a rank's functions that have no estimate.

    A poll cannot hide a long wait from the sampling windows, so only chance is to be allowed for, and the other ranks'
    lower bounds do that already. A poll therefore counts with the geometric middle of its range, not the top.
    """
    polls = [row for row in wait.process.functions if row.category == "poll" and sums.unknown_ns(row)]
    excess_ns = sum((row.most_ns or 0) - sqrt(sums.least_ns(row) * (row.most_ns or 0)) for row in polls)
    return max(wait.unknown_ns - excess_ns, 0)


def _host(late: Sequence[Waiting], others: Sequence[Waiting]) -> str:
    """Returns " on HOST" if the job has several hosts and all late ranks are on one of them."""
    hosts = {wait.process.host for wait in late}
    if len(hosts) == 1 and None not in hosts and any(wait.process.host not in hosts for wait in others):
        return f" on {hosts.pop()}"
    return ""
