"""Keeps compiled programs until the next boot. Compiling takes a second and 200 MB from a node that is busy."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import source_hash
from pathlib import Path
from typing import NamedTuple

from ebpf_trace import PROBES

RUN_FOLDER = Path("/run/ebpf-trace")
"""Only root can create or change this folder, so its contents can be trusted."""


class Compiled(NamedTuple):
    bcc: str
    """The path of the BCC module that compiled the programs."""
    programs: dict[str, str]
    """Each program's instructions as hex, by its name."""
    iterator: int = 0
    """For the sampler, the BTF ID of the kernel's iterator over threads."""
    missing: tuple[str, ...] = ()
    """For the sampler, the kernel's fields that it has to do without."""


def key_of(options: Iterable[str]) -> str:
    """A hash of what the result depends on, other than BCC: the kernel, the options and the probes' source."""
    words = "\0".join([os.uname().release, os.uname().version, *options]).encode()
    source = b"".join(path.read_bytes() for path in sorted(PROBES.rglob("*.[ch]")))
    return source_hash(words + source).hex()  # hashlib would load OpenSSL, which takes 3 MB.


def find(key: str) -> Compiled | None:
    """Returns the programs kept under a key, unless the BCC that compiled them has since been changed or removed."""
    path = RUN_FOLDER / f"{key}.json"
    try:
        compiled = Compiled(*json.loads(path.read_bytes()))
        return compiled if os.stat(compiled.bcc).st_ctime < path.stat().st_mtime else None
    except (OSError, ValueError, TypeError):
        return None


def keep(key: str, compiled: Compiled) -> None:
    write_atomically(RUN_FOLDER / f"{key}.json", json.dumps(compiled).encode())


def write_atomically(path: Path, data: bytes) -> None:
    """Writes a file at any depth below RUN_FOLDER. A failure is ignored, as it only makes the next run slower."""
    draft = path.with_name(f"{os.urandom(8).hex()}.tmp")
    with suppress(OSError):
        RUN_FOLDER.mkdir(mode=0o700, exist_ok=True)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            draft.write_bytes(data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
