"""Reading a user's files in a short-lived child, so that a damaged or hostile one costs only its own answers."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ebpf_trace.binaries import confined_child
from ebpf_trace.linux.syscall import memfd_create, pidfd_open, pidfd_send_signal

_MEMORY_BYTES = 1 << 30
_START = "import sys; sys.path.append(sys.argv[1]); from ebpf_trace.binaries.confined_child import main; main()"

_may_fork = False


def allow_forks() -> None:
    """From now on a child is a fork of this process, which saves the 50 ms that a fresh Python takes.

    Such a child has a copy of our memory, so a process that holds several users' data must not call this.
    """
    global _may_fork
    _may_fork = True


def ask(module: str, request: object, fds: Sequence[int], uid: int, gid: int, root: str, limit_s: float) -> list[Any]:
    """What `module.answer(request)` yields in the child before it ends, crashes or runs out of time.

    The child has parsed the user's files, so its answers are no more to be trusted than they are.
    """
    order = {
        "module": module,
        "request": request,
        "uid": uid,
        "gid": gid,
        "root": root,
        "cpu_s": int(limit_s) + 1,
        # libelf maps files privately and writably, which the kernel counts as data.
        "memory_bytes": _MEMORY_BYTES + sum(os.fstat(fd).st_size for fd in fds),
    }
    with open(memfd_create("answers"), "w+b") as answers:
        _end_within(*(_fork if _may_fork else _spawn)(order, fds, answers.fileno()), limit_s)
        answers.seek(0)
        found = []
        with contextlib.suppress(ValueError, RecursionError):
            for line in answers:
                found.append(json.loads(line))
        return found


def _spawn(order: dict[str, Any], fds: Sequence[int], answers: int) -> tuple[int, Callable[[], object]]:
    """Returns the child's PID, and a function that reaps it if it has ended."""
    with open(memfd_create("order"), "w+b") as orders:
        orders.write(json.dumps(order).encode())
        orders.seek(0)
        child = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _START, Path(__file__).parents[2]],
            stdin=orders,
            stdout=answers,
            stderr=subprocess.DEVNULL,
            pass_fds=fds,
            env={},  # Without DEBUGINFOD_URLS, libdw asks no server.
            start_new_session=True,
        )
    return child.pid, child.poll


def _fork(order: dict[str, Any], fds: Sequence[int], answers: int) -> tuple[int, Callable[[], object]]:
    """The same as `_spawn`."""
    import ebpf_trace.binaries.code.frames  # noqa: F401 (the child would hang on it if another thread were importing it)

    if pid := os.fork():
        return pid, lambda: os.waitpid(pid, os.WNOHANG)
    try:
        confined_child.leave_parent([*fds, answers])
        order["memory_bytes"] += confined_child.data_bytes()
        confined_child.obey(json.loads(json.dumps(order)), answers)
    finally:
        os._exit(0)


def _end_within(pid: int, reap: Callable[[], object], limit_s: float) -> None:
    pidfd = pidfd_open(pid)
    ending = select.poll()
    ending.register(pidfd, select.POLLIN)
    try:
        ending.poll(max(limit_s, 0) * 1000)
    finally:
        # Without CAP_KILL, another user's child is left to end by itself.
        with contextlib.suppress(PermissionError, ProcessLookupError):
            pidfd_send_signal(pidfd, signal.SIGKILL)
        ending.poll(100)  # A child that reads from a dead file server cannot die yet, and is not waited for.
        os.close(pidfd)
        reap()
