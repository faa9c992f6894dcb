"""Root's cache. All that it holds can be worked out again, so an entry may be deleted or damaged at any time."""

import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import source_hash
from pathlib import Path

RUN_FOLDER = Path("/run/ebpf-trace")
"""What the tracers on a node share until the next boot."""
FOLDERS = (Path("/var/cache/ebpf-trace"), RUN_FOLDER / "cache")
"""The first that is usable holds the cache. The second is for a system whose root is read-only."""
_PAGE_BYTES = 4096


class Shelf:
    """A part of the cache with a size limit of its own. Any thread of any number of tracers may use it.

    Each shard is a folder with an equal part of the limit, so that making room looks at only a few entries.
    """

    def __init__(self, name: str, most_bytes: int, shards: int = 1) -> None:
        self._name = name
        self._shards = shards
        self._shard_bytes = most_bytes // shards

    def find(self, key: bytes) -> bytes | None:
        with suppress(OSError, zlib.error):
            path, heading = self._entry(key)
            with open(path, "rb", buffering=0, opener=_open_without_waiting) as file:
                found = os.fstat(file.fileno())
                if stat.S_ISREG(found.st_mode) and _is_only_ours(found) and found.st_size <= self._shard_bytes:
                    entry = zlib.decompress(file.read())  # zlib has a checksum.
                    return entry[len(heading) :] if entry.startswith(heading) else None
        return None

    def store(self, key: bytes, value: bytes) -> None:
        """A failure is ignored, as it only makes the next run slower."""
        with suppress(OSError):
            path, heading = self._entry(key)
            entry = zlib.compress(heading + value, 1)
            if len(entry) <= self._shard_bytes // 2:
                _write_atomically(path, entry)
                self._drop_oldest(os.path.dirname(path))

    def _entry(self, key: bytes) -> tuple[str, bytes]:
        """A user can choose a path so that two hashes collide. So an entry begins with its whole key."""
        name = source_hash(key)  # hashlib would load OpenSSL, which takes 3 MB.
        return f"{_folder()}/{self._name}/{name[0] % self._shards}/{name.hex()}", b"%d:%b" % (len(key), key)

    def _drop_oldest(self, shard: str) -> None:
        """Raises OSError if another tracer is doing the same."""
        entries = [(each.stat(follow_symlinks=False), each.path) for each in os.scandir(shard)]
        free = self._shard_bytes
        for found, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            free -= -(-found.st_size // _PAGE_BYTES) * _PAGE_BYTES
            if free < 0:
                os.unlink(path)


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _is_only_ours(found: os.stat_result) -> bool:
    """Entries hold code that root runs."""
    return found.st_uid == os.geteuid() and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _folder() -> Path:
    for folder in FOLDERS:
        with suppress(OSError):
            if not folder.exists():
                _make_folders(str(folder))
            if stat.S_ISDIR((found := folder.stat()).st_mode) and _is_only_ours(found) and os.access(folder, os.W_OK):
                return folder
    raise FileNotFoundError("no folder can hold the cache")


def _make_folders(path: str) -> None:
    """Unlike `os.makedirs`, it closes the folders on the way to other users too, whatever the umask."""
    if not os.path.exists(parent := os.path.dirname(path)):
        _make_folders(parent)
    with suppress(FileExistsError):
        os.mkdir(path, 0o700)


def _write_atomically(path: str, data: bytes) -> None:
    _make_folders(os.path.dirname(path))
    draft = f"{path}.{os.urandom(8).hex()}.tmp"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def stamp(path: str) -> tuple[str, int, int, int]:
    """It changes when an installed file is edited or upgraded."""
    found = os.stat(path)
    return path, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def files_below(folder: str, endings: tuple[str, ...]) -> Iterator[str]:
    for entry in os.scandir(folder):
        if entry.name.endswith(endings):
            yield entry.path
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from files_below(entry.path, endings)
