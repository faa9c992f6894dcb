"""Checks reads of a running thread's stack, which can be torn.

Frames are read one by one, some microseconds apart. Each is true of its own moment, but a thread that calls and returns
faster than that can show a function under a line that never calls it. So we keep the calls that are known to be real,
each a line and the function that it calls. A read in which every call is known needs no further check. A new call
becomes known if the thread stood still, or if several reads in a row have it.
"""

from collections.abc import Sequence

from ebpf_trace.process.python.merge import PythonThread
from ebpf_trace.profile.stacks import Frame

_READS = 6
"""At worst, two lines take turns. One read in four then has a given false call, and so would six in 2,000 tries."""
_MOST_CALLS = 20_000

Reads = Sequence[PythonThread | None]
"""Of one thread, in a row. None where it had no frames."""


class KnownCalls:
    """The ranks of a job run the same code, so one serves all processes. Any thread may use it."""

    def __init__(self) -> None:
        self._known: set[tuple[Frame | None, str, str]] = set()

    def learn(self, frames: Sequence[Frame]) -> None:
        """Takes a stack that is certain."""
        if len(self._known) > _MOST_CALLS:
            self._known.clear()
        self._known.update(_calls(frames))

    def wants_another(self, reads: Reads) -> bool:
        return len(reads) < _READS and self._depth(reads) < _agreed(reads)

    def checked(self, reads: Reads, innermost: bool = False) -> PythonThread | None:
        """The first read, as far as its calls are known. Call it once no other is wanted.

        With `innermost`, a stack that is not whole has the user's innermost frame instead, with no caller but the
        first. That function did run, so short functions get their time.
        """
        if not (first := reads[0]):
            return None
        if len(reads) >= _READS:
            self.learn(first.frames[: _agreed(reads)])
        if (depth := self._depth(reads)) == len(first.frames):
            return first
        frames = first.frames[:depth]
        inner = [frame for frame in first.frames[depth:] if frame.own]
        if innermost and frames and inner:
            frames = (frames[0]._replace(line=0), inner[-1])
        elif inner:
            first = first._replace(own_path="")
        return first._replace(frames=frames, entries=(), collects=False, is_whole=False) if frames else None

    def _depth(self, reads: Reads) -> int:
        """How many frames of the first read were reached by known calls."""
        calls = _calls(reads[0].frames if reads[0] else ())
        return next((depth for depth, call in enumerate(calls) if call not in self._known), len(calls))


def _calls(frames: Sequence[Frame]) -> list[tuple[Frame | None, str, str]]:
    callers: list[Frame | None] = [None, *frames]
    return [(caller, frame.function, frame.module) for caller, frame in zip(callers, frames, strict=False)]


def _agreed(reads: Reads) -> int:
    """How many frames all the reads have, called from the same lines."""
    levels = list(zip(*(_calls(read.frames if read else ()) for read in reads), strict=False))
    return next((depth for depth, calls in enumerate(levels) if len(set(calls)) > 1), len(levels))
