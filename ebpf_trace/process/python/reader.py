"""Asks a confined child for a process's Python stacks, and checks its answers."""

import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from itertools import islice
from typing import Self

import msgspec

from ebpf_trace.linux import clocks, procfs
from ebpf_trace.lru import Lru
from ebpf_trace.process.handle import ProcessHandle, Unreadable
from ebpf_trace.process.python import own_code
from ebpf_trace.process.python.child import LIMIT_S, MESSAGE_BYTES, Answer, RawThread, Request
from ebpf_trace.process.python.delegates import on_behalf
from ebpf_trace.process.python.interpreter import Interpreter
from ebpf_trace.process.python.merge import PythonThread
from ebpf_trace.process.python.tearing import KnownCalls
from ebpf_trace.profile.stacks import Frame
from ebpf_trace.text import printable

_START = (
    "import sys; sys.path[:] = sys.argv[3:]; from ebpf_trace.process.python.child import main;"
    " main(*map(int, sys.argv[1:3]))"
)
_WATCH_S = 0.0003
_MOST_CHILDREN = 4
_MOST_THREADS = 2048
_TRIES = 5
_RESTART_NS = 200_000_000
_LAST_LINE = 1 << 24
_UNKNOWN = "???"
"""What pystack calls code that it could not read."""


class _Child:
    """It serves the processes of one user in one container, so one that takes it over learns of no other's memory."""

    def __init__(self, uid: int, gid: int) -> None:
        self.lock = threading.Lock()
        self._owner = str(uid), str(gid)
        self._counted_ns = 0
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def ask(self, request: Request, fds: list[int], watch: Callable[[], bool] | None) -> Answer:
        """Hold its lock. A child that fails is replaced at the next call."""
        try:
            link = self._running[1] if self._running else self._start()
            is_watching = bool(watch and watch())
            socket.send_fds(link, [msgspec.msgpack.encode(request)], fds)
            ready = select.poll()
            ready.register(link, select.POLLIN)
            while watch and is_watching and not ready.poll(0):
                time.sleep(_WATCH_S)
                is_watching = watch()
            return msgspec.msgpack.decode(link.recv(MESSAGE_BYTES), type=Answer)
        except (OSError, msgspec.DecodeError) as error:
            self.close()
            return Answer(
                error="the reader ran out of time" if isinstance(error, TimeoutError) else "the reader failed"
            )

    def _start(self) -> socket.socket:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        ours.settimeout(LIMIT_S)
        with theirs:
            child = subprocess.Popen(
                [sys.executable, "-I", "-S", "-B", "-c", _START, *self._owner, *filter(os.path.isabs, sys.path)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={"_PYSTACK_NO_PROCESS_VM_READV": "1"},
                start_new_session=True,
            )
        self._running = child, ours
        msgspec.msgpack.decode(ours.recv(MESSAGE_BYTES), type=Answer)
        self.new_cpu_ns()
        return ours

    def new_cpu_ns(self) -> int:
        """Its CPU time since the last call. A child that has failed counts as costly, as it must be started again."""
        if not self._running:
            return _RESTART_NS
        before_ns, self._counted_ns = self._counted_ns, clocks.cpu_ns(self._running[0].pid) or self._counted_ns
        return self._counted_ns - before_ns

    def close(self) -> None:
        if self._running:
            (child, link), self._running = self._running, None
            link.close()
            with suppress(
                PermissionError
            ):  # Without CAP_KILL, another user's child ends when it sees the socket close.
                child.kill()
            with suppress(subprocess.TimeoutExpired):
                child.wait(0.1)


class PythonReader:
    """Any thread may use it. It starts a child at the first read, and keeps it until `close`."""

    def __init__(self) -> None:
        self.calls = KnownCalls()
        self._lock = threading.Lock()
        self._children: dict[tuple[int, int, int], _Child] = {}
        """The one that was used longest ago comes first."""
        self._programs: Lru[tuple[int, int], str] = Lru(4096)
        """By a process's ID and start, the installed package that is its program."""
        self._spent = threading.local()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the children that are not at work. A later read starts one again."""
        with self._lock:
            self._keep(0)

    def cpu_ns(self) -> int:
        """The CPU time that the children have spent on the calling thread's reads."""
        return getattr(self._spent, "ns", 0)

    def read(self, process: ProcessHandle, interpreter: Interpreter) -> dict[int, PythonThread]:
        """The threads that have Python frames, by their IDs in our PID namespace, as far as they can be trusted.

        Raises Gone, or Unreadable with a sentence that can serve as a note.
        """
        reads: list[dict[int, PythonThread]] = []
        failures = 0
        while not reads or any(self.calls.wants_another([each.get(id) for each in reads]) for id in reads[0]):
            try:
                reads.append(self.read_once(process, interpreter))
            except Unreadable:
                if (failures := failures + 1) >= _TRIES:
                    raise
        return {id: thread for id in reads[0] if (thread := self.calls.checked([each.get(id) for each in reads]))}

    def read_once(
        self, process: ProcessHandle, interpreter: Interpreter, watch: Callable[[], bool] | None = None
    ) -> dict[int, PythonThread]:
        """As `read`, but the stack of a thread that ran meanwhile may be torn, and that can make the read fail.

        `watch` is called just before the read, and then again and again during it, until it returns False.
        """
        with ExitStack() as closing:
            binary = process.open(interpreter.first)
            closing.callback(os.close, binary)
            memory = process.open_memory()
            closing.callback(os.close, memory)
            pid, ours = _inner_ids(process)
            with self._child_for(process) as child:
                request = Request(pid, [*ours], interpreter.minor, interpreter.first.start)
                answer = child.ask(request, [memory, binary], watch)
                self._spent.ns = self.cpu_ns() + child.new_cpu_ns()
        if answer.error:
            process.comm()  # It raises Gone if that is why.
            why = printable(answer.error[:200]).rstrip(".")
            raise Unreadable(f"The Python stacks of PID {process.pid} cannot be read, so its frames are native: {why}.")
        raw = {ours[each.id]: each for each in answer.threads if each.id in ours and _is_sound(each, answer.names)}
        paths = {id: [(answer.names[at[0]], answer.names[at[1]]) for at in each.frames] for id, each in raw.items()}
        main = paths.get(process.pid, [])
        program, is_typed = self._program(process, main), own_code.is_typed(main)
        threads = {id: _thread(each, paths[id], program, is_typed) for id, each in raw.items()}
        return threads | on_behalf(threads, process.pid, ours.values())

    def _program(self, process: ProcessHandle, main: list[tuple[str, str]]) -> str | None:
        """A spawned worker's stack does not show its program, which is that of an ancestor that was read before."""
        key = process.pid, process.start_ticks
        with self._lock:
            known = self._programs.get(key)
        # `python -m mpi4py` is itself the program until it has started the script, so the latest look decides.
        program = own_code.program_of(main) if main else known
        # A worker keeps nothing from its own earlier reads, as a torn one can begin in any package.
        if not program and (above := own_code.generations_below_program(main)):
            for pid, stat in islice(procfs.lineage(process.pid), above, above + 1):
                with self._lock:
                    program = self._programs.get((pid, stat.start_ticks))
        with self._lock:
            self._programs.put(key, program or "")
        return program or None

    @contextmanager
    def _child_for(self, process: ProcessHandle) -> Iterator[_Child]:
        key = process.uid, process.gid, process.mount_namespace()
        while True:
            with self._lock:
                child = self._children.pop(key, None) or _Child(*key[:2])
                self._keep(_MOST_CHILDREN - 1)
                self._children[key] = child
            with child.lock:
                if self._children.get(key) is child:
                    yield child
                    return

    def _keep(self, most: int) -> None:
        for key, child in list(self._children.items()):
            if len(self._children) > most and child.lock.acquire(blocking=False):
                del self._children[key]
                child.close()
                child.lock.release()


def _inner_ids(process: ProcessHandle) -> tuple[int, dict[int, int]]:
    """The process's ID in its own PID namespace, and from its threads' IDs there to ours."""
    threads = process.threads()[:_MOST_THREADS]
    ids = procfs.status(process.pid).get(b"NSpid", [])
    if len(ids) < 2:
        return process.pid, {thread: thread for thread in threads}
    inner = ((procfs.status(process.pid, thread).get(b"NSpid"), thread) for thread in threads)
    return int(ids[-1]), {int(theirs[-1]): thread for theirs, thread in inner if theirs}


def _is_sound(thread: RawThread, names: list[str]) -> bool:
    return bool(thread.frames) and all(
        0 <= function < len(names) and 0 <= path < len(names) and names[function] != _UNKNOWN
        for function, path, _, _ in thread.frames
    )


def _thread(raw: RawThread, paths: list[tuple[str, str]], program: str | None, is_typed: bool) -> PythonThread:
    first = own_code.first_of_process(paths)
    rows = list(zip(paths, raw.frames, strict=True))[first:]
    frames = tuple(_frame(function, path, line, program, is_typed) for (function, path), (_, _, line, _) in rows)
    entries = tuple(index for index, (_, (*_, is_entry)) in enumerate(rows) if is_entry and not first)
    own_path = next((path for (_, path), frame in zip(paths[::-1], frames[::-1], strict=False) if frame.own), "")
    return PythonThread(frames, entries, raw.holds_gil, raw.holds_gil and raw.collects, own_path=own_path)


@lru_cache(maxsize=4096)
def _frame(function: str, path: str, line: int, program: str | None, is_typed: bool) -> Frame:
    module = printable(own_code.source_of(path).module[-120:])
    own = own_code.is_own(path, program, is_typed)
    line = line if 0 < line < _LAST_LINE else 0
    # pystack takes a string that is not ASCII to begin too early, in the zeros of its header, and so loses its end.
    if "\0" in path:
        module, line = "?", 0
    function = "?" if "\0" in function else function
    return Frame(printable(function[:120]), module, module.rpartition("/")[2], line, own, python=True)
