"""Stopping threads with ptrace for as long as it takes to copy their registers and stacks.

No signal is sent, so nobody sees a stopped job, and the kernel lets the threads go on if we die.
"""

import ctypes
import errno
import os
import signal
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from ebpf_trace.binaries.dwarf.unwind import REGISTERS

_LIBC = ctypes.CDLL(None, use_errno=True)
_POKEUSER, _GETREGS, _DETACH, _SEIZE, _INTERRUPT = 6, 12, 17, 0x4206, 0x4207
_WALL, _WNOTHREAD = 0x40000000, 0x20000000
_ERESTARTNOHAND = 514

# struct user_regs_struct, up to the last that we need.
_LAYOUT = (
    *("r15", "r14", "r13", "r12", "rbp", "rbx", "r11", "r10", "r9", "r8", "rax", "rcx", "rdx", "rsi", "rdi"),
    *("orig_rax", "rip", "cs", "eflags", "rsp"),
)
_LAYOUT_WORDS = 27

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
"""These may give EINTR after a stop, though no handler ran (signal(7)). They have then done nothing."""
HARMLESS = frozenset((_RESTARTED | _WAITS_THAT_FAIL).values())
"""The system calls that a sleeping thread may be woken from. A transfer is not one: it could end short."""


def pause(threads: Iterable[int], copy: Callable[[int, dict[str, int]], None], limit_s: float) -> None:
    """Call `copy(thread, registers)` while each is stopped, but for those that may not be or do not in time."""
    # Ctrl-Z or SIGTERM must wait until no thread is held.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        # A thread that has not stopped cannot be detached from, but is let go when the thread that seized it ends.
        with ThreadPoolExecutor(1) as seizer:
            seizer.submit(_pause, threads, copy, limit_s).result()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _pause(threads: Iterable[int], copy: Callable[[int, dict[str, int]], None], limit_s: float) -> None:
    pending: set[int] = set()

    def serve_stopped() -> None:
        while pending and (stop := _next_stop()):
            pending.discard(stop.si_pid)
            _serve(stop, copy)

    for thread in threads:
        if _ptrace(_SEIZE, thread) and _ptrace(_INTERRUPT, thread):
            pending.add(thread)
        serve_stopped()
    deadline = time.monotonic() + limit_s
    while pending and time.monotonic() < deadline:
        signal.sigtimedwait([signal.SIGCHLD], 0.001)
        serve_stopped()


def _next_stop() -> os.waitid_result | None:
    try:
        # Without WNOWAIT, a signal that the thread stopped with would be lost if we died.
        return os.waitid(os.P_ALL, 0, os.WSTOPPED | os.WNOHANG | os.WNOWAIT | _WALL | _WNOTHREAD)
    except ChildProcessError:
        return None


def _serve(stop: os.waitid_result, copy: Callable[[int, dict[str, int]], None]) -> None:
    thread = stop.si_pid
    words = (ctypes.c_uint64 * _LAYOUT_WORDS)()
    try:
        if _ptrace(_GETREGS, thread, 0, ctypes.addressof(words)):
            registers = dict(zip(_LAYOUT, words, strict=False))
            if registers["orig_rax"] in _REPAIRED and registers["rax"] == (1 << 64) - errno.EINTR:
                # The kernel now restarts the call, unless a handler has to run: then EINTR is right.
                _ptrace(_POKEUSER, thread, 8 * _LAYOUT.index("rax"), -_ERESTARTNOHAND)
            copy(thread, {name: registers[name] for name in REGISTERS})
    finally:
        is_event = stop.si_status >> 8
        _ptrace(_DETACH, thread, 0, 0 if is_event else stop.si_status)


def _ptrace(request: int, thread: int, address: int = 0, data: int = 0) -> bool:
    return bool(_LIBC.ptrace(*map(ctypes.c_long, (request, thread, address, data))) == 0)
