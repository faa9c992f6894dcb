"""Holding a started command's processes, with ptrace, at each moment when they may gain code to probe.

The moments are a fork, an exec, and a change to the loaded libraries. For the last, a probe on the dynamic loader sends
SIGURG to the loading thread, and ptrace stops the thread at that signal. Every other stop is passed on as it would
happen untraced. When the holding thread ends, or the tracer is killed, the kernel detaches from every process without
waking it.
"""

import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from ebpf_trace.errors import TraceError
from ebpf_trace.launch.root_side import executable
from ebpf_trace.linux import procfs, ptrace
from ebpf_trace.linux.ptrace import Change

WAKE_SIGNAL = signal.SIGRTMIN
"""Interrupts a holding thread's wait. The process must have a handler for it."""

_LIBC_SIGNAL = 32
"""The C library keeps this signal for itself. A program cannot block it with sigprocmask, but posix_spawn blocks it."""
_CHANGES_PER_SWEEP = 256
_WITHDRAW_S = 1.0


class Probes(Protocol):
    """The part of the tracer that a holder calls, from its own thread. Any method may raise TraceError."""

    def hold(self, pid: int) -> None:
        """The process is stopped, after a fork or an exec. Probe it, and have its loader probe send SIGURG."""

    def follow(self, pid: int) -> None:
        """The process has run for a while with no hold. Trace it all the same, and mark what it may have missed."""

    def loaded(self, pid: int, in_time: bool) -> None:
        """Its libraries have changed: probe the new ones. Unless `in_time`, their code may have run already."""

    def is_traced(self, pid: int) -> bool:
        """Whether the process maps a library that is probed."""

    def exited(self, pid: int) -> None:
        """The process has exited, and its parent has not been told yet. Let go of its files."""

    def signalled(self, pid: int) -> int:
        """How many signals the loader probe has sent to the process so far."""

    def release(self, pid: int) -> None:
        """The process is no longer held. Go on tracing it, but send it no more signals."""


@dataclass(slots=True)
class _Process:
    held: bool = False
    """Whether `Probes.hold` has taken it. False while it runs the supervisor's code, and in most children of vfork."""
    exempt: bool = False
    """It runs a launcher that needs no hold, so its children are first held at their exec."""
    answered: int = 0
    """How many of the loader probe's signals are accounted for."""
    leaving: bool = False
    """It needs ptrace for itself, so detach from it as soon as the libraries that it starts with are probed."""


class Holder:
    """Holds one command and its descendants, on a thread that starts at once.

    That thread calls `seized` with None once it is attached, or with the error if the kernel refused. It calls `execed`
    with the PID of each process that has called exec, which answers whether the new program may go without a hold.
    Every other hold waits until `probes` has its result.
    """

    def __init__(
        self, pid: int, probes: Future[Probes], seized: Callable[[OSError | None], None], execed: Callable[[int], bool]
    ) -> None:
        self._ready = probes
        self._execed = execed
        self._processes = {pid: _Process()}
        self._pid_of = {pid: pid}
        self._stopping = False
        self._thread = threading.Thread(target=self._run, args=(pid, seized), name=f"holder {pid}", daemon=True)
        self._thread.start()

    @property
    def _probes(self) -> Probes:
        """Raises TraceError if the tracer could not start."""
        return self._ready.result()

    def ask_to_stop(self) -> bool:
        """Returns whether the thread has ended. Call it until it has: a signal just before its wait wakes nothing."""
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
            if thread in self._processes and not self._stopping:
                with suppress(TraceError):
                    self._probes.exited(thread)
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
        """Record a new thread or process at its first stop, which may be reported before its parent's fork event."""
        status = procfs.status(thread)
        if not status:
            raise ProcessLookupError
        self._pid_of[thread] = pid = int(status[b"Tgid"][0])
        if pid == thread:
            self._processes[pid] = _Process()
            parent = int(status[b"PPid"][0])
            if parent in self._processes and self._processes[parent].exempt:
                self._exempt(pid)
            elif not self._was_vforked(pid, parent) or self._may_call_before_exec(pid, parent):
                self._hold(pid)

    def _was_vforked(self, pid: int, parent: int) -> bool:
        """It can wrongly return False, which costs only a needless hold."""
        change = _peek(parent) if parent in self._pid_of else None
        with suppress(ProcessLookupError):
            return change is not None and change.event == ptrace.EVENT_VFORK and ptrace.event_thread(parent) == pid
        return False

    def _on_vfork(self, thread: int) -> None:
        child = ptrace.event_thread(thread)
        if child not in self._pid_of and _is_ours(child):
            self._pid_of[child] = child
            self._processes[child] = _Process()
            if self._may_call_before_exec(child, self._pid_of[thread]):
                self._hold(child)  # Its first stop is still to be answered, so it runs no code meanwhile.
        ptrace.resume(thread)

    def _may_call_before_exec(self, child: int, parent: int) -> bool:
        """Whether a child of vfork could make a traced call. Most only call exec, and holding them would waste time.

        A shell's child has no traced library. The child of posix_spawn or system runs only the C library's code.
        """
        with suppress(TraceError):
            return self._probes.is_traced(parent) and not _has_signal(child, child, _LIBC_SIGNAL, b"SigBlk")
        return False

    def _on_exec(self, pid: int) -> None:
        ptrace.acknowledge_exec(pid)
        if (former := ptrace.event_thread(pid)) != pid:
            self._pid_of.pop(former, None)
        if self._execed(pid) and not executable.needs_ptrace(pid):
            self._exempt(pid)
            ptrace.resume(pid)
            return
        self._hold(pid)
        process = self._processes[pid]
        process.exempt = False
        process.leaving = executable.needs_ptrace(pid)
        if process.leaving and (not process.held or not executable.has_loader(pid) or _has_urgent(pid, pid, b"SigBlk")):
            self._let_go(pid)  # no signal will come
        else:
            ptrace.resume(pid)

    def _exempt(self, pid: int) -> None:
        def follow(_: object) -> None:
            """It runs on whichever thread finds the tracer ready."""
            with suppress(TraceError):
                self._probes.follow(pid)

        self._processes[pid].exempt = True
        self._ready.add_done_callback(follow)

    def _hold(self, pid: int) -> None:
        if not self._stopping:
            with suppress(TraceError):
                self._probes.hold(pid)
                self._processes[pid].held = True

    def _on_signal(self, thread: int, number: int) -> None:
        pid = self._pid_of[thread]
        if number == signal.SIGURG and self._answer_loader(pid, thread):
            number = 0
            if self._processes[pid].leaving and thread == pid and executable.has_libraries(pid):
                self._let_go(pid)
                return
        ptrace.hide_interruption(thread)
        ptrace.resume(thread, number)

    def _answer_loader(self, pid: int, thread: int) -> bool:
        """If the loader probe sent this SIGURG, have the new libraries probed, and return True.

        The SIGURG for a socket's urgent data looks the same, so the probe's count of its signals decides. The probe's
        signal normally stops the thread in the loader's code. If the thread had blocked SIGURG, the signal comes late,
        from the system call that unblocks it, and several may have merged into one.
        """
        process = self._processes.get(pid)
        if process is None or not process.held:
            return False
        if not ptrace.signal_is_from_kernel(thread):
            if not self._stopping and self._is_owed(pid):  # Ours may have merged into it.
                with suppress(TraceError):
                    self._probes.loaded(pid, in_time=not ptrace.in_system_call(thread))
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
        """Detach from a process. Call it only before the program's own code has run, while it has one thread."""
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
        """Discard the loader probe's SIGURG from a thread that blocks it, so that the program never gets it.

        The signal is unblocked until the thread stops for it, and is then blocked again.
        """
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
    """Whether the calling thread is still attached to it."""
    try:
        ptrace.next_change(thread, block=False)
    except ChildProcessError:
        return False
    return True


def _has_urgent(pid: int, thread: int, which: bytes = b"SigPnd") -> bool:
    return _has_signal(pid, thread, signal.SIGURG, which)


def _has_signal(pid: int, thread: int, number: int, which: bytes) -> bool:
    """Whether the signal is in the thread's set of that name in /proc/PID/status."""
    return bool(int(procfs.status(pid, thread).get(which, [b"0"])[0], 16) >> (number - 1) & 1)
