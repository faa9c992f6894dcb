"""What a rank spends its time on outside waits, as shares of a window. These come from samples."""

from collections.abc import Collection, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from ebpf_trace.analysis import account, course
from ebpf_trace.analysis.course import Span
from ebpf_trace.analysis.efficiency import Waiting
from ebpf_trace.profile import sums
from ebpf_trace.profile.history import History
from ebpf_trace.profile.stacks import STATES

FEWEST_SAMPLES = 30
MOST_COMPARED = 16
WHOLE_RUN = 0.9
"""Above this `part_of_run`, what is known only for the whole run holds for that part too."""
_MOST_SCALED_UP = 1.15
"""Beyond this, what the samples lack of the time outside MPI is a wait for a GPU or in OpenMP, and no chance."""


class Shares(NamedTuple):
    lead: Mapping[str, float]
    rest: Mapping[str, float]
    """The sum over its other threads, in the whole run. A service thread's sleep is left out."""
    faults_per_s: float
    samples: float
    part_of_run: float
    is_scaled: bool
    """The lead thread's shares were scaled to the time outside MPI that the probes measured."""

    def variance(self, states: Collection[str]) -> float:
        """Of the share of these states. It is at most a coin toss's, and less if the sum of all states is known."""
        if not self.is_scaled:
            return 0.25 / self.samples
        whole, inside = sum(self.lead.values()), sum(self.lead[state] for state in states)
        return (inside * (whole - inside) / (whole or 1) + 1 / self.samples) / self.samples


def shares_of(wait: Waiting, spans: Sequence[Span] | None) -> Shares | None:
    """Over the rank's window, or over these spans. None if there are too few samples."""
    process = wait.process
    if not (split := account.split(process)):
        return None
    history = wait.history
    if spans and process.recent and min(spans).start_ms >= process.recent.start_ms:
        history = process.recent
    elif spans:
        history = process.history
    lead, part = {state: split.share(state) for state in STATES[1:]}, 1.0
    if is_scaled := bool(history and history.states):
        assert history
        slices = course.within(history, spans) if spans else range(len(history.active))
        active = sum(history.active[at] for at in slices)
        lead = _in_slices(history, slices, naps=any(row.spin_ns for row in process.functions))
        part = min(active * history.slice_ms * 1e4 / (process.active_ns or split.window_ns), 1)
    elif spans:
        return None
    if split.samples * part < FEWEST_SAMPLES:
        return None
    rest = account.other_threads(process)
    # These two are known only for the whole run.
    is_whole = part > 0.5
    return Shares(
        lead,
        {state: rest.times_ns[state] / split.window_ns * is_whole for state in STATES[1:]},
        (split.page_faults + rest.page_faults) * 1e9 / split.window_ns * is_whole,
        split.samples * part,
        part,
        is_scaled,
    )


def _in_slices(history: History, slices: Sequence[int], naps: bool) -> dict[str, float]:
    def useful(chosen: Sequence[int]) -> int:
        return sum(max(history.active[at] - history.communicating[at], 0) for at in chosen)

    seen = [at for at in slices if any(series[at] for series in history.states.values())]
    totals = {
        state: sum(history.states[state][at] for at in seen) if state in history.states else 0 for state in STATES[1:]
    }
    if naps:
        totals["sleep"] -= max(min(sum(totals.values()) - useful(seen), totals["sleep"]), 0)
    scale = min(useful(seen) / (sum(totals.values()) or 1), _MOST_SCALED_UP) / (useful(seen) or 1)
    scale *= useful(slices) / (sum(history.active[at] for at in slices) or 1)
    return {state: total * scale for state, total in totals.items()}


def of_stints(waits: Sequence[Waiting]) -> tuple[Shares, Shares, float] | None:
    """The ranks' long stints, what those would have held at their usual length, and the share that is in excess."""
    rows = {row.long: row for row in sums.combine(row for wait in waits for row in wait.process.stints)}
    splits = [split for wait in waits if (split := account.split(wait.process))]
    if len(rows) < 2 or not splits or not rows[True].total_ns:
        return None
    per_ns = sum(split.samples for split in splits) / sum(split.window_ns for split in splits)
    excess = min(rows[True].excess_ns / rows[True].total_ns, 1)
    found = []
    for row, length in ((rows[True], 1), (rows[False], 1 - excess)):
        sampled_ns = sum(row.sampled_ns.values())
        if sampled_ns * per_ns < FEWEST_SAMPLES / 2:
            return None
        lead = {state: row.sampled_ns.get(state, 0) / sampled_ns * length for state in STATES[1:]}
        found.append(Shares(lead, dict.fromkeys(lead, 0), 0, sampled_ns * per_ns / max(length, 0.01), 1, True))
    return found[0], found[1], excess


def middle(several: Sequence[Shares]) -> Shares:
    leads, rests, faults, samples, parts, scaled = zip(*several, strict=True)
    lead, rest = ({state: median(each[state] for each in part) for state in STATES[1:]} for part in (leads, rests))
    return Shares(lead, rest, median(faults), median(samples), median(parts), all(scaled))
