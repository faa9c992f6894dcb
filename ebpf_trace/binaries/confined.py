"""Reading a user's files in a short-lived child, so that a damaged or hostile one costs only its own answers."""

import contextlib
import json
import os
import select
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ebpf_trace.linux.syscall import memfd_create, pidfd_open

_MEMORY_BYTES = 1 << 30
_START = "import sys; sys.path.append(sys.argv[1]); from ebpf_trace.binaries.confined_child import main; main()"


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
    with open(memfd_create("order"), "w+b") as orders, open(memfd_create("answers"), "w+b") as answers:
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
        _end_within(child, limit_s)
        answers.seek(0)
        found = []
        with contextlib.suppress(ValueError, RecursionError):
            for line in answers:
                found.append(json.loads(line))
        return found


def _end_within(child: subprocess.Popen[bytes], limit_s: float) -> None:
    pidfd = pidfd_open(child.pid)
    try:
        ending = select.poll()
        ending.register(pidfd, select.POLLIN)
        ending.poll(max(limit_s, 0) * 1000)
    finally:
        os.close(pidfd)
        with contextlib.suppress(PermissionError):  # Without CAP_KILL, another user's child is left to end by itself.
            child.kill()
        # A child that reads from a dead file server cannot die yet, and is not waited for.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(0.1)
