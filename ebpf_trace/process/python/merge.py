"""One thread's Python frames, and how they merge with its native stack."""

from collections.abc import Sequence
from typing import NamedTuple

from ebpf_trace.process.python.interpreter import is_interpreter
from ebpf_trace.profile.stacks import AWAITING_GIL, COLLECTING, Frame

_EVALUATES = "_PyEval_EvalFrameDefault"


class PythonThread(NamedTuple):
    frames: tuple[Frame, ...]
    """Outermost first, and never empty."""
    entries: tuple[int, ...] = ()
    """The indices of the frames that C code called. Each has one call of the interpreter's loop on the native stack."""
    holds_gil: bool = False
    collects: bool = False
    """It runs the garbage collector."""
    is_whole: bool = True
    """If not, the thread moved on as it was read, and some of its frames are left out."""
    own_path: str = ""
    """The whole path of the innermost frame that is the user's, as the process names it. Empty if that is left out."""


def merged(thread: PythonThread, native: Sequence[Frame], awaits_gil: bool = False) -> tuple[Frame, ...]:
    """A native stack with the Python frames in place of the interpreter's. Both stacks are outermost first.

    They must be of the same moment, unless the native one is empty. `Interpreter.is_gil` gives `awaits_gil`.
    The native frames between two Python frames are kept only if the two stacks pair up exactly.
    """
    if not thread.is_whole:
        return thread.frames
    if thread.collects or (awaits_gil and not thread.holds_gil):
        return (*thread.frames, COLLECTING if thread.collects else AWAITING_GIL)
    inside = [index for index, frame in enumerate(native) if is_interpreter(frame.module)]
    loops = [index for index in inside if native[index].function == _EVALUATES]
    if not loops or len(loops) != len(thread.entries) or thread.entries[0]:
        return (*thread.frames, *native[inside[-1] + 1 if inside else 0 :])
    frames = [frame for frame in native[: loops[0]] if frame.own and not is_interpreter(frame.module)]
    ends = zip((*thread.entries[1:], None), (*loops[1:], None), strict=True)
    for entry, loop, (next_entry, next_loop) in zip(thread.entries, loops, ends, strict=True):
        frames += thread.frames[entry:next_entry]
        frames += (frame for frame in native[loop:next_loop] if not is_interpreter(frame.module))
    return tuple(frames)
