"""Why ranks that take turns are late. Over the whole run they look alike, so their turns are compared."""

from collections.abc import Sequence

from ebpf_trace.analysis import cause
from ebpf_trace.analysis.cause import Cause
from ebpf_trace.analysis.course import Span
from ebpf_trace.analysis.culprit import Culprit, culprit, only_place
from ebpf_trace.analysis.efficiency import Waiting
from ebpf_trace.analysis.shares import MOST_COMPARED, middle, of_stints, shares_of

_PHRASES = {
    "compute": "computes for longer",
    "kernel": "spends longer in the kernel",
    "io": "waits for I/O",
    "sleep": "sleeps",
    "preempted": "waits for a CPU",
    "throttled": "is stopped by its CPU quota",
}


def cause_of_stretches(
    turns: Sequence[tuple[Waiting, Sequence[Span]]], everyone: Sequence[Waiting], extra: float
) -> Cause | None:
    """Compares each rank with the others during its own turns. A rank is late for `extra` of its window."""
    late, verdicts = [wait for wait, _ in turns], []
    for wait, spans in turns[:MOST_COMPARED]:
        rest = (each for each in everyone[: MOST_COMPARED + 1] if each is not wait)
        own, typical = shares_of(wait, spans), [shares for each in rest if (shares := shares_of(each, spans))]
        if own and typical:
            verdicts.append(cause.judge(wait.process, own, middle(typical), cause.in_spans(wait, extra, spans)))
    clear = [verdict for verdict in verdicts if verdict[0]]
    if name := cause.agreed(clear) if 2 * len(clear) >= len(turns[:MOST_COMPARED]) else None:
        return _described(name, late, everyone, extra)
    return cause_of_stints(late, everyone, extra, late)


def cause_of_stints(
    late: Sequence[Waiting], everyone: Sequence[Waiting], extra: float, sound: Sequence[Waiting]
) -> Cause | None:
    """Compares the long stints of the `sound` ranks with their usual ones, or else the ranks' whole runs."""
    name = None
    if (stints := of_stints(sound)) and not any(wait.sampled for wait in late):
        name, _ = cause.judge(late[0].process, *stints)
    return _described(name, late, everyone, extra) if name else cause_of_whole_run(late, everyone, extra)


def cause_of_whole_run(late: Sequence[Waiting], everyone: Sequence[Waiting], extra: float) -> Cause | None:
    """Compares these ranks with those that are never late. If there are none, only one cause may have time enough."""
    if never := _never(late, everyone):
        found = cause.cause_of(late, never, extra, None)
        return _described(found.name, late, everyone, extra) if found else None
    if not (seen := [shares for wait in late[:MOST_COMPARED] if (shares := shares_of(wait, None))]):
        return None
    lead = middle(seen).lead
    state = max(lead, key=lead.__getitem__)
    if sum(lead.values()) - lead[state] > (1 - cause.DOMINANT) * extra or lead[state] < extra:
        return None
    return _described("compute" if state == "user" else state, late, everyone, extra)


def _never(late: Sequence[Waiting], everyone: Sequence[Waiting]) -> list[Waiting]:
    ranks = {wait.process.rank for wait in late}
    return [wait for wait in everyone if wait.process.rank not in ranks][:MOST_COMPARED]


def _described(name: str, late: Sequence[Waiting], everyone: Sequence[Waiting], extra: float) -> Cause:
    processes, never = ([wait.process for wait in part] for part in (late[:MOST_COMPARED], _never(late, everyone)))
    where: Culprit | str | None = None
    if name in cause.STATES_OF and late[0].window_ns * extra >= cause.LEAST_IN_STACKS * processes[0].observed_ns:
        states = cause.STATES_OF[name]
        where = (culprit(processes, never, states) if never else None) or only_place(processes, states, extra)
    return Cause(name, f"the late one {_PHRASES[name]}{f' in {where}' if where else ''}", "", None, extra)
