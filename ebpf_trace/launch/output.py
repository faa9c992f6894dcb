"""The `--output` file: named for the host and job, and written atomically with the invoking user's rights."""

import errno
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from ebpf_trace.errors import TraceError
from ebpf_trace.launch.sudo_user import sudo_user
from ebpf_trace.text import printable

_FIELD = re.compile(r"%[hj%]")
_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/([0-9]{1,9})")
_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}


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


def descriptor_of(name: str) -> int | None:
    """The inherited descriptor that a name such as /dev/stdout stands for."""
    numbered = _DESCRIPTOR.fullmatch(name)
    return int(numbered[1]) if numbered else _STREAMS.get(name)


def fill_standard_descriptors() -> None:
    """Open /dev/null on any closed standard stream, so that no file or socket gets its number. An exec closes it."""
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(number)


class Output:
    """Create it before tracing starts. It checks at once that the file can be written."""

    def __init__(self, pattern: str, job: str | None) -> None:
        self._name = expand(pattern, job)
        self.path = Path(self._name)
        self._user = sudo_user()
        self._descriptor = descriptor_of(self._name)
        self._as_user(self._check)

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

    def _write(self, data: bytes) -> None:
        if self._descriptor is not None:
            # Opening a redirected stdout again by name would truncate what the command wrote to it.
            with open(self._descriptor, "wb", closefd=False) as stream:
                stream.write(data)
            return
        mode = self._existing_mode()
        if mode is None or stat.S_ISREG(mode):
            _replace(self.path.resolve(), data, mode)
        else:
            self.path.write_bytes(data)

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
        return open(name if descriptor is None else os.dup(descriptor), "wb", buffering=0)

    try:
        return user.run(create) if user else create()
    except OSError as error:
        cure = "Give a file in a folder that you can write to."
        raise TraceError(f"cannot write {printable(name)}: {error.strerror}", cure) from error


def _beside(path: Path) -> Path:
    return path.with_name(f".ebpf-trace-{os.urandom(6).hex()}.tmp")


def _replace(path: Path, data: bytes, old_mode: int | None) -> None:
    draft = _beside(path)
    try:
        with draft.open("xb") as file:
            if old_mode is not None:
                os.fchmod(file.fileno(), old_mode & 0o777)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
