"""Ranks that can never go on, because they wait for each other or for a rank that has ended."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ebpf_trace.analysis import calls, words
from ebpf_trace.analysis.and_or import Node, knots, never_released
from ebpf_trace.analysis.blocked import Blocked
from ebpf_trace.analysis.certain_waits import CertainWaits
from ebpf_trace.analysis.operations import Kind, Operation
from ebpf_trace.profile.jobs import Job
from ebpf_trace.profile.model import Finding

_STEPS_IN_A_SENTENCE = 4


class _Step(NamedTuple):
    """An operation that cannot complete, and a rank that it waits for."""

    operation: Operation
    awaited: int
    or_others: bool


def deadlock(job: Job, blocked: Blocked | None = None) -> Finding | None:
    """Names the ranks that cause a deadlock, and not those that only queue behind them."""
    blocked = blocked or Blocked(job)
    if not blocked.is_overdue(blocked.calls):
        return None
    waits = CertainWaits(blocked, job.world_size)
    doomed = never_released(waits.graph)
    found = [(sorted(node for node in knot if isinstance(node, int)), knot) for knot in knots(waits.graph, doomed)]
    cycles = sorted((each for each in found if blocked.is_overdue(each[0])), key=lambda each: each[0])
    if not cycles:
        return _left_behind(blocked, waits, doomed)

    steps = _cycle(waits, cycles[0][0][0], cycles[0][1])
    phrases = list(map(_phrase, steps))
    if len(phrases) > _STEPS_IN_A_SENTENCE:
        phrases[2:-1] = [f"so on through {len(phrases) - 3:,} more ranks"]
    text = f"deadlock{_between(steps)}: " + ", and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))
    deadlocked = {rank: blocked.processes[rank] for ranks, _ in cycles for rank in ranks}
    if others := [deadlocked[rank] for rank in deadlocked.keys() - {step.operation.rank for step in steps}]:
        text += f"; {words.who(others)} {'is' if len(others) == 1 else 'are'} deadlocked too"
    return words.finding("deadlock", text, deadlocked.values(), False, cycles=len(cycles), cycle_length=len(steps))


def _left_behind(blocked: Blocked, waits: CertainWaits, doomed: Collection[Node]) -> Finding | None:
    """The finding for ranks that wait for one that has ended."""
    if not blocked.gone:
        return None
    ended = _Steps(waits, doomed, blocked.gone)
    steps = [step for rank in blocked.calls if rank in doomed and (step := ended.of(rank))]
    ranks = [step.operation.rank for step in steps]
    if not blocked.is_overdue(ranks):
        return None
    text = f"deadlock: {_phrase(steps[0])}, but rank {steps[0].awaited} has ended"
    if others := [blocked.processes[rank] for rank in ranks[1:]]:
        text += f"; {words.who(others)} {'waits' if len(others) == 1 else 'wait'} for an ended rank too"
    about = [blocked.processes[rank] for rank in {*ranks, *(step.awaited for step in steps)}]
    return words.finding("deadlock", text, about, False, cycles=0, cycle_length=0)


class _Steps:
    """Follows the graph from one rank to the next, through the nodes `within` and to one of the ranks `to`."""

    def __init__(self, waits: CertainWaits, within: Collection[Node], to: Collection[Node]) -> None:
        self._waits, self._within, self._to = waits, within, to
        self._ranks_behind: dict[Node, list[int]] = {}

    def of(self, rank: int) -> _Step | None:
        """It prefers a named peer to a choice of ranks, and another rank to the rank itself."""
        return min(self._all(rank), key=lambda step: (step.awaited == rank, step.or_others), default=None)

    def _all(self, rank: int) -> Iterator[_Step]:
        graph = self._waits.graph
        for node in (node for thread in graph[rank].options for node in graph[thread].options if node in self._within):
            operation, (target,) = self._waits.operations[node], graph[node].options
            if isinstance(target, int):
                yield from [_Step(operation, target, False)] * (target in self._to)
                continue
            needs = graph[target]
            if target not in self._ranks_behind:
                ranks = [each for each in needs.options if isinstance(each, int) and each in self._to]
                self._ranks_behind[target] = ranks[:2]
            for awaited in self._ranks_behind[target]:
                yield _Step(operation, awaited, not needs.all and len(needs.options) > 1)


def _cycle(waits: CertainWaits, rank: int, knot: Collection[Node]) -> list[_Step]:
    steps, walked = _Steps(waits, knot, knot), {}
    while rank not in walked:
        step = steps.of(rank)
        assert step
        walked[rank], rank = step, step.awaited
    return list(walked.values())[list(walked).index(rank) :]


def _phrase(step: _Step) -> str:
    operation, call = step.operation, step.operation.call
    if operation.part.wildcard or operation.kind is Kind.MEMORY:
        whom = "any rank"
    else:
        whom = ("itself" if step.awaited == operation.rank else f"rank {step.awaited}") + " or another" * step.or_others
    where = call.name + calls.on(operation.part.communicator)
    if not operation.is_blocking and operation.kind is Kind.COLLECTIVE:
        where = f"{call.name} for {operation.part.name}{calls.on(operation.part.communicator)}"
    elif not operation.is_blocking and (tag := calls.tag_of(operation.part)) is not None:
        whom += f", tag {tag},"
    return f"rank {operation.rank} waits for {whom} in {where}" + (f" ({call.site})" if call.site else "")


def _between(steps: Sequence[_Step]) -> str:
    """Such as ' between "row" and "column"', for a cycle that crosses communicators."""
    communicators = [step.operation.part.communicator for step in steps]
    names = list(dict.fromkeys(calls.communicator_name(each) for each in communicators if each and each.name))
    if not all(each and each.name for each in communicators) or not 1 < len(names) <= _STEPS_IN_A_SENTENCE:
        return ""
    return f" between {', '.join(names[:-1])} and {names[-1]}"
