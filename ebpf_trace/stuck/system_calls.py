"""What a sleeping thread waits for, from the system call that /proc shows it in."""

import os
import struct
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ebpf_trace.linux import procfs
from ebpf_trace.linux.waiting_calls import NAMES
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.profile.waits import WaitsFor

LONG_SLEEP_S = 300

_TRANSFERS = frozenset(
    {"read", "write", "readv", "writev", "connect", "sendto", "recvfrom", "sendmsg", "recvmsg", "recvmmsg", "sendmmsg"}
)
"""The first argument of each is a descriptor."""
_KINDS = {
    **dict.fromkeys(["wait4", "waitid"], WaitsFor.CHILD),
    **dict.fromkeys(["accept", "accept4", "io_uring_enter"], WaitsFor.EVENTS),
    **dict.fromkeys(["epoll_wait", "epoll_pwait", "epoll_pwait2"], WaitsFor.EVENTS),
    **dict.fromkeys(["semop", "semtimedop", "fcntl", "flock"], WaitsFor.LOCK),
    **dict.fromkeys(["pause", "rt_sigtimedwait", "rt_sigsuspend"], WaitsFor.SLEEP),
}
_FUTEX_COMMAND, _FUTEX_PRIVATE, _FUTEX_REALTIME, _FUTEX_WAIT_BITSET = 0x7F, 0x80, 0x100, 9
_CONTENDED, _OWNER_OFFSET = 2, 8
"""The first word of a glibc mutex that has waiters, and where it keeps the ID of the thread that holds it."""
_MOST_DESCRIPTORS = 1024
_ESTABLISHED, _CONNECTING = b"01", b"02"
_UNIX_CONNECTED = b"03"


class Wait(NamedTuple):
    kind: WaitsFor
    limit_s: float | None = None
    """The most that it still lasts. None if it has no time limit."""
    address: int = 0
    """A futex's."""
    is_private: bool = False
    """No other process can end it."""
    holder: int | None = None
    """The thread that holds the mutex, or is being joined, as the process numbers it."""


def wait_of(image: ProcessImage, thread: int) -> Wait | None:
    """None if the thread runs, or is in a call that is not known here."""
    with suppress(OSError, ValueError, struct.error):
        number, *arguments = (int(word, 0) for word in procfs.read(f"/proc/{thread}/task/{thread}/syscall").split())
        return _wait(image, NAMES.get(number, ""), arguments) if len(arguments) >= 6 else None
    return None


def _wait(image: ProcessImage, call: str, arguments: list[int]) -> Wait | None:
    first, second, third, fourth, fifth = arguments[:5]
    if call == "restart_syscall":
        # A stop has replaced the number of a call with a time limit. Its arguments are still there.
        is_futex = second & ~(_FUTEX_PRIVATE | _FUTEX_REALTIME) in (0, _FUTEX_WAIT_BITSET)
        call = "clock_nanosleep" if first < 16 else "futex" if is_futex else "poll"
    if call == "futex":
        return _futex(image, first, second, third, fourth)
    if call == "nanosleep":
        return _sleep(_seconds(image, first))
    if call == "clock_nanosleep":
        return _sleep(_seconds(image, third, clock=first if second & 1 else None))
    if call in _TRANSFERS:
        return _on_descriptors(image, [first & 0xFFFFFFFF], None)
    if call in ("poll", "ppoll"):
        entries = struct.iter_unpack("ihh", image.read(first, 8 * min(second, _MOST_DESCRIPTORS)))
        limit_s = _seconds(image, third) if call == "ppoll" else None if third >> 31 else third / 1000
        return _on_descriptors(image, [fd for fd, _, _ in entries if fd >= 0], limit_s)
    if call in ("select", "pselect6"):
        count = min(first, _MOST_DESCRIPTORS)
        sets = [image.number(address, (count + 7) // 8) or 0 for address in (second, third) if address]
        limit_s = _seconds(image, fifth, unit_s=1e-6 if call == "select" else 1e-9)
        return _on_descriptors(image, [fd for fd in range(count) if any(each >> fd & 1 for each in sets)], limit_s)
    return Wait(_KINDS[call]) if call in _KINDS else None


def _futex(image: ProcessImage, address: int, operation: int, value: int, timeout: int) -> Wait:
    clock = time.CLOCK_REALTIME if operation & _FUTEX_REALTIME else time.CLOCK_MONOTONIC
    limit_s = _seconds(image, timeout, clock if operation & _FUTEX_COMMAND == _FUTEX_WAIT_BITSET else None)
    is_private, holder = bool(operation & _FUTEX_PRIVATE), None
    if operation & _FUTEX_COMMAND == 0 and value == _CONTENDED:
        holder = image.number(address + _OWNER_OFFSET, 4)
    elif not is_private and value in inner_ids(image.handle.pid):  # The kernel clears the ID of a thread that ends.
        is_private, holder = True, value
    return Wait(WaitsFor.LOCK, limit_s, address, is_private, holder)


def inner_ids(pid: int) -> dict[int, int]:
    """From the IDs that a process has for its threads to ours."""
    ids = ((procfs.status(pid, thread).get(b"NSpid", [thread]), thread) for thread in procfs.threads(pid))
    return {int(theirs[-1]): thread for theirs, thread in ids}


def _seconds(image: ProcessImage, address: int, clock: int | None = None, unit_s: float = 1e-9) -> float | None:
    """Reads a time limit. With a `clock`, it is a moment on that clock."""
    if not address:
        return None
    whole, fraction = struct.unpack("qq", image.read(address, 16))
    return float(whole + fraction * unit_s - (0 if clock is None else time.clock_gettime(clock & 0xF)))


def _sleep(limit_s: float | None) -> Wait:
    return Wait(WaitsFor.TIMER if limit_s is not None and limit_s < LONG_SLEEP_S else WaitsFor.SLEEP, limit_s)


def _on_descriptors(image: ProcessImage, fds: list[int], limit_s: float | None) -> Wait:
    if not fds:
        return _sleep(limit_s)
    folder = image.root.rpartition("/")[0]
    names = [os.readlink(f"{folder}/fd/{fd}") for fd in fds]
    sockets = {name[8:-1].encode() for name in names if name.startswith("socket:[")}
    kind = WaitsFor.EVENTS
    if 0 in fds or any(name.startswith(("/dev/pts/", "/dev/tty")) for name in names):
        kind = WaitsFor.INPUT
    elif all(name.startswith(("pipe:[", "socket:[")) for name in names) and sockets <= _connected(folder, sockets):
        kind = WaitsFor.SOCKET if sockets else WaitsFor.PIPE
    return Wait(kind, limit_s)


def _connected(folder: str, inodes: set[bytes]) -> set[bytes]:
    """The sockets that have a peer. The others are a server's, which waits for anybody."""

    def rows(table: str) -> Iterable[list[bytes]]:
        with suppress(OSError):
            yield from map(bytes.split, procfs.read(f"{folder}/net/{table}").splitlines()[1:] if inodes else ())

    found = {row[6] for row in rows("unix") if row[5:6] == [_UNIX_CONNECTED] and len(row) > 6}
    return found | {row[9] for each in ("tcp", "tcp6") for row in rows(each) if row[3] in (_ESTABLISHED, _CONNECTING)}
