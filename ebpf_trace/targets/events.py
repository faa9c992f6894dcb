"""Follows processes as they fork, exec, map code and exit. It reads perf's side-band records, so it never polls."""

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
from ebpf_trace.linux import perf
from ebpf_trace.linux.maps import FileId, Mapping, shown_path


@dataclass(frozen=True, slots=True)
class Forked:
    """A process was created. New threads are not reported. `parent` is 0 if it is outside our PID namespace."""

    pid: int
    parent: int


@dataclass(frozen=True, slots=True)
class Execed:
    """A process called exec. The old program's mappings are gone, and a Mapped follows for each of the new one's."""

    pid: int


@dataclass(frozen=True, slots=True)
class Mapped:
    """A file was mapped executable. Its FileId may differ from the one that /proc shows, so compare their `kin`."""

    pid: int
    thread: int
    mapping: Mapping


@dataclass(frozen=True, slots=True)
class Exited:
    """One thread is exiting. If it is the last, the process's pidfd becomes readable a moment later."""

    pid: int
    thread: int


@dataclass(frozen=True, slots=True)
class Overrun:
    """Events may have been missed, so the caller must scan /proc again."""


Event = Forked | Execed | Mapped | Exited | Overrun

_RING_BYTES = max(64 * 1024, mmap.PAGESIZE)  # about 500 mappings
_NETLINK_KOBJECT_UEVENT = 15
_CPU_ONLINE = b"online@/devices/system/cpu/cpu"

# The MMAP flag turns the records on, and MMAP2 only chooses their layout.
_RECORDS = perf.MMAP | perf.MMAP2 | perf.COMM | perf.COMM_EXEC | perf.TASK
_PID = struct.Struct("=8xi")  # follows the header of every record but LOST
_TASK = struct.Struct("=12xii")  # parent, thread
_MMAP2 = struct.Struct("=12xiQQQIIQ16x")  # thread, start, size, offset, major, minor, inode; the path follows
_TIME = struct.Struct("=Q")  # ends every record
_LARGEST_RECORD_BYTES = _MMAP2.size + 4096 + _TIME.size

_END_OF_TIME_NS = 2**64


class Events:
    """Reports every process's forks, execs, executable mappings and exits from now on. It is not thread-safe."""

    def __init__(self) -> None:
        self._rings: dict[int, perf.Ring] = {}
        # The caller waits on this one descriptor, which stays the same when a CPU comes online and adds a ring.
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
        """Descriptors that become readable when events arrive. Perf signals only once, so always call `read` then."""
        return (self._ready.fileno(),)

    def read(self) -> list[Event]:
        """Returns the events since the last call, oldest first. It never waits."""
        hotplug = any(fd == self._hotplug.fileno() for fd, _ in self._ready.poll(0))
        timed: list[tuple[int, Event]] = []
        newest_ns = max([_drain(ring, timed, _END_OF_TIME_NS) for ring in self._rings.values()])
        if newest_ns:
            # An event that we just read may have a cause that arrived in another ring after we had drained that.
            for ring in self._rings.values():
                _drain(ring, timed, newest_ns)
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
        """Replaces all the rings, because a ring gets no more records once its CPU has been offline."""
        self._close_rings()
        for cpu in perf.online_cpus():
            try:
                self._rings[cpu] = _open_ring(cpu, self._ready)
            except OSError as error:
                if error.errno != errno.ENODEV:  # ENODEV means that the CPU has just gone offline.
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


def _open_ring(cpu: int, ready: select.epoll) -> perf.Ring:
    """Opens a ring for one CPU's records, and adds it to `ready`."""
    attributes = perf.Attributes(
        type=perf.TYPE_SOFTWARE,
        config=perf.COUNT_SW_DUMMY,
        sample_type=perf.SAMPLE_TIME,
        flags=_RECORDS | perf.SAMPLE_ID_ALL | perf.USE_CLOCKID | perf.WATERMARK,
        wakeup_watermark=1,
        clockid=time.CLOCK_MONOTONIC,
    )
    event = perf.open_event(attributes, cpu=cpu)
    try:
        ring = perf.Ring(event, _RING_BYTES)
        ready.register(event, select.EPOLLIN)
        return ring
    finally:
        os.close(event)  # The ring's duplicate keeps the event alive, and in the epoll set.


def _drain(ring: perf.Ring, timed: list[tuple[int, Event]], until_ns: int) -> int:
    """Moves the ring's events up to that time into `timed`. Returns the time of the last one, or 0."""
    if not ring.unread_bytes():
        return 0
    read_bytes = last_ns = 0
    for kind, misc, record in ring.records():
        (time_ns,) = _TIME.unpack_from(record, len(record) - _TIME.size)
        if time_ns > until_ns:
            break
        if event := _decode(kind, misc, record):
            timed.append((time_ns, event))
        read_bytes += len(record)
        last_ns = time_ns
    ring.mark_read(read_bytes)
    # The kernel reports a loss only with this CPU's next record, which may come much later. So a ring that was nearly
    # full counts as a loss.
    if read_bytes + ring.unread_bytes() >= _RING_BYTES - _LARGEST_RECORD_BYTES:
        timed.append((last_ns, Overrun()))
    return last_ns


def _decode(kind: int, misc: int, record: bytes) -> Event | None:
    if kind == perf.RECORD_LOST:
        return Overrun()
    (pid,) = _PID.unpack_from(record)
    if pid <= 0:  # The process is outside our PID namespace.
        return None
    if kind == perf.RECORD_MMAP2:
        thread, start, size, offset, major, minor, inode = _MMAP2.unpack_from(record)
        if not inode:  # Anonymous memory, or the vDSO.
            return None
        path = record[_MMAP2.size : record.index(0, _MMAP2.size)]
        file = FileId(os.makedev(major, minor), inode)
        return Mapped(pid, thread, Mapping(start, start + size, offset, True, file, shown_path(path)))
    if kind == perf.RECORD_FORK:
        parent, thread = _TASK.unpack_from(record)
        return Forked(pid, parent) if thread == pid else None
    if kind == perf.RECORD_EXIT:
        return Exited(pid, _TASK.unpack_from(record)[1])
    return Execed(pid) if kind == perf.RECORD_COMM and misc & perf.RECORD_MISC_COMM_EXEC else None


def _refusal(error: OSError) -> TraceError:
    cure = None
    if isinstance(error, perf.LockedMemoryError):
        needed_kib = len(perf.online_cpus()) * (mmap.PAGESIZE + _RING_BYTES) >> 10
        cure = f"Raise RLIMIT_MEMLOCK with `ulimit -l {2 * needed_kib}`, or give a container CAP_IPC_LOCK."
    elif isinstance(error, PermissionError):
        cure = "Run with sudo. A container needs CAP_PERFMON, and a seccomp profile that allows perf_event_open."
    elif error.errno == errno.EMFILE:
        cure = f"Raise `ulimit -n`: this takes one descriptor for each of {len(perf.online_cpus())} CPUs."
    return TraceError(f"Cannot follow processes through perf events: {error.strerror}.", cure)
