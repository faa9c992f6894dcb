"""The parsers' answers, stored in root's cache, so that a later run need not parse the same files.

An answer is valid for the bytes that it was made from. Where the file system records every change, the file's ctime
vouches for them. Elsewhere the answer is stored with a digest of the parts that the parser read, which are seldom
more than the symbol tables.

Only the tracer's own process writes here.
"""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from importlib.util import find_spec, source_hash

import msgspec

from ebpf_trace import PROBES
from ebpf_trace.binaries.elf.file import CHUNK_BYTES
from ebpf_trace.cache import Shelf, files_below, stamp
from ebpf_trace.catalog.load import built_in
from ebpf_trace.linux.filesystems import records_every_change
from ebpf_trace.process.files import MappedFile
from ebpf_trace.tracing.parse.pool import Confinement
from ebpf_trace.tracing.parse.questions import Question
from ebpf_trace.tracing.settings import Settings

SETTLED_NS = 60_000_000_000
"""Two writes in one tick of the clock share a ctime. So do two through a mapping, until the page is written back."""
_BY_IDENTITY = Shelf("files", 16 << 20, shards=64)
_BY_DIGEST = Shelf("contents", 16 << 20, shards=64)
_MOST_ANSWER_BYTES = 2 << 20
_MOST_CHUNKS = (512 << 20) // CHUNK_BYTES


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
        self.enabled = not catalog.requests and set(libraries) <= set(built_in())
        # Under `serve`, one user's answer is used for all who map the file, so it may not come from that user's files.
        self._by_digest = self.enabled and not settings.shared_node
        options = [getattr(settings, each.name) for each in fields(settings) if each.name != "catalog"]
        names = [[each.name for each in kind] for kind in (catalog.libraries, catalog.markers)]
        self.scope = source_hash(ascii((_version(), names, options, self.enabled)).encode())

    def find(self, file: MappedFile, confinement: Confinement, question: Question) -> bytes | None:
        if confinement.mapped_by is None:
            return _BY_IDENTITY.find(self._key(*confinement, *question)) if self.enabled else None
        with suppress(OSError):
            if self._by_digest and (entry := _BY_DIGEST.find(self._digest_key(file, confinement, question))):
                chunks, digest, answer = msgspec.msgpack.decode(entry, type=tuple[list[int], bytes, bytes])
                return answer if _digest(file, chunks) == digest else None
        return None

    def store(
        self, file: MappedFile, confinement: Confinement, question: Question, answer: bytes, chunks: Sequence[int]
    ) -> None:
        """`chunks` are the parts of the file that the answer was made from."""
        if not self.enabled or len(answer) > _MOST_ANSWER_BYTES:
            return
        if confinement.mapped_by is None:
            _BY_IDENTITY.store(self._key(*confinement, *question), answer)
        elif self._by_digest and len(chunks) <= _MOST_CHUNKS:
            with suppress(OSError):
                key, digest = self._digest_key(file, confinement, question), _digest(file, chunks)
                if file.is_unchanged() and os.fstat(file.fd).st_ctime_ns == file.content.changed_ns:
                    _BY_DIGEST.store(key, msgspec.msgpack.encode((chunks, digest, answer)))

    def _key(self, *parts: object) -> bytes:
        return self.scope + ascii(parts).encode()

    def _digest_key(self, file: MappedFile, confinement: Confinement, question: Question) -> bytes:
        """Neither the device nor the inode is in it: an image has others each time that it is mounted."""
        anywhere = *confinement._replace(device=None), *question._replace(content=None)
        return self._key(*anywhere, file.content.size, _digest(file, [0]))


def _digest(file: MappedFile, chunks: Sequence[int]) -> bytes:
    import hashlib  # It loads OpenSSL, which takes 3 MB.

    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(os.pread(file.fd, CHUNK_BYTES, chunk * CHUNK_BYTES))
    return digest.digest()


def _version() -> list[tuple[str, int, int, int]]:
    """It changes with any upgrade or edit of our code, our catalog or the disassembler."""
    disassembler = find_spec("capstone")
    paths = [*files_below(str(PROBES.parent), (".py", ".toml")), disassembler.origin if disassembler else None]
    return sorted(map(stamp, filter(None, paths)))
