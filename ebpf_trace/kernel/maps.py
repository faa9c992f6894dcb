"""The kernel's maps, and access to the records in them."""

import ctypes
import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from ebpf_trace.kernel import bpf, constants
from ebpf_trace.kernel.bpf import MapType
from ebpf_trace.kernel.c_types import field_bytes
from ebpf_trace.kernel.constants import MAX_FUNCTIONS, NODE_ACCOUNT, OVERFLOW_SLOTS, Lost, MapId, ProcessFlag, Table
from ebpf_trace.kernel.memory import map_memory
from ebpf_trace.kernel.reader_records import Abi, Request
from ebpf_trace.kernel.records import (
    Alert,
    CallRecord,
    Control,
    Detail,
    DetailKey,
    Enrolment,
    HoldRecord,
    PointRecord,
    ProcessRecord,
    Row,
    SampledCost,
    ThreadRecord,
)
from ebpf_trace.kernel.ring import Ring
from ebpf_trace.linux import procfs

MAX_POINTS = 1 << 16
_DETAILS_PER_ROW = 4
_SAMPLED_PER_PROCESS = 8
_FEWEST_SAMPLED = 1024
# A profile unpacks every detail, which `struct` does many times faster than ctypes.
_DETAIL_KEY, _DETAIL = struct.Struct("=HHIQ"), struct.Struct("=4Q")
assert (_DETAIL_KEY.size, _DETAIL.size) == (ctypes.sizeof(DetailKey), ctypes.sizeof(Detail))
_INDEX, _WORD = struct.Struct("=I"), struct.Struct("=Q")

R = TypeVar("R", bound=ctypes.Structure)


@dataclass(frozen=True, slots=True)
class Limits:
    """How many of each the kernel can hold at once."""

    processes: int = 1024
    threads: int = 4096
    rows: int = 16384


class Accounts(NamedTuple):
    """The indices of the accounts that a process's entries in the tables are charged to."""

    job: int
    user: int


UNACCOUNTED = Accounts(constants.MAX_ACCOUNTS - 2, constants.MAX_ACCOUNTS - 1)
"""Shared by the processes that find no account of their own."""


class SharedArray(Generic[R]):
    """An array map, read and written in place. Only the part in use is mapped, and so counts as our memory."""

    def __init__(self, name: str, record: type[R], entries: int) -> None:
        self.record = record
        self.entries = entries
        self.size = ctypes.sizeof(record)
        self.fd = bpf.create_map(name, MapType.ARRAY, 4, self.size, entries, bpf.MMAPABLE)
        self._memory = map_memory(self.fd, self.size)

    def memory(self, count: int) -> mmap.mmap:
        """At least the first `count` records."""
        memory = self._memory
        if len(memory) < count * self.size:
            self._memory = memory = map_memory(self.fd, min(count + count // 4 + 16, self.entries) * self.size)
        return memory

    def __getitem__(self, index: int) -> R:
        """The live record. Keeping it keeps a mapping that a larger one may have replaced."""
        return self.record.from_buffer(self.memory(index + 1), index * self.size)

    def __setitem__(self, index: int, record: R) -> None:
        self.memory(index + 1)[index * self.size : (index + 1) * self.size] = bytes(record)

    def copy(self, index: int) -> R:
        return self.record.from_buffer_copy(self.memory(index + 1), index * self.size)

    def clear(self, index: int) -> None:
        self[index] = self.record()

    def column(self, field: str, count: int) -> list[int]:
        """The low 32 bits of one field of the first `count` records."""
        words = memoryview(self.memory(count)).cast("I")
        return words[getattr(self.record, field).offset // 4 : count * self.size // 4 : self.size // 4].tolist()


class Maps:
    def __init__(self, limits: Limits, timeline: bool = False) -> None:
        self.limits = limits
        slots = OVERFLOW_SLOTS + limits.processes
        threads = limits.threads + 1  # Calibration leaves a record with our own thread.
        details = limits.rows * _DETAILS_PER_ROW
        sampled = max(limits.processes * _SAMPLED_PER_PROCESS, _FEWEST_SAMPLED)
        self._control = SharedArray("control", Control, 1)
        self.control = self._control[0]
        for table, capacity in ((Table.THREADS, threads), (Table.ROWS, limits.rows), (Table.DETAILS, details)):
            self.control.capacity[table] = capacity
        self.points = SharedArray("points", PointRecord, MAX_POINTS)
        self.processes = SharedArray("processes", ProcessRecord, slots)
        for slot in range(OVERFLOW_SLOTS):  # One for each timing, which is the flags' low bits.
            self.processes[slot] = ProcessRecord(serial=slot + 1, flags=ProcessFlag.ACTIVE | slot)
        self.threads = SharedArray("threads", ThreadRecord, threads)
        self.rows = SharedArray("rows", Row, limits.rows)
        self.alerts = Ring("alerts", Alert, 1 << 16)
        self.timeline = Ring("timeline", CallRecord, 1 << 23) if timeline else None

        def cache(name: str, key_size: int, value_size: int, entries: int) -> int:
            return bpf.create_map(name, MapType.LRU_HASH, key_size, value_size, entries)

        self.fds: dict[int, int] = {
            MapId.CONTROL: self._control.fd,
            MapId.POINTS: self.points.fd,
            MapId.PROCESSES: self.processes.fd,
            MapId.THREADS: self.threads.fd,
            MapId.ROWS: self.rows.fd,
            MapId.ROW_OF: bpf.create_map("row_of", MapType.ARRAY, 4, 8, slots * MAX_FUNCTIONS // 4),
            MapId.DETAILS: bpf.create_map("details", MapType.HASH, _DETAIL_KEY.size, _DETAIL.size, details),
            MapId.FREE_ROWS: bpf.create_map("free_rows", MapType.QUEUE, 0, 4, limits.rows),
            MapId.FREE_THREADS: bpf.create_map("free_threads", MapType.QUEUE, 0, 4, threads),
            MapId.ENROLMENTS: bpf.create_task_storage("enrolments", ctypes.sizeof(Enrolment)),
            MapId.SAMPLED: bpf.create_map("sampled", MapType.HASH, 8, ctypes.sizeof(SampledCost), sampled),
            MapId.THREAD_OF: bpf.create_task_storage("thread_of", 8),
            MapId.HOLDS: bpf.create_task_storage("holds", ctypes.sizeof(HoldRecord)),
            MapId.ALERTS: self.alerts.fd,
            MapId.REQUESTS: cache("requests", 16, ctypes.sizeof(Request), constants.MAX_REQUESTS),
            MapId.COMM_OF: cache("comm_of", 16, 8, constants.MAX_COMM_HANDLES),
            MapId.KERNEL_OF: cache("kernel_of", 16, 8, constants.MAX_KERNEL_HANDLES),
            MapId.KERNEL_NAMES: cache("kernel_names", 8, constants.KERNEL_NAME_BYTES, constants.MAX_KERNEL_NAMES),
            MapId.REGION_OF: cache("region_of", 16, 8, constants.MAX_REGION_HANDLES),
            MapId.REGION_NAMES: cache("region_names", 8, constants.REGION_NAME_BYTES, constants.MAX_REGION_NAMES),
        }
        if self.timeline:
            self.fds[MapId.TIMELINE] = self.timeline.fd

        if not procfs.in_first_pid_namespace():
            namespace = os.stat("/proc/self/ns/pid")
            self.control.pid_namespace_device = os.major(namespace.st_dev) << 20 | os.minor(namespace.st_dev)
            self.control.pid_namespace_inode = namespace.st_ino

    def _store(self, name: MapId, pidfd: int, record: ctypes.Structure) -> None:
        with suppress(FileNotFoundError, ProcessLookupError):  # The process has ended.
            bpf.update(self.fds[name], _INDEX.pack(pidfd), bytes(record))

    def enrol(self, pidfd: int, slot: int, job: int = 0, accounts: Accounts = UNACCOUNTED) -> None:
        """Tells the probes that a process is traced: where it is counted, and whose budget and shares it uses."""
        self._store(MapId.ENROLMENTS, pidfd, Enrolment(slot + 1, job, *accounts))

    def withdraw(self, pidfd: int) -> None:
        self._store(MapId.ENROLMENTS, pidfd, Enrolment())

    def set_held(self, pidfd: int, held: bool) -> None:
        self._store(MapId.HOLDS, pidfd, HoldRecord(held, self.hold(pidfd).signalled))

    def hold(self, pidfd: int) -> HoldRecord:
        """Whether a process is held, and how often the loader probe has signalled it."""
        try:
            raw = bpf.lookup(self.fds[MapId.HOLDS], _INDEX.pack(pidfd), ctypes.sizeof(HoldRecord))
        except ProcessLookupError:
            raw = None
        return HoldRecord.from_buffer_copy(raw) if raw else HoldRecord()

    def start_sampling(self, job: int, function: int) -> bool:
        """Has the probes record a function of one job only in sampling windows. False if the table is full."""
        try:
            bpf.update(self.fds[MapId.SAMPLED], _WORD.pack(job << 32 | function), bytes(SampledCost()))
        except OSError:
            return False
        return True

    def sampled_cost(self, job: int, function: int) -> SampledCost:
        raw = bpf.lookup(self.fds[MapId.SAMPLED], _WORD.pack(job << 32 | function), ctypes.sizeof(SampledCost))
        return SampledCost.from_buffer_copy(raw) if raw else SampledCost()

    def stop_sampling(self, job: int, function: int) -> None:
        with suppress(FileNotFoundError):
            bpf.delete(self.fds[MapId.SAMPLED], _WORD.pack(job << 32 | function))

    def abi(self, slot: int) -> Abi:
        """A copy of what the readers know of a process's libraries."""
        return Abi.from_buffer_copy(self.processes[slot], field_bytes(ProcessRecord, "abi").start)

    def request(self, serial: int, handle: int) -> Request | None:
        raw = bpf.lookup(self.fds[MapId.REQUESTS], _WORD.pack(serial) + _WORD.pack(handle), ctypes.sizeof(Request))
        return Request.from_buffer_copy(raw) if raw else None

    def _by_serial(self, table: SharedArray[R], used: int) -> dict[int, list[int]]:
        owned: dict[int, list[int]] = {}
        for index, serial in enumerate(table.column("serial", min(used, table.entries))):
            if serial:
                owned.setdefault(serial, []).append(index)
        return owned

    def rows_by_serial(self) -> dict[int, list[int]]:
        return self._by_serial(self.rows, self.control.rows_used)

    def threads_by_serial(self) -> dict[int, list[int]]:
        return self._by_serial(self.threads, self.control.threads_used)

    def threads_in_calls(self) -> list[int]:
        """The threads that are alive and inside a traced call."""
        count = min(self.control.threads_used, self.threads.entries)
        columns = zip(*(self.threads.column(field, count) for field in ("serial", "depth", "ended_ns")), strict=True)
        return [index for index, (serial, depth, ended) in enumerate(columns) if serial and depth and not ended]

    def ended_threads(self) -> list[int]:
        """The threads that ended inside a call or a region. Their records are ours to free."""
        count = min(self.control.threads_used, self.threads.entries)
        columns = zip(self.threads.column("serial", count), self.threads.column("ended_ns", count), strict=True)
        return [index for index, (serial, ended) in enumerate(columns) if serial and ended]

    def details(self) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
        """(slot, function, kind, id) with (calls, total_ns, bytes, unsized)."""
        for keys, values in bpf.items(self.fds[MapId.DETAILS], _DETAIL_KEY.size, _DETAIL.size):
            yield from zip(_DETAIL_KEY.iter_unpack(keys), _DETAIL.iter_unpack(values), strict=True)

    def free_detail(self, key: tuple[int, ...], accounts: Accounts) -> None:
        bpf.delete(self.fds[MapId.DETAILS], _DETAIL_KEY.pack(*key))
        self._count_freed(Table.DETAILS, accounts)

    def free_row(self, slot: int, index: int, accounts: Accounts) -> None:
        """Call it only once no thread can write to any row of the slot."""
        word = (slot * MAX_FUNCTIONS + self.rows[index].function) // 4
        bpf.update(self.fds[MapId.ROW_OF], _INDEX.pack(word), bytes(8))
        self.rows.clear(index)
        bpf.update(self.fds[MapId.FREE_ROWS], None, _INDEX.pack(index))
        self._count_freed(Table.ROWS, accounts)

    def free_thread(self, index: int) -> None:
        """Call it only for a thread that has ended."""
        thread = self.threads[index]
        self._count_freed(Table.THREADS, Accounts(thread.job_account, thread.user_account))
        thread.serial = 0
        bpf.update(self.fds[MapId.FREE_THREADS], None, _INDEX.pack(index))

    def _count_freed(self, table: Table, accounts: Accounts) -> None:
        for index in (NODE_ACCOUNT, *accounts):
            self.control.accounts[index].freed[table] += 1

    def lost(self, account: int = NODE_ACCOUNT) -> dict[str, int]:
        """What has gone unrecorded, by reason: on the whole node, or for all the jobs that have had this account."""
        counts = self.control.accounts[account].lost
        return {reason.name.lower(): counts[reason] for reason in Lost}

    def close(self) -> None:
        for fd in self.fds.values():
            os.close(fd)
