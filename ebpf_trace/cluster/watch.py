"""Whom the node exporter traces: any process that maps a supported library."""

import os
import time
from collections.abc import Collection, Sequence

from ebpf_trace.errors import UsageError
from ebpf_trace.linux import procfs
from ebpf_trace.linux.maps import FileId, Mapping
from ebpf_trace.process.handle import Gone, ProcessHandle, Unreadable
from ebpf_trace.process.owner import owner_of
from ebpf_trace.targets.events import Mapped
from ebpf_trace.targets.selection import Cgroup, Selection
from ebpf_trace.tracing.files import Files
from ebpf_trace.tracing.settings import Settings

_TRUST_S = 10.0
"""An event names a file by inode and path, which a rebuilt program may keep. After this long it is checked again."""
_MOST_FILES = 20_000


class Node(Selection):
    """The narrowings are tried first, so no file of a process outside them is ever opened."""

    follows_children = False
    ends_with_last_target = False
    by_mappings = True

    def __init__(
        self, settings: Settings, cgroups: Sequence[Cgroup] = (), uids: Collection[int] = (), job: str | None = None
    ) -> None:
        parts = [
            *([f"job {job}"] if job else []),
            *([f"uid {' or '.join(map(str, sorted(uids)))}"] if uids else []),
            *([" or ".join(cgroup.description for cgroup in cgroups)] if cgroups else []),
        ]
        super().__init__(", ".join(parts) or "this node")
        self._cgroups, self._uids, self._job = cgroups, uids, job
        self._telling = settings.telling_libs
        if not self._telling:
            raise UsageError(
                "Nearly every process maps the libraries given, so they do not say whom to trace.",
                "Add one such as mpi to --lib.",
            )
        self.files = Files(settings.catalog)
        """For the tracer too, so that a library is parsed once."""
        self._trusted_until: dict[tuple[int, str], float] = {}
        self._dull: set[tuple[int, ...]] = set()

    def find(self) -> list[int]:
        return list(filter(self.admits, procfs.pids()))

    def may_matter(self, event: Mapped) -> bool:
        return self._unknown(event.mapping.file, event.mapping.path)

    def admits(self, pid: int) -> bool:
        if pid == os.getpid():
            return False
        try:
            with ProcessHandle(pid) as target:
                return self._is_within(target) and any(
                    self._holds_library(target, mapping)
                    for mapping in target.mappings(executable_only=True)
                    if self._unknown(mapping.file, mapping.path)
                )
        except (Gone, Unreadable):
            return False

    def _is_within(self, target: ProcessHandle) -> bool:
        if self._uids and target.uid not in self._uids:
            return False
        if self._cgroups and not any(cgroup.holds(target) for cgroup in self._cgroups):
            return False
        return not self._job or self._job == owner_of(target).job

    def _unknown(self, file: FileId, path: str) -> bool:
        return self._trusted_until.get((file.kin, path), 0) < time.monotonic()

    def _holds_library(self, target: ProcessHandle, mapping: Mapping) -> bool:
        try:
            with open(target.open(mapping), "rb", buffering=0) as opened:
                found = os.fstat(opened.fileno())
            version = found.st_dev, found.st_ino, found.st_size, found.st_ctime_ns
            if version not in self._dull and any(
                library.lib in self._telling for library in self.files.open(target, mapping).libraries
            ):
                return True
        except Unreadable:
            return False
        if max(len(self._dull), len(self._trusted_until)) >= _MOST_FILES:
            self._dull.clear()
            self._trusted_until.clear()
        self._dull.add(version)
        self._trusted_until[mapping.file.kin, mapping.path] = time.monotonic() + _TRUST_S
        return False
