"""What processes do, as the kernel tells it: perf's side-band records, with no sampling and no polling."""

import ctypes
import errno
import mmap
import os
import select
import socket
import struct
import time
from dataclasses import dataclass
from operator import itemgetter
from typing import Self

from ebpf_trace.errors import TraceError
from ebpf_trace.linux.maps import FileId, Mapping, shown_path


@dataclass(frozen=True, slots=True)
class Forked:
    """A new process, not a new thread. `parent` is 0 where it is outside our PID namespace."""

    pid: int
    parent: int


@dataclass(frozen=True, slots=True)
class Execed:
    """The old program's mappings are gone. The new one's follow as Mapped."""

    pid: int


@dataclass(frozen=True, slots=True)
class Mapped:
    """A file was mapped executable. Compare its `file` with one from /proc by its `kin`."""

    pid: int
    thread: int
    mapping: Mapping


@dataclass(frozen=True, slots=True)
class Exited:
    """One thread is exiting. Whether it was the last, the process's pidfd says a moment later."""

    pid: int
    thread: int


@dataclass(frozen=True, slots=True)
class Overrun:
    """Events may have been missed: look at /proc again."""


Event = Forked | Execed | Mapped | Exited | Overrun

_RING_BYTES = max(64 * 1024, mmap.PAGESIZE)  # about 500 mappings
_SYS_PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241}
_NETLINK_KOBJECT_UEVENT = 15
_CPU_ONLINE = b"online@/devices/system/cpu/cpu"

# From linux/perf_event.h.
_TYPE_SOFTWARE, _COUNT_SW_DUMMY, _SAMPLE_TIME, _FLAG_FD_CLOEXEC = 1, 9, 1 << 2, 1 << 3
_ATTR_BITS = {
    "mmap": 8,  # mmap2 only chooses the layout
    "comm": 9,
    "task": 13,
    "watermark": 14,
    "sample_id_all": 18,
    "mmap2": 23,
    "comm_exec": 24,
    "use_clockid": 25,
}
_ATTR = struct.Struct("=IIQ8xQ8xQI40xi")  # type, size, config, sample_type, bits, wakeup_watermark, clockid
_RECORD_LOST, _RECORD_COMM, _RECORD_EXIT, _RECORD_FORK, _RECORD_MMAP2 = 2, 3, 4, 7, 10
_MISC_COMM_EXEC = 1 << 13
_HEADER = struct.Struct("=IHHi")  # type, misc, size, and the PID that starts every record but LOST
_TASK = struct.Struct("=12xii")  # parent, thread
_MMAP2 = struct.Struct("=12xiQQQIIQ16x")  # thread, start, size, offset, major, minor, inode; the path follows
_TIME = struct.Struct("=Q")  # ends every record
_LARGEST_RECORD_BYTES = _MMAP2.size + 4096 + _TIME.size
_DATA_HEAD, _DATA_TAIL = 1024 // 8, 1032 // 8

_END_OF_TIME_NS = 2**64


class Events:
    """Every process's forks, execs, executable mappings and exits from now on. For use by one thread."""

    def __init__(self) -> None:
        self._rings: dict[int, _Ring] = {}
        # One descriptor stands for all, so that the caller's set stays the same when a CPU comes.
        self._ready = select.epoll()
        self._hotplug = socket.socket(
            socket.AF_NETLINK, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, _NETLINK_KOBJECT_UEVENT
        )
        try:
            self._hotplug.bind((0, 1))
            self._ready.register(self._hotplug, select.EPOLLIN)
            self._open_rings()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def filenos(self) -> tuple[int, ...]:
        """Readable when there is something to read. Perf says so only once, so call `read` after every wake-up."""
        return (self._ready.fileno(),)

    def read(self) -> list[Event]:
        """What has happened since the last call, oldest first. It never waits."""
        hotplug = any(fd == self._hotplug.fileno() for fd, _ in self._ready.poll(0))
        timed: list[tuple[int, Event]] = []
        newest_ns = max([ring.drain(timed, _END_OF_TIME_NS) for ring in self._rings.values()])
        if newest_ns:
            # The cause of an event just read may have landed in a ring that we had already passed.
            for ring in self._rings.values():
                ring.drain(timed, newest_ns)
        timed.sort(key=itemgetter(0))
        events: list[Event] = [event for _, event in timed if not isinstance(event, Overrun)]
        overrun = len(events) != len(timed)
        if hotplug and self._cpu_came():
            self._open_rings()
            overrun = True
        return [*events, Overrun()] if overrun else events

    def close(self) -> None:
        self._close_rings()
        self._hotplug.close()
        self._ready.close()

    def _close_rings(self) -> None:
        while self._rings:
            self._rings.popitem()[1].close()

    def _open_rings(self) -> None:
        """All of them anew, as the ring of a CPU that has been offline stays silent for good."""
        self._close_rings()
        for cpu in _online_cpus():
            try:
                self._rings[cpu] = _Ring(cpu, self._ready)
            except OSError as error:
                if error.errno != errno.ENODEV:  # It has just gone offline.
                    raise _refusal(error) from None

    def _cpu_came(self) -> bool:
        came = False
        while True:
            try:
                came |= self._hotplug.recv(256).startswith(_CPU_ONLINE)
            except BlockingIOError:
                return came
            except OSError:  # ENOBUFS: announcements were dropped.
                came = True


class _Ring:
    """One CPU's records."""

    def __init__(self, cpu: int, ready: select.epoll) -> None:
        fd = _open_dummy_event(cpu)
        try:
            self._memory = mmap.mmap(fd, mmap.PAGESIZE + _RING_BYTES)
            ready.register(fd, select.EPOLLIN)
        finally:
            os.close(fd)  # mmap keeps a duplicate, and with it the event and its place in the epoll set.
        # Head and tail must each move in one access, which `struct` does not promise.
        self._words = memoryview(self._memory).cast("Q")

    def close(self) -> None:
        self._words.release()
        self._memory.close()

    def drain(self, timed: list[tuple[int, Event]], until_ns: int) -> int:
        """Move the records up to that time into `timed`. Returns the time of the last, or 0."""
        head, tail = self._words[_DATA_HEAD], self._words[_DATA_TAIL]
        if head == tail:
            return 0
        start = mmap.PAGESIZE + tail % _RING_BYTES
        data = self._memory[start : start + head - tail]
        data += self._memory[mmap.PAGESIZE : mmap.PAGESIZE + head - tail - len(data)]
        at = last_ns = 0
        while at < len(data):
            kind, misc, size, pid = _HEADER.unpack_from(data, at)
            (time_ns,) = _TIME.unpack_from(data, at + size - _TIME.size)
            if time_ns > until_ns:
                break
            if event := _decode(kind, misc, pid, data[at : at + size]):
                timed.append((time_ns, event))
            at += size
            last_ns = time_ns
        self._words[_DATA_TAIL] = tail + at
        # The kernel owns up to a loss only with this CPU's next record, which may be long in coming.
        if self._words[_DATA_HEAD] - tail >= _RING_BYTES - _LARGEST_RECORD_BYTES:
            timed.append((last_ns, Overrun()))
        return last_ns


def _decode(kind: int, misc: int, pid: int, record: bytes) -> Event | None:
    if kind == _RECORD_LOST:
        return Overrun()
    if pid <= 0:  # It is outside our PID namespace.
        return None
    if kind == _RECORD_MMAP2:
        thread, start, size, offset, major, minor, inode = _MMAP2.unpack_from(record)
        if not inode:  # Anonymous memory, or the vDSO.
            return None
        path = record[_MMAP2.size : record.index(0, _MMAP2.size)]
        file = FileId(os.makedev(major, minor), inode)
        return Mapped(pid, thread, Mapping(start, start + size, offset, True, file, shown_path(path)))
    if kind == _RECORD_FORK:
        parent, thread = _TASK.unpack_from(record)
        return Forked(pid, parent) if thread == pid else None
    if kind == _RECORD_EXIT:
        return Exited(pid, _TASK.unpack_from(record)[1])
    return Execed(pid) if kind == _RECORD_COMM and misc & _MISC_COMM_EXEC else None


def _open_dummy_event(cpu: int) -> int:
    bits = sum(1 << bit for bit in _ATTR_BITS.values())
    wakeup_bytes = 1
    attr = _ATTR.pack(
        _TYPE_SOFTWARE, _ATTR.size, _COUNT_SW_DUMMY, _SAMPLE_TIME, bits, wakeup_bytes, time.CLOCK_MONOTONIC
    )
    every_process = no_group = -1
    fd: int = ctypes.CDLL(None, use_errno=True).syscall(
        ctypes.c_long(_SYS_PERF_EVENT_OPEN[os.uname().machine]),
        ctypes.create_string_buffer(attr),
        *map(ctypes.c_long, (every_process, cpu, no_group, _FLAG_FD_CLOEXEC)),
    )
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def _online_cpus() -> list[int]:
    with open("/sys/devices/system/cpu/online") as listing:
        spans = [span.split("-") for span in listing.read().split(",")]
    return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]


def _refusal(error: OSError) -> TraceError:
    cure = None
    if isinstance(error, PermissionError):
        cure = "Run with sudo. A container needs CAP_PERFMON, and a seccomp profile that allows perf_event_open."
    elif error.errno == errno.EMFILE:
        cure = f"Raise `ulimit -n`: this takes one descriptor for each of {len(_online_cpus())} CPUs."
    return TraceError(f"Cannot follow processes through perf events: {error.strerror}.", cure)
