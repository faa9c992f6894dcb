"""Finds stragglers: the ranks that the others wait for."""

from collections.abc import Sequence
from dataclasses import replace
from math import sqrt
from statistics import fmean, median_high, median_low

from ebpf_trace.analysis import words
from ebpf_trace.analysis.cause import cause_of
from ebpf_trace.analysis.efficiency import Waiting
from ebpf_trace.profile import sums
from ebpf_trace.profile.model import Efficiency, Finding

LATE_SHARE = 0.2
"""A rank must be late by this share of the typical rank's window, and by at least `LATE_NS`."""
LATE_NS = 200_000_000
LATE_ONCE_NS = 1_000_000_000
"""The limit if one single wait explains it all. The first collective often waits for one rank to read the input."""
_WORTH_SAYING = 0.05


def straggler(waits: Sequence[Waiting], metrics: Efficiency) -> Finding | None:
    typical_waiting_ns = median_high(wait.waiting_ns for wait in waits)
    typical_useful_ns = median_low(wait.useful_ns for wait in waits)
    typical_share = median_high(wait.share for wait in waits)
    window_ns = median_low(wait.window_ns for wait in waits)

    def lateness_ns(wait: Waiting) -> float:
        # A late rank both works more and waits less. A rank that was only traced for a different time does not.
        return min(
            typical_waiting_ns - wait.waiting_ns,
            wait.useful_ns - typical_useful_ns,
            (typical_share - wait.share) * window_ns,
        ) - _unseen_wait_ns(wait)

    limit_ns = max(LATE_NS, LATE_SHARE * window_ns) + max(wait.doubt_ns for wait in waits)
    late = [wait for wait in waits if lateness_ns(wait) >= limit_ns]
    if not late:
        return None
    others = [wait for wait in waits if lateness_ns(wait) < limit_ns]
    function = _waited_in(others, late)
    late_ns = max(map(lateness_ns, late))
    if late_ns < LATE_ONCE_NS and late_ns - median_low(_longest_ns(wait, function) for wait in others) < limit_ns / 2:
        return None

    share = fmean(min(wait.by_function.get(function, 0) / wait.window_ns, 1) for wait in others)
    late_processes = [wait.process for wait in late]
    arrives = f"{words.who(late_processes)}{_host(late, others)} {'arrives' if len(late) == 1 else 'arrive'} last"
    waiting = (
        (f"the other {len(others):,} ranks wait" if len(others) > 1 else "the other rank waits")
        + " at least" * any(wait.is_bound for wait in others)
        + f" {share:.0%} of {'their' if len(others) > 1 else 'its'} time in {function}"
        + words.site([wait.process for wait in others], function)
    )
    if metrics.world_size and metrics.ranks < metrics.world_size:
        waiting += f", judging by {metrics.ranks:,} of {metrics.world_size:,} ranks"
    typical_first = sorted(others, key=lambda wait: (abs(wait.share - typical_share), wait.process.rank))
    lateness = min(lateness_ns(wait) / wait.process.observed_ns for wait in late)
    cause = cause_of(late_processes, [wait.process for wait in typical_first], lateness)
    # Without the late ranks, the job would wait for the slowest of the others.
    cost = min(late_ns / window_ns, min(wait.share for wait in others) - min(wait.share for wait in late))
    text, evidence = f"{arrives}: {waiting}", {}
    if cause:
        costs = f", and cost{'s' * (len(late) == 1)} the job {cost:.0%}" * (cost >= _WORTH_SAYING)
        text = f"{arrives}{costs}: {cause.text}. {waiting[0].upper()}{waiting[1:]}"
        evidence = {"extra_share": cause.extra_share, "typical_rank": cause.typical_rank or 0}
    found = words.finding(
        "straggler",
        text,
        late_processes,
        metrics.sampled,
        cost=max(cost, 0),
        **evidence,
        late_ns=round(late_ns),
        others_waiting_share=fmean(wait.share for wait in others),
        own_waiting_share=fmean(wait.share for wait in late),
        load_balance=metrics.load_balance,
        communication_efficiency=metrics.communication_efficiency,
        parallel_efficiency=metrics.parallel_efficiency,
    )
    return replace(found, text=f"{found.text} {cause.cure}".rstrip(), cause=cause.name) if cause else found


def _waited_in(others: Sequence[Waiting], late: Sequence[Waiting]) -> str:
    """The function in which the other ranks' mean time exceeds the late ranks' by the most."""
    theirs = sums.counts(wait.by_function for wait in others)
    own = sums.counts(wait.by_function for wait in late)
    return max(theirs, key=lambda name: theirs[name] / len(others) - own.get(name, 0) / len(late))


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
