"""Takes looks at threads: turns snapshots of their registers and stacks into frames."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ebpf_trace.binaries.dwarf.unwind import Frame, Stack, Start, Unwinder
from ebpf_trace.errors import TraceError
from ebpf_trace.process.stacks import return_probes
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.look import Look, interpret
from ebpf_trace.process.stacks.snapshots import Snapshot, Thread, take_snapshots


class Looks(NamedTuple):
    states: dict[Thread, str]
    """The scheduler's state of each thread that still exists, in the order in which the threads were given."""
    looks: dict[Thread, Look]
    """A thread is missing here if its registers could not be read."""
    paused: set[Thread]
    """The sleeping threads that could not be unwound without a pause. Pass them to later calls of `take_snapshots`."""


def take_looks(threads: Iterable[Thread]) -> Looks:
    """Takes one look at each thread. A sleeping thread is paused only if what /proc shows of it cannot be unwound."""
    snapshots = take_snapshots(threads)
    looks = dict(unwind_snapshots(snapshots.items()))
    paused = {thread for thread, look in looks.items() if look.snapshot.may_pause and not look.is_clear}
    looks |= unwind_snapshots(take_snapshots(paused, paused).items())
    return Looks({thread: snapshot.state for thread, snapshot in snapshots.items()}, looks, paused)


def unwind_snapshots(snapshots: Iterable[tuple[Thread, Snapshot]]) -> list[tuple[Thread, Look]]:
    """Unwinds each snapshot that has registers. Each call starts a child process, so pass many snapshots at once."""
    usable = [(thread, snapshot) for thread, snapshot in snapshots if snapshot.registers]
    stacks = _unwind([(thread.image, Frame(snapshot.registers), snapshot.stack) for thread, snapshot in usable])
    if stacks and not any(stacks):
        raise TraceError(
            "The unwinder gave no answer.",
            "Install elfutils: `apt install libdw1` or `dnf install elfutils-libs`.",
        )
    looks = [
        (thread, interpret(thread.image, snapshot, stack))
        for (thread, snapshot), stack in zip(usable, stacks, strict=True)
        if stack
    ]
    return _past_return_probes(looks)


def _unwind(starts: Sequence[tuple[ProcessImage, Frame, bytes]]) -> list[Stack | None]:
    """Unwinds from each frame, given the stack memory above it. Each user's threads are unwound with their rights."""
    owners = {image: (image.handle.uid, image.handle.gid) for image in {image for image, _, _ in starts}}
    by_owner = defaultdict(list)
    for index, (image, _, _) in enumerate(starts):
        by_owner[owners[image]].append(index)
    stacks: dict[int, Stack | None] = {}
    for owner, indexes in by_owner.items():
        theirs = [Start(image.code, frame, memory) for image, frame, memory in map(starts.__getitem__, indexes)]
        stacks.update(zip(indexes, Unwinder().unwind(theirs, *owner, starts[indexes[0]][0].root), strict=True))
    return [stacks[index] for index in range(len(starts))]


def _past_return_probes(looks: Sequence[tuple[Thread, Look]]) -> list[tuple[Thread, Look]]:
    """Completes the stacks that end at a tracer's return probe, where that is possible."""
    guesses = [return_probes.guesses(thread.image, look) for thread, look in looks]
    starts = [
        (thread.image, guess.frame, look.snapshot.stack[guess.frame.sp - look.stack.frames[0].sp :])
        for (thread, look), theirs in zip(looks, guesses, strict=True)
        for guess in theirs
    ]
    stacks = iter(_unwind(starts))
    found = []
    for (thread, look), theirs in zip(looks, guesses, strict=True):
        stack = return_probes.completed(look, [(guess, next(stacks)) for guess in theirs])
        found.append((thread, interpret(thread.image, look.snapshot, stack) if stack else look))
    return found
