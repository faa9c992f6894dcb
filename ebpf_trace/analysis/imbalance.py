"""Finds ranks that take turns at being late: in stretches that their histories show, or from one step to the next."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import dropwhile
from math import log, sqrt
from statistics import fmean, median_high, median_low

from ebpf_trace.analysis import account, waited, words
from ebpf_trace.analysis.cause import Cause
from ebpf_trace.analysis.course import Course, Span, course
from ebpf_trace.analysis.efficiency import START_AND_END, Waiting
from ebpf_trace.analysis.noise import LATE_NS, LATE_SHARE, is_noise
from ebpf_trace.analysis.transfer import communication
from ebpf_trace.analysis.turn_cause import cause_of_stints, cause_of_stretches
from ebpf_trace.analysis.when import When, best_stretch
from ebpf_trace.profile.history import ENDS
from ebpf_trace.profile.model import Efficiency, Finding, Process, Stints

IN_TURN = 0.3
"""Ranks take turns if no one rank is late for all but this share of the lateness."""
A_TURN = 0.2
"""A rank is named if it was late for this share of what the latest was."""
_WAITS_ITS_TURN = 0.4
_MOST_CHANCE = 0.18
"""Slices are made longer until chance is below this, or only `_FEWEST_SLICES` are left."""
_FEWEST_SLICES = 4
_RAREST = 0.1
_MARGIN = 1.7
"""In standard errors, beyond the greatest of so many ranks."""
_IDLE = 0.05
_WORKING = 0.5
MOST_LISTED = 4
_ACROSS_NODES_MS = 8000
_SHARP = 2
"""Turns of fewer slices than this are seen only in part."""
EACH_STEP_SHARE = 0.09
"""What turns that are too short for the history must cost."""
_OFTEN = 0.35
"""A rank is named if it has this share of the most long stints, and of the most time in excess."""
_APART = 0.7
"""If a rank waits less than this share of its own excess, the others' long stints are at the same time as its own."""
FEWEST_STEPS = 8
_CROWDED = 0.5
_SOUND = 0.5

Lateness = Mapping[int, Mapping[int, float]]
"""By a rank's index and then by slice, how much more of the slice it worked than the typical rank."""


def in_stretches(waits: Sequence[Waiting], metrics: Efficiency) -> Finding | None:
    """`waits` are ranks with the same task."""
    # Each node reads its ranks at its own moments, which blurs a slice's edges differently.
    histories, coarser = [wait.history for wait in waits], 1 + (len({wait.process.host for wait in waits}) > 1)
    grid = course(histories, coarser)
    while grid and _chance(waits, grid) > _MOST_CHANCE and len(grid.useful[0]) >= 2 * _FEWEST_SLICES:
        grid = course(histories, coarser := 2 * coarser)
    if not grid or is_crowded(waits):
        return None
    window_ns, slice_ns = median_low(wait.window_ns for wait in waits), grid.slice_ms * 1e6
    lateness: dict[int, Mapping[int, float]] = {}
    for indices in _on_one_clock(waits, grid.slice_ms):
        lateness |= _lateness(grid, indices, max(LATE_SHARE, _chance(waits, grid)))
    latest: dict[int, float] = defaultdict(float)
    for by_slice in lateness.values():
        for index, share in by_slice.items():
            latest[index] = max(latest[index], share)
    totals = {index: sum(by_slice.values()) for index, by_slice in lateness.items()}
    total, most = sum(latest.values()), max(totals.values(), default=0)
    if total * slice_ns < max(LATE_SHARE * window_ns, LATE_NS) or total - most < IN_TURN * total:
        return None
    # Whoever takes turns waits while the others have theirs. A pipeline's first stage waits only at the end.
    if _before_end_ns(waits[max(totals, key=totals.__getitem__)]) < _WAITS_ITS_TURN * (total - most) * slice_ns:
        return None
    lateness = {index: lateness[index] for index in sorted(totals) if totals[index] >= A_TURN * most}
    if len(lateness) < 2:
        return None
    turns = [(waits[index], _spans(grid, by_slice)) for index, by_slice in lateness.items()]
    extra = fmean(totals[index] for index in lateness) * slice_ns / window_ns
    cause = cause_of_stretches(turns, waits, extra)
    late = [wait.process for wait, _ in turns]
    is_blurred = sum(map(len, lateness.values())) < _SHARP * sum(len(spans) for _, spans in turns)
    cost = min(total * slice_ns / window_ns, 1)
    if is_noise(cost, waits, cause, When()):
        return None
    found = finding(late, waits, metrics, cost, cause, _turns(grid, waits, lateness, is_blurred), is_blurred)
    turn_s = fmean(span.length_ns for _, spans in turns for span in spans) / 1e9
    return replace(found, evidence={**found.evidence, "turn_s": turn_s})


def _chance(waits: Sequence[Waiting], grid: Course) -> float:
    """Where waits were sampled, how late the latest of these ranks can seem in one slice by chance alone."""
    tosses = max(wait.doubt_ns / sqrt(wait.window_ns * grid.slice_ms * 1e6) for wait in waits)
    share = min(max(_RAREST, *(wait.share for wait in waits)), 0.5)
    return tosses * sqrt(share * (1 - share)) * (sqrt(2 * log(len(waits))) + _MARGIN)


def _on_one_clock(waits: Sequence[Waiting], slice_ms: int) -> list[list[int]]:
    """The ranks whose slices line up. Nodes differ in their clocks, and in the moments at which they are read."""
    by_host = defaultdict(list)
    for index, wait in enumerate(waits):
        by_host[wait.process.host].append(index)
    is_apart = slice_ms < _ACROSS_NODES_MS and len(by_host) < len(waits)
    return list(by_host.values()) if is_apart else [list(range(len(waits)))]


def _lateness(grid: Course, ranks: Sequence[int], least: float) -> Lateness:
    columns = []
    for index, column in enumerate(zip(*(grid.useful[rank] for rank in ranks), strict=True)):
        if 2 * len(known := [share for share in column if share is not None]) > len(column):
            columns.append((index, median_low(known), max(known), column))
    # While a pipeline fills or drains, or one rank reads or writes for all, some ranks have nothing to do.
    working = [at for at, rank in enumerate(ranks) if fmean(share or 0 for share in grid.useful[rank]) > _WORKING]

    def is_filling(each: tuple[int, float, float, Sequence[float | None]]) -> bool:
        return each[1] < _IDLE or any((share := each[3][at]) is not None and share < _IDLE for at in working)

    for _ in range(2):
        columns = list(dropwhile(is_filling, columns[::-1]))
    found: dict[int, dict[int, float]] = defaultdict(dict)
    for index, typical, most, column in columns:
        limit = typical + max(least, (most - typical) / 2)
        for rank, share in zip(ranks, column, strict=True) if most >= limit else ():
            if share is not None and share >= limit:
                found[rank][index] = share - typical
    return found


def _spans(grid: Course, by_slice: Mapping[int, float]) -> list[Span]:
    return [grid.span(run[0], run[-1]) for run in words.consecutive(by_slice)]


def _turns(grid: Course, waits: Sequence[Waiting], lateness: Lateness, is_blurred: bool) -> str:
    """Each rank's stretch, if each has one."""
    if is_blurred:
        return f"A turn lasts under {words.seconds(_SHARP * grid.slice_ms * 1e6)}."
    longest = sorted(lateness, key=lambda index: -sum(lateness[index].values()))[:MOST_LISTED]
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
    """Even the rank that works most waits for others, and the ranks' long stints of work explain that."""
    counted = {index: each for index, wait in enumerate(waits) for each in wait.process.stints if each.long}
    # Where the probes were off, a stint may hold calls that they did not see.
    if len(counted) < 2 or any(wait.sampled for wait in waits) or is_crowded(waits):
        return None
    long = _as_worked(waits, counted)
    most_ns, most = max(each.excess_ns for each in long.values()), max(each.count for each in long.values())
    long = {at: each for at, each in long.items() if each.excess_ns >= _OFTEN * most_ns and each.count >= _OFTEN * most}
    times, excess_ns = sum(each.count for each in long.values()), sum(each.excess_ns for each in long.values())
    if len(long) < 2 or times < FEWEST_STEPS:
        return None
    index, busiest = min(enumerate(waits), key=lambda each: each[1].share)
    run_ns = busiest.process.active_ns or busiest.window_ns
    # The stints are those of the whole run, and the wait must be there in the window too.
    share = min(busiest.run_ns / run_ns, (busiest.for_others_ns or 0) / busiest.window_ns)
    share = min(share, *(_each_step_ns(wait, excess_ns / times) / run_ns for wait in waits))
    own_share = long[index].excess_ns / run_ns if index in long else 0
    # A step is delayed once, however many ranks are late in it.
    steps = sum(each.count for each in busiest.process.stints)
    cost = min(share + min(own_share, share / (len(long) - 1)), excess_ns / run_ns * min(steps / times, 1), 1)
    if cost < EACH_STEP_SHARE or cost * busiest.window_ns < LATE_NS or share < _APART * own_share:
        return None
    late = [waits[at] for at in long]
    sound = [waits[at] for at, each in long.items() if each is counted[at]]
    cause = cause_of_stints(late, waits, excess_ns / len(late) / run_ns, sound)
    # Where two ranks' speeds vary, each loses its own excess and waits for the other's.
    if is_noise(cost if cause and cause.name != "compute" else cost / 2, waits, cause, When()):
        return None
    turns = (
        f"The late one changes from step to step, and takes about {words.seconds(excess_ns / times)} longer than usual."
    )
    return finding([wait.process for wait in late], waits, metrics, cost, cause, turns)


def _as_worked(waits: Sequence[Waiting], long: Mapping[int, Stints]) -> dict[int, Stints]:
    """A rank's usual length can be wrong, after one short stint or a long first one. Its whole work then shows that."""
    worked_ns = [sum(each.total_ns for each in wait.process.stints) for wait in waits]
    counts = [sum(each.count for each in wait.process.stints) or 1 for wait in waits]
    usual_ns = median_high(
        (ns - (long[at].excess_ns if at in long else 0)) // counts[at] for at, ns in enumerate(worked_ns)
    )
    beyond_ns = {at: max(worked_ns[at] - counts[at] * usual_ns, 0) for at in long}
    sound = {at: each for at, each in long.items() if _SOUND <= beyond_ns[at] / (each.excess_ns or 1) <= 1 / _SOUND}
    sound_ns = [each.excess_ns for each in sound.values()]
    per_ns = sum(each.count for each in sound.values()) / (sum(sound_ns) or 1)
    # A rank that works far more than those is steadily late, and takes no turns.
    mended = (at for at in long if at not in sound and beyond_ns[at] <= max(sound_ns, default=0) / _SOUND)
    return dict(long) | {
        at: replace(long[at], excess_ns=beyond_ns[at], count=round(beyond_ns[at] * per_ns)) for at in mended
    }


def _each_step_ns(wait: Waiting, usual_ns: float) -> float:
    """Its waiting without what comes only once: in Finalize, or while a pipeline fills."""
    longest_ns = max(
        (row.max_ns or 0 for row in communication(wait.process) if row.name not in START_AND_END), default=0
    )
    return _before_end_ns(wait) - max(longest_ns - 2 * usual_ns, 0)


def _before_end_ns(wait: Waiting) -> int:
    return (wait.run_ns or wait.waiting_ns) - sum(wait.by_function.get(name, 0) for name in ENDS)


def is_crowded(waits: Sequence[Waiting]) -> bool:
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


def finding(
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
