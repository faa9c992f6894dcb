"""The phrases that findings are made of."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from ebpf_trace.analysis.callers import called_from
from ebpf_trace.profile.model import Finding, Process


def stretches(runs: Sequence[range], limit: int | None = 8) -> str:
    """Formats ranges as in "0, 2-63". After `limit` ranges, it only counts the remaining numbers."""
    shown = ", ".join(str(run[0]) if run[0] == run[-1] else f"{run[0]}-{run[-1]}" for run in runs[:limit])
    rest = 0 if limit is None else sum(run.stop - run.start for run in runs[limit:])
    return f"{shown} and {rest:,} more" if rest else shown


def consecutive(numbers: Iterable[int]) -> list[range]:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])]
    return [range(run[0], run[-1] + 1) for run in runs]


def ranges(numbers: Iterable[int], limit: int | None = 8) -> str:
    return stretches(consecutive(numbers), limit)


def ranks_of(processes: Iterable[Process]) -> tuple[int, ...]:
    return tuple(sorted({process.rank for process in processes if process.rank is not None}))


def who(processes: Sequence[Process], limit: int | None = 8) -> str:
    """Such as "rank 1", "ranks 0, 2-63" or, for processes that have no rank, "PID 4711"."""
    ranks = ranks_of(processes)
    pids = {process.pid for process in processes if process.rank is None and process.pid is not None}
    parts = [
        f"{noun}{'s' if len(numbers) > 1 else ''} {ranges(numbers, limit)}"
        for noun, numbers in (("rank", ranks), ("PID", pids))
        if numbers
    ]
    return " and ".join(parts) or ("ended processes" if all(p.ended for p in processes) else "processes with no rank")


def site(processes: Iterable[Process], function: str) -> str:
    """The call site with the most time in the function, as in " (solver.c:88)". Empty if none is known."""
    place = called_from(processes, function)
    return f" ({place})" if place else ""


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.005 else "under 1%"


def seconds(duration_ns: float) -> str:
    if duration_ns < 1e9:
        return f"{duration_ns / 1e6:.0f} ms"
    if duration_ns < 600e9:
        return f"{duration_ns / 1e9:.{1 if duration_ns < 10e9 else 0}f} s"
    return f"{duration_ns / 60e9:,.0f} min" if duration_ns < 7200e9 else f"{duration_ns / 3600e9:,.1f} h"


def finding(kind: str, text: str, about: Iterable[Process], sampled: bool, **evidence: float) -> Finding:
    """Builds a finding. It capitalises `text`, ends it, and adds a remark if the finding rests on samples."""
    ending = " (estimated from sampled calls)." if sampled else "."
    return Finding(kind, text[0].upper() + text[1:] + ending, ranks_of(about), sampled, evidence)
