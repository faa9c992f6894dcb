"""The kernel's maps, and access to the records in them."""

import ctypes
import os
import struct
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from ebpf_trace.kernel import bpf, constants
from ebpf_trace.kernel.arrays import ChunkedArray, SharedArray, SpillingArray
from ebpf_trace.kernel.bpf import MapType
from ebpf_trace.kernel.c_types import field_bytes
from ebpf_trace.kernel.constants import (
    NODE_ACCOUNT,
    OVERFLOW_SLOTS,
    SPILLED,
    DetailKind,
    Lost,
    MapId,
    ProcessFlag,
    Table,
)
from ebpf_trace.kernel.features import on_demand_flag
from ebpf_trace.kernel.hold_records import DullTable, HoldFilter, HoldRecord
from ebpf_trace.kernel.reader_records import Abi, Request
from ebpf_trace.kernel.records import (
    Alert,
    CallRecord,
    Control,
    Detail,
    DetailKey,
    Enrolment,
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
_SPARE_THREADS = 64
"""The array of threads holds one for each CPU and each process that is expected, and this many more."""
# A profile unpacks every detail, which `struct` does many times faster than ctypes.
_DETAIL_KEY, _DETAIL = struct.Struct("=HHIQ"), struct.Struct("=4Q")
assert (_DETAIL_KEY.size, _DETAIL.size) == (ctypes.sizeof(DetailKey), ctypes.sizeof(Detail))
_AT_FIRST_CALLER = field_bytes(Row, "at_first_caller").start
_INDEX, _WORD = struct.Struct("=I"), struct.Struct("=Q")
_CACHES: dict[int, tuple[int, int, int]] = {
    MapId.REQUESTS: (16, ctypes.sizeof(Request), constants.MAX_REQUESTS),
    MapId.COMM_OF: (16, 8, constants.MAX_COMM_HANDLES),
    MapId.KERNEL_OF: (16, 8, constants.MAX_KERNEL_HANDLES),
    MapId.KERNEL_NAMES: (8, constants.KERNEL_NAME_BYTES, constants.MAX_KERNEL_NAMES),
    MapId.REGION_OF: (16, 8, constants.MAX_REGION_HANDLES),
    MapId.REGION_NAMES: (8, constants.REGION_NAME_BYTES, constants.MAX_REGION_NAMES),
}
"""The size of a key, the size of a value, and the number of entries."""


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


class _Descriptors(dict[int, int]):
    """By MapId. A reader's cache is allocated whole, so it is made only when a program that names it is loaded."""

    def __init__(self, made: Mapping[int, int]) -> None:
        super().__init__(made)
        self._making = threading.Lock()

    def __missing__(self, name: int) -> int:
        with self._making:
            if name not in self:
                self[name] = bpf.create_map(MapId(name).name.lower(), MapType.LRU_HASH, *_CACHES[name])
        return self[name]


class Maps:
    def __init__(self, limits: Limits, timeline: bool = False, expected_processes: int = 0) -> None:
        self.limits = limits
        slots = OVERFLOW_SLOTS + limits.processes
        details = limits.rows * _DETAILS_PER_ROW
        sampled = max(limits.processes * _SAMPLED_PER_PROCESS, _FEWEST_SAMPLED)
        self._control = SharedArray("control", Control, 1)
        self.control = self._control[0]
        for table, capacity in ((Table.THREADS, limits.threads), (Table.ROWS, limits.rows), (Table.DETAILS, details)):
            self.control.capacity[table] = capacity
        self.points = ChunkedArray("points", PointRecord, MAX_POINTS, constants.CHUNK_POINTS)
        self.processes = ChunkedArray("processes", ProcessRecord, slots, constants.CHUNK_PROCESSES)
        for slot in range(OVERFLOW_SLOTS):  # One for each timing, which is the flags' low bits.
            self.processes[slot] = ProcessRecord(serial=slot + 1, flags=ProcessFlag.ACTIVE | slot)
        usual_threads = max(os.cpu_count() or 1, expected_processes) + _SPARE_THREADS
        self.threads = SpillingArray("threads", ThreadRecord, limits.threads, usual_threads)
        self.control.reserved[Table.THREADS] = self.threads.in_array
        self.rows = ChunkedArray("rows", Row, limits.rows, constants.CHUNK_ROWS)
        self.reserve_rows(1)
        self._row_owners: tuple[list[int], Mapping[int, list[int]]] = [], {}
        self.dull_files = SharedArray("dull_files", DullTable, 1)
        self.alerts = Ring("alerts", Alert, 1 << 16)
        self.timeline = Ring("timeline", CallRecord, 1 << 23) if timeline else None

        def hash_map(name: str, key_size: int, value_size: int, entries: int) -> int:
            return bpf.create_map(name, MapType.HASH, key_size, value_size, entries, on_demand_flag())

        made: dict[int, int] = {
            MapId.CONTROL: self._control.fd,
            MapId.POINTS: self.points.fd,
            MapId.PROCESSES: self.processes.fd,
            MapId.THREADS: self.threads.array.fd,
            MapId.SPILLED_THREADS: self.threads.spill_fd,
            MapId.ROWS: self.rows.fd,
            MapId.ROW_OF: hash_map("row_of", 4, 8, limits.rows),
            MapId.DETAILS: hash_map("details", _DETAIL_KEY.size, _DETAIL.size, details),
            MapId.FREE_ROWS: bpf.create_map("free_rows", MapType.QUEUE, 0, 4, limits.rows),
            MapId.FREE_THREADS: bpf.create_map("free_threads", MapType.QUEUE, 0, 4, self.threads.in_array),
            MapId.ENROLMENTS: bpf.create_task_storage("enrolments", ctypes.sizeof(Enrolment)),
            MapId.SAMPLED: hash_map("sampled", 8, ctypes.sizeof(SampledCost), sampled),
            MapId.THREAD_OF: bpf.create_task_storage("thread_of", 8),
            MapId.HOLDS: bpf.create_task_storage("holds", ctypes.sizeof(HoldRecord)),
            MapId.HOLD_FILTERS: bpf.create_task_storage("hold_filters", ctypes.sizeof(HoldFilter)),
            MapId.DULL_FILES: self.dull_files.fd,
            MapId.ALERTS: self.alerts.fd,
        }
        self.fds = _Descriptors(made)
        if self.timeline:
            self.fds[MapId.TIMELINE] = self.timeline.fd

        if not procfs.in_first_pid_namespace():
            namespace = os.stat("/proc/self/ns/pid")
            self.control.pid_namespace_device = os.major(namespace.st_dev) << 20 | os.minor(namespace.st_dev)
            self.control.pid_namespace_inode = namespace.st_ino

    def reserve_rows(self, count: int) -> None:
        """Call it before the probes can need this many rows at once."""
        self.control.reserved[Table.ROWS] = self.rows.reserve(count)

    def _store(self, name: MapId, pidfd: int, record: ctypes.Structure) -> None:
        with suppress(FileNotFoundError, ProcessLookupError):  # The process has ended.
            bpf.update(self.fds[name], _INDEX.pack(pidfd), bytes(record))

    def enrol(self, pidfd: int, slot: int, job: int = 0, accounts: Accounts = UNACCOUNTED) -> None:
        """Tells the probes that a process is traced: where it is counted, and whose budget and shares it uses."""
        self._store(MapId.ENROLMENTS, pidfd, Enrolment(slot + 1, job, *accounts))

    def withdraw(self, pidfd: int) -> None:
        self._store(MapId.ENROLMENTS, pidfd, Enrolment())

    def set_held(self, pidfd: int, held: bool, code_pages: int = 0) -> None:
        self._store(MapId.HOLDS, pidfd, HoldRecord(held, self.hold(pidfd).signalled, code_pages))

    def set_hold_filter(self, pidfd: int, record: HoldFilter) -> None:
        self._store(MapId.HOLD_FILTERS, pidfd, record)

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

    def rows_by_serial(self) -> Mapping[int, list[int]]:
        serials = self.rows.column("serial", self.control.used[Table.ROWS])
        if serials != self._row_owners[0]:  # In a steady job they never change.
            self._row_owners = serials, _by_serial(enumerate(serials))
        return self._row_owners[1]

    def threads_by_serial(self) -> dict[int, list[int]]:
        return _by_serial(self.threads.columns(self.control.used[Table.THREADS], "serial"))

    def threads_in_calls(self) -> list[int]:
        """The threads that are alive and inside a traced call."""
        threads = self.threads.columns(self.control.used[Table.THREADS], "serial", "depth", "ended_ns")
        return [index for index, serial, depth, ended in threads if serial and depth and not ended]

    def ended_threads(self) -> list[int]:
        """The threads that ended inside a call or a region. Their records are ours to free."""
        threads = self.threads.columns(self.control.used[Table.THREADS], "serial", "ended_ns")
        return [index for index, serial, ended in threads if serial and ended]

    def details(self) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
        """(slot, function, kind, id) with (calls, total_ns, bytes, unsized)."""
        for keys, values in bpf.items(self.fds[MapId.DETAILS], _DETAIL_KEY.size, _DETAIL.size):
            yield from zip(_DETAIL_KEY.iter_unpack(keys), _DETAIL.iter_unpack(values), strict=True)

    def first_callers(self, slot: int, rows: Iterable[int]) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
        """The details that a process's rows hold themselves, in the same form."""
        for row in map(self.rows.__getitem__, rows):
            if (numbers := _DETAIL.unpack_from(row, _AT_FIRST_CALLER))[0]:
                yield (slot, row.function, DetailKind.CALLER, row.first_caller), numbers

    def free_detail(self, key: tuple[int, ...], accounts: Accounts) -> None:
        with suppress(FileNotFoundError):  # It is in a row, and goes with that.
            bpf.delete(self.fds[MapId.DETAILS], _DETAIL_KEY.pack(*key))
            self._count_freed(Table.DETAILS, accounts)

    def free_row(self, slot: int, index: int, accounts: Accounts) -> None:
        """Call it only once no thread can write to any row of the slot."""
        bpf.delete(self.fds[MapId.ROW_OF], _INDEX.pack(slot << 16 | self.rows[index].function))
        self.rows.clear(index)
        bpf.update(self.fds[MapId.FREE_ROWS], None, _INDEX.pack(index))
        self._count_freed(Table.ROWS, accounts)

    def free_thread(self, index: int) -> None:
        """Call it only for a thread that has ended."""
        thread = self.threads[index]
        self._count_freed(Table.THREADS, Accounts(thread.job_account, thread.user_account))
        if index & SPILLED:
            bpf.delete(self.threads.spill_fd, _INDEX.pack(index))
        else:
            thread.serial = 0
            bpf.update(self.fds[MapId.FREE_THREADS], None, _INDEX.pack(index))

    def held(self, table: Table) -> int:
        account = self.control.accounts[NODE_ACCOUNT]
        return (account.taken[table] - account.freed[table]) % (1 << 32)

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
        for array in (self.points, self.processes, self.rows):
            array.close_chunks()


def _by_serial(records: Iterable[tuple[int, ...]]) -> dict[int, list[int]]:
    owned: dict[int, list[int]] = {}
    for index, serial in records:
        if serial:
            owned.setdefault(serial, []).append(index)
    return owned
