"""Gathers the evidence on each thread.

It takes a first look, sets breakpoints that fire if the thread moves on from there, and takes more looks as it waits.
"""

import re
import time
from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from ebpf_trace.binaries.dwarf.unwind import is_trampoline
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.linux import procfs
from ebpf_trace.linux.registers import NATIVE
from ebpf_trace.process.python.merge import PythonThread
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.look import Look
from ebpf_trace.process.stacks.snapshots import Snapshot, Thread, take_snapshots
from ebpf_trace.process.stacks.unwinding import Looks, take_looks, unwind_snapshots
from ebpf_trace.profile.waits import WaitsFor
from ebpf_trace.stuck.breakpoints import MAX_BREAKPOINTS, Breakpoints
from ebpf_trace.stuck.libraries import libraries_on_stack
from ebpf_trace.stuck.polling import Loop, is_poll, loop_around, waiting_loop
from ebpf_trace.stuck.progress import is_programs, naps
from ebpf_trace.stuck.python_threads import PythonThreads
from ebpf_trace.stuck.system_calls import wait_of
from ebpf_trace.stuck.verdict import Evidence

_LATER_LOOKS = 8
_SETTLING_S = 0.3
_WORK_SHARE = 0.02


class Observed(NamedTuple):
    evidence: dict[Thread, Evidence]
    """For the threads that run the user's code or Python. The main threads come first."""
    others: dict[ProcessImage, list[Evidence]]
    """For the other threads, which get only a first look."""
    watched_ns: tuple[int, int]
    """It begins when, by the monotonic clock, every thread had been seen for the first time."""


def observe(
    images: Sequence[ProcessImage], python: PythonThreads, in_families: Container[ProcessImage], wait_s: float
) -> Observed:
    """Observes the threads for `wait_s`. `in_families` has the processes that have children, and those children."""
    threads = [Thread(image, id) for image in images for id in procfs.threads(image.handle.pid)]
    threads.sort(key=lambda thread: thread.id != thread.image.handle.pid)
    frames = python.read()
    first = take_looks(threads)
    seen_ns = time.monotonic_ns()

    every, found = _first_evidence(first, frames)
    with ExitStack() as resources:
        watches = {}
        for thread, evidence in found.items():
            with suppress(OSError):  # Perf is refused, or a debugger has the debug registers.
                if watch := _watch(evidence):
                    watches[thread] = resources.enter_context(watch)
        # A call with a breakpoint needs only one more look. Other threads are judged by where most looks find them.
        sampled = [thread for thread, evidence in found.items() if thread not in watches or evidence.loop]
        # A loop of naps may keep its count in a register that /proc does not show.
        native = found.keys() - frames
        napping = {thread for thread in native if (look := first.looks.get(thread)) and _may_count(thread.image, look)}
        later: list[tuple[Thread, Snapshot]] = list(take_snapshots(napping, napping).items())
        # Our pauses make a thread run, so the clocks are read between them.
        _await_sleep(first.paused | napping)
        before = {thread: procfs.ran_ns(thread.id) or 0 for thread in every}
        transfers = {thread: _transfers(thread) for thread in frames}
        began = time.monotonic()
        for number in range(1, _LATER_LOOKS):
            due = began + wait_s * number / _LATER_LOOKS
            if time.monotonic() < due:
                time.sleep(max(0, due - time.monotonic()))
                woken = {thread for thread in first.paused if procfs.ran_ns(thread.id) != before[thread]}
                unchanged = first.paused - woken
                later += take_snapshots([thread for thread in sampled if thread not in unchanged], woken).items()
        time.sleep(max(0, began + wait_s - time.monotonic()))
        for thread, evidence in every.items():
            evidence.clock_ns = procfs.ran_ns(thread.id) or 0
            evidence.ran_ns = abs(evidence.clock_ns - before[thread])
            evidence.has_worked = evidence.ran_ns > _WORK_SHARE * max(wait_s, 1) * 1e9
        for thread, evidence in found.items():
            evidence.wait = wait_of(thread.image, thread.id)
        for thread, read in python.read().items():
            if thread in found:
                found[thread].python.append(read)
                found[thread].transfers = _transfers(thread)
        later += take_snapshots(found, first.paused | napping).items()
        for thread, watch in watches.items():
            found[thread].moved = watch.tripped()

    for thread, snapshot in later:
        found[thread].states.append(snapshot.state)
    for thread, look in unwind_snapshots(later):
        found[thread].looks.append(look)
    others = defaultdict(list)
    for thread, evidence in every.items():
        if thread not in found:
            others[thread.image].append(evidence)
        elif evidence.python:
            is_silent = evidence.transfers == transfers.get(thread)
            python.interpret(thread.image, evidence, thread.image in in_families, is_silent)
        else:
            evidence.only_waits = _waiting_loop(thread.image, evidence)
    return Observed(found, others, (seen_ns, seen_ns + round(wait_s * 1e9)))


def _first_evidence(
    first: Looks, frames: Mapping[Thread, PythonThread]
) -> tuple[dict[Thread, Evidence], dict[Thread, Evidence]]:
    """That of every thread, and of those among them that are worth more looks."""
    # A thread at a region's end, or between regions, has no call of the runtime's on its stack.
    teams = with_role(Role.THREADS)
    in_team = {thread for thread, look in first.looks.items() if teams & libraries_on_stack(thread.image, look)}
    with_idle_team = {thread.image for thread in in_team if not first.looks[thread].own}
    every, found = {}, {}
    for thread, state in first.states.items():
        look = first.looks.get(thread)
        every[thread] = evidence = Evidence(thread.id, [state], [look] if look else [])
        is_main = thread.id == thread.image.handle.pid
        if is_main or thread in frames or not look or not _is_helper(thread.image, look):
            found[thread] = evidence
            evidence.python += [frames[thread]] if thread in frames else []
            evidence.loop = _loop(thread.image, look) if look and not evidence.python else None
            evidence.holds_up_team = thread.image in with_idle_team and thread in in_team and bool(look and look.own)
    return every, found


def _waiting_loop(image: ProcessImage, evidence: Evidence) -> WaitsFor | None:
    looks = [look for look in evidence.looks if look.own and not look.call]
    if not looks or len(looks) < len(evidence.looks) or len({look.own[0].sp for look in looks}) > 1:
        return None
    kinds = {waiting_loop(image, frame) for frame in {look.own[0].pc: look.own[0] for look in looks}.values()}
    return kinds.pop() if len(kinds) == 1 else None


def _transfers(thread: Thread) -> int:
    with suppress(OSError):
        return sum(map(int, re.findall(rb"sysc[rw]: (\d+)", procfs.read(f"/proc/{thread.id}/task/{thread.id}/io"))))
    return 0


def _await_sleep(paused: Collection[Thread]) -> None:
    """Lets the threads that were paused go back into their waits."""
    deadline = time.monotonic() + _SETTLING_S
    for thread in paused:
        while (stat := procfs.stat(thread.image.handle.pid, thread.id)) and stat.state in "Rt":
            if time.monotonic() > deadline:
                return
            time.sleep(0.001)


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
    if not call or is_poll(call.api):
        return None
    if not NATIVE.link:  # The next call from the same frame overwrites it.
        return Breakpoints(evidence.thread, written=[call.caller.slot])
    # The next call may keep its own elsewhere. A return probe's trampoline is shared by the calls within this one.
    return None if is_trampoline(call.caller.pc) else Breakpoints(evidence.thread, executed=[call.caller.pc])
