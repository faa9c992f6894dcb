"""Gives one thread a made-up file system, with no privilege and no namespace.

A seccomp filter hands that thread's calls that name a file to another thread of the process, which answers them. The
two share memory and descriptors, so an answer is a plain write, or the number of a descriptor. The filtered thread can
start no process. Needs Linux 5.5.
"""

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn, Protocol

from ebpf_trace.linux.syscall import MACHINE, syscall

_X86_64 = {
    "open": 2, "stat": 4, "clone": 56, "fork": 57, "vfork": 58, "execve": 59, "readlink": 89, "getdents64": 217,
    "openat": 257, "newfstatat": 262, "readlinkat": 267, "execveat": 322, "clone3": 435,
}  # fmt: skip
_AARCH64 = {
    "openat": 56, "getdents64": 61, "readlinkat": 78, "newfstatat": 79, "clone": 220, "execve": 221, "execveat": 281,
    "clone3": 435,
}  # fmt: skip
_MACHINES = {"x86_64": (0xC000003E, 317, _X86_64), "aarch64": (0xC00000B7, 277, _AARCH64)}
_ARCH, _SECCOMP, _NUMBERS = _MACHINES.get(MACHINE, (0, -1, {}))
_NAMES = {number: name for name, number in _NUMBERS.items()}
_REFUSED = ("clone", "clone3", "fork", "vfork", "execve", "execveat")
_AT_A_FOLDER = ("openat", "readlinkat", "newfstatat")
_LOAD, _IF_EQUAL, _IF_SET, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.EPERM
_NUMBER_AT, _ARCH_AT, _FOURTH_ARGUMENT_AT = 0, 4, 40
_AT_EMPTY_PATH = 0x1000
_SET_MODE_FILTER, _NEW_LISTENER, _NO_SPECULATION_FIX = 1, 8, 4
_RECEIVE, _SEND, _SET_FLAGS, _WAKE_ON_THIS_CPU = 0xC0502100, 0xC0182101, 0x40082104, 1
_CALL, _ANSWER, _ENTRY = struct.Struct("=Q8xi12x6Q"), struct.Struct("=QqiI"), struct.Struct("=QqHB13s")
_FOLDER = 4
_NO_PATH = ctypes.create_string_buffer(1)


class Files(Protocol):
    """A method raises OSError to make the call fail."""

    def open(self, path: str) -> int:
        """A new descriptor."""

    def link(self, path: str) -> str: ...

    def entries(self, fd: int, most: int) -> Sequence[str]:
        """The next names in a folder that `open` gave, each of at most 12 bytes."""


def filter_this_thread() -> int:
    """Returns the descriptor to pass to `serve`, in a thread that has no filter. Needs no_new_privs."""
    steps = [(_LOAD, 0, 0, _ARCH_AT), (_IF_EQUAL, 1, 0, _ARCH), (_RETURN, 0, 0, _FAIL), (_LOAD, 0, 0, _NUMBER_AT)]
    for name, number in _NUMBERS.items():
        outcome = [(_RETURN, 0, 0, _FAIL if name in _REFUSED else _NOTIFY)]
        if name == "newfstatat":  # With this flag it is glibc's fstat.
            outcome[:0] = (_LOAD, 0, 0, _FOURTH_ARGUMENT_AT), (_IF_SET, 0, 1, _AT_EMPTY_PATH), (_RETURN, 0, 0, _ALLOW)
        steps += [(_IF_EQUAL, 0, len(outcome), number), *outcome]
    steps.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *step) for step in steps))
    program = (ctypes.c_uint64 * 2)(len(steps), ctypes.addressof(code))
    return syscall(_SECCOMP, _SET_MODE_FILTER, _NEW_LISTENER | _NO_SPECULATION_FIX, ctypes.addressof(program))


def serve(listener: int, files: Files) -> NoReturn:
    with suppress(OSError):  # It is only faster, and came with Linux 6.6.
        fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_THIS_CPU)
    while True:
        with suppress(FileNotFoundError, InterruptedError):  # A signal has interrupted the call, which comes again.
            call, number, *arguments = _CALL.unpack(fcntl.ioctl(listener, _RECEIVE, bytes(_CALL.size)))
            try:
                result, error = _answer(files, _NAMES[number], arguments), 0
            except OSError as failure:
                result, error = 0, -(failure.errno or errno.ENOENT)
            fcntl.ioctl(listener, _SEND, _ANSWER.pack(call, result, error, 0))


def _answer(files: Files, name: str, arguments: Sequence[int]) -> int:
    subject, buffer, size = arguments[name in _AT_A_FOLDER :][:3]
    if name == "getdents64":
        names = files.entries(subject, size // _ENTRY.size)
        return _put(buffer, b"".join(_ENTRY.pack(1, 0, _ENTRY.size, _FOLDER, each.encode()) for each in names))
    path = os.fsdecode(ctypes.string_at(subject))
    if name.startswith("readlink"):
        return _put(buffer, os.fsencode(files.link(path))[:size])
    fd = files.open(path)
    if name.startswith("open"):
        return fd
    try:
        return syscall(_NUMBERS["newfstatat"], fd, ctypes.addressof(_NO_PATH), buffer, _AT_EMPTY_PATH)
    finally:
        os.close(fd)


def _put(address: int, data: bytes) -> int:
    ctypes.memmove(address, data, len(data))
    return len(data)
