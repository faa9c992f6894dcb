"""The perf_event_open system call, and the ring buffer in which an event's records arrive.

The names of fields and constants are those of linux/perf_event.h and linux/hw_breakpoint.h, without their prefixes.
"""

import ctypes
import errno
import fcntl
import mmap
import resource
import struct
from collections.abc import Iterator

from ebpf_trace.linux import procfs
from ebpf_trace.linux.syscall import I32, PERF_EVENT_OPEN, U32, U64, structure, syscall

ANY = -1
"""In place of a thread, every thread on the CPU. In place of a CPU, whichever one the thread runs on."""

TYPE_SOFTWARE, TYPE_BREAKPOINT = 1, 5
COUNT_SW_CPU_CLOCK, COUNT_SW_TASK_CLOCK, COUNT_SW_DUMMY = 0, 1, 9
SAMPLE_TIME, SAMPLE_REGS_USER, SAMPLE_STACK_USER = 1 << 2, 1 << 12, 1 << 13
SAMPLE_REGS_ABI_64 = 2
BREAKPOINT_W, BREAKPOINT_X = 2, 4
RECORD_LOST, RECORD_COMM, RECORD_EXIT, RECORD_FORK, RECORD_SAMPLE, RECORD_MMAP2 = 2, 3, 4, 7, 9, 10
RECORD_MISC_COMM_EXEC = 1 << 13

# The one-bit fields of perf_event_attr, for `Attributes.flags`.
DISABLED, EXCLUDE_KERNEL, EXCLUDE_HV = 1 << 0, 1 << 5, 1 << 6
MMAP, COMM, TASK, WATERMARK, SAMPLE_ID_ALL = 1 << 8, 1 << 9, 1 << 13, 1 << 14, 1 << 18
MMAP2, COMM_EXEC, USE_CLOCKID = 1 << 23, 1 << 24, 1 << 25

_FLAG_FD_CLOEXEC = 1 << 3
_IOC_REFRESH, _IOC_PERIOD = 0x2402, 0x40082404
_HEADER = struct.Struct("=IHH")  # type, misc, size
_DATA_HEAD, _DATA_TAIL = 1024 // 8, 1032 // 8  # Words of perf_event_mmap_page.


@structure
class Attributes(ctypes.Structure):
    """struct perf_event_attr, up to the last field that we set."""

    type: U32
    size: U32 = 0
    """`open_event` sets it."""
    config: U64 = 0
    sample_period: U64 = 0
    sample_type: U64 = 0
    read_format: U64 = 0
    flags: U64 = 0
    wakeup_watermark: U32 = 0
    bp_type: U32 = 0
    config1: U64 = 0
    """A breakpoint's address, or a pointer to a uprobe's path."""
    config2: U64 = 0
    """A breakpoint's length, or a uprobe's offset."""
    branch_sample_type: U64 = 0
    sample_regs_user: U64 = 0
    sample_stack_user: U32 = 0
    clockid: I32 = 0


def open_event(attributes: Attributes, thread: int = ANY, cpu: int = ANY) -> int:
    """Returns the descriptor of a new event. Raises OSError if the kernel refuses it."""
    attributes.size = ctypes.sizeof(attributes)
    no_group = -1
    return syscall(PERF_EVENT_OPEN, ctypes.addressof(attributes), thread, cpu, no_group, _FLAG_FD_CLOEXEC)


def open_uprobe(path: bytes, offset: int, at_return: bool, pid: int) -> int:
    """Returns the descriptor of a uprobe event, for a BPF program to attach to. PID 0 is every process."""
    source = int(procfs.read("/sys/bus/event_source/devices/uprobe/type"))
    name = ctypes.create_string_buffer(path)
    attributes = Attributes(type=source, config=at_return, config1=ctypes.addressof(name), config2=offset)
    # An event for every process must name a CPU, but its BPF program runs on all of them.
    return open_event(attributes, pid) if pid else open_event(attributes, cpu=0)


def enable_once(event: int) -> None:
    """Enables a disabled event until it has fired once."""
    fcntl.ioctl(event, _IOC_REFRESH, 1)


def set_period(event: int, period: int) -> None:
    fcntl.ioctl(event, _IOC_PERIOD, struct.pack("=Q", period))


def online_cpus() -> list[int]:
    spans = [span.split(b"-") for span in procfs.read("/sys/devices/system/cpu/online").split(b",")]
    return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]


class LockedMemoryError(OSError):
    """The user's allowance for rings, which all its processes share, is used up, and so is our RLIMIT_MEMLOCK."""


def _map_locked(event: int, size_bytes: int) -> mmap.mmap:
    try:
        return mmap.mmap(event, size_bytes)
    except PermissionError:
        soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        if soft == resource.RLIM_INFINITY:  # Then a security module has refused it.
            raise
        if soft == hard:
            reason = f"the limit on locked memory, {hard >> 10:,} KiB, is too low"
            raise LockedMemoryError(errno.EPERM, reason) from None
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))
    return _map_locked(event, size_bytes)


class Ring:
    """An event's ring buffer. It holds a duplicate of the descriptor, so the event lives until the ring is closed."""

    def __init__(self, event: int, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        self._memory = _map_locked(event, mmap.PAGESIZE + size_bytes)
        # The head and the tail must each be read or written in one access, which `struct` does not promise.
        self._words = memoryview(self._memory).cast("Q")

    def close(self) -> None:
        self._words.release()
        self._memory.close()

    def unread_bytes(self) -> int:
        return self._words[_DATA_HEAD] - self._words[_DATA_TAIL]

    def records(self) -> Iterator[tuple[int, int, bytes]]:
        """Yields each unread record's type, its misc bits and its bytes, header included. They remain unread."""
        unread = self.unread_bytes()
        start = mmap.PAGESIZE + self._words[_DATA_TAIL] % self._size_bytes
        data = self._memory[start : start + unread]
        data += self._memory[mmap.PAGESIZE : mmap.PAGESIZE + unread - len(data)]
        at = 0
        while at < unread:
            kind, misc, size = _HEADER.unpack_from(data, at)
            yield kind, misc, data[at : at + size]
            at += size

    def mark_read(self, size_bytes: int) -> None:
        """Lets the kernel overwrite that many of the oldest unread bytes."""
        self._words[_DATA_TAIL] += size_bytes
