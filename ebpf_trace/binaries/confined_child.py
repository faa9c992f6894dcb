"""The child's side of `confined`: load all code, give up our rights, and only then read the user's files."""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import resource
import signal
import sys
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

from ebpf_trace.linux import procfs
from ebpf_trace.linux.syscall import close_range

NOBODY = 65534
_ANSWER_BYTES = 64 << 20
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522


def main() -> None:
    obey(json.loads(sys.stdin.buffer.read()), sys.stdout.fileno())


def obey(order: Mapping[str, Any], answers: int) -> None:
    # The user may be unable to read our Python, so nothing can be imported later.
    module = importlib.import_module(order["module"])
    # The process's root is reached as /proc/self/cwd. After chroot, libdw would dlopen a container's libdebuginfod.
    os.chdir("/")
    with contextlib.suppress(OSError):  # It goes with the process. Ours will do, as libdw checks what it finds.
        os.chdir(order["root"])
    _limit(resource.RLIMIT_CPU, order["cpu_s"])
    _limit(resource.RLIMIT_FSIZE, _ANSWER_BYTES)
    give_up_rights(order["uid"], order["gid"], order["memory_bytes"])
    with open(answers, "wb") as output:
        for answer in module.answer(order["request"]):
            output.write(json.dumps(answer).encode() + b"\n")
            output.flush()


def leave_parent(kept: Iterable[int]) -> None:
    """In a fork of the tracer, closes every descriptor but these: its links and maps must be out of our reach."""
    gc.freeze()  # An inherited object's finalizer would close a number that we have used again.
    signal.set_wakeup_fd(-1)
    os.setsid()
    for before, after in pairwise([-1, *sorted(set(kept)), 2**31 - 1]):
        close_range(before + 1, after)
    os.chdir("/")
    os.environ.clear()  # Without DEBUGINFOD_URLS, libdw asks no server.


def data_bytes() -> int:
    """What already counts against this process's limit on memory."""
    return int(procfs.status(os.getpid())[b"VmData"][0]) << 10


def _limit(kind: int, most: int) -> None:
    hard = resource.getrlimit(kind)[1]
    if hard != resource.RLIM_INFINITY:
        most = min(most, hard)
    resource.setrlimit(kind, (most, most))


def give_up_rights(uid: int, gid: int, memory_bytes: int, must_switch: bool = True) -> None:
    """Makes this process that user's, for good, with no capabilities and a limit on its memory.

    A container's root may lack the right to switch users. Unless `must_switch`, it then keeps only its uid.
    """
    _limit(resource.RLIMIT_DATA, memory_bytes)
    _limit(resource.RLIMIT_CORE, 0)
    if os.geteuid() == 0 and uid != 0:
        with contextlib.suppress(*[] if must_switch else [OSError]):
            os.setgroups([])
            os.setresgid(gid, gid, gid)
            os.setresuid(uid, uid, uid)
    # A container's root is uid 0 too, but lacks our capabilities.
    libc = ctypes.CDLL(None, use_errno=True)
    header, nothing = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    if libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) or libc.capset(header, nothing):
        raise OSError(ctypes.get_errno(), "cannot give up capabilities")
