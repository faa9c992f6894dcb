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
from ebpf_trace.tracing.follow.inspection import Inspector
from ebpf_trace.tracing.settings import Settings

_DULL_S = 10.0
"""How long a file is taken to hold no library. An event gives only inode and path, which a rebuilt program may keep."""
_MOST_FILES = 20_000


class Node(Selection):
    """`admits` parses files, so workers call it. It opens no file of a process outside the cgroups, users and job."""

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
        self.inspector = Inspector(settings)
        """The tracer uses it too, so that a library is parsed once."""
        self._dull_until: dict[tuple[int, str], float] = {}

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
        return not self._job or self._job in owner_of(target).ids

    def _unknown(self, file: FileId, path: str) -> bool:
        return self._dull_until.get((file.kin, path), 0) < time.monotonic()

    def _holds_library(self, target: ProcessHandle, mapping: Mapping) -> bool:
        try:
            if self.inspector.libs_in(target, mapping) & self._telling:
                return True
        except Unreadable:
            return False
        if len(self._dull_until) >= _MOST_FILES:
            self._dull_until.clear()
        self._dull_until[mapping.file.kin, mapping.path] = time.monotonic() + _DULL_S
        return False
