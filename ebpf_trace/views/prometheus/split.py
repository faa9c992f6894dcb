"""Each rank's split of time: its counters, how they grow, and which ranks' fit in a scrape.

A split reserves no series. It takes the room that a scrape has left, so it never costs a rank or a function its name.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from ebpf_trace.analysis import account
from ebpf_trace.profile.model import Process
from ebpf_trace.profile.stacks import STATES
from ebpf_trace.views.prometheus import metrics
from ebpf_trace.views.prometheus.metrics import Labels, Metric, Values

_ALWAYS = (metrics.RANK_STATE, metrics.RANK_SAMPLES, metrics.RANK_PAGE_FAULTS)
_WHERE_NOTICEABLE = (metrics.RANK_OTHER_THREADS, metrics.RANK_PREEMPTED_BY_JOB)
_NOTICEABLE = 0.01
"""A share of the lead thread's time. Most ranks have service threads that take far less."""
_LARGEST_REVISION_NS = 10 * 10**9


class RankSplit(NamedTuple):
    uid: int | None
    job: Labels
    rank: Labels
    counters: Values
    ended: bool


def measure(process: Process) -> Values:
    if not (lead := account.split(process)):
        return {}
    others = account.other_threads(process)
    preempted_ns = lead.times_ns["preempted"] + others.times_ns["preempted"]
    values: Values = {
        (metrics.RANK_SAMPLES, 0): lead.samples,
        (metrics.RANK_PAGE_FAULTS, 0): lead.page_faults + others.page_faults,
        (metrics.RANK_PREEMPTED_BY_JOB, 0): round(preempted_ns * account.preempted_by_own_job(process)),
    }
    for part, state in enumerate(STATES):
        values[metrics.RANK_STATE, part] = lead.times_ns[state]
        values[metrics.RANK_OTHER_THREADS, part] = others.times_ns[state]
    return values


def count(now: Values, marks: Values, counters: Values) -> None:
    """Adds a process's growth beyond its `marks` to `counters`, and moves the marks.

    Later samples move earlier time from one state to another, and a counter cannot give time back. So a state that is
    ahead stands still, and the others share what the whole has grown by. The states then still add up to the whole.
    """
    for metric in (*_ALWAYS, *_WHERE_NOTICEABLE):
        parts = [(metric, part) for part in range(len(STATES) if metric.by_state else 1)]
        behind = {part: now[part] - marks.get(part, 0) for part in parts}
        grown, owed = sum(behind.values()), sum(max(each, 0) for each in behind.values())
        # After such a fall, as when another thread becomes the lead, catching up would hide what happens next.
        begin_again = grown < 0 or min(behind.values()) < -_LARGEST_REVISION_NS
        for part, missing in behind.items():
            growth = missing * grown // owed if missing > 0 and grown > 0 else 0
            counters[part] = counters.get(part, 0) + growth
            marks[part] = now[part] if begin_again else marks.get(part, 0) + growth


def fitting(splits: Iterable[RankSplit], room: int) -> Iterator[tuple[Labels, Values]]:
    """As many whole splits as fit in `room` series.

    Users take turns, and so do each user's jobs. A job's ranks that wait least come first, as they may be late.
    """
    queue = sorted((each._replace(counters=_shown(each.counters)) for each in splits), key=_waiting_share)
    queue = _in_turns(_in_turns(queue, lambda each: each.job), lambda each: each.uid)
    for each in queue:
        if len(each.counters) <= room:
            room -= len(each.counters)
            yield each.job + each.rank, each.counters


def _total(counters: Values, metric: Metric) -> float:
    return sum(counters.get((metric, part), 0) for part in range(len(STATES)))


def _shown(counters: Values) -> Values:
    least_ns = _NOTICEABLE * _total(counters, metrics.RANK_STATE)
    hidden = [metric for metric in _WHERE_NOTICEABLE if _total(counters, metric) <= least_ns]
    return {part: value for part, value in counters.items() if part[0] not in hidden}


def _waiting_share(split: RankSplit) -> float:
    waiting_ns = split.counters[metrics.RANK_STATE, STATES.index("waiting")]
    return waiting_ns / (_total(split.counters, metrics.RANK_STATE) or 1)


def _in_turns(queue: list[RankSplit], owner: Callable[[RankSplit], Hashable]) -> list[RankSplit]:
    """Orders the splits by how many series their owner has up to each. The ranks that have ended come last."""
    held: Counter[Hashable] = Counter()

    def turn(split: RankSplit) -> tuple[bool, int]:
        held[owner(split), split.ended] += len(split.counters)
        return split.ended, held[owner(split), split.ended]

    turns = list(map(turn, queue))
    return [queue[index] for index in sorted(range(len(queue)), key=turns.__getitem__)]
