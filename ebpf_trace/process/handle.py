"""A handle on one process. It holds a pidfd, so a later process with the same PID is never mistaken for this one."""

import errno
import os
import select
import stat
import struct
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import lru_cache
from typing import Self, TypeVar

from ebpf_trace.errors import TraceError
from ebpf_trace.linux import cgroups, maps, procfs
from ebpf_trace.linux.maps import FileId, Mapping
from ebpf_trace.linux.syscall import pidfd_open
from ebpf_trace.text import decode

T = TypeVar("T")

_BOOT_TIME = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_EXEC_WAIT_MS = 100
_AT_SYSINFO_EHDR = 33


class Gone(TraceError):
    """The process does not exist, or has exited."""


class Unreadable(TraceError):
    """The process is alive, but what was asked for cannot be read."""


class Unmapped(Unreadable):
    """The process has dropped the mapping since it was listed."""


class ProcessHandle:
    """Every method raises Gone once the process has exited, and Unreadable if we may not inspect it.

    A method reads /proc by PID, and then checks the pidfd. If the process is still alive, the PID was not reused, so
    what was read belongs to this process.
    """

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.pidfd = _pin(pid)
        try:
            found = procfs.stat(pid)
            if found and found.kernel_thread:
                raise Gone(f"PID {pid} is a kernel thread, which calls no library.", "Give the PID of a program.")
            self._status = procfs.status(pid)
            if not (found and self._status and self.alive()):
                raise self._gone()
        except Gone:
            self.close()
            raise
        self.start_ticks = found.start_ticks
        self.start_time = round(_BOOT_TIME + found.start_ticks / _TICKS_PER_S, 2)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self.pidfd >= 0:
            os.close(self.pidfd)
            self.pidfd = -1

    def alive(self) -> bool:
        """Whether any thread is left. A zombie is not alive."""
        if self.pidfd < 0:
            return False
        poll = select.poll()
        poll.register(self.pidfd, select.POLLIN)
        return not poll.poll(0)

    @property
    def ppid(self) -> int:
        return self._latest(b"PPid")

    @property
    def uid(self) -> int:
        """The real UID. It is read anew each time, because a launcher may change it between fork and exec."""
        return self._latest(b"Uid")

    @property
    def gid(self) -> int:
        return self._latest(b"Gid")

    def ids(self) -> tuple[int, int]:
        """`uid` and `gid`, from one reading."""
        return self.uid, int(self._status[b"Gid"][0])

    def comm(self) -> str:
        return decode(self._through_thread(lambda _: procfs.read(f"/proc/{self.pid}/comm"))[:-1])

    def cmdline(self) -> list[str]:
        return [decode(word) for word in self._file("cmdline").rstrip(b"\0").split(b"\0")]

    def environ(self) -> dict[str, str]:
        """The environment as it was at exec. The values are untrusted, and may hold control characters."""
        raw = self._file("environ")
        for _ in range(0 if raw else _EXEC_WAIT_MS):
            # The kernel announces an exec before it has put the new environment in place.
            waiting = (found := procfs.stat(self.pid)) and found.in_exec
            if (raw := self._file("environ")) or not waiting:
                break
            time.sleep(0.001)
        return _variables(raw).copy()

    def vdso_address(self) -> int | None:
        auxiliary = self._file("auxv")
        return dict(struct.iter_unpack("=QQ", auxiliary[: len(auxiliary) // 16 * 16])).get(_AT_SYSINFO_EHDR)

    def cgroups(self) -> dict[str, str]:
        """Its cgroup in each hierarchy, as `cgroups.parse` returns them."""
        return cgroups.parse(self._file("cgroup"))

    def threads(self) -> tuple[int, ...]:
        """The IDs of its threads. The main thread is left out if it has exited."""

        def read(live: int) -> tuple[int, ...]:
            return tuple(thread for thread in procfs.threads(self.pid) if thread != self.pid or live == self.pid)

        return self._through_thread(read)

    def affinity(self) -> tuple[int, ...]:
        """The CPUs that any of its threads may run on."""
        cpus: set[int] = set()
        for thread in self.threads():
            with suppress(ProcessLookupError):
                cpus |= os.sched_getaffinity(thread)
        if not self.alive():
            raise self._gone()
        return tuple(sorted(cpus))

    def seccomp(self) -> bool:
        """Whether any thread's system calls are filtered."""
        return any(procfs.status(self.pid, thread).get(b"Seccomp", [b"0"]) != [b"0"] for thread in self.threads())

    def mappings(self, executable_only: bool = False) -> tuple[Mapping, ...]:
        """Its mappings of files, by address."""
        return maps.parse(self._file("maps"), executable_only)

    def still_maps(self, mapping: Mapping) -> bool:
        """Far cheaper than listing the mappings, but False too once the main thread has exited."""
        return os.path.lexists(f"/proc/{self.pid}/map_files/{mapping.start:x}-{mapping.end:x}")

    def read(self, address: int, size: int) -> bytes:
        """Reads exactly `size` bytes of its memory, or raises Unreadable."""

        def read(thread: int) -> bytes:
            with open(f"/proc/{self.pid}/task/{thread}/mem", "rb", buffering=0) as memory:
                return os.pread(memory.fileno(), size, address)

        data = self._through_thread(read) if 0 <= address < 2**63 else b""
        if len(data) != size:
            raise Unreadable(f"PID {self.pid} has no {size} bytes of memory at {address:#x}.")
        return data

    def open_memory(self) -> int:
        """Opens its memory for reading. The caller closes the descriptor, which reads nothing after an exec."""
        with ExitStack() as opened:

            def read(thread: int) -> int:
                opened.callback(os.close, fd := os.open(f"/proc/{self.pid}/task/{thread}/mem", os.O_RDONLY))
                return fd

            return os.dup(self._through_thread(read))

    def mount_namespace(self) -> int:
        """A number that is the same for all processes of a container."""
        return self._through_thread(lambda thread: os.stat(f"/proc/{self.pid}/task/{thread}/ns/mnt").st_ino)

    def root(self) -> str:
        """A path to its root directory. The path goes through one of its threads, and is valid while that lives."""
        return self._through_thread(lambda thread: f"/proc/{self.pid}/task/{thread}/root")

    def open(self, mapping: Mapping) -> int:
        """Opens the mapped file for reading, even if its path now names another. The caller closes the descriptor."""
        handles: list[int] = []

        def read(thread: int) -> int:
            handles.append(self._find(thread, mapping))
            return handles[-1]

        try:
            handle = self._through_thread(read)
            found = os.fstat(handle)
            # Inode numbers differ if another file is now mapped at this address, but also on some file systems.
            if not _has_inode(found, mapping.file) and mapping not in self.mappings():
                raise self._unmapped(mapping)
            if not stat.S_ISREG(found.st_mode):
                raise Unreadable(f"{mapping.path}, which PID {self.pid} maps, is not a regular file.")
            # Without O_NONBLOCK, the file's owner could block us with a lease.
            return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise Unreadable(f"Cannot open {mapping.path}, which PID {self.pid} maps: {error.strerror}.") from None
        finally:
            for handle in handles:
                os.close(handle)

    def _find(self, thread: int, mapping: Mapping) -> int:
        """Opens the mapped file with O_PATH, which neither blocks on a FIFO nor activates a device."""
        # There is no map_files under task/, but /proc/TID exists for every thread, although /proc does not list it.
        link = f"/proc/{thread}/map_files/{mapping.start:x}-{mapping.end:x}"
        try:
            try:
                return os.open(link, os.O_PATH)
            except PermissionError:
                # Following the link takes CAP_SYS_ADMIN or CAP_CHECKPOINT_RESTORE. Reading it does not.
                path = os.readlink(link)
        except FileNotFoundError:
            raise self._unmapped(mapping) from None
        # The path starts at the process's root if it is in another mount namespace, and at ours if it is in a chroot.
        for candidate in (f"/proc/{thread}/root{path}", path):
            with suppress(OSError):
                handle = os.open(candidate, os.O_PATH)
                if _has_inode(os.fstat(handle), mapping.file):
                    return handle
                os.close(handle)
        raise Unreadable(
            f"{mapping.path}, which PID {self.pid} maps, has been deleted or replaced, or is out of your reach.",
            "Run with sudo.",
        )

    def _file(self, name: str) -> bytes:
        return self._through_thread(lambda thread: procfs.read(f"/proc/{self.pid}/task/{thread}/{name}"))

    def _through_thread(self, read: Callable[[int], T]) -> T:
        """Calls `read` with the ID of a live thread, and returns its result.

        The files of an exiting thread may be cut short, or fail with any error. So if the thread did not outlive the
        call, we try again with another.
        """
        thread: int | None = self.pid
        retried = False
        while thread:
            failure: TraceError | None = None
            try:
                result = read(thread)
            except Unreadable as error:
                failure = error
            except OSError as error:
                cure = "Run with sudo." if isinstance(error, PermissionError) else None
                failure = Unreadable(f"Cannot inspect PID {self.pid}: {error.strerror}.", cure)
            survivor = procfs.live_thread(self.pid)
            if not self.alive():
                break
            if survivor == thread:
                if not failure:
                    return result
                # A thread that calls exec takes over the main thread's ID, so this may be another thread. Retry once.
                if retried:
                    raise failure
                retried = True
            thread = survivor
        raise self._gone()

    def _latest(self, key: bytes) -> int:
        """A number from /proc/PID/status. Once the process is gone, it is the last value that we saw."""
        status = procfs.status(self.pid)
        if status and self.alive():
            self._status = status
        return int(self._status[key][0])

    def _gone(self) -> Gone:
        return Gone(f"PID {self.pid} has exited.", "Give the PID of a running process.")

    def _unmapped(self, mapping: Mapping) -> Unmapped:
        return Unmapped(f"PID {self.pid} no longer maps {mapping.path}.")


@lru_cache(maxsize=2)
def _variables(raw: bytes) -> dict[str, str]:
    """Identifying a rank reads its environment and its launcher's several times over."""
    entries = (entry.partition("=") for entry in reversed(os.fsdecode(raw).split("\0")))
    return {name: value for name, equals, value in entries if equals}


def _pin(pid: int) -> int:
    missing = Gone(
        f"There is no process with PID {pid}.", "Look it up with `ps` or `pgrep`, on the node where it runs."
    )
    if not 0 < pid < 2**31:
        raise missing
    try:
        return pidfd_open(pid)
    except OSError as error:
        # A thread's ID gives EINVAL, or ENOENT on newer kernels.
        if error.errno not in (errno.ESRCH, errno.EINVAL, errno.ENOENT):
            raise TraceError(f"Cannot hold on to PID {pid}: {error.strerror}.") from None
    leader = int(procfs.status(pid).get(b"Tgid", [b"0"])[0])
    if leader not in (0, pid):
        raise Gone(f"{pid} is a thread of PID {leader}, not a process.", f"Use -p {leader}: it covers every thread.")
    raise missing


def _has_inode(found: os.stat_result, file: FileId) -> bool:
    return FileId(found.st_dev, found.st_ino).kin == file.kin
