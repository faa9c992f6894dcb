"""Stops threads with ptrace, for just long enough to copy their registers and stacks.

No signal is sent, so the job's parent never sees it stop. If we die, the kernel resumes the threads.
"""

import signal
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ebpf_trace.linux import ptrace
from ebpf_trace.linux.registers import NATIVE
from ebpf_trace.linux.waiting_calls import NAMES

# System calls, by what happens to them when their thread is stopped.
_RESTARTED = {
    "poll", "select", "pause", "nanosleep", "wait4", "rt_sigsuspend", "futex", "restart_syscall", "clock_nanosleep",
    "waitid", "pselect6", "ppoll",
}  # fmt: skip
_WAITS_THAT_FAIL = {"semop", "rt_sigtimedwait", "semtimedop", "epoll_wait", "epoll_pwait", "epoll_pwait2"}
_TRANSFERS_THAT_FAIL = {
    "read", "write", "readv", "writev", "connect", "accept", "sendto", "recvfrom", "sendmsg", "recvmsg", "io_getevents",
    "accept4", "recvmmsg", "sendmmsg", "io_uring_enter",
}  # fmt: skip
_REPAIRED = _WAITS_THAT_FAIL | _TRANSFERS_THAT_FAIL
"""These may fail with EINTR after a stop, as signal(7) says. They have then done nothing, so we restart them."""
HARMLESS = _RESTARTED | _WAITS_THAT_FAIL if ptrace.CAN_HIDE_INTERRUPTION else _RESTARTED
"""The system calls in which a sleeping thread can safely be paused. Transfers are left out: they could end short."""


def pause(threads: Iterable[int], copy: Callable[[int, dict[str, int]], None], limit_s: float) -> None:
    """Stops each thread, calls `copy(thread, registers)`, and resumes it.

    A thread is skipped if we may not trace it, or if it does not stop within `limit_s`.
    """
    # Ctrl-Z or SIGTERM must wait until no thread is paused.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        # ptrace cannot detach from a thread that has not stopped yet. But the kernel releases it when the thread that
        # seized it ends, so we seize from a temporary thread.
        with ThreadPoolExecutor(1) as seizer:
            seizer.submit(_pause, threads, copy, limit_s).result()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _pause(threads: Iterable[int], copy: Callable[[int, dict[str, int]], None], limit_s: float) -> None:
    pending: set[int] = set()

    def copy_stopped() -> None:
        while pending and (stop := ptrace.next_stop()):
            pending.discard(stop.thread)
            _copy_and_detach(stop, copy)

    for thread in threads:
        with suppress(OSError):  # The thread has ended, is already traced, or may not be traced by us.
            ptrace.seize(thread, follow=False)
            ptrace.interrupt(thread)
            pending.add(thread)
        copy_stopped()
    deadline = time.monotonic() + limit_s
    while pending and time.monotonic() < deadline:
        signal.sigtimedwait([signal.SIGCHLD], 0.001)
        copy_stopped()


def _copy_and_detach(stop: ptrace.Change, copy: Callable[[int, dict[str, int]], None]) -> None:
    try:
        with suppress(ProcessLookupError):
            registers = ptrace.registers(stop.thread)
            if NAMES.get(registers.get("system_call", -1)) in _REPAIRED:
                ptrace.hide_interruption(stop.thread)
            copy(stop.thread, {name: registers[name] for name in NATIVE.dwarf})
    finally:
        with suppress(ProcessLookupError):
            ptrace.detach(stop.thread, 0 if stop.event else stop.signal)
