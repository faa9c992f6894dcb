"""Read leases. While we hold one on a file, the kernel makes anyone who opens it for writing wait until we let go."""

import ctypes
import fcntl
import os
import signal
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

BREAK_SIGNAL = signal.SIGURG
"""Tells that a writer is waiting. It is ignored by default, so one that comes at a bad time does no harm."""

_F_SETOWN_EX, _F_OWNER_TID = 15, 0
_setfsuid = ctypes.CDLL(None).setfsuid


def take(fd: int, owner: int, thread: int) -> bool:
    """BREAK_SIGNAL then goes to that thread of ours, which must block it and wait for it.

    False if the file is open for writing already, or its file system has no leases.
    """
    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, BREAK_SIGNAL)
        fcntl.fcntl(fd, _F_SETOWN_EX, struct.pack("=ii", _F_OWNER_TID, thread))
        with _as_owner(owner):
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return False
    return True


def is_broken(fd: int) -> bool:
    return fcntl.fcntl(fd, fcntl.F_GETLEASE) != fcntl.F_RDLCK


def give_up(fd: int) -> None:
    with suppress(OSError), _as_owner(os.fstat(fd).st_uid):  # The kernel ends a lease itself after 45 s.
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)


@contextmanager
def _as_owner(uid: int) -> Iterator[None]:
    """A file's owner needs no CAP_LEASE, which the systemd unit lacks. This changes only the calling thread."""
    before = _setfsuid(uid)
    try:
        yield
    finally:
        _setfsuid(before)
