"""Finds ranks that are each late in their own part of every step. No slice or stint of theirs is unusual then."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import median_high, median_low
from typing import NamedTuple

from ebpf_trace.analysis import imbalance
from ebpf_trace.analysis.efficiency import Waiting
from ebpf_trace.analysis.imbalance import A_TURN, EACH_STEP_SHARE, FEWEST_STEPS, IN_TURN, MOST_LISTED
from ebpf_trace.analysis.noise import LATE_NS, is_noise
from ebpf_trace.analysis.transfer import long_meetings, meetings
from ebpf_trace.analysis.turn_cause import cause_of_whole_run
from ebpf_trace.analysis.when import When
from ebpf_trace.profile.model import Efficiency, Finding

_ONE_IS_LAST = 0.85
"""Of the collectives in which some rank waits long, this share must have a rank that does not."""
_MOST_TOGETHER = 1.15
_OFTEN = 0.15


class _Phases(NamedTuple):
    late_ns: Mapping[int, float]
    """By a rank's index, how long it kept the others waiting."""
    total_ns: float
    text: str


def in_phases(waits: Sequence[Waiting], metrics: Efficiency) -> Finding | None:
    """`waits` are ranks with the same task. Sites and counts sum the whole run, so the window must show a wait too."""
    run_ns = median_low(wait.process.active_ns or wait.window_ns for wait in waits)
    least_share = min((wait.for_others_ns or 0) / wait.window_ns for wait in waits)
    if least_share < IN_TURN * EACH_STEP_SHARE or any(wait.sampled for wait in waits) or imbalance.is_crowded(waits):
        return None
    for phases in filter(None, (_by_site(waits), _by_count(waits))):
        most_ns, cost = max(phases.late_ns.values(), default=0), min(phases.total_ns / run_ns, 1)
        late = {at: time_ns for at, time_ns in phases.late_ns.items() if time_ns >= A_TURN * most_ns}
        if cost < EACH_STEP_SHARE or phases.total_ns < LATE_NS or len(late) < 2:
            continue
        if min(1 - most_ns / phases.total_ns, least_share / cost) < IN_TURN:
            continue
        ranks = [waits[at] for at in sorted(late)]
        cause = cause_of_whole_run(ranks, waits, min(late.values()) / run_ns)
        if not is_noise(cost if cause and cause.name != "compute" else cost / 2, waits, cause, When()):
            return imbalance.finding([wait.process for wait in ranks], waits, metrics, cost, cause, phases.text)
    return None


def _by_site(waits: Sequence[Waiting]) -> _Phases | None:
    """At a collective that every rank calls from the same place, the late ranks are those that wait least."""
    sites: dict[str, Counter[int]] = defaultdict(Counter)
    for at, wait in enumerate(waits):
        names = {row.name for row in meetings(wait.process) if not row.sampled}
        for each in wait.process.call_sites:
            if each.name in names and each.calls >= FEWEST_STEPS:
                sites[each.name if each.site.binding else f"{each.name} ({each.site})"][at] += each.total_ns
    late_ns: dict[int, float] = defaultdict(float)
    latest = []
    for site, times_ns in sites.items():
        if len(times_ns) == len(waits):
            typical_ns, last = median_high(times_ns.values()), min(times_ns, key=times_ns.__getitem__)
            latest.append((most_ns := typical_ns - times_ns[last], waits[last].process.rank, site))
            for at, time_ns in times_ns.items():
                late_ns[at] += (typical_ns - time_ns) * (2 * (typical_ns - time_ns) >= most_ns)
    latest = sorted(latest, key=lambda each: -each[0])
    parts = [
        f"rank {rank}{' is last' * (not at)} at {site}"
        for at, (time_ns, rank, site) in enumerate(latest[:MOST_LISTED])
        if time_ns >= A_TURN * latest[0][0]
    ]
    if len(parts) < 2:
        return None
    return _Phases(late_ns, sum(each[0] for each in latest), f"R{', '.join(parts[:-1])[1:]}, and {parts[-1]}.")


def _by_count(waits: Sequence[Waiting]) -> _Phases | None:
    """A rank that is never late waits at every long collective, and each of the others at all but its own.

    Without such a rank, turns cannot be told from a network that is sometimes slow for all.
    """
    if not (long := long_meetings([wait.process for wait in waits])) or (most := max(long.counts)) < FEWEST_STEPS:
        return None
    # Among many ranks, small differences in the counts would add up by chance. A late rank also waits that much less.
    patient = waits[long.counts.index(most)]
    times = {
        at: most - count
        for at, count in enumerate(long.counts)
        if most - count >= _OFTEN * most and 2 * (patient.run_ns - waits[at].run_ns) >= (most - count) * long.typical_ns
    }
    if not _ONE_IS_LAST * most <= sum(times.values()) <= _MOST_TOGETHER * most:
        return None
    late_ns = {at: count * long.typical_ns for at, count in times.items()}
    return _Phases(late_ns, most * long.typical_ns, "The late one changes from one collective to the next.")
