"""Gathering the evidence on each thread: a first look, a watch on what it was doing then, and later looks."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress

from ebpf_trace.binaries.dwarf.unwind import Frame, Stack, Start, unwind
from ebpf_trace.errors import TraceError
from ebpf_trace.linux import procfs
from ebpf_trace.stuck import perf, probed
from ebpf_trace.stuck.look import Snapshot, Thread, look
from ebpf_trace.stuck.place import Place, place_of
from ebpf_trace.stuck.polling import Loop, is_poll, loop_around
from ebpf_trace.stuck.space import Space
from ebpf_trace.stuck.verdict import Evidence

_LATER_LOOKS = 8


def observe(spaces: Iterable[Space], wait_s: float) -> dict[Thread, Evidence]:
    """The evidence on the threads that run the user's code, each process's main thread first."""
    threads = [Thread(space, id) for space in spaces for id in procfs.threads(space.target.pid)]
    threads.sort(key=lambda thread: thread.id != thread.space.target.pid)
    first = look(threads)
    places = dict(_places(list(first.items())))
    pausing = {thread for thread, place in places.items() if place.snapshot.may_pause and not place.is_clear}
    places |= _places(list(look(pausing, pausing).items()))

    found = {}
    for thread, snapshot in first.items():
        place = places.get(thread)
        if thread.id == thread.space.target.pid or not place or not _is_helper(thread.space, place):
            found[thread] = Evidence(thread.id, [snapshot.state], [place] if place else [])
            found[thread].loop = _loop(thread.space, place) if place else None

    with ExitStack() as resources:
        watches = {}
        for thread, evidence in found.items():
            with suppress(OSError):  # Perf is refused, or a debugger has the debug registers.
                if watch := _watch(evidence):
                    watches[thread] = resources.enter_context(watch)
        # One more look is enough for a call that is watched. Other threads are judged by where they are mostly seen.
        sampled = [thread for thread, evidence in found.items() if thread not in watches or evidence.loop]
        later: list[tuple[Thread, Snapshot]] = []
        began = time.monotonic()
        for number in range(1, _LATER_LOOKS):
            due = began + wait_s * number / _LATER_LOOKS
            if time.monotonic() < due:
                time.sleep(max(0, due - time.monotonic()))
                later += look(sampled, pausing).items()
        time.sleep(max(0, began + wait_s - time.monotonic()))
        later += look(found, pausing).items()
        for thread, watch in watches.items():
            found[thread].moved = watch.tripped()

    for thread, snapshot in later:
        found[thread].states.append(snapshot.state)
    for thread, place in _places(later):
        found[thread].places.append(place)
    return found


def _stacks(starts: Sequence[tuple[Space, Frame, bytes]]) -> list[Stack | None]:
    """Unwinds each user's threads with that user's rights."""
    owners = {space: (space.target.uid, space.target.gid) for space in {space for space, _, _ in starts}}
    by_owner = defaultdict(list)
    for index, (space, _, _) in enumerate(starts):
        by_owner[owners[space]].append(index)
    stacks: dict[int, Stack | None] = {}
    for owner, indexes in by_owner.items():
        theirs = [Start(space.code, frame, memory) for space, frame, memory in map(starts.__getitem__, indexes)]
        stacks.update(zip(indexes, unwind(theirs, *owner, starts[indexes[0]][0].root), strict=True))
    return [stacks[index] for index in range(len(starts))]


def _places(snapshots: Sequence[tuple[Thread, Snapshot]]) -> list[tuple[Thread, Place]]:
    snapshots = [(thread, snapshot) for thread, snapshot in snapshots if snapshot.registers]
    stacks = _stacks([(thread.space, Frame(each.registers), each.stack) for thread, each in snapshots])
    if stacks and not any(stacks):
        raise TraceError(
            "The unwinder gave no answer.",
            "Install elfutils 0.188 or later: `apt install libdw1` or `dnf install elfutils-libs`.",
        )
    places = [
        (thread, place_of(thread.space, snapshot, stack))
        for (thread, snapshot), stack in zip(snapshots, stacks, strict=True)
        if stack
    ]
    return _past_probes(places)


def _past_probes(places: Sequence[tuple[Thread, Place]]) -> list[tuple[Thread, Place]]:
    guesses = [probed.guesses(thread.space, place) for thread, place in places]
    starts = [
        (thread.space, guess.frame, place.snapshot.stack[guess.frame.sp - place.stack.frames[0].sp :])
        for (thread, place), theirs in zip(places, guesses, strict=True)
        for guess in theirs
    ]
    stacks = iter(_stacks(starts))
    found = []
    for (thread, place), theirs in zip(places, guesses, strict=True):
        stack = probed.mended(place, [(guess, next(stacks)) for guess in theirs])
        found.append((thread, place_of(thread.space, place.snapshot, stack) if stack else place))
    return found


def _is_helper(space: Space, place: Place) -> bool:
    """A library's progress thread or an idle worker: in no call, and asleep or in none of the user's code."""
    return place.call is None and (not place.own or place.snapshot.state == "S") and not _loop(space, place)


def _loop(space: Space, place: Place) -> Loop | None:
    if place.call and not is_poll(place.call.api) and place.call.api.worth:
        return None
    # The innermost frame may be in the PLT.
    frames = place.own[:2] if place.own and place.own[0].exact else place.own[:1]
    return next(filter(None, (loop_around(space, frame) for frame in frames)), None)


def _watch(evidence: Evidence) -> perf.Watch | None:
    if evidence.loop:
        fits = len(evidence.loop.exits) <= perf.MAX_WATCHED
        return perf.Watch(evidence.thread, executed=evidence.loop.exits) if fits else None
    call = evidence.places[0].call if evidence.places else None
    return perf.Watch(evidence.thread, written=[call.slot]) if call and not is_poll(call.api) else None
