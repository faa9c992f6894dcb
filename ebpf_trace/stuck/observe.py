"""Gathers the evidence on each thread.

It takes a first look, sets breakpoints that fire if the thread moves on from there, and takes more looks as it waits.
"""

import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from ebpf_trace.linux import procfs
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.look import Look
from ebpf_trace.process.stacks.snapshots import Snapshot, Thread, take_snapshots
from ebpf_trace.process.stacks.unwinding import take_looks, unwind_snapshots
from ebpf_trace.stuck.breakpoints import MAX_BREAKPOINTS, Breakpoints
from ebpf_trace.stuck.polling import Loop, is_poll, loop_around
from ebpf_trace.stuck.progress import is_programs, naps
from ebpf_trace.stuck.verdict import Evidence

_LATER_LOOKS = 8


def observe(images: Iterable[ProcessImage], wait_s: float) -> tuple[dict[Thread, Evidence], int]:
    """Observes for `wait_s` the threads that run the user's code. The main threads come first in the result.

    It also returns when, by the monotonic clock, every thread had been seen for the first time.
    """
    threads = [Thread(image, id) for image in images for id in procfs.threads(image.handle.pid)]
    threads.sort(key=lambda thread: thread.id != thread.image.handle.pid)
    first = take_looks(threads)
    seen_ns = time.monotonic_ns()

    found = {}
    for thread, state in first.states.items():
        look = first.looks.get(thread)
        if thread.id == thread.image.handle.pid or not look or not _is_helper(thread.image, look):
            found[thread] = Evidence(thread.id, [state], [look] if look else [])
            found[thread].loop = _loop(thread.image, look) if look else None

    with ExitStack() as resources:
        watches = {}
        for thread, evidence in found.items():
            with suppress(OSError):  # Perf is refused, or a debugger has the debug registers.
                if watch := _watch(evidence):
                    watches[thread] = resources.enter_context(watch)
        # A call with a breakpoint needs only one more look. Other threads are judged by where most looks find them.
        sampled = [thread for thread, evidence in found.items() if thread not in watches or evidence.loop]
        # A loop of naps may keep its count in a register that /proc does not show.
        napping = {thread for thread in found if (look := first.looks.get(thread)) and _may_count(thread.image, look)}
        later: list[tuple[Thread, Snapshot]] = list(take_snapshots(napping, napping).items())
        began = time.monotonic()
        for number in range(1, _LATER_LOOKS):
            due = began + wait_s * number / _LATER_LOOKS
            if time.monotonic() < due:
                time.sleep(max(0, due - time.monotonic()))
                later += take_snapshots(sampled, first.paused).items()
        time.sleep(max(0, began + wait_s - time.monotonic()))
        later += take_snapshots(found, first.paused | napping).items()
        for thread, watch in watches.items():
            found[thread].moved = watch.tripped()

    for thread, snapshot in later:
        found[thread].states.append(snapshot.state)
    for thread, look in unwind_snapshots(later):
        found[thread].looks.append(look)
    return found, seen_ns


def _is_helper(image: ProcessImage, look: Look) -> bool:
    """Whether it is a library's progress thread or an idle one: in no call, and outside the program's code."""
    is_idle = not look.own or (look.snapshot.state == "S" and not is_programs(image, look))
    return look.call is None and is_idle and not _loop(image, look)


def _may_count(image: ProcessImage, look: Look) -> bool:
    return look.snapshot.may_pause and naps(image, look) and not _loop(image, look)


def _loop(image: ProcessImage, look: Look) -> Loop | None:
    """The polling loop that the thread is in, if any."""
    if look.call and not is_poll(look.call.api) and look.call.api.worth:
        return None
    # The innermost frame may be in the PLT.
    frames = look.own[:2] if look.own and look.own[0].exact else look.own[:1]
    return next(filter(None, (loop_around(image, frame) for frame in frames)), None)


def _watch(evidence: Evidence) -> Breakpoints | None:
    """Sets breakpoints on the exits of the thread's polling loop, or else on its call's return address."""
    if evidence.loop:
        fits = len(evidence.loop.exits) <= MAX_BREAKPOINTS
        return Breakpoints(evidence.thread, executed=evidence.loop.exits) if fits else None
    call = evidence.looks[0].call if evidence.looks else None
    return Breakpoints(evidence.thread, written=[call.slot]) if call and not is_poll(call.api) else None
