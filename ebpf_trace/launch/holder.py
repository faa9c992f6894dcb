"""Holding a started command's processes, with ptrace, at each moment when they may gain code to probe.

The moments are a fork, an exec, and a change to the loaded libraries, for which the loader probe sends SIGURG. Every
other stop is passed on as if we were not there. When the holding thread ends, or the tracer is killed, the kernel lets
go of everything without waking it.
"""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from ebpf_trace.errors import TraceError
from ebpf_trace.launch import programs
from ebpf_trace.linux import procfs, ptrace
from ebpf_trace.linux.ptrace import Change

WAKE_SIGNAL = signal.SIGRTMIN
"""Interrupts a holding thread's wait. The process must have a handler for it."""

_CHANGES_PER_SWEEP = 256
_WITHDRAW_S = 1.0


class Probes(Protocol):
    """The part of the tracer that a holder drives."""

    def hold(self, pid: int) -> None: ...
    def loaded(self, pid: int, in_time: bool) -> None: ...
    def signalled(self, pid: int) -> int: ...
    def release(self, pid: int) -> None: ...


@dataclass(slots=True)
class _Process:
    held: bool = False
    """Not yet, while it still runs the supervisor's code or borrows its parent's memory after vfork."""
    answered: int = 0
    """How many of the loader probe's signals are accounted for."""
    leaving: bool = False
    """To be let go as soon as the libraries that it starts with are probed."""


class Holder:
    """One command and its descendants. Holding begins at once: `seized` is told None, or why the kernel refused."""

    def __init__(
        self, pid: int, probes: Probes, seized: Callable[[OSError | None], None], execed: Callable[[int], None]
    ) -> None:
        self._probes = probes
        self._execed = execed
        self._processes = {pid: _Process()}
        self._pid_of = {pid: pid}
        self._stopping = False
        self._thread = threading.Thread(target=self._run, args=(pid, seized), name=f"holder {pid}", daemon=True)
        self._thread.start()

    def ask_to_stop(self) -> bool:
        """Whether it has stopped. Repeat it: a signal just before the thread starts to wait wakes nothing."""
        self._stopping = True
        if self._thread.is_alive() and self._thread.native_id:
            ptrace.wake(self._thread.native_id, WAKE_SIGNAL)
        return not self._thread.is_alive()

    def _run(self, pid: int, seized: Callable[[OSError | None], None]) -> None:
        try:
            ptrace.seize(pid)
        except OSError as error:
            with suppress(TraceError):
                self._probes.hold(pid)
                self._probes.release(pid)
            seized(error)
            return
        seized(None)
        try:
            with suppress(ChildProcessError):  # nobody is left
                self._follow()
        finally:
            self._let_go_of_all()

    def _follow(self) -> None:
        changes = 0
        while not self._stopping:
            if change := ptrace.next_change():
                self._handle(change)
            changes += 1
            if changes % _CHANGES_PER_SWEEP == 0:
                # The kernel offers the youngest stopped thread first, so a storm of signals could starve older ones.
                self._sweep()

    def _sweep(self) -> None:
        for thread in list(self._pid_of):
            if change := _peek(thread):
                self._handle(change)

    def _handle(self, change: Change) -> None:
        thread = change.thread
        if change.ended:
            ptrace.collect(thread)
            self._forget(thread)
            return
        with suppress(ProcessLookupError):  # killed while it was stopped: its end is reported next
            if thread not in self._pid_of:
                self._meet(thread)
            if change.event == 0:
                self._on_signal(thread, change.signal)
            elif change.event == ptrace.EVENT_EXEC:
                self._on_exec(thread)
            elif change.event == ptrace.EVENT_VFORK:
                self._on_vfork(thread)
            elif change.event != ptrace.EVENT_STOP:
                ptrace.resume(thread)
            elif change.signal == signal.SIGTRAP:
                ptrace.hide_interruption(thread)
                ptrace.resume(thread)
            else:
                ptrace.stay_stopped(thread)

    def _meet(self, thread: int) -> None:
        """A new thread or process, at its first stop. That may be reported before its parent's event."""
        status = procfs.status(thread)
        if not status:
            raise ProcessLookupError
        self._pid_of[thread] = pid = int(status[b"Tgid"][0])
        if pid == thread:
            self._processes[pid] = _Process()
            if not self._was_vforked(pid, int(status[b"PPid"][0])):
                self._hold(pid)

    def _was_vforked(self, pid: int, parent: int) -> bool:
        """A miss costs only a needless hold."""
        change = _peek(parent) if parent in self._pid_of else None
        with suppress(ProcessLookupError):
            return change is not None and change.event == ptrace.EVENT_VFORK and ptrace.event_thread(parent) == pid
        return False

    def _on_vfork(self, thread: int) -> None:
        child = ptrace.event_thread(thread)
        if child not in self._pid_of and _is_ours(child):
            self._pid_of[child] = child
            self._processes[child] = _Process()
        ptrace.resume(thread)

    def _on_exec(self, pid: int) -> None:
        ptrace.acknowledge_exec(pid)
        if (former := ptrace.event_thread(pid)) != pid:
            self._pid_of.pop(former, None)
        self._execed(pid)
        self._hold(pid)
        process = self._processes[pid]
        process.leaving = programs.needs_ptrace(pid)
        if process.leaving and (not process.held or not programs.has_loader(pid) or _has_urgent(pid, pid, b"SigBlk")):
            self._let_go(pid)  # no signal will come
        else:
            ptrace.resume(pid)

    def _hold(self, pid: int) -> None:
        if not self._stopping:
            with suppress(TraceError):
                self._probes.hold(pid)
                self._processes[pid].held = True

    def _on_signal(self, thread: int, number: int) -> None:
        pid = self._pid_of[thread]
        if number == signal.SIGURG and self._answer_loader(pid, thread):
            number = 0
            if self._processes[pid].leaving and thread == pid and programs.has_libraries(pid):
                self._let_go(pid)
                return
        ptrace.hide_interruption(thread)
        ptrace.resume(thread, number)

    def _answer_loader(self, pid: int, thread: int) -> bool:
        """Deal with a SIGURG if it is the loader probe's.

        Only a socket's urgent data looks the same, so the probe's count decides. Ours stops the thread in the loader's
        code, unless it was blocked: then it comes out of the system call that unblocks it, perhaps several in one.
        """
        process = self._processes.get(pid)
        if process is None or not process.held or not ptrace.signal_is_from_kernel(thread):
            return False
        late = ptrace.in_system_call(thread)
        if self._stopping and not late:
            return True
        with suppress(TraceError):
            owed = self._probes.signalled(pid) - process.answered
            if owed <= 0:
                return False
            elsewhere = sum(_has_urgent(pid, other) for other in procfs.threads(pid)) if late or owed > 1 else 0
            if late and owed <= elsewhere:
                return False
            process.answered += max(owed - elsewhere, 1)
            if not self._stopping:
                self._probes.loaded(pid, in_time=not late and owed - elsewhere <= 1)
        return True

    def _let_go(self, pid: int) -> None:
        """Only before the program's own code has run, when it has one thread."""
        self._release(pid)
        ptrace.detach(pid)
        self._forget(pid)

    def _release(self, pid: int) -> None:
        if self._processes[pid].held:
            with suppress(TraceError):
                self._probes.release(pid)

    def _forget(self, thread: int) -> None:
        self._pid_of.pop(thread, None)
        self._processes.pop(thread, None)

    def _let_go_of_all(self) -> None:
        self._stopping = True
        for pid in self._processes:
            self._release(pid)
        deadline = time.monotonic() + _WITHDRAW_S
        for thread, pid in list(self._pid_of.items()):
            if _has_urgent(pid, thread) and _has_urgent(pid, thread, b"SigBlk") and self._is_owed(pid):
                with suppress(ProcessLookupError, ChildProcessError):
                    self._withdraw(thread, deadline)
        self._sweep()

    def _is_owed(self, pid: int) -> bool:
        process = self._processes.get(pid)
        with suppress(TraceError):
            return process is not None and process.held and self._probes.signalled(pid) > process.answered
        return False

    def _withdraw(self, thread: int, deadline: float) -> None:
        """Take back a SIGURG that the thread has blocked, by unblocking it for one stop."""
        ptrace.interrupt(thread)
        while (change := ptrace.next_change(thread)) is None:
            if time.monotonic() > deadline:
                return
        if _is_plain_stop(change) and ptrace.kernel_has_queued(thread, signal.SIGURG):
            ptrace.hide_interruption(thread)
            ptrace.set_blocked(thread, signal.SIGURG, False)
            ptrace.resume(thread)
            # With a signal due, the thread stops again before it runs any code.
            while (change := ptrace.next_change(thread)) is None:
                pass
            if not change.ended:
                ptrace.set_blocked(thread, signal.SIGURG, True)
                if (change.event, change.signal) == (0, signal.SIGURG):
                    ptrace.resume(thread)
                    return
        self._handle(change)


def _is_plain_stop(change: Change) -> bool:
    return not change.ended and (change.event, change.signal) == (ptrace.EVENT_STOP, signal.SIGTRAP)


def _peek(thread: int) -> Change | None:
    try:
        return ptrace.next_change(thread, block=False)
    except ChildProcessError:
        return None


def _is_ours(thread: int) -> bool:
    """Whether this thread of the tracer still has it."""
    try:
        ptrace.next_change(thread, block=False)
    except ChildProcessError:
        return False
    return True


def _has_urgent(pid: int, thread: int, which: bytes = b"SigPnd") -> bool:
    """Whether SIGURG is in one of the thread's signal sets."""
    return bool(int(procfs.status(pid, thread).get(which, [b"0"])[0], 16) >> (signal.SIGURG - 1) & 1)
