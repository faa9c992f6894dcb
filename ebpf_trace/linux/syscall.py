"""Raw system calls, for those that Python's standard library lacks, and the C structures that they take."""

import ctypes
import os
from typing import Annotated, TypeVar, dataclass_transform

S = TypeVar("S", bound=type[ctypes.Structure])

U32 = Annotated[int, ctypes.c_uint32]
I32 = Annotated[int, ctypes.c_int32]
U64 = Annotated[int, ctypes.c_uint64]
Data = Annotated[bytes | None, ctypes.c_char_p]
"""A pointer to bytes that the kernel reads. The structure keeps them alive, and a NUL follows them."""

MACHINE = os.uname().machine
# On any other processor, the number -1 makes each call fail with ENOSYS.
_NUMBERS = {"x86_64": (321, 298, 234, 314), "aarch64": (280, 241, 131, 274)}
BPF, PERF_EVENT_OPEN, TGKILL, SCHED_SETATTR = _NUMBERS.get(MACHINE, (-1,) * 4)
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN, _CLOSE_RANGE, _MFD_CLOEXEC = 424, 434, 436, 1
P_PIDFD = 3

libc = ctypes.CDLL(None, use_errno=True)
_syscall = libc.syscall
_syscall.restype = ctypes.c_long
_syscall.argtypes = [ctypes.c_long] * 6


@dataclass_transform(kw_only_default=True)
def structure(cls: S) -> S:
    """Lays out a ctypes structure from its annotations, so that mypy checks the names and types of its fields.

    A field that the caller leaves out is zero. A default in the class only tells mypy that it may be left out.
    """
    cls._fields_ = [(name, hint.__metadata__[0]) for name, hint in cls.__annotations__.items()]
    return cls


def syscall(number: int, first: int, second: int, third: int, fourth: int = 0, fifth: int = 0) -> int:
    """Makes a system call and returns its result. Raises OSError if it fails."""
    result: int = _syscall(number, first, second, third, fourth, fifth)
    if result < 0:
        raise last_error()
    return result


# Python has the next four only if it was built against recent headers, and conda's is not.
def pidfd_open(pid: int) -> int:
    return syscall(_PIDFD_OPEN, pid, 0, 0)


def pidfd_send_signal(pidfd: int, signal: int) -> None:
    syscall(_PIDFD_SEND_SIGNAL, pidfd, signal, 0)


def close_range(first: int, end: int) -> None:
    """Like os.closerange, which without this system call tries each number in turn."""
    if first < end:
        syscall(_CLOSE_RANGE, first, end - 1, 0)


def memfd_create(name: str) -> int:
    fd: int = libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise last_error()
    return fd


def read_memory(thread: int, address: int, size: int) -> bytes:
    """Copies another process's memory, up to the first page that cannot be read.

    Unlike /proc/PID/mem, process_vm_readv never reads a device's mapping, so the range may run past a stack's end.
    """
    copy = ctypes.create_string_buffer(size)
    ours, theirs = (ctypes.c_uint64 * 2)(ctypes.addressof(copy), size), (ctypes.c_uint64 * 2)(address, size)
    one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    return ctypes.string_at(copy, max(libc.process_vm_readv(thread, ours, one, theirs, one, no_flags), 0))


def trim_heap() -> None:
    """Gives freed memory back to the kernel. glibc would keep each thread's peak for good, and other libcs do not."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def last_error() -> OSError:
    """The exception for the errno that this thread's last call into `libc` set."""
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code))
