"""posix_spawn with a new session. Python has that only if it was built against a recent glibc, and conda's is not."""

import ctypes
import os
from collections.abc import Iterable, Mapping, Sequence

from ebpf_trace.linux.syscall import libc

_SETSIGDEF, _SETSIGMASK, _SETSID = 0x04, 0x08, 0x80
_Opaque = ctypes.c_uint64 * 64
"""Larger than the C library's attributes, file actions and signal set."""


def spawn_in_session(
    line: Sequence[str],
    environment: Mapping[str, str],
    descriptors: Mapping[int, int],
    closed: Iterable[int],
    default_signals: Iterable[int],
) -> int:
    """Returns the PID. No signal is blocked in the child. `descriptors` maps each of its numbers to one of ours."""
    pid, attributes, actions = (ctypes.c_int * 1)(), _Opaque(), _Opaque()
    libc.posix_spawnattr_init(attributes)
    libc.posix_spawnattr_setflags(attributes, _SETSIGDEF | _SETSIGMASK | _SETSID)
    libc.posix_spawnattr_setsigdefault(attributes, _Opaque(sum(1 << (number - 1) for number in default_signals)))
    libc.posix_spawn_file_actions_init(actions)
    for number, source in descriptors.items():
        libc.posix_spawn_file_actions_adddup2(actions, source, number)
    for number in closed:
        libc.posix_spawn_file_actions_addclose(actions, number)
    arguments, variables = _strings(line), _strings([f"{name}={value}" for name, value in environment.items()])
    error = libc.posix_spawn(pid, os.fsencode(line[0]), actions, attributes, arguments, variables)
    libc.posix_spawn_file_actions_destroy(actions)
    if error:
        raise OSError(error, os.strerror(error), line[0])
    return int(pid[0])


def _strings(texts: Sequence[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * (len(texts) + 1))(*map(os.fsencode, texts))
