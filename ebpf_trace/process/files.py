"""The files that processes map. Each is opened once, however many processes map it."""

import ctypes
import os
import threading
import weakref
from functools import cache
from typing import NamedTuple

from ebpf_trace.linux import procfs
from ebpf_trace.linux.maps import NO_FILE, FileId, Mapping, special_range
from ebpf_trace.linux.syscall import memfd_create
from ebpf_trace.process.handle import ProcessHandle


class ContentId(NamedTuple):
    """Identifies one build of a file. It changes when the file is rewritten, or when its inode is used again."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


class MappedFile:
    """An open file. It takes over `fd`, and closes it when nothing refers to the object any more."""

    def __init__(self, fd: int, file_id: FileId, path: str) -> None:
        weakref.finalize(self, os.close, fd)
        found = os.fstat(fd)
        self.fd = fd
        self.id = file_id
        self.path = path
        """As the first process that mapped it names it. It is for showing only."""
        self.name = path.rpartition("/")[2]
        self.content = ContentId(found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
        self.uid = found.st_uid
        self.mount = procfs.mount_of(fd)
        """While the file is open, this mount cannot be unmounted."""
        self.guarded = False
        """A lease on it makes writers wait for us."""
        self.outdated = False
        """It has been opened for writing, or found changed. No probe may be on it from now on."""

    def is_unchanged(self) -> bool:
        return _version(self.fd) == self.content[:4]


@cache
def vdso() -> MappedFile:
    """The vDSO has no file. Every process has the same one, so we copy our own into a memory file."""
    extent = special_range(procfs.read("/proc/self/maps"), "[vdso]")
    fd = memfd_create("vdso")
    os.write(fd, ctypes.string_at(extent.start, len(extent)))
    return MappedFile(fd, NO_FILE, "[vdso]")


def _version(fd: int) -> tuple[int, ...]:
    """The ctime is left out: renaming or deleting an open file changes it, and must not make it a second file."""
    found = os.fstat(fd)
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns


class OpenFiles:
    """Finds the files that are open already, but keeps none open itself. Any thread may use it."""

    def __init__(self) -> None:
        self._by_version: weakref.WeakValueDictionary[tuple[int, ...], MappedFile] = weakref.WeakValueDictionary()
        self._by_inode: weakref.WeakValueDictionary[FileId, MappedFile] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def open(self, process: ProcessHandle, mapping: Mapping) -> MappedFile:
        """Raises what `ProcessHandle.open` does."""
        # While we hold a file open, its device and inode number can be no other file's.
        known = self._by_inode.get(mapping.file)
        if known and not known.outdated:
            if known.is_unchanged():
                return known
            known.outdated = True
        opened = MappedFile(process.open(mapping), mapping.file, mapping.path)
        version = opened.content[:4]
        with self._lock:
            file = self._by_version.get(version)
            if file is None or file.outdated:
                self._by_version[version] = file = opened
            self._by_inode[FileId(*version[:2])] = file
        return file
