"""Parses /proc/PID/maps, and finds the processes that map a file."""

import os
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from ebpf_trace.linux import procfs
from ebpf_trace.text import decode


class FileId(NamedTuple):
    """A mapped file, as /proc/PID/maps and perf events name it. On overlayfs and btrfs, fstat gives other numbers.

    Unequal IDs can be one file: each overlay mount has a device of its own, and on some kernels perf events name
    the layer below it. Equal IDs can be two files, as btrfs snapshots share a device and inode numbers.
    """

    device: int
    inode: int

    @property
    def kin(self) -> int:
        """A key that is equal for all IDs of one file: the inode's low bits. Overlayfs can put a layer in the rest."""
        return self.inode & 0xFFFFFFFF


class Mapping(NamedTuple):
    start: int
    end: int
    offset: int
    executable: bool
    file: FileId
    path: str
    """For display only. It has been made printable, and by now it may name another file, or none."""


_LINE = rb"\n([^-]++)-([^ ]++) ..(%b). ([^ ]++) ([^ ]++ [1-9].*+)"
_ANY_FILE = re.compile(_LINE % b".")
_CODE = re.compile(_LINE % b"x")
NO_FILE = FileId(0, 0)
_INODE = re.compile(rb":[^ ]++ ([1-9][0-9]*+) ")


def shown_path(raw: bytes) -> str:
    return decode(raw.removesuffix(b" (deleted)"))


@lru_cache(maxsize=4096)
def _file_and_path(tail: bytes) -> tuple[FileId, str]:
    """Parses a line's device, inode and path. It is cached, because the ranks of a job map the same files."""
    device, inode, path = tail.split(b" ", 2)
    major, minor = device.split(b":")
    file = FileId(os.makedev(int(major, 16), int(minor, 16)), int(inode))
    return file, shown_path(path.lstrip(b" ").replace(b"\\012", b"\n"))


def parse(maps: bytes, executable_only: bool = False) -> tuple[Mapping, ...]:
    """The mappings of files in the text of /proc/PID/maps."""
    return tuple(
        Mapping(int(start, 16), int(end, 16), int(offset, 16), execute == b"x", *_file_and_path(tail))
        for start, end, execute, offset, tail in (_CODE if executable_only else _ANY_FILE).findall(b"\n" + maps)
    )


def writable_ranges(maps: bytes) -> list[range]:
    """The addresses of each writable mapping in the text of /proc/PID/maps, whether of a file or not."""
    found = re.findall(rb"\n(\w+)-(\w+) rw", b"\n" + maps)
    return [range(int(start, 16), int(end, 16)) for start, end in found]


def special_range(maps: bytes, name: str) -> range:
    """The addresses of a mapping that the kernel made, such as "[vdso]". The range is empty if there is none."""
    before, found, _ = maps.partition(f" {name}\n".encode())
    if not found:
        return range(0)
    start, _, end = before.rpartition(b"\n")[2].partition(b" ")[0].partition(b"-")
    return range(int(start, 16), int(end, 16))


def mappers(file: FileId, among: Iterable[int] | None = None) -> set[int]:
    """Every process in /proc that may map the file. That includes all whose mappings we cannot read."""
    return {pid for pid in (procfs.pids() if among is None else among) if _may_map(pid, file)}


def hidden(among: Iterable[int] | None = None) -> set[int]:
    """The processes whose mappings we may not read: other users' or, for root, those that a security module guards."""
    return mappers(NO_FILE, among)


def _may_map(pid: int, file: FileId) -> bool:
    while thread := procfs.live_thread(pid):
        try:
            maps = procfs.read(f"/proc/{pid}/task/{thread}/maps")
        except (FileNotFoundError, ProcessLookupError):
            continue
        except PermissionError:
            return True
        if file.inode and any(FileId(0, int(inode)).kin == file.kin for inode in set(_INODE.findall(maps))):
            return True
        # The text is cut short if the thread exits while it is read.
        if procfs.live_thread(pid) == thread:
            break
    return False
