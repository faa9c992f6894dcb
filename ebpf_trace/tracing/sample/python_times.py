"""Shares out a Python thread's time among the stacks that its Python looks saw.

Ticks cannot place that time, as they all land in the interpreter or in a framework. Checks still say how much of it
was in each state. A look whose Python frames could not be trusted counts too, with native frames only, so that the
time in short calls is never given to the long ones.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from ebpf_trace.kernel.constants import State
from ebpf_trace.process.python.interpreter import is_interpreter
from ebpf_trace.process.python.merge import PythonThread, merged
from ebpf_trace.profile.stacks import BACKGROUND, Frame
from ebpf_trace.tracing.sample.code import NOWHERE, Module, Place, interpret
from ebpf_trace.tracing.sample.sights import BLOCKED, Sight

Frames = tuple[Frame, ...]
Pool = tuple[int, Module]
"""A state, with the module if it is the user's own machine code, whose lines the ticks know."""

_FRAMEWORK_FRAMES = 3
_DEEPEST_OWN = 40
_MOST_STACKS = 100


class Called(NamedTuple):
    lib: str
    name: str


class Unnamed(NamedTuple):
    """A Python look, but for its weight and the names of its native frames."""

    python: PythonThread | None
    places: tuple[Place, ...]
    awaits_gil: bool = False
    calls: tuple[Called, ...] = ()
    """The traced functions that it was in, outermost first."""


class Named(NamedTuple):
    frames: Frames
    calls: tuple[Called, ...] = ()


def pool_of(state: int, module: Module) -> Pool:
    return state, module if module.is_users and state != State.WAITING else NOWHERE


def weights(sight: Sight, waiting: bool, leaf: Module) -> dict[Pool, float]:
    """What a look stands for in each pool. A thread is preempted wherever it runs."""
    state, weight_ns = State.WAITING if waiting else sight.first.state, sight.weight_ns
    if state == State.WAITING or state in BLOCKED or sight.awaits_gil:
        return {pool_of(state, leaf): weight_ns}
    in_kernel = sight.briefly.in_kernel
    shares = {State.USER: 1 - in_kernel, State.KERNEL: in_kernel, State.PREEMPTED: 1, State.THROTTLED: 1}
    return {pool_of(each, leaf): weight_ns * share for each, share in shares.items() if share}


def judge(sight: Sight, places: Sequence[Place], steady: int, others: Sequence[Module]) -> tuple[bool, Unnamed]:
    """Whether the thread was waiting, and what to keep of the look.

    `places` are the first look's, outermost first, and the first `steady` of them stayed in their calls. `others` are
    the modules that the later looks were in.
    """
    first, (waiting, native) = sight.first, interpret(places)
    waiting |= first.state == State.WAITING
    # The innermost frame makes no call, so it is taken to have stayed if its caller did and its module is the same.
    if steady == len(places) - 1 and all(module is places[-1].module for module in others):
        steady += 1
    kept = places[: steady * sight.is_paired]
    below_python = takewhile(lambda place: not is_interpreter(place.module.name), reversed(kept))
    calls = [api for place in below_python if (api := place.module.traced_at(place.offset))][::-1]
    calls += [sight.probed] if sight.probed else []
    if waiting:
        stayed = sight.is_paired and (bool(sight.probed) or interpret(kept)[0])
    elif first.state in BLOCKED or sight.awaits_gil:
        stayed = sight.is_paired and steady >= len(places) - 1
    else:
        stayed = sight.briefly.holds(lambda look: look.state not in (State.WAITING, *BLOCKED))
        stayed &= not any(module.is_runtime and not module.runs_user_code for module in others)
    is_sure = stayed and sight.python and (sight.python.is_whole or not (waiting or first.state in BLOCKED))
    if not is_sure:
        return waiting, Unnamed(None, native[-1:] if sight.python else native)
    called = tuple(dict.fromkeys(Called(api.lib, api.name) for api in calls))
    return waiting, Unnamed(sight.python, _worth_naming(kept), sight.awaits_gil, called)


def _worth_naming(places: Sequence[Place]) -> tuple[Place, ...]:
    """The user's machine code, with the interpreter's frames to merge it by, and what the last of them called."""
    last = max((index for index, place in enumerate(places) if place.module.is_users), default=-1)
    kept = [place for place in places[: last + 1] if place.module.is_users or is_interpreter(place.module.name)]
    rest = places[last + 1 :]
    if inside := [index for index, place in enumerate(rest) if is_interpreter(place.module.name)]:
        kept += [rest[index] for index in inside] if kept else []
        rest = rest[inside[-1] + 1 :]
    called = next((place for place in rest if place.module.traced_at(place.offset)), rest[0] if rest else None)
    return (*kept, called) if called else tuple(kept)


def named(look: Unnamed, native: Frames) -> Named:
    if not look.python:
        return Named(native)
    frames = merged(look.python, native, look.awaits_gil)
    if look.calls and look.python.is_whole and not any(frame.function == look.calls[0].name for frame in frames):
        # It ended in a tail call, or is taking the GIL again.
        last = max(index for index, frame in enumerate(frames) if frame.python or frame.own)
        frames = (*frames[: last + 1], Frame(look.calls[0].name, frames[-1].module))
    return Named(shortened(frames), look.calls if look.python.is_whole else ())


def shortened(frames: Frames) -> Frames:
    """Keeps the user's frames, the first few of the framework that the last of them called, and the native callee."""
    own = [index for index, frame in enumerate(frames) if frame.own]
    below = frames[own[-1] + 1 :] if own else frames
    framework = [frame for frame in below if frame.python][:_FRAMEWORK_FRAMES]
    called = [frame._replace(file="", line=0, inlined=False) for frame in below if not frame.python][-1:]
    return (*(frames[index] for index in own[-_DEEPEST_OWN:]), *framework, *called)


def bound(looks: defaultdict[Named, float]) -> None:
    """The least of a pool's stacks lose all but the user's innermost frame, and if that is not enough, that too."""
    for most, kept in ((_MOST_STACKS, 1), (2 * _MOST_STACKS, 0)):
        for look in sorted(looks, key=looks.__getitem__, reverse=True)[most:]:
            weight, own = looks.pop(look), [frame for frame in reversed(look.frames) if frame.own]
            looks[Named(tuple(own[:kept]), look.calls * kept)] += weight


def in_background(looks: Mapping[Named, float]) -> Iterator[tuple[Frames, float]]:
    """Of a service thread's sleep, the part that says something about the program, as shares of it."""
    for (frames, _), weight in looks.items():
        if any(frame.own and frame.python for frame in frames):
            yield (BACKGROUND, *frames), weight / sum(looks.values())
