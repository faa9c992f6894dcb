"""The ptrace system call, and waiting for traced threads.

Only the thread that seized a process may make requests on it. Each request raises ProcessLookupError if the traced
thread has been killed meanwhile.
"""

import ctypes
import errno
import os
import signal
import struct
from contextlib import suppress
from typing import NamedTuple

from ebpf_trace.linux.registers import NATIVE, X86_64
from ebpf_trace.linux.syscall import MACHINE, TGKILL, last_error, libc, syscall

EVENT_FORK, EVENT_VFORK, EVENT_CLONE, EVENT_EXEC, EVENT_STOP = 1, 2, 3, 4, 128

_PEEKTEXT, _PEEKUSER, _POKEUSER, _CONT, _DETACH = 1, 3, 6, 7, 17
_GETREGSET, _NT_PRSTATUS = 0x4204, 1
_GETEVENTMSG, _GETSIGINFO, _SEIZE, _INTERRUPT, _LISTEN = 0x4201, 0x4202, 0x4206, 0x4207, 0x4208
_PEEKSIGINFO, _GETSIGMASK, _SETSIGMASK, _GET_SYSCALL_INFO = 0x4209, 0x420A, 0x420B, 0x420E
# PTRACE_O_EXITKILL is left out, because the job must outlive us.
_OPTIONS = sum(1 << event for event in (EVENT_FORK, EVENT_VFORK, EVENT_CLONE, EVENT_EXEC))
_WNOTHREAD, _WALL = 0x20000000, 0x40000000
_SIGINFO_BYTES = 128
_SI_KERNEL = 0x80
_ERESTARTNOHAND = 514

_X86 = MACHINE == "x86_64"
_RAX, _ORIG_RAX = (8 * X86_64.kernel.index(name) for name in ("rax", "system_call"))
_X86_CLOSE = 3
CAN_HIDE_INTERRUPTION = _X86
_SVC = 0xD4000001  # aarch64's system call instruction

libc.ptrace.argtypes = (ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
libc.ptrace.restype = ctypes.c_long


class Change(NamedTuple):
    """A traced thread has stopped or ended."""

    thread: int
    ended: bool
    signal: int
    event: int
    """One of the EVENT_ constants, or 0 if the thread has stopped to receive `signal`."""


def _request(request: int, thread: int, address: object = 0, data: object = 0) -> int:
    ctypes.set_errno(0)
    result: int = libc.ptrace(request, thread, address, data)
    if result == -1 and ctypes.get_errno():
        raise last_error()
    return result


def next_change(thread: int | None = None, block: bool = True) -> Change | None:
    """Waits for a traced thread to stop or end. Returns None if none has yet, or if a signal interrupted the wait.

    The change is not collected. Collecting a stop makes us responsible for delivering its signal, which would be lost
    if we were killed before we resumed the thread.
    """
    return _wait(thread, os.WEXITED | (0 if block else os.WNOHANG))


def next_stop() -> Change | None:
    """Like `next_change`, but it never waits, and passes over threads that have ended."""
    try:
        return _wait(None, os.WSTOPPED | os.WNOHANG)
    except ChildProcessError:  # No traced thread is left.
        return None


def _wait(thread: int | None, options: int) -> Change | None:
    info = ctypes.create_string_buffer(_SIGINFO_BYTES)
    # os.waitid would not do, because it goes on waiting after a signal.
    if libc.waitid(os.P_PID if thread else os.P_ALL, thread or 0, info, options | os.WNOWAIT | _WALL | _WNOTHREAD):
        if ctypes.get_errno() == errno.EINTR:
            return None
        raise last_error()
    code, who, status = struct.unpack_from("8xi4xi4xi", info)
    return Change(who, code != os.CLD_TRAPPED, status & 0xFF, status >> 8) if who else None


def wake(thread: int, number: int) -> None:
    """Interrupts the wait of one of our own threads. Unlike pthread_kill, it is safe if the thread has just ended."""
    with suppress(OSError):
        syscall(TGKILL, os.getpid(), thread, number)


def collect(thread: int) -> None:
    """Collects the status of an ended thread, so that its real parent can see it."""
    os.waitid(os.P_PID, thread, os.WEXITED | os.WNOHANG | _WALL | _WNOTHREAD)


def acknowledge_exec(pid: int) -> None:
    """Collects the stop at an exec. If the caller was not the main thread, the kernel refuses requests until then."""
    with suppress(ChildProcessError):  # killed meanwhile
        os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | _WALL | _WNOTHREAD)


def seize(thread: int, follow: bool = True) -> None:
    """Starts to trace a thread, without stopping it. With `follow`, its forks, clones and execs are traced too."""
    _request(_SEIZE, thread, 0, _OPTIONS if follow else 0)


def resume(thread: int, deliver: int = 0) -> None:
    _request(_CONT, thread, 0, deliver)


def stay_stopped(thread: int) -> None:
    """Leaves a thread in its group stop. SIGCONT will wake it, as it would an untraced thread."""
    _request(_LISTEN, thread)


def interrupt(thread: int) -> None:
    _request(_INTERRUPT, thread)


def detach(thread: int, deliver: int = 0) -> None:
    _request(_DETACH, thread, 0, deliver)


def registers(thread: int) -> dict[str, int]:
    """The registers of a stopped thread. On x86-64, "system_call" is the number of the one that it is in."""
    words = (ctypes.c_uint64 * len(NATIVE.kernel))()
    vector = (ctypes.c_uint64 * 2)(ctypes.addressof(words), ctypes.sizeof(words))
    _request(_GETREGSET, thread, _NT_PRSTATUS, vector)
    return dict(zip(NATIVE.kernel, words[: vector[1] // 8], strict=False))


def event_thread(thread: int) -> int:
    """The new thread of a fork or clone; for an exec, the ID that the thread had before."""
    message = ctypes.c_ulong()
    _request(_GETEVENTMSG, thread, 0, ctypes.byref(message))
    return message.value


def signal_is_from_kernel(thread: int) -> bool:
    info = ctypes.create_string_buffer(_SIGINFO_BYTES)
    _request(_GETSIGINFO, thread, 0, info)
    return bool(struct.unpack_from("8xi", info)[0] == _SI_KERNEL)


def kernel_has_queued(thread: int, number: int) -> bool:
    """Whether the kernel has sent that signal to this particular thread, and it is still pending."""
    count = 64
    infos = ctypes.create_string_buffer(count * _SIGINFO_BYTES)
    found = _request(_PEEKSIGINFO, thread, struct.pack("QIi", 0, 0, count), infos)
    return any(struct.unpack_from("i4xi", infos, at * _SIGINFO_BYTES) == (number, _SI_KERNEL) for at in range(found))


def set_blocked(thread: int, number: signal.Signals, blocked: bool) -> None:
    mask = ctypes.c_uint64()
    _request(_GETSIGMASK, thread, ctypes.sizeof(mask), ctypes.byref(mask))
    bit = 1 << (number - 1)
    mask.value = mask.value | bit if blocked else mask.value & ~bit
    _request(_SETSIGMASK, thread, ctypes.sizeof(mask), ctypes.byref(mask))


def in_system_call(thread: int) -> bool:
    """Whether the thread has stopped on its way out of a system call, not in the middle of its own code."""
    if _X86:
        return _request(_PEEKUSER, thread, _ORIG_RAX) >= 0
    info = ctypes.create_string_buffer(24)
    _request(_GET_SYSCALL_INFO, thread, len(info), info)
    (pc,) = struct.unpack_from("8xQ", info)
    # The call is the instruction before pc. It is the one at pc if the kernel has already moved back to restart it.
    return _SVC in struct.unpack("II", struct.pack("q", _request(_PEEKTEXT, thread, pc - 4)))


def hide_interruption(thread: int) -> None:
    """Makes an interrupted system call start again, unless a signal handler runs.

    A traced thread is woken even by the signals that it ignores, and epoll_wait and a few others then fail with EINTR.
    close must never be repeated. On aarch64 the call's first argument is already overwritten, so nothing can be done.
    """
    if _X86 and _request(_PEEKUSER, thread, _RAX) == -errno.EINTR:
        call = _request(_PEEKUSER, thread, _ORIG_RAX)
        if call >= 0 and call != _X86_CLOSE:
            _request(_POKEUSER, thread, _RAX, -_ERESTARTNOHAND)
