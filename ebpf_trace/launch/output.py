"""The `--output` file: named for the host and job, and written atomically with the invoking user's rights.

A file that was there before the run is replaced. One that another process wrote during the run is left alone.
"""

import errno
import fcntl
import os
import re
import stat
import time
from binascii import crc32
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ebpf_trace.errors import TraceError
from ebpf_trace.launch.descriptors import descriptor_of
from ebpf_trace.launch.sudo_user import sudo_user
from ebpf_trace.text import decode, printable, say

_FIELD = re.compile(r"%[hj%]")
_LOCK_PATIENCE_S = 2.0
"""A lock is held for one rename. If it lasts this long, its holder was killed."""
_ORIGIN = re.compile(rb'\{"format": [0-9]+,\n "run_id": .*\n "host": (.*),\n(?: .*\n){3} "job": (.*),\n')
"""The start of a profile."""
_ORIGIN_BYTES = 4096


def expand(pattern: str, job: str | None) -> str:
    """Fill in `%h` and `%j`. A job ID may be forged, so neither value is allowed to add a folder to the path."""
    values = {"%h": os.uname().nodename, "%j": job or "nojob"}
    fields = {field: re.sub(r"^\.|[^\w.+-]", "_", value) for field, value in values.items()} | {"%%": "%"}
    return _FIELD.sub(lambda field: fields[field[0]], pattern)


def per_node(pattern: str) -> str:
    """The pattern with the host in it, so that tracers on several nodes do not replace each other's file."""
    return pattern if "%h" in _FIELD.findall(pattern) else tagged(pattern, "%h")


def tagged(pattern: str, tag: str) -> str:
    """`run.json` becomes `run.TAG.json`. A stream, a device or a FIFO keeps its name, as nothing there is replaced."""
    if descriptor_of(pattern) is not None or (os.path.exists(pattern) and not os.path.isfile(pattern)):
        return pattern
    stem, suffix = os.path.splitext(pattern)
    return f"{stem}.{tag}{suffix}"


class _Version(NamedTuple):
    inode: int
    modified_ns: int
    size: int


class Output:
    """Create it before tracing starts. It checks at once that the file can be written."""

    def __init__(self, pattern: str, job: str | None) -> None:
        self._pattern = pattern
        self._name = expand(pattern, job)
        self.path = Path(self._name)
        self._user = sudo_user()
        self._descriptor = descriptor_of(self._name)
        self._began_ns = time.time_ns()
        self._old: _Version | None = None
        """The file that we may replace."""
        self._as_user(self._check)

    def for_job(self, job: str | None) -> "Output":
        """For a run that learns its job only as it goes. What had the new name at the start is then judged by age."""
        if expand(self._pattern, job) == self._name:
            return self
        named = Output(self._pattern, job)
        if named._old and named._old.modified_ns > self._began_ns:
            named._old = None
        return named

    def write(self, text: str) -> None:
        self._as_user(lambda: self._write(text.encode()))

    def _as_user(self, action: Callable[[], None]) -> None:
        try:
            if self._user:
                self._user.run(action)
            else:
                action()
        except OSError as error:
            raise TraceError(
                f"cannot write {printable(self._name)}: {error.strerror}",
                "Give --output a file in a folder that you can write to.",
            ) from error

    def _check(self) -> None:
        if self._descriptor is not None:
            os.write(self._descriptor, b"")
            return
        mode = self._existing_mode()
        if self._name.endswith("/") or (mode is not None and stat.S_ISDIR(mode)):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if mode is not None and not os.access(self.path, os.W_OK, effective_ids=True):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        if mode is None or stat.S_ISREG(mode):
            trial = _beside(self.path.resolve())
            trial.touch(exist_ok=False)
            trial.unlink()
            self._old = _version(self.path)

    def _write(self, data: bytes) -> None:
        if self._descriptor is not None:
            # Opening a redirected stdout again by name would truncate what the command wrote to it.
            with open(self._descriptor, "wb", closefd=False) as stream:
                stream.write(data)
            return
        mode = self._existing_mode()
        if mode is None or stat.S_ISREG(mode):
            self._replace(data, mode)
        else:
            self.path.write_bytes(data)

    def _replace(self, data: bytes, old_mode: int | None) -> None:
        path = self.path.resolve()
        draft = _beside(path)
        try:
            with draft.open("xb") as file:
                if old_mode is not None:
                    os.fchmod(file.fileno(), old_mode & 0o777)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            with _locked(path):
                if _version(path) in (None, self._old):
                    origin = _other_origin(path, data)
                    draft.replace(path)
                    self._old = _version(path)
                    if origin:
                        say(f"{self._name} held the profile of another host or job ({origin}), and is replaced.")
                    return
            spare = _spare_name(str(path))
            draft.replace(spare)
            say(f"another process wrote {self._name} during this run, so this one wrote {spare}.")
        finally:
            draft.unlink(missing_ok=True)

    def _existing_mode(self) -> int | None:
        try:
            return self.path.stat().st_mode
        except FileNotFoundError:
            return None


def open_stream(pattern: str, job: str | None) -> BinaryIO:
    """Open a file that is written during the run, such as the timeline, with the invoking user's rights."""
    name, user = expand(pattern, job), sudo_user()
    descriptor = descriptor_of(name)

    def create() -> BinaryIO:
        return _open_alone(name) if descriptor is None else open(os.dup(descriptor), "wb", buffering=0)

    try:
        return user.run(create) if user else create()
    except OSError as error:
        cure = "Give a file in a folder that you can write to."
        raise TraceError(f"cannot write {printable(name)}: {error.strerror}", cure) from error


def _beside(path: Path) -> Path:
    return path.with_name(f".ebpf-trace-{os.urandom(6).hex()}.tmp")


def _open_alone(name: str) -> BinaryIO:
    """Empties the file and locks it until it is closed. If another tracer has it locked, this opens a new one."""
    stream = open(os.open(name, os.O_WRONLY | os.O_CREAT, 0o666), "wb", buffering=0)  # noqa: SIM115
    if not stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
        return stream
    try:
        fcntl.lockf(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        stream.close()
        spare = _spare_name(name)
        say(f"another process is writing {name}, so this one writes {spare}.")
        return open(spare, "xb", buffering=0)
    except OSError:  # The file system has no locks.
        pass
    stream.truncate()
    return stream


def _spare_name(name: str) -> str:
    return tagged(name, f"{expand('%h', None)}-{os.urandom(4).hex()}")


def _version(path: Path) -> _Version | None:
    """None if replacing the file would lose nothing."""
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return _Version(found.st_ino, found.st_mtime_ns, found.st_size) if found.st_size else None


def _other_origin(path: Path, data: bytes) -> str | None:
    """The host and job of the profile in the file, if the data is a profile of another host or job."""
    with suppress(OSError), path.open("rb") as file:
        old, new = _ORIGIN.match(file.read(_ORIGIN_BYTES)), _ORIGIN.match(data)
        if old and new and old.groups() != new.groups():
            return ", ".join(decode(part.strip(b'"')) for part in old.groups() if part != b"null") or "several"
    return None


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Keeps out other tracers that write this file. Creating a file is atomic between nodes, where flock may not be."""
    lock = path.with_name(f".ebpf-trace-{crc32(os.fsencode(path.name)):08x}.lock")
    deadline = time.monotonic() + _LOCK_PATIENCE_S
    while time.monotonic() < deadline:
        with suppress(FileExistsError):
            lock.touch(exist_ok=False)
            break
        time.sleep(0.005)
    try:
        yield
    finally:
        with suppress(OSError):
            lock.unlink()
