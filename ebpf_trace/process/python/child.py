"""Runs pystack in a child that has the user's rights, for as many reads as its parent asks for.

pystack takes a PID and opens what it needs by name. That will not do here. A child without capabilities may not open
/proc/PID/mem under Yama, and the paths in a container's /proc/PID/maps name other files on the host. So the parent
sends two descriptors, of the memory and of the interpreter's file, and pystack sees a made-up /proc that leads to them.

The made-up list of mappings also makes a read short. pystack parses every line, and copies all of each mapping that it
touches, unless that is huge. So ours has the first page of the interpreter, and two huge mappings around it.
"""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from queue import SimpleQueue
from typing import TYPE_CHECKING

import msgspec

from ebpf_trace.binaries.confined_child import give_up_rights
from ebpf_trace.linux import served_files
from ebpf_trace.linux.syscall import memfd_create
from ebpf_trace.process.python.outline import outline

if TYPE_CHECKING:
    from pystack.types import PyThread

MESSAGE_BYTES = 200_000
LIMIT_S = 10
_MEMORY_BYTES = 512 << 20
_STACK_BYTES = 64 << 20
"""pystack recurses for each frame and each thread."""
_LONGEST_NAME, _LONGEST_PATH = 120, 400
_PAGE, _END = 4096, 1 << 56


class Request(msgspec.Struct, array_like=True):
    pid: int
    threads: list[int]
    """These two are as the process itself numbers them. The threads are needed only before Python 3.11."""
    minor: int | None
    base: int
    """The address of the start of the interpreter's file."""


class RawThread(msgspec.Struct, array_like=True):
    id: int
    frames: list[tuple[int, int, int, bool]]
    """Outermost first: the indices of a function and a path, a line, and whether C code called it."""
    holds_gil: bool
    collects: bool


class Answer(msgspec.Struct, array_like=True):
    names: list[str] = []
    threads: list[RawThread] = []
    error: str = ""


class _View:
    """The files that pystack sees."""

    def __init__(self) -> None:
        self._top = os.open("/", os.O_RDONLY | os.O_DIRECTORY)
        self._unlisted: dict[int, list[str]] = {}
        self._outlines: dict[tuple[int, ...], int] = {}

    def show(self, request: Request, memory: int, binary: int) -> None:
        found = os.fstat(binary)
        if (key := (found.st_dev, found.st_ino, found.st_ctime_ns)) not in self._outlines:
            self._outlines[key] = outline(binary)
        binary = self._outlines[key]
        # Python 3.10 has no symbol for its version, so pystack takes that from the name.
        self._path = path = f"/python3.{request.minor}" if request.minor else "/python"
        self._proc = proc = f"/proc/{request.pid}"
        self._threads = request.threads
        self._fds = {path: binary, f"{proc}/exe": binary, f"{proc}/mem": memory, f"{proc}/task": self._top}
        base, rest = request.base, "rw-p 00000000 00:00 0 [rest]"
        mappings = f"{_PAGE:x}-{base:x} {rest}\n{base:x}-{base + _PAGE:x} r--p 00000000 00:01 1 {path}\n"
        self._texts = {
            f"{proc}/maps": f"{mappings}{base + _PAGE:x}-{_END:x} {rest}\n",
            f"{proc}/status": f"Tgid:\t{request.pid}\n",
        }

    def open(self, path: str) -> int:
        if text := self._texts.get(path):
            os.pwrite(fd := memfd_create("text"), text.encode(), 0)
        elif path in self._fds:
            os.lseek(fd := os.dup(self._fds[path]), 0, os.SEEK_SET)
        else:
            raise FileNotFoundError
        self._unlisted[fd] = [str(each) for each in self._threads] if path == f"{self._proc}/task" else []
        return fd

    def link(self, path: str) -> str:
        if path != f"{self._proc}/exe":
            raise FileNotFoundError
        return self._path

    def entries(self, fd: int, most: int) -> Sequence[str]:
        names = self._unlisted.get(fd, [])
        self._unlisted[fd] = names[most:]
        return names[:most]


def main(uid: int, gid: int) -> None:
    """Standard input is a socket to the parent. The child ends when that closes."""
    import pystack.engine
    import pystack.errors
    import pystack.types  # noqa: F401  The user may be unable to read our Python, so nothing can be imported later.

    # pystack logs dozens of messages for each frame. Built-in functions drop them several times faster than a level.
    vars(logging.getLogger("pystack._pystack")).update(debug=id, info=id, warning=id, error=id, isEnabledFor=callable)
    view, listeners = _View(), SimpleQueue[int]()
    give_up_rights(uid, gid, _MEMORY_BYTES)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer_all, args=(view, listeners), daemon=True).start()
    served_files.serve(listeners.get(), view)


def _answer_all(view: _View, listeners: SimpleQueue[int]) -> None:
    try:
        parent = socket.socket(fileno=sys.stdin.fileno())
        listeners.put(served_files.filter_this_thread())
        parent.send(msgspec.msgpack.encode(Answer()))
        while True:
            message, fds, _, _ = socket.recv_fds(parent, MESSAGE_BYTES, 2)
            request = msgspec.msgpack.decode(message, type=Request)
            signal.alarm(LIMIT_S + 1)  # The parent ends us before that, if it is still there.
            view.show(request, *fds)
            answer = msgspec.msgpack.encode(_read(request.pid))
            signal.alarm(0)
            for fd in fds:
                os.close(fd)
            is_short = len(answer) <= MESSAGE_BYTES
            parent.send(answer if is_short else msgspec.msgpack.encode(Answer(error="its stacks are too large")))
    finally:
        os._exit(0)


def _read(pid: int) -> Answer:
    from pystack.engine import get_process_threads

    names: dict[str, int] = {}

    def number(name: str) -> int:
        return names.setdefault(name, len(names))

    def frames_of(thread: "PyThread") -> Iterator[tuple[int, int, int, bool]]:
        for frame in thread.frames:
            code = frame.code
            function, path = code.scope[:_LONGEST_NAME], code.filename[-_LONGEST_PATH:]
            yield number(function), number(path), code.location.lineno, frame.is_entry

    try:
        threads = [
            RawThread(each.tid, [*frames_of(each)], each.holds_the_gil > 0, each.is_gc_collecting > 0)
            for each in get_process_threads(pid, stop_process=False)
        ]
    except Exception as error:
        return Answer(error=str(error).strip().partition("\n")[0][:_LONGEST_NAME] or type(error).__name__)
    return Answer([*names], threads)
