"""Noticing another ebpf-trace on the same process.

Each tracer holds a shared lock on one byte of a common file for each PID that it traces. Its locks end when it does.
"""

import fcntl
import os
import struct
from contextlib import suppress

from ebpf_trace.cache import RUN_FOLDER

SECOND_TRACER = (
    "Another ebpf-trace is tracing this job too. Each keeps its own budget, so together they cannot keep to either."
)
_FLOCK = struct.Struct("hhqqi4x")


class OtherTracers:
    def __init__(self) -> None:
        self._fd: int | None = None
        with suppress(OSError):
            RUN_FOLDER.mkdir(mode=0o700, exist_ok=True)
            self._fd = os.open(RUN_FOLDER / "traced", os.O_RDWR | os.O_CREAT, 0o600)
        self._first_byte = os.stat("/proc/self/ns/pid").st_ino << 22

    def claim(self, pid: int) -> bool:
        """Records that we trace this process. Returns whether another tracer does too."""
        self._lock(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, pid)
        return self._lock(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, pid) != fcntl.F_UNLCK

    def give_up(self, pid: int) -> None:
        self._lock(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, pid)

    def _lock(self, command: int, kind: int, pid: int) -> int:
        if self._fd is None:
            return fcntl.F_UNLCK
        answer = fcntl.fcntl(self._fd, command, _FLOCK.pack(kind, os.SEEK_SET, self._first_byte + pid, 1, 0))
        return int(_FLOCK.unpack(answer)[0])

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
