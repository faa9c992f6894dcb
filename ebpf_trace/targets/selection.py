"""Selects the processes to trace. A selection whose PID, job or cgroup does not exist raises when it is made."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

from ebpf_trace.errors import TraceError, UsageError
from ebpf_trace.linux import cgroups, procfs
from ebpf_trace.process.handle import Gone, ProcessHandle, Unreadable
from ebpf_trace.process.owner import Owner, owner_of
from ebpf_trace.process.schedulers import parse_job_id
from ebpf_trace.targets.events import Mapped
from ebpf_trace.text import printable


class Selection(ABC):
    follows_children = True
    """Whether a child of a selected process is selected too, whatever `admits` says."""
    ends_with_last_target = True
    """Whether tracing ends when the last selected process does."""
    changes_unannounced = False
    """Whether a process can join it without a perf event. Then it is searched every second, and may start empty."""
    by_mappings = False
    """Whether it selects by mapped files. Then `admits` is asked after each mapping that `may_matter`, not at exec."""

    def __init__(self, description: str) -> None:
        procfs.require_own_namespace()
        self.description = description

    @abstractmethod
    def find(self) -> list[int]:
        """Returns the PIDs that are selected now, never our own. Any of those processes may have exited since."""

    @abstractmethod
    def admits(self, pid: int) -> bool:
        """Whether a process that was not found before is selected. The answer may change when it calls exec."""

    def may_matter(self, event: Mapped) -> bool:
        """Whether this new mapping may change what `admits` says of its process."""
        return False


class Nothing(Selection):
    """Selects no process. It is for a started command, whose processes are handed to the tracer one by one."""

    ends_with_last_target = False

    def find(self) -> list[int]:
        return []

    def admits(self, pid: int) -> bool:
        return False


class Pids(Selection):
    """The given processes and their descendants."""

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
    """Validates a job's ID from the command line, and returns it in our spelling."""
    if (job := parse_job_id(typed.strip())) is None:
        raise UsageError(
            f"'{printable(typed)}' is not a Slurm job ID.",
            "Give the number that `squeue -o %A` prints, for a task of an array too, or an ID of PBS, LSF or Flux.",
        )
    return job


class SlurmJob(Selection):
    """A batch job's processes on this node, under Slurm or another scheduler.

    Anyone can put a job's ID in the environment, so that evidence counts only for processes of the job's own user.
    """

    def __init__(self, id: str | int, uid: int | None = None) -> None:
        self.id = job_id(str(id))
        super().__init__(f"job {self.id}")
        owners = [owner for pid in procfs.pids() if (owner := self._claim(pid))]
        if not owners:
            raise TraceError(
                f"No process of job {self.id} runs on this node.",
                f"Run this on one of its nodes. Under Slurm, `squeue -j {self.id} -o %N` prints them.",
            )
        self._uids = {uid} if uid is not None else self._users(owners)

    def find(self) -> list[int]:
        return procfs.with_descendants(filter(self.admits, procfs.pids()))

    def admits(self, pid: int) -> bool:
        owner = self._claim(pid)
        return owner is not None and (self.id in owner.proven or owner.uid in self._uids)

    def _claim(self, pid: int) -> Owner | None:
        """Returns the process's owner, if the process is in this job or claims to be."""
        if pid == os.getpid():
            return None
        try:
            with ProcessHandle(pid) as target:
                owner = owner_of(target)
        except (Gone, Unreadable):
            return None
        return owner if self.id in owner.ids else None

    def _users(self, owners: list[Owner]) -> set[int]:
        """Returns the UIDs whose unverified claims to be in this job are believed."""
        # Root has a process in every job, slurmstepd. Its other processes with the job's ID in their environment, such
        # as a prolog or our own sudo, are not part of the job.
        if verified := {owner.uid for owner in owners if self.id in owner.proven}:
            return verified - {0}
        users = {owner.uid: owner.user for owner in owners if owner.uid}
        if len(users) > 1:
            raise TraceError(
                f"Processes of several users claim to be job {self.id}: {', '.join(sorted(users.values()))}.",
                "Name the job's processes with -p.",
            )
        return set(users) or {0}


class Cgroup(Selection):
    """The processes in and below a cgroup. `path` is its folder, or its path as /proc/PID/cgroup shows it."""

    follows_children = False
    changes_unannounced = True

    def __init__(self, path: str | Path) -> None:
        super().__init__(f"cgroup {printable(str(path))}")
        self._subtrees = cgroups.find(Path(path)) if path else []
        if not self._subtrees:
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
        paths = target.cgroups()
        return any(subtree.contains(paths) for subtree in self._subtrees)
