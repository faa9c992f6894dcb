"""Compiled programs, kept until the next boot: BCC takes a second and 200 MB, on a node that is busy."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ebpf_trace import PROBES

RUN_FOLDER = Path("/run/ebpf-trace")
"""Only root can make or change it."""


class Compiled(NamedTuple):
    bcc: str
    """A file of the BCC that compiled them."""
    programs: dict[str, str]
    """Instructions, as hex."""


def key_of(options: Iterable[str]) -> str:
    digest = hashlib.blake2b("\0".join([os.uname().release, os.uname().version, *options]).encode(), digest_size=16)
    for path in sorted(PROBES.rglob("*.[ch]")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def find(key: str) -> Compiled | None:
    """Nothing is found once that BCC has been changed or removed."""
    path = RUN_FOLDER / f"{key}.json"
    try:
        compiled = Compiled(*json.loads(path.read_bytes()))
        return compiled if os.stat(compiled.bcc).st_ctime < path.stat().st_mtime else None
    except (OSError, ValueError, TypeError):
        return None


def keep(key: str, compiled: Compiled) -> None:
    with suppress(OSError):
        RUN_FOLDER.mkdir(mode=0o700, exist_ok=True)
        draft = RUN_FOLDER / f"{os.urandom(8).hex()}.tmp"
        draft.write_text(json.dumps(compiled))
        draft.replace(RUN_FOLDER / f"{key}.json")
