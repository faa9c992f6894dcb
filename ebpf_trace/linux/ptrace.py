"""The few ptrace requests that holding needs. Only the thread that seized a process may use them on it.

Each raises ProcessLookupError for a thread that has been killed meanwhile.
"""

import ctypes
import errno
import os
import signal
import struct
from contextlib import suppress
from typing import NamedTuple

EVENT_FORK, EVENT_VFORK, EVENT_CLONE, EVENT_EXEC, EVENT_STOP = 1, 2, 3, 4, 128

_PEEKTEXT, _PEEKUSER, _POKEUSER, _CONT, _DETACH = 1, 3, 6, 7, 17
_GETEVENTMSG, _GETSIGINFO, _SEIZE, _INTERRUPT, _LISTEN = 0x4201, 0x4202, 0x4206, 0x4207, 0x4208
_PEEKSIGINFO, _GETSIGMASK, _SETSIGMASK, _GET_SYSCALL_INFO = 0x4209, 0x420A, 0x420B, 0x420E
# Not PTRACE_O_EXITKILL: the job must outlive us.
_OPTIONS = sum(1 << event for event in (EVENT_FORK, EVENT_VFORK, EVENT_CLONE, EVENT_EXEC))
_WNOTHREAD, _WALL = 0x20000000, 0x40000000
_SIGINFO_BYTES = 128
_SI_KERNEL = 0x80
_ERESTARTNOHAND = 514

_X86 = os.uname().machine == "x86_64"
_RAX, _ORIG_RAX, _SYS_CLOSE = 80, 120, 3
_SYS_TGKILL = 234 if _X86 else 131
_SVC = 0xD4000001

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = (ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
_libc.ptrace.restype = ctypes.c_long


class Change(NamedTuple):
    thread: int
    ended: bool
    signal: int
    event: int
    """0 when the thread has stopped to receive `signal`."""


def _request(request: int, thread: int, address: object = 0, data: object = 0) -> int:
    ctypes.set_errno(0)
    result: int = _libc.ptrace(request, thread, address, data)
    if result == -1 and (code := ctypes.get_errno()):
        raise OSError(code, os.strerror(code))
    return result


def next_change(thread: int | None = None, block: bool = True) -> Change | None:
    """A stop or an end among our tracees. None if there is none yet, or a signal interrupted the wait.

    The change is left uncollected. Collecting a stop takes the signal out of the kernel's hands until we resume the
    thread, so that it would be lost if we were killed in between.
    """
    info = ctypes.create_string_buffer(_SIGINFO_BYTES)
    options = os.WEXITED | os.WNOWAIT | _WALL | _WNOTHREAD | (0 if block else os.WNOHANG)
    # Not os.waitid, which carries on after a signal.
    if _libc.waitid(os.P_PID if thread else os.P_ALL, thread or 0, info, options):
        if (code := ctypes.get_errno()) == errno.EINTR:
            return None
        raise OSError(code, os.strerror(code))
    code, who, status = struct.unpack_from("8xi4xi4xi", info)
    return Change(who, code != os.CLD_TRAPPED, status & 0xFF, status >> 8) if who else None


def wake(thread: int, number: int) -> None:
    """Interrupt the wait of one of our own threads. Unlike pthread_kill, this is safe if the thread has just ended."""
    _libc.syscall(_SYS_TGKILL, os.getpid(), thread, number)


def collect(thread: int) -> None:
    """Pass an ended thread on to its real parent."""
    os.waitid(os.P_PID, thread, os.WEXITED | os.WNOHANG | _WALL | _WNOTHREAD)


def acknowledge_exec(pid: int) -> None:
    """If another thread than the main one called exec, the kernel refuses requests until the stop is collected."""
    with suppress(ChildProcessError):  # killed meanwhile
        os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | _WALL | _WNOTHREAD)


def seize(pid: int) -> None:
    _request(_SEIZE, pid, 0, _OPTIONS)


def resume(thread: int, deliver: int = 0) -> None:
    _request(_CONT, thread, 0, deliver)


def stay_stopped(thread: int) -> None:
    """Leave a thread in its group stop, from which SIGCONT wakes it as if we were not there."""
    _request(_LISTEN, thread)


def interrupt(thread: int) -> None:
    _request(_INTERRUPT, thread)


def detach(thread: int) -> None:
    _request(_DETACH, thread)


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
    """Whether that signal, sent by the kernel, waits for this very thread."""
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
    # The instruction before, or this one if the kernel has already wound back for a restart.
    return _SVC in struct.unpack("II", struct.pack("q", _request(_PEEKTEXT, thread, pc - 4)))


def hide_interruption(thread: int) -> None:
    """Have an interrupted system call start again, unless a signal handler runs.

    A traced thread is woken even by the signals that it ignores, and epoll_wait and a few others then fail with EINTR.
    close must never be repeated. On aarch64 the call's first argument is already overwritten, so nothing can be done.
    """
    if _X86 and _request(_PEEKUSER, thread, _RAX) == -errno.EINTR:
        call = _request(_PEEKUSER, thread, _ORIG_RAX)
        if call >= 0 and call != _SYS_CLOSE:
            _request(_POKEUSER, thread, _RAX, -_ERESTARTNOHAND)
