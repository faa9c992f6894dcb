"""The parsers' answers, stored in root's cache until the next boot, so that a later run need not parse the same files.

Only the tracer's own process writes here. An entry may be deleted or damaged at any time, and is then a miss.
"""

import os
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from importlib.util import find_spec, source_hash
from pathlib import Path

from ebpf_trace import PROBES
from ebpf_trace.catalog.load import built_in
from ebpf_trace.kernel.cache import RUN_FOLDER, write_atomically
from ebpf_trace.linux.filesystems import records_every_change
from ebpf_trace.process.files import MappedFile
from ebpf_trace.tracing.settings import Settings

FOLDER = RUN_FOLDER / "files"
SETTLED_NS = 60_000_000_000
"""Two writes in one tick of the clock share a ctime. So do two through a mapping, until the page is written back."""
_SHARDS = 64
"""Each is a folder with a limit of its own, so that making room looks at only a few entries."""
SHARD_BYTES = 256 << 10
_PAGE_BYTES = 4096
_MOST_ANSWER_BYTES = 2 << 20


def has_lasting_identity(file: MappedFile) -> bool:
    """Whether any file that has this one's ContentId, now or later, has the same bytes."""
    settled = time.time_ns() - file.content.changed_ns > SETTLED_NS
    return settled and records_every_change(file.fd, file.content.device)


class StoredAnswers:
    """The answers that this version of our code gave under these settings. Any thread may use it.

    A run with the user's own probe requests stores nothing, as its answers depend on files that are not ours.
    """

    def __init__(self, settings: Settings) -> None:
        catalog = settings.catalog
        libraries = (*catalog.libraries, *catalog.markers)
        self._enabled = not catalog.requests and set(libraries) <= set(built_in())
        options = [getattr(settings, each.name) for each in fields(settings) if each.name != "catalog"]
        names = [[each.name for each in kind] for kind in (catalog.libraries, catalog.markers)]
        self._scope = source_hash(ascii((_version(), names, options)).encode())

    def find(self, key: tuple[object, ...]) -> bytes | None:
        """The `repr` of a key must be the same in every run."""
        if self._enabled:
            path, heading = self._entry(key)
            with suppress(OSError, zlib.error), path.open("rb", buffering=0) as file:
                is_ours = os.fstat(file.fileno()).st_uid == os.geteuid()  # A container's tmpfs is open to all.
                if is_ours and (entry := zlib.decompress(file.read())).startswith(heading):  # zlib has a checksum.
                    return entry[len(heading) :]
        return None

    def store(self, key: tuple[object, ...], answer: bytes) -> None:
        if self._enabled and len(answer) <= _MOST_ANSWER_BYTES:
            path, heading = self._entry(key)
            entry = zlib.compress(heading + answer, 1)
            if len(entry) <= SHARD_BYTES // 2:
                write_atomically(path, entry)
                _drop_oldest(path.parent)

    def _entry(self, key: tuple[object, ...]) -> tuple[Path, bytes]:
        """A user can choose a path so that two hashes collide. So an entry begins with its whole key."""
        heading = self._scope + ascii(key).encode() + b"\n"
        name = source_hash(heading)
        return FOLDER / f"{name[0] % _SHARDS}/{name.hex()}", heading


def _drop_oldest(shard: Path) -> None:
    with suppress(OSError):  # Another tracer is doing the same.
        entries = [(each.stat(), each.path) for each in os.scandir(shard)]
        free = SHARD_BYTES
        for found, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            free -= -(-found.st_size // _PAGE_BYTES) * _PAGE_BYTES
            if free < 0:
                os.unlink(path)


def _version() -> list[tuple[str, int, int, int]]:
    """It changes with any upgrade or edit of our code, our catalog or the disassembler."""
    disassembler = find_spec("capstone")
    paths = [*_files_below(str(PROBES.parent)), *filter(None, [disassembler.origin if disassembler else None])]
    return sorted((path, (found := os.stat(path)).st_size, found.st_mtime_ns, found.st_ctime_ns) for path in paths)


def _files_below(folder: str) -> Iterator[str]:
    for entry in os.scandir(folder):
        if entry.name.endswith((".py", ".toml")):
            yield entry.path
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _files_below(entry.path)
