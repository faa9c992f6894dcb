"""The child's side of `confined`: load all code, give up our rights, and only then read the user's files."""

import contextlib
import ctypes
import importlib
import json
import os
import resource
import sys

NOBODY = 65534
_ANSWER_BYTES = 64 << 20
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522


def main() -> None:
    order = json.loads(sys.stdin.buffer.read())
    # The user may be unable to read our Python, so nothing can be imported later.
    module = importlib.import_module(order["module"])
    # The process's root is reached as /proc/self/cwd. After chroot, libdw would dlopen a container's libdebuginfod.
    os.chdir("/")
    with contextlib.suppress(OSError):  # It goes with the process. Ours will do, as libdw checks what it finds.
        os.chdir(order["root"])
    _limit(resource.RLIMIT_CPU, order["cpu_s"])
    _limit(resource.RLIMIT_FSIZE, _ANSWER_BYTES)
    give_up_rights(order["uid"], order["gid"], order["memory_bytes"])
    for answer in module.answer(order["request"]):
        print(json.dumps(answer), flush=True)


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
