"""Stops threads with ptrace, for just long enough to copy their registers and stacks.

No signal is sent, so the job's parent never sees it stop. If we die, the kernel resumes the threads.
"""

import signal
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ebpf_trace.binaries.dwarf.unwind import REGISTERS
from ebpf_trace.linux import ptrace

# x86-64 system calls, by what happens to them when their thread is stopped.
_RESTARTED = {
    "poll": 7, "select": 23, "pause": 34, "nanosleep": 35, "wait4": 61, "rt_sigsuspend": 130, "futex": 202,
    "restart_syscall": 219, "clock_nanosleep": 230, "waitid": 247, "pselect6": 270, "ppoll": 271,
}  # fmt: skip
_WAITS_THAT_FAIL = {
    "semop": 65, "rt_sigtimedwait": 128, "semtimedop": 220, "epoll_wait": 232, "epoll_pwait": 281, "epoll_pwait2": 441,
}  # fmt: skip
_TRANSFERS_THAT_FAIL = {
    "read": 0, "write": 1, "readv": 19, "writev": 20, "connect": 42, "accept": 43, "sendto": 44, "recvfrom": 45,
    "sendmsg": 46, "recvmsg": 47, "io_getevents": 208, "accept4": 288, "recvmmsg": 299, "sendmmsg": 307,
    "io_uring_enter": 426,
}  # fmt: skip
_REPAIRED = frozenset((_WAITS_THAT_FAIL | _TRANSFERS_THAT_FAIL).values())
"""These may fail with EINTR after a stop, as signal(7) says. They have then done nothing, so we restart them."""
HARMLESS = frozenset((_RESTARTED | _WAITS_THAT_FAIL).values())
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
            registers = ptrace.x86_registers(stop.thread)
            if registers["orig_rax"] in _REPAIRED:
                ptrace.hide_interruption(stop.thread)
            copy(stop.thread, {name: registers[name] for name in REGISTERS})
    finally:
        with suppress(ProcessLookupError):
            ptrace.detach(stop.thread, 0 if stop.event else stop.signal)
