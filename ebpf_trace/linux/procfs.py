"""Reads /proc by PID, for scans of many processes.

A process may have exited, and its PID been reused, by the time a function returns. ProcessHandle guards against that.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ebpf_trace.errors import TraceError

_PF_FORKNOEXEC = 0x00000040
_PF_KTHREAD = 0x00200000
_PROC_PID_INIT_INO = 0xEFFFFFFC


class Stat(NamedTuple):
    """The fields of /proc/PID/stat that matter here."""

    comm: bytes
    state: str
    ppid: int
    kernel_thread: bool
    start_ticks: int
    has_memory: bool
    """False for a kernel thread, and for a thread that is exiting or has exited."""
    in_exec: bool
    """The process is in the middle of exec: the old program is gone, and the new environment is not yet in place."""
    has_execed: bool
    """False for a process that has only been forked, and for any thread but the first."""


def read(path: str) -> bytes:
    """Reads a whole file of /proc or /sys, in half the time that `open` takes."""
    fd = os.open(path, os.O_RDONLY)
    try:
        chunks = []
        while chunk := os.read(fd, 65536):
            chunks.append(chunk)
        return b"".join(chunks)
    finally:
        os.close(fd)


def stat(pid: int, thread: int | None = None) -> Stat | None:
    try:
        # /proc/PID/stat would add up the times of all threads, which the task's own file does not.
        raw = read(f"/proc/{pid}/task/{thread or pid}/stat")
    except OSError:
        return None
    # The name may hold anything, parentheses included.
    head, _, tail = raw.rpartition(b") ")
    fields = tail.split(b" ", 24)
    has_memory = fields[20] != b"0"
    return Stat(
        comm=head.partition(b"(")[2],
        state=fields[0].decode(),
        ppid=int(fields[1]),
        kernel_thread=bool(int(fields[6]) & _PF_KTHREAD),
        start_ticks=int(fields[19]),
        has_memory=has_memory,
        in_exec=has_memory and fields[23] == b"0",
        has_execed=not int(fields[6]) & _PF_FORKNOEXEC,
    )


class Status(Mapping[bytes, list[bytes]]):
    """The words of each line of /proc/PID/status, by its key. Only the lines that are asked for are split."""

    def __init__(self, raw: bytes) -> None:
        self._raw = b"\n" + raw

    def __getitem__(self, key: bytes) -> list[bytes]:
        _, found, rest = self._raw.partition(b"\n%b:" % key)  # The kernel escapes a newline in a process's name.
        if not found:
            raise KeyError(key)
        return rest.partition(b"\n")[0].split()

    def __iter__(self) -> Iterator[bytes]:
        return (line.partition(b":")[0] for line in self._raw.split(b"\n")[1:-1])

    def __len__(self) -> int:
        return self._raw.count(b"\n") - 1


def status(pid: int, thread: int | None = None) -> Status:
    """Empty if there is no such process."""
    try:
        return Status(read(f"/proc/{pid}/task/{thread or pid}/status"))
    except OSError:
        return Status(b"")


def mount_of(fd: int) -> int:
    """The ID of the mount that one of our descriptors is on."""
    return int(read(f"/proc/self/fdinfo/{fd}").partition(b"mnt_id:")[2].split(None, 1)[0])


def queued_ns(thread: int) -> int | None:
    """How long a thread has been ready to run and waiting for a CPU. None if that cannot be read."""
    try:
        return int(read(f"/proc/{thread}/schedstat").split()[1])
    except OSError:
        return None


def ran_ns(thread: int) -> int | None:
    """How much CPU time a thread has had. None if that cannot be read."""
    try:
        return int(read(f"/proc/{thread}/schedstat").split()[0])
    except OSError:
        return None


def own_children(thread: int) -> list[int]:
    """The processes that one of our threads has started and not reaped. Empty if that thread has ended."""
    try:
        return list(map(int, read(f"/proc/self/task/{thread}/children").split()))
    except OSError:
        return []


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def threads(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def live_thread(pid: int) -> int | None:
    """Finds a thread whose /proc files show the process's memory. It is the main thread, unless that has exited."""
    tried: list[int] = []
    candidates = [pid]
    while True:
        for thread in candidates:
            if (found := stat(pid, thread)) and found.has_memory:
                return thread
        # Threads come and go during the search, so we give up only when their list has stopped changing.
        candidates = threads(pid)
        if candidates == tried:
            return None
        tried = candidates


def lineage(pid: int) -> Iterator[tuple[int, Stat]]:
    """The process, its parent, and so on up to the top of our PID namespace."""
    seen = set()
    while pid and pid not in seen and (found := stat(pid)):
        yield pid, found
        seen.add(pid)
        pid = found.ppid


def with_descendants(roots: Iterable[int]) -> list[int]:
    """The roots and their descendants, parents first. Our own process and its descendants are left out."""
    children: dict[int, list[int]] = {}
    for pid in pids():
        if found := stat(pid):
            children.setdefault(found.ppid, []).append(pid)
    seen = {os.getpid()}
    family = []
    queue = list(roots)
    for pid in queue:
        if pid not in seen:
            seen.add(pid)
            family.append(pid)
            queue += children.get(pid, ())
    return family


def in_first_pid_namespace() -> bool:
    """Whether we are in the host's PID namespace. In any other, /proc shows only some of the processes."""
    return os.stat("/proc/self/ns/pid").st_ino == _PROC_PID_INIT_INO


def require_own_namespace() -> None:
    """Raises unless /proc is of our PID namespace. Otherwise its PIDs would mean other processes to system calls."""
    try:
        ours = read("/proc/self/status").partition(b"\nNSpid:")[2].partition(b"\n")[0].split()
    except FileNotFoundError:
        ours = []
    if len(ours) != 1:
        raise TraceError(
            "/proc does not show this PID namespace.", "Mount one that does, as `unshare --pid --mount-proc` would."
        )
