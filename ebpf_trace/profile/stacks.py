"""Where a process's time went, by stack. A profile holds this packed and bounded, as a job has thousands of ranks."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

STATES = ("waiting", "user", "kernel", "preempted", "throttled", "io", "sleep")
"""What a thread can be doing. A file stores a state as its index here."""
DEEPEST = 256
_OWN, _INLINED, _PYTHON = 1, 2, 4
_MOST_BYTES = 7000
_FRAME_BYTES, _TIME_BYTES = 24, 21
"""The most that one entry takes in a file, in practice."""


class Frame(NamedTuple):
    function: str
    """Where a file has no symbol, its name and the function's offset, as in "solver+0x1a40", or its name alone."""
    module: str = ""
    """The name of the mapped file. For Python, the source's path within its package, as "torch/optim/sgd.py"."""
    file: str = ""
    """The name of the source file. Empty, with line 0, where it is not known."""
    line: int = 0
    own: bool = False
    """It is the program's code, and not that of the C library, BLAS, MPI and the like."""
    inlined: bool = False
    """The compiler put it inside the frame before it."""
    python: bool = False

    @property
    def place(self) -> str:
        """Such as "neigh.c:212". Empty where there is no line."""
        return f"{self.file}:{self.line}" if self.file and self.line else ""


COLLECTING = Frame("[garbage collection]", "python")
AWAITING_GIL = Frame("[waiting for the GIL]", "python")
"""One of these two ends the stack of a Python thread that does so."""
BACKGROUND = Frame("[background thread]", "python")
"""It begins the stack of a sleeping Python thread that makes no traced call, or of a library's service thread.

That time holds nothing up by itself.
"""


class StackTime(NamedTuple):
    frames: tuple[Frame, ...]
    """Outermost first. Empty for time whose place is not known, or was too small to keep."""
    state: str
    time_ns: int

    @property
    def charged(self) -> Frame | None:
        """The program's function that this time is charged to. If none is known, the innermost frame of any kind."""
        return next((frame for frame in reversed(self.frames) if frame.own), self.frames[-1] if self.frames else None)

    @property
    def is_background(self) -> bool:
        return self.frames[:1] == (BACKGROUND,)


@dataclass(frozen=True, slots=True)
class Stacks:
    """A call tree of all the threads of one process. Iterating gives its `StackTime` rows."""

    names: tuple[str, ...] = ()
    frames: tuple[tuple[int, int, int, int, int, int], ...] = ()
    """Each is its caller, three indices of `names` (function, module, file), a line and flags.

    Frames are numbered from 1, and a caller of 0 is none.
    """
    times: tuple[tuple[int, int, int], ...] = ()
    """Each is a frame's number, a state's index and nanoseconds."""
    whole: bool = False
    """Whether the stacks have the program's callers too. Otherwise each begins at the function it is charged to."""

    def __post_init__(self) -> None:
        depths = [0]
        for caller, function, module, file, line, _ in self.frames:
            indices = (function, module, file)
            if not (0 <= caller < len(depths) and min(*indices, line) >= 0 and max(indices) < len(self.names)):
                raise ValueError("a frame has a caller or a name that does not exist")
            depths.append(depths[caller] + 1)
        if max(depths) > DEEPEST:
            raise ValueError(f"a stack has more than {DEEPEST} frames")
        if not all(
            0 <= frame < len(depths) and 0 <= state < len(STATES) and ns >= 0 for frame, state, ns in self.times
        ):
            raise ValueError("a stack's time is negative, or has a frame or a state that does not exist")

    def __iter__(self) -> Iterator[StackTime]:
        return unpack([self])


def unpack(several: Iterable[Stacks]) -> Iterator[StackTime]:
    """The rows of all these trees, with equal stacks added. It adds the packed numbers, as a job has many trees."""
    numbers: dict[tuple[int, str, str, str, int, int], int] = {}
    times: dict[tuple[int, int], int] = {}
    for stacks in several:
        names, renumbered = stacks.names, [0]
        for caller, function, module, file, line, flags in stacks.frames:
            key = renumbered[caller], names[function], names[module], names[file], line, flags
            renumbered.append(numbers.setdefault(key, len(numbers) + 1))
        for frame, state, time_ns in stacks.times:
            place = renumbered[frame], state
            times[place] = times.get(place, 0) + time_ns
    paths: list[tuple[Frame, ...]] = [()]
    for key in numbers:
        paths.append((*paths[key[0]], Frame(*key[1:5], *(bool(key[5] & flag) for flag in (_OWN, _INLINED, _PYTHON)))))
    return (StackTime(paths[frame], STATES[state], time_ns) for (frame, state), time_ns in times.items())


def from_own_function(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """A stack without the callers of the program's innermost function. Inlined frames stay with their function."""
    starts = (index for index in reversed(range(len(frames))) if frames[index].own and not frames[index].inlined)
    return frames[next(starts, 0) :]


def pack(rows: Iterable[StackTime], whole: bool) -> Stacks:
    """Keeps the total of each state. Where room is short, the least times lose their lines, then their stacks."""
    times: Counter[tuple[tuple[Frame, ...], str]] = Counter()
    for frames, state, time_ns in rows:
        times[(frames if whole or frames[:1] == (BACKGROUND,) else from_own_function(frames))[-DEEPEST:], state] += (
            time_ns
        )
    tree = _Tree()
    rest = tree.take(times, _MOST_BYTES * 2 // 3)
    for shorten in (_without_last_line, _from_function_without_line, lambda _: ()):
        shorter: Counter[tuple[tuple[Frame, ...], str]] = Counter()
        for (frames, state), time_ns in rest.items():
            shorter[shorten(frames), state] += time_ns
        rest = tree.take(shorter, (tree.bytes + _MOST_BYTES) // 2)
    packed = tuple((*key, time_ns) for key, time_ns in tree.times.items())
    return Stacks(tuple(tree.names), tuple(tree.frames), packed, whole)


def add(several: Sequence[Stacks]) -> Stacks:
    if len(several) == 1:
        return several[0]
    return pack(unpack(several), all(each.whole for each in several))


def _without_last_line(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    return (*frames[:-1], frames[-1]._replace(file="", line=0)) if frames else ()


def _from_function_without_line(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    return (BACKGROUND,) if frames[:1] == (BACKGROUND,) else _without_last_line(from_own_function(frames))


class _Tree:
    def __init__(self) -> None:
        self.names: dict[str, int] = {}
        self.frames: list[tuple[int, int, int, int, int, int]] = []
        self.times: Counter[tuple[int, int]] = Counter()
        self.bytes = 0
        self._numbers: dict[tuple[Frame, ...], int] = {(): 0}

    def take(
        self, times: Mapping[tuple[tuple[Frame, ...], str], int], limit: int
    ) -> dict[tuple[tuple[Frame, ...], str], int]:
        """Adds the largest times, while the tree stays within `limit` bytes. Returns the others."""
        rest = {}
        for (frames, state), time_ns in sorted(times.items(), key=lambda each: -each[1]):
            known = next(depth for depth in range(len(frames), -1, -1) if frames[:depth] in self._numbers)
            names = {name for frame in frames[known:] for name in frame[:3]}.difference(self.names)
            size = sum(len(str(name).encode()) + 3 for name in names) + _FRAME_BYTES * (len(frames) - known)
            size += _TIME_BYTES * ((self._numbers.get(frames), STATES.index(state)) not in self.times)
            if frames and size and self.bytes + size > limit:
                rest[frames, state] = time_ns
            elif time_ns:
                self.bytes += size
                for depth in range(known, len(frames)):
                    self._add(frames[: depth + 1])
                self.times[self._numbers[frames], STATES.index(state)] += time_ns
        return rest

    def _add(self, path: tuple[Frame, ...]) -> None:
        frame = path[-1]
        function, module, file = (self.names.setdefault(name, len(self.names)) for name in frame[:3])
        flags = frame.own * _OWN | frame.inlined * _INLINED | frame.python * _PYTHON
        self.frames.append((self._numbers[path[:-1]], function, module, file, frame.line, flags))
        self._numbers[path] = len(self.frames)
