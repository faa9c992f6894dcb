"""Who holds a job up, if anyone does."""

from collections.abc import Sequence

from ebpf_trace.analysis import equals, imbalance
from ebpf_trace.analysis.cause import DELAYS
from ebpf_trace.analysis.efficiency import Waiting, lately
from ebpf_trace.analysis.phases import in_phases
from ebpf_trace.analysis.straggler import straggler
from ebpf_trace.profile.model import Efficiency, Finding

_MOST_FINDINGS = 3
_SHORT_TURN_S = 0.45
_A_CHANGE = 0.15
"""What the last seconds must cost, to be reported for a run that is in balance as a whole."""


def late_ranks(waits: Sequence[Waiting], metrics: Efficiency) -> list[Finding]:
    """The `straggler` and `imbalance` findings of one job, the dearest first."""
    found = _of_window(waits, metrics)
    if not found and not waits[0].is_recent and len(now := lately(waits)) > 1 and now[0].is_recent:
        found = [each for each in _of_window(now, metrics) if "since" in each.evidence]
        found = [each for each in found if _cost(each) >= _A_CHANGE]
    return sorted(found, key=_cost, reverse=True)[:_MOST_FINDINGS]


def _of_window(waits: Sequence[Waiting], metrics: Efficiency) -> list[Finding]:
    waits = equals.working(waits)
    if len(waits) < 2:
        return []
    groups = equals.groups(waits)
    # The other models wait for the busiest at every step, and that is not taking turns.
    busiest = min(groups, key=lambda group: min(wait.share for wait in group))
    found = [each for group in groups if len(group) > 1 and (each := _in_group(group, metrics, group is busiest))]
    # One model of a coupled job may have more to do than another. It should not be kept from its CPUs.
    if not found and len(groups) > 1 and (across := straggler(waits, metrics)) and across.cause in DELAYS:
        return [across]
    return found


def _in_group(waits: Sequence[Waiting], metrics: Efficiency, is_busiest: bool) -> Finding | None:
    """Ranks that are late in turn look like stragglers over the whole run, if they are few."""
    steady, turns = straggler(waits, metrics), imbalance.in_stretches(waits, metrics)
    each_step = imbalance.step_by_step(waits, metrics) if is_busiest else None
    # Slices show only a part of the turns that are about as short as they are.
    if each_step and (not turns or turns.evidence["turn_s"] < _SHORT_TURN_S or _cost(each_step) > 2 * _cost(turns)):
        turns = each_step
    if is_busiest and (phases := in_phases(waits, metrics)) and (not turns or _cost(phases) > 2 * _cost(turns)):
        turns = phases
    if steady and turns and _cost(steady) >= _cost(turns) * (0.5 if len(steady.ranks) == 1 else 0.8):
        return steady
    return turns or steady


def _cost(finding: Finding) -> float:
    return finding.evidence["cost"]
