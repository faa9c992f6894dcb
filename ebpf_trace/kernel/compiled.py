"""Keeps compiled programs in root's cache. Compiling takes a second and 200 MB from a node that is busy."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.util import source_hash
from pathlib import Path
from typing import NamedTuple

from ebpf_trace import PROBES
from ebpf_trace.cache import Shelf, files_below, stamp

_SHELF = Shelf("programs", 4 << 20)
_COMPILING_CODE = ("bcc_child.py", "btf.py", "bytecode.py", "compiled.py", "compiler.py")


class Compiled(NamedTuple):
    bcc: str
    """The path of the BCC module that compiled the programs."""
    programs: dict[str, str]
    """Each program's instructions as hex, by its name."""
    iterator: int = 0
    """For the sampler, the BTF ID of the kernel's iterator over threads."""
    missing: tuple[str, ...] = ()
    """For the sampler, the kernel's fields that it has to do without."""


def key_of(options: Iterable[str]) -> bytes:
    """A hash of what the result depends on, other than BCC: the kernel's build, our source and the options."""
    return _kernel_and_source() + source_hash("\0".join(options).encode())


@cache
def _kernel_and_source() -> bytes:
    """Two builds of a kernel can have one name and date. Their build IDs, which are in the notes, still differ."""
    system = os.uname()
    parts = [f"{system.machine} {system.release} {system.version}".encode()]
    with suppress(OSError):
        parts.append(Path("/sys/kernel/notes").read_bytes())
    sources = map(Path, sorted(files_below(str(PROBES), (".c", ".h"))))
    parts += (path.read_bytes() for path in (*sources, *map(Path(__file__).with_name, _COMPILING_CODE)))
    return source_hash(b"\0".join(parts))


def find(key: bytes) -> Compiled | None:
    """Returns the programs kept under a key, unless the BCC that compiled them has since been changed or removed."""
    with suppress(OSError):
        if entry := _SHELF.find(key):
            bcc, fields = json.loads(entry)
            return Compiled(*fields) if tuple(bcc) == stamp(bcc[0]) else None
    return None


def keep(key: bytes, compiled: Compiled) -> None:
    with suppress(OSError):
        _SHELF.store(key, json.dumps([stamp(compiled.bcc), compiled]).encode())
