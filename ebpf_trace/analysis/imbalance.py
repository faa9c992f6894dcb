"""Finds ranks that take turns at being late: in stretches that their histories show, or from one step to the next."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import dropwhile, groupby
from math import sqrt
from statistics import fmean, median_low

from ebpf_trace.analysis import account, transfer, waited, words
from ebpf_trace.analysis.cause import Cause, cause_of_turns
from ebpf_trace.analysis.course import Course, Span, course
from ebpf_trace.analysis.efficiency import Waiting
from ebpf_trace.analysis.straggler import LATE_NS, LATE_SHARE
from ebpf_trace.analysis.when import best_stretch
from ebpf_trace.profile.model import Efficiency, Finding, Process

_IN_TURN = 0.3
"""Ranks take turns if no one rank is late for all but this share of the lateness."""
_A_TURN = 0.2
"""A rank is named if it was late for this share of what the latest was."""
_IDLE = 0.05
_MOST_LISTED = 4
_SHARP = 2
"""Turns of fewer slices than this are seen only in part."""
EACH_STEP_SHARE = 0.1
"""For turns too short for the history, every rank must wait this share of its time in long waits at collectives."""
_LONG_NS = 1_000_000
_TIMES_THE_TRANSFER = 4
_FEWEST_STEPS = 8
_CROWDED = 0.5

Lateness = Mapping[int, Mapping[int, float]]
"""By a rank's index and then by slice, how much more of the slice it worked than the typical rank."""


def in_stretches(waits: Sequence[Waiting], metrics: Efficiency) -> Finding | None:
    """`waits` are ranks with the same task."""
    # Each node reads its ranks at its own moments, which blurs a slice's edges differently.
    grid = course([wait.history for wait in waits], 1 + (len({wait.process.host for wait in waits}) > 1))
    if not grid or _is_crowded(waits):
        return None
    window_ns, slice_ns = median_low(wait.window_ns for wait in waits), grid.slice_ms * 1e6
    doubt = max(wait.doubt_ns / sqrt(wait.window_ns * slice_ns) for wait in waits)
    lateness = _lateness(grid, LATE_SHARE + doubt)
    latest: dict[int, float] = defaultdict(float)
    for by_slice in lateness.values():
        for index, share in by_slice.items():
            latest[index] = max(latest[index], share)
    totals = {index: sum(by_slice.values()) for index, by_slice in lateness.items()}
    total, most = sum(latest.values()), max(totals.values(), default=0)
    if total * slice_ns < max(LATE_SHARE * window_ns, 2 * LATE_NS) or total - most < _IN_TURN * total:
        return None
    lateness = {index: lateness[index] for index in sorted(totals) if totals[index] >= _A_TURN * most}
    if len(lateness) < 2:
        return None
    turns = [(waits[index], _spans(grid, by_slice)) for index, by_slice in lateness.items()]
    extra = fmean(totals[index] for index in lateness) * slice_ns / window_ns
    cause = cause_of_turns([wait for wait, _ in turns], waits, extra, [spans for _, spans in turns])
    late = [wait.process for wait, _ in turns]
    is_blurred = sum(map(len, lateness.values())) < _SHARP * sum(len(spans) for _, spans in turns)
    cost = min(total * slice_ns / window_ns, 1)
    return _finding(late, waits, metrics, cost, cause, _turns(grid, waits, lateness, is_blurred), is_blurred)


def _lateness(grid: Course, least: float) -> Lateness:
    columns = []
    for index, column in enumerate(zip(*grid.useful, strict=True)):
        if 2 * len(known := [share for share in column if share is not None]) > len(column):
            columns.append((index, median_low(known), max(known), column))
    # While a pipeline fills or drains, or one rank reads or writes for all, the typical rank has nothing to do.
    for _ in range(2):
        columns = list(dropwhile(lambda each: each[1] < _IDLE, columns[::-1]))
    found: dict[int, dict[int, float]] = defaultdict(dict)
    for index, typical, most, column in columns:
        limit = typical + max(least, (most - typical) / 2)
        for rank, share in enumerate(column) if most >= limit else ():
            if share is not None and share >= limit:
                found[rank][index] = share - typical
    return found


def _spans(grid: Course, by_slice: Mapping[int, float]) -> list[Span]:
    runs = ([index for _, index in run] for _, run in groupby(enumerate(by_slice), lambda pair: pair[1] - pair[0]))
    return [grid.span(run[0], run[-1]) for run in runs]


def _turns(grid: Course, waits: Sequence[Waiting], lateness: Lateness, is_blurred: bool) -> str:
    """Each rank's stretch, if each has one."""
    if is_blurred:
        return f"A turn lasts under {words.seconds(_SHARP * grid.slice_ms * 1e6)}."
    longest = sorted(lateness, key=lambda index: -sum(lateness[index].values()))[:_MOST_LISTED]
    stretches = []
    for index in longest:
        series = [lateness[index].get(at, 0) for at in range(len(grid.useful[index]))]
        first, last, _ = best_stretch(series)
        inside = series[first : last + 1]
        if sum(inside) < 0.75 * sum(series) or sum(map(bool, inside)) < 0.75 * len(inside):
            spans = [span for each in longest for span in _spans(grid, lateness[each])]
            return f"A turn lasts about {words.seconds(fmean(span.length_ns for span in spans))}."
        stretches.append((grid.span(first, last), waits[index].process.rank))
    parts = [
        f"rank {rank}{' is late' * (not at)} from {grid.clock(span.start_ms)} for {words.seconds(span.length_ns)}"
        for at, (span, rank) in enumerate(sorted(stretches, key=lambda each: each[0]))
    ]
    parts += [f"{len(lateness) - len(longest):,} more at other times"] * (len(lateness) > len(longest))
    return f"R{', '.join(parts[:-1])[1:]}, and {parts[-1]}."


def step_by_step(waits: Sequence[Waiting], metrics: Efficiency) -> Finding | None:
    """Even the rank that works most waits long at collectives, so another must have come later each time."""
    if any(wait.last_arrivals is None for wait in waits) or _is_crowded(waits):
        return None
    busiest = min(waits, key=lambda wait: wait.share)
    rows = transfer.meetings(busiest.process)
    (times,), typical_ns = transfer.long_waits([tuple(sorted(pair for row in rows for pair in row.latency))])
    transfer_ns = sum(busiest.transfer_by_function.get(row.name, 0) for row in rows)
    waited_ns = sum(row.total_ns or 0 for row in rows) - transfer_ns
    # The counts are of the whole run, and the wait must be there in the window too.
    share = min(waited_ns / (busiest.process.active_ns or busiest.window_ns), busiest.share)
    is_long = typical_ns >= _LONG_NS and waited_ns >= _TIMES_THE_TRANSFER * transfer_ns
    if times < _FEWEST_STEPS or not is_long or share * busiest.window_ns < 2 * LATE_NS:
        return None
    most = max(wait.last_arrivals or 0 for wait in waits)
    late = [wait for wait in waits if (wait.last_arrivals or 0) >= _A_TURN * most]
    # A rank does not wait when it is the late one itself.
    cost = min(share * len(late) / max(len(late) - 1, 1), median_low(wait.share for wait in waits) * 2, 1)
    if len(late) < 2 or share < EACH_STEP_SHARE * (len(late) - 1) / len(late):
        return None
    cause = cause_of_turns(late, waits, cost / len(late))
    turns = (
        f"The last one changes from call to call, and keeps the others waiting for about {words.seconds(typical_ns)}."
    )
    return _finding([wait.process for wait in late], waits, metrics, cost, cause, turns)


def _is_crowded(waits: Sequence[Waiting]) -> bool:
    """Whether a node has more busy ranks than CPUs. They then take turns at running, whatever their loads are."""
    by_host: dict[str | None, list[Process]] = defaultdict(list)
    for wait in waits:
        by_host[wait.process.host].append(wait.process)
    for ranks in by_host.values():
        cpus = len({cpu for process in ranks for cpu in process.affinity})
        splits = filter(None, map(account.split, ranks))
        if 0 < cpus < len(ranks) and sum(split.share("user", "kernel") for split in splits) >= _CROWDED * cpus:
            return True
    return False


def _finding(
    late: Sequence[Process],
    waits: Sequence[Waiting],
    metrics: Efficiency,
    cost: float,
    cause: Cause | None,
    turns: str,
    is_least: bool = False,
) -> Finding:
    waiting = waited.sentence(waits, waited.function(waits), metrics, "the")
    text = f"{words.who(late)} take turns at arriving last, and cost the job {'at least ' * is_least}{cost:.0%}"
    text += f"{f': {cause.text}' if cause else ''}. {turns} {waiting[0].upper()}{waiting[1:]}"
    found = words.finding(
        "imbalance",
        text,
        late,
        any(wait.sampled for wait in waits),
        cost=cost,
        waiting_share=fmean(wait.share for wait in waits),
        load_balance=metrics.load_balance,
        communication_efficiency=metrics.communication_efficiency,
        parallel_efficiency=metrics.parallel_efficiency,
    )
    return replace(found, cause=cause.name if cause else None)
