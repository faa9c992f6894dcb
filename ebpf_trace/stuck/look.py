"""One look at many threads, each by the gentlest means that works.

A thread that is off the CPU is read from /proc, and a running one is sampled by perf. A thread is paused only where
perf is refused, or where /proc gave too few registers to unwind it.
"""

import select
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from ebpf_trace.stuck import pause, perf
from ebpf_trace.stuck.space import Space
from ebpf_trace.targets import procfs

_SYSCALL_ARGUMENTS = ("rdi", "rsi", "rdx", "r10", "r8", "r9")
_IN_USER_MODE_S = 0.2
_LIMIT_S = 0.6
_RECHECK_MS = 10


class Thread(NamedTuple):
    space: Space
    id: int


class Snapshot(NamedTuple):
    state: str
    """As in /proc: R, S, D, T or t."""
    registers: dict[str, int]
    """Empty if they could not be had."""
    stack: bytes = b""
    may_pause: bool = False
    """It has only the registers that /proc shows, and could be paused for the rest."""


def look(threads: Iterable[Thread], pausing: Collection[Thread] = ()) -> dict[Thread, Snapshot]:
    """A snapshot of each thread that still exists. Those in `pausing` are paused if they sleep, and it is safe."""
    found = {thread: snapshot for thread in threads if (snapshot := _from_proc(thread))}
    running = [thread for thread, snapshot in found.items() if snapshot.state == "R"]
    refused = _sample(running, found)
    wanted = {thread.id: thread for thread in (*refused, *pausing) if thread in found}

    def still_safe(id: int) -> bool:
        snapshot = found[wanted[id]] = _from_proc(wanted[id]) or found[wanted[id]]
        return snapshot.may_pause or (snapshot.state == "R" and not snapshot.registers)

    def copy(id: int, registers: dict[str, int]) -> None:
        thread = wanted[id]
        found[thread] = Snapshot(found[thread].state, registers, thread.space.stack(registers["rsp"]))

    wanted = {id: thread for id, thread in wanted.items() if found[thread].may_pause or thread in refused}
    if wanted:
        pause.pause(filter(still_safe, wanted), copy, _LIMIT_S)
    return found


def _from_proc(thread: Thread) -> Snapshot | None:
    """A running thread shows no registers there."""
    pid = thread.space.target.pid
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
        stack = thread.space.stack(sp)
        if procfs.read(path) != line:
            return Snapshot("R", {})
    except OSError:
        return Snapshot(stat.state, {})
    registers = dict(zip(_SYSCALL_ARGUMENTS, arguments, strict=False)) | {"rsp": sp, "rip": pc}
    return Snapshot(stat.state, registers, stack, stat.state == "S" and number in pause.HARMLESS)


def _sample(threads: Iterable[Thread], found: dict[Thread, Snapshot]) -> set[Thread]:
    """Put samples of running threads in `found`, and give those threads for which perf is refused."""
    samplers: dict[Thread, perf.Sampler] = {}
    refused = set()
    began = time.monotonic()
    in_kernel = False

    def restart(thread: Thread) -> None:
        sampler = perf.Sampler(thread.id, in_kernel)
        if thread in samplers:
            samplers[thread].close()
        samplers[thread] = sampler

    try:
        for thread in threads:
            try:
                restart(thread)
            except OSError:
                refused.add(thread)
        while samplers and time.monotonic() < began + _LIMIT_S:
            # A sample in the kernel may catch a thread halfway through a uprobe, so that is the second choice.
            if not in_kernel and time.monotonic() > began + _IN_USER_MODE_S:
                in_kernel = True
                for thread in [thread for thread, sampler in samplers.items() if not sampler.read()]:
                    with suppress(OSError):
                        restart(thread)
            ready = select.poll()
            for sampler in samplers.values():
                ready.register(sampler.fd, select.POLLIN)
            ready.poll(_RECHECK_MS)
            for thread, sampler in list(samplers.items()):
                sample = sampler.read()
                if sample and sample[0]["rip"] in thread.space.probe_area:
                    with suppress(OSError):
                        restart(thread)
                    continue
                if sample:
                    found[thread] = Snapshot("R", sample[0], thread.space.stack(sample[0]["rsp"], sample[1]))
                elif (snapshot := _from_proc(thread)) is None:
                    del found[thread]
                elif snapshot.state == "R":
                    continue
                else:
                    found[thread] = snapshot
                samplers.pop(thread).close()
    finally:
        for sampler in samplers.values():
            sampler.close()
    return refused
