"""Finds the program's function in which late ranks spend their extra time."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ebpf_trace.analysis import account
from ebpf_trace.profile import sums
from ebpf_trace.profile.model import Process
from ebpf_trace.profile.stacks import BACKGROUND, Frame, from_own_function

SHARE = 0.35
"""A function is named if it has this share of the extra time, and clearly more than the next."""
_LEAD = 1.5
_MOST = 0.6
"""An inlined function, or a caller, is named if it has this share of the function's extra time."""


class Culprit(NamedTuple):
    frame: Frame
    share: float
    typical_share: float
    """These two are its time in all threads, as a share of the window."""
    caller: Frame | None
    is_comparable: bool = True
    """False if much of a typical rank's time has no known place, and so may be in this function too."""

    def __str__(self) -> str:
        return named(self.frame) + (f", called from {named(self.caller)}" if self.caller else "")


class _Row(NamedTuple):
    own: tuple[Frame, ...]
    """The function that the time is charged to, and then those inlined in it."""
    caller: Frame | None
    share: float
    """Negative for a typical rank's time."""


def named(frame: Frame) -> str:
    return f"`{frame.function}`" + (f" ({frame.place})" if frame.place else "")


def culprit(late: Sequence[Process], typical: Sequence[Process], states: Collection[str]) -> Culprit | None:
    if not all(process.stacks for process in (*late, *typical)):
        return None
    rows = [*_rows(late, states, 1), *_rows(typical, states, -1)]
    total = sum(row.share for row in rows)
    ranked = sorted(_extras(rows, 0).items(), key=lambda each: -each[1])
    # Python looks are few, and cannot place short calls. What they missed of a typical rank may be anywhere.
    is_python = any(row.own and row.own[0].python for row in rows)
    doubt = max(-sum(row.share for row in rows if not row.own), 0) if is_python else 0
    if not ranked or ranked[0][1] - doubt <= max(0, SHARE * total, *(_LEAD * second for _, second in ranked[1:2])):
        return None
    function, extra = ranked[0]
    rows, depth = [row for row in rows if row.own and row.own[0][:2] == function], 0
    while inner := next((name for name, share in _extras(rows, depth + 1).items() if share >= _MOST * extra), None):
        depth += 1
        rows = [row for row in rows if row.own[depth:] and row.own[depth][:2] == inner]
    lines = sums.by_key((row.own[depth], row.share) for row in rows)
    above = ((row.own[depth - 1] if depth else row.caller, row.share) for row in rows)
    callers = sums.by_key((caller, share) for caller, share in above if caller)
    share, typical_share = (sum(sign * row.share for row in rows if sign * row.share > 0) for sign in (1, -1))
    is_comparable = doubt <= max(typical_share / 5, share / 20)
    return Culprit(account.main_line(lines), share, typical_share, _telling_caller(callers, extra), is_comparable)


def extra_in(mark: Frame, late: Sequence[Process], typical: Sequence[Process]) -> tuple[float, float]:
    """The late ranks' share of the window in stacks that end in `mark`, and how much more that is than typical."""

    def share(processes: Sequence[Process]) -> float:
        return sum(
            row.time_ns / split.window_ns / len(processes)
            for process in processes
            if (split := account.split(process))
            for row in process.stacks or ()
            if row.frames[-1:] == (mark,) and not row.is_background
        )

    return share(late), share(late) - share(typical)


def only_place(processes: Sequence[Process], states: Collection[str], extra: float) -> str | None:
    """The function that an extra share of the ranks' time must be in, as all others together have too little."""
    rows = _rows(processes, states, 1)
    shares = sums.by_key((row.own[-1][:2], row.share) for row in rows if row.own)
    function = max(shares, key=shares.__getitem__, default=None)
    if function is None or sum(row.share for row in rows) - shares[function] > (1 - _MOST) * extra:
        return None
    lines = sums.by_key((row.own[-1], row.share) for row in rows if row.own and row.own[-1][:2] == function)
    line = account.main_line(lines)
    return named(line if sum(lines.values()) - lines[line] <= (1 - _MOST) * extra else line._replace(file="", line=0))


def _rows(processes: Sequence[Process], states: Collection[str], sign: int) -> list[_Row]:
    rows = []
    for process in processes:
        split = account.split(process)
        for frames, state, time_ns in process.stacks or ():
            if split and state in states and frames[:1] != (BACKGROUND,):
                inner = from_own_function(frames)
                own, above = tuple(frame for frame in inner if frame.own), frames[: -len(inner)]
                rows.append(_Row(own, above[-1] if above else None, sign * time_ns / split.window_ns / len(processes)))
    return rows


def _extras(rows: Sequence[_Row], depth: int) -> dict[tuple[str, str], float]:
    """By function and module, at one depth of inlining."""
    return sums.by_key((row.own[depth][:2], row.share) for row in rows if depth < len(row.own))


def _telling_caller(callers: Mapping[Frame, float], extra: float) -> Frame | None:
    """For a helper that several functions call, the one that the extra time came from."""
    by_function = sums.by_key((frame.function, share) for frame, share in callers.items())
    top = max(by_function, key=by_function.__getitem__, default="")
    if len(by_function) < 2 or by_function[top] < _MOST * extra:
        return None
    return account.main_line({frame: share for frame, share in callers.items() if frame.function == top})
