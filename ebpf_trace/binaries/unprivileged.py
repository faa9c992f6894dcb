"""Lets a process that must keep its rights decode a user's machine code without them.

The disassembler is written in C, so a hostile file could take over the process that runs it.
"""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from ebpf_trace.binaries.confined_child import NOBODY, give_up_rights
from ebpf_trace.binaries.elf.file import BadElf
from ebpf_trace.linux.syscall import close_range

T = TypeVar("T")

_MEMORY_BYTES = 2 << 30
_ANSWER_BYTES = 16 << 20

_is_required = False


def require() -> None:
    """From now on, `decode` forks. Call it only in a process that has one thread whenever it decodes."""
    global _is_required
    _is_required = True


def decode(work: Callable[[], T], kind: Any, fd: int) -> T:
    """What `work` gives, which must be of type `kind`. It may read only the file `fd`. Raises BadElf."""
    if not _is_required:
        return work()
    ours, theirs = os.pipe()
    if not (child := os.fork()):
        try:
            low, high = sorted((fd, theirs))
            for first, last in ((0, low), (low + 1, high), (high + 1, 2**31 - 1)):
                close_range(first, last)
            give_up_rights(NOBODY, NOBODY, _MEMORY_BYTES, must_switch=False)
            with open(theirs, "wb") as answer:
                answer.write(msgspec.msgpack.encode(work()))
        finally:
            os._exit(0)
    os.close(theirs)
    try:
        with open(ours, "rb") as answer:
            found: T = msgspec.msgpack.decode(answer.read(_ANSWER_BYTES), type=kind)
            return found
    except msgspec.DecodeError as error:
        raise BadElf("its machine code could not be decoded") from error
    finally:
        os.waitpid(child, 0)
