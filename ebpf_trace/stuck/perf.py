"""Perf events on one thread. They neither stop it nor need ptrace, and they end with our process."""

import ctypes
import fcntl
import mmap
import os
import struct
from collections.abc import Collection
from typing import Self

_LIBC = ctypes.CDLL(None, use_errno=True)
_SYS_PERF_EVENT_OPEN = 298

# From linux/perf_event.h and linux/hw_breakpoint.h. The fields are type, size, config, sample_period, sample_type,
# the bits, wakeup_events, bp_type, bp_addr, bp_len, sample_regs_user and sample_stack_user.
_ATTR = struct.Struct("=IIQQQ8xQIIQQ8xQI4x")
_TYPE_SOFTWARE, _TYPE_BREAKPOINT = 1, 5
_TASK_CLOCK = 1
_DISABLED, _EXCLUDE_KERNEL, _EXCLUDE_HYPERVISOR = 1 << 0, 1 << 5, 1 << 6
_SAMPLE_REGS_USER, _SAMPLE_STACK_USER = 1 << 12, 1 << 13
_FLAG_FD_CLOEXEC = 8
_IOC_REFRESH = 0x2402
_RECORD_SAMPLE = 9
_ABI_64 = 2
_DATA_HEAD_OFFSET = 1024
_ON_WRITE, _ON_EXECUTE = 2, 4

_REGISTERS = ("rax", "rbx", "rcx", "rdx", "rsi", "rdi", "rbp", "rsp", "rip", *(f"r{n}" for n in range(8, 16)))
_REGISTER_MASK = 0xFF01FF
_SAMPLE = struct.Struct(f"=8xQ{len(_REGISTERS)}QQ")  # after the header: the ABI, the registers, the stack's size
_RING_BYTES = 64 << 10
_STACK_BYTES = 60 << 10
_PERIOD_NS = 20_000

MAX_WATCHED = 4
"""The debug registers of x86."""


class Sampler:
    """Takes one copy of a thread's registers and stack, the next time that it runs."""

    def __init__(self, thread: int, in_kernel: bool) -> None:
        bits = _DISABLED | _EXCLUDE_HYPERVISOR | (0 if in_kernel else _EXCLUDE_KERNEL)
        what = _SAMPLE_REGS_USER | _SAMPLE_STACK_USER
        head = _TYPE_SOFTWARE, _ATTR.size, _TASK_CLOCK, _PERIOD_NS, what, bits
        self._fd = _open(_ATTR.pack(*head, 0, 0, 0, 0, _REGISTER_MASK, _STACK_BYTES), thread)
        try:
            self._ring = mmap.mmap(self._fd, mmap.PAGESIZE + _RING_BYTES)
            fcntl.ioctl(self._fd, _IOC_REFRESH, 1)
        except OSError:
            os.close(self._fd)
            raise

    def read(self) -> tuple[dict[str, int], bytes] | None:
        """None until there is a sample."""
        head = struct.unpack_from("=Q", self._ring, _DATA_HEAD_OFFSET)[0]
        at = mmap.PAGESIZE
        while at < mmap.PAGESIZE + min(head, _RING_BYTES):
            kind, _, size = struct.unpack_from("=IHH", self._ring, at)
            if kind == _RECORD_SAMPLE:
                abi, *values, _ = _SAMPLE.unpack_from(self._ring, at)
                if abi != _ABI_64:
                    return None
                copied = struct.unpack_from("=Q", self._ring, at + size - 8)[0]
                at += _SAMPLE.size
                return dict(zip(_REGISTERS, values, strict=True)), self._ring[at : at + copied]
            at += size
        return None

    def close(self) -> None:
        self._ring.close()
        os.close(self._fd)


class Watch:
    """Notes whether a thread writes one of some words or runs one of some instructions. Each costs it one trap."""

    def __init__(self, thread: int, written: Collection[int] = (), executed: Collection[int] = ()) -> None:
        self._fds: list[int] = []
        head = _TYPE_BREAKPOINT, _ATTR.size, 0, 1, 0, _DISABLED | _EXCLUDE_KERNEL | _EXCLUDE_HYPERVISOR
        try:
            for kind, addresses in ((_ON_WRITE, written), (_ON_EXECUTE, executed)):
                for address in addresses:
                    self._fds.append(_open(_ATTR.pack(*head, 0, kind, address, 8, 0, 0), thread))
                    fcntl.ioctl(self._fds[-1], _IOC_REFRESH, 1)
        except OSError:
            self.__exit__()
            raise

    def tripped(self) -> bool:
        return any(any(os.read(fd, 8)) for fd in self._fds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._fds:
            os.close(self._fds.pop())


def _open(attr: bytes, thread: int) -> int:
    arguments = map(ctypes.c_long, (thread, -1, -1, _FLAG_FD_CLOEXEC))
    fd: int = _LIBC.syscall(ctypes.c_long(_SYS_PERF_EVENT_OPEN), ctypes.create_string_buffer(attr), *arguments)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
