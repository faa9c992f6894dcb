"""A profile's stacks in the folded format of flame-graph tools: `main;step;solve 1250`, in microseconds."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import product

from ebpf_trace.analysis.account import has_whole_stacks, stacks_of
from ebpf_trace.errors import TraceError
from ebpf_trace.profile.model import Process, Profile
from ebpf_trace.profile.names import short_name
from ebpf_trace.profile.stacks import Frame
from ebpf_trace.text import printable
from ebpf_trace.views.times import is_active

NO_CALLERS = "[no_callers]"
"""The root of the stacks that begin at the function that their time is charged to."""
_HELPER = "[helper_process]"
_UNPLACED = "[unknown]"


def paths(processes: Sequence[Process]) -> Counter[tuple[tuple[str, ...], str]]:
    """Nanoseconds by state and by path of short function names, outermost first."""
    times_ns: Counter[tuple[tuple[str, ...], str]] = Counter()
    for helps, whole in product((False, True), repeat=2):
        root = (_HELPER,) * helps
        theirs = (each for each in processes if (each.helper_of is not None, has_whole_stacks(each)) == (helps, whole))
        for frames, state, time_ns in stacks_of(theirs):
            names = (*(NO_CALLERS,) * (not whole), *map(_name, frames)) if frames else (_UNPLACED,)
            times_ns[(*root, *names), state] += time_ns
    return +times_ns


def _name(frame: Frame) -> str:
    """A Python function has its line too, as names like `forward` and `<module>` are used many times over."""
    return f"{frame.function} ({frame.place or frame.module})" if frame.python else short_name(frame.function)


def to_folded(profile: Profile) -> str:
    """Any state but running in user space is a last frame, such as `[io]`."""
    times_ns: Counter[str] = Counter()
    for (names, state), time_ns in paths(
        [each for each in profile.processes if is_active(each) or each.helper_of is not None]
    ).items():
        times_ns[";".join(map(_safe, names)) + ("" if state == "user" else f";[{state}]")] += time_ns
    if not times_ns:
        raise TraceError(
            "the profile has no stacks",
            "Trace the job again, without --no-stacks. A very short run may also have none.",
        )
    return "".join(f"{stack} {max(round(time_ns / 1000), 1)}\n" for stack, time_ns in sorted(times_ns.items()))


@lru_cache(maxsize=4096)
def _safe(name: str) -> str:
    """A semicolon would end the frame, and a space before a number would start the count."""
    return re.sub(r";|(?! \([^;]*\)$)\s", "_", printable(name)) or "?"
