"""Copies the registers and stacks of threads, each in the way that disturbs it least.

A thread that is off the CPU is read from /proc, and a running one is sampled by perf. A thread is paused only where
perf gives no sample, or where /proc gave too few registers to unwind it.
"""

import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from ebpf_trace.linux import procfs, ptrace
from ebpf_trace.linux.registers import NATIVE, PC, SP
from ebpf_trace.linux.waiting_calls import NAMES
from ebpf_trace.process.stacks import pause
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.sampler import Sampler

_LIMIT_S = 0.5
_FIRST_NAP_S, _LONGEST_NAP_S = 0.001, 0.05


class Thread(NamedTuple):
    image: ProcessImage
    id: int


class Snapshot(NamedTuple):
    """A copy of one thread's registers and stack."""

    state: str
    """The scheduler's state, as in /proc: R, S, D, T or t."""
    registers: dict[str, int]
    """Empty if they could not be read."""
    stack: bytes = b""
    may_pause: bool = False
    """Whether it has only the few registers that /proc shows, and the thread can safely be paused to get the rest."""


def take_snapshots(threads: Iterable[Thread], pausing: Collection[Thread] = ()) -> dict[Thread, Snapshot]:
    """Takes a snapshot of each thread that still exists. A sleeping thread in `pausing` is paused, if that is safe."""
    found = {thread: snapshot for thread in threads if (snapshot := _from_proc(thread))}
    _sample([thread for thread, snapshot in found.items() if snapshot.state == "R"], found)

    def needs_pause(thread: Thread) -> bool:
        snapshot = found[thread]
        if thread.image.asleep is not None:
            return False
        if snapshot.state != "R":
            return snapshot.may_pause and thread in pausing
        # A running thread may be entering any system call, which the pause would then make fail.
        return not snapshot.registers and ptrace.CAN_HIDE_INTERRUPTION

    def still_needs_pause(id: int) -> bool:
        found[wanted[id]] = _from_proc(wanted[id]) or found[wanted[id]]
        return needs_pause(wanted[id])

    def copy(id: int, registers: dict[str, int]) -> None:
        thread = wanted[id]
        found[thread] = Snapshot(found[thread].state, registers, thread.image.stack(registers[SP]))

    if wanted := {thread.id: thread for thread in found if needs_pause(thread)}:
        pause.pause(filter(still_needs_pause, wanted), copy, _LIMIT_S)
    return found


def _from_proc(thread: Thread) -> Snapshot | None:
    """Takes a snapshot from /proc, which shows no registers for a running thread. None if the thread has ended."""
    pid = thread.image.handle.pid
    stat = procfs.stat(pid, thread.id)
    if stat is None or not stat.has_memory:
        return None
    if stat.state == "R":
        return Snapshot("R", {})
    path = f"/proc/{pid}/task/{thread.id}/syscall"
    try:
        line = procfs.read(path)
        if line.startswith(b"running"):
            return Snapshot("R", {})
        number, *arguments, sp, pc = (int(word, 0) for word in line.split())
        stack = thread.image.stack(sp)
        if procfs.read(path) != line:
            return Snapshot("R", {})
    except OSError:
        return Snapshot(stat.state, {})
    registers = dict(zip(NATIVE.system_call_arguments, arguments, strict=False)) | {SP: sp, PC: pc}
    if (asleep := thread.image.asleep) is not None:
        known = asleep.get(thread.id, {})
        is_there = (known.get(SP), known.get(PC)) == (sp, pc)
        return Snapshot(stat.state, known | registers if is_there else registers, stack)
    return Snapshot(stat.state, registers, stack, stat.state == "S" and NAMES.get(number) in pause.HARMLESS)


def _sample(threads: Sequence[Thread], found: dict[Thread, Snapshot]) -> None:
    """Samples running threads into `found`. A thread is left as it is if perf refuses, or no sample comes in time."""
    samplers: dict[Thread, Sampler] = {}

    def start(thread: Thread) -> None:
        # A sample in the kernel could catch a traced thread halfway through a uprobe, which on x86-64 alters its stack.
        # It also takes privileges, so we fall back on sampling in user mode.
        for in_kernel in (False,) if thread.image.probe_area and not NATIVE.link else (True, False):
            with suppress(OSError):
                samplers[thread] = Sampler(thread.id, in_kernel)
                return

    try:
        for thread in threads:
            start(thread)
        deadline, nap_s = time.monotonic() + _LIMIT_S, _FIRST_NAP_S
        while samplers and time.monotonic() < deadline:
            time.sleep(nap_s)
            nap_s = min(2 * nap_s, _LONGEST_NAP_S)
            for thread, sampler in list(samplers.items()):
                if sample := sampler.read():
                    samplers.pop(thread).close()
                    registers, stack = sample
                    if registers[PC] in thread.image.probe_area:
                        start(thread)
                        nap_s = _FIRST_NAP_S
                    else:
                        found[thread] = Snapshot("R", registers, thread.image.stack(registers[SP], stack))
                elif (snapshot := _from_proc(thread)) is None or snapshot.state != "R":
                    samplers.pop(thread).close()
                    found[thread] = snapshot or found[thread]
    finally:
        for sampler in samplers.values():
            sampler.close()
