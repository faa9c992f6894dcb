"""Which processes to trace. A selection that names nothing fails when it is made, before any work is done."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from ebpf_trace.errors import TraceError, UsageError
from ebpf_trace.linux import procfs
from ebpf_trace.process.handle import Gone, ProcessHandle, Unreadable
from ebpf_trace.process.owner import JOB_ID, Owner, owner_of
from ebpf_trace.targets.events import Mapped
from ebpf_trace.text import printable


class Selection(ABC):
    follows_children = True
    """A child of a selected process is selected, whatever `admits` says."""
    ends_with_last_target = True
    changes_unannounced = False
    """A process can enter it with no event, so it is searched every second. It may start empty."""
    by_mappings = False
    """A process is selected for what it maps: `admits` is asked after a mapping that `may_matter`, not at an exec."""

    def __init__(self, description: str) -> None:
        procfs.require_own_namespace()
        self.description = description

    @abstractmethod
    def find(self) -> list[int]:
        """The processes that are selected now, never our own. Any of them may have exited."""

    @abstractmethod
    def admits(self, pid: int) -> bool:
        """Whether a process that was not found before is selected. The answer may change when it calls exec."""

    def may_matter(self, event: Mapped) -> bool:
        return False


class Nothing(Selection):
    """For a started command, whose processes are handed to the tracer one by one."""

    ends_with_last_target = False

    def find(self) -> list[int]:
        return []

    def admits(self, pid: int) -> bool:
        return False


class Pids(Selection):
    def __init__(self, pids: Iterable[int]) -> None:
        pids = list(dict.fromkeys(pids))
        super().__init__(f"PID{'s' * (len(pids) > 1)} {', '.join(map(str, pids))}")
        if os.getpid() in pids:
            raise TraceError(f"PID {os.getpid()} is ebpf-trace itself.", "Give the PID of the program to trace.")
        self._start_ticks = {}
        for pid in pids:
            with ProcessHandle(pid) as target:
                self._start_ticks[pid] = target.start_ticks

    def find(self) -> list[int]:
        return procfs.with_descendants(pid for pid in self._start_ticks if self._is_root(pid, procfs.stat(pid)))

    def admits(self, pid: int) -> bool:
        for ancestor, found in procfs.lineage(pid):
            if ancestor == os.getpid():
                break
            if self._is_root(ancestor, found):
                return True
        return False

    def _is_root(self, pid: int, found: procfs.Stat | None) -> bool:
        return found is not None and self._start_ticks.get(pid) == found.start_ticks


def job_id(typed: str) -> str:
    if not JOB_ID.fullmatch(typed.strip()):
        raise UsageError(
            f"'{printable(typed)}' is not a Slurm job ID.",
            "Give the number that `squeue -o %A` prints, for a task of an array too.",
        )
    return typed.strip()


class SlurmJob(Selection):
    """A Slurm job's processes on this node. Its ID in the environment counts only for the job's own user."""

    def __init__(self, id: str | int, uid: int | None = None) -> None:
        self.id = job_id(str(id))
        super().__init__(f"job {self.id}")
        owners = [owner for pid in procfs.pids() if (owner := self._claim(pid))]
        if not owners:
            raise TraceError(
                f"No process of job {self.id} runs on this node.",
                f"Run this on one of the nodes that `squeue -j {self.id} -o %N` prints.",
            )
        self._uids = {uid} if uid is not None else self._users(owners)

    def find(self) -> list[int]:
        return procfs.with_descendants(filter(self.admits, procfs.pids()))

    def admits(self, pid: int) -> bool:
        owner = self._claim(pid)
        return owner is not None and (owner.verified or owner.uid in self._uids)

    def _claim(self, pid: int) -> Owner | None:
        if pid == os.getpid():
            return None
        try:
            with ProcessHandle(pid) as target:
                owner = owner_of(target)
        except (Gone, Unreadable):
            return None
        return owner if self.id in (owner.job, owner.sluid) else None

    def _users(self, owners: list[Owner]) -> set[int]:
        # Root is in every job, as slurmstepd, and what it runs by the way (a prolog, our sudo) is not the job.
        if verified := {owner.uid for owner in owners if owner.verified}:
            return verified - {0}
        users = {owner.uid: owner.user for owner in owners if owner.uid}
        if len(users) > 1:
            raise TraceError(
                f"Processes of several users claim to be job {self.id}: {', '.join(sorted(users.values()))}.",
                "Name the job's processes with -p.",
            )
        return set(users) or {0}


class Cgroup(Selection):
    """A cgroup and those below it: its folder, or its path as /proc/PID/cgroup shows it."""

    follows_children = False
    changes_unannounced = True

    def __init__(self, path: str | Path) -> None:
        super().__init__(f"cgroup {printable(str(path))}")
        self._folders = _cgroup_folders(Path(path)) if path else []
        if not self._folders:
            raise TraceError(
                f"There is no {self.description}.",
                "Give a folder under /sys/fs/cgroup, or a path that /proc/PID/cgroup shows.",
            )

    def find(self) -> list[int]:
        return list(filter(self.admits, procfs.pids()))

    def admits(self, pid: int) -> bool:
        try:
            with ProcessHandle(pid) as target:
                return pid != os.getpid() and self.holds(target)
        except (Gone, Unreadable):
            return False

    def holds(self, target: ProcessHandle) -> bool:
        cgroups = target.cgroups()
        return any(
            options.issuperset(controllers.split(",")) and _is_below(PurePosixPath(path), top)
            for options, top in self._folders
            for controllers, path in cgroups.items()
        )


def _is_below(path: PurePosixPath, top: PurePosixPath) -> bool:
    # The path of a cgroup outside our cgroup namespace climbs above its root.
    return path.is_relative_to(top) and ".." not in path.relative_to(top).parts


def _cgroup_folders(path: Path) -> list[tuple[frozenset[str], PurePosixPath]]:
    """Each hierarchy that has this cgroup: its controllers ("" for v2), and the cgroup's path as /proc shows it."""
    as_folder, as_name = [], []
    folder = path.resolve()
    name = PurePosixPath(os.path.normpath("/" / path))
    for line in procfs.read("/proc/self/mountinfo").split(b"\n"):
        mount, _, source = line.partition(b" - ")
        if not source.startswith((b"cgroup ", b"cgroup2 ")):
            continue
        options = frozenset([""] if source.startswith(b"cgroup2") else os.fsdecode(source.split()[-1]).split(","))
        root, mount_point = map(_unescape, mount.split(b" ")[3:5])
        if folder.is_relative_to(mount_point) and os.path.isdir(folder):
            as_folder.append((options, root / folder.relative_to(mount_point)))
        if name.is_relative_to(root) and os.path.isdir(mount_point / name.relative_to(root)):
            as_name.append((options, name))
    return as_folder or as_name


def _unescape(field: bytes) -> PurePosixPath:
    return PurePosixPath(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field)))
