"""Which links exist. Each traced file has a group, which shares one link wherever that would trap no bystander."""

import time
from collections.abc import Callable, Collection
from typing import Protocol

from ebpf_trace.kernel.features import LinkKind
from ebpf_trace.kernel.links import Link, Linker
from ebpf_trace.linux import maps, procfs
from ebpf_trace.process.files import MappedFile
from ebpf_trace.targets.events import Event, Forked, Mapped, Overrun
from ebpf_trace.tracing.attach.link_group import SHARE_ABOVE, Failed, LinkGroup, OpenCalls
from ebpf_trace.tracing.attach.point_table import PointSet, PointTable
from ebpf_trace.tracing.attach.probed_process import ProbedProcess
from ebpf_trace.tracing.budget.job_budget import JobBudget

_LINGER_S = 2.0
"""Short processes come in crowds, so a shared link waits this long for the next."""
_OVERLAP_UP_TO = 16
"""Links for more processes than this take too long to make while a bystander waits to be rid of the shared one."""


class OtherProcesses(Protocol):
    def is_selected(self, pid: int) -> bool: ...
    def survive_return_probes(self, pids: Collection[int]) -> bool: ...


class LinkGroups:
    def __init__(
        self,
        table: PointTable,
        linker: Linker,
        system_libs: set[str],
        others: OtherProcesses,
        open_calls: OpenCalls,
        failed: Failed,
        missed: Callable[[ProbedProcess, LinkGroup], None],
    ) -> None:
        """`failed` hears of a link that the kernel refused, and `missed` of a gap while the probes were moved."""
        self._table = table
        self._linker = linker
        self._system_libs = system_libs
        self._others = others
        self._open_calls = open_calls
        self._failed = failed
        self._missed = missed
        self._groups: dict[tuple[MappedFile, PointSet], LinkGroup] = {}
        self._changed: set[LinkGroup] = set()
        self._sees_everyone = procfs.in_first_pid_namespace()

    def join(self, process: ProbedProcess, file: MappedFile, point_set: PointSet) -> None:
        """Call it again when the set has gained points."""
        group = self._groups.get((file, point_set))
        if group is None:
            self._table.acquire(point_set.key, point_set.timing, point_set.concerns)
            group = LinkGroup(file, point_set, self._table, self._linker, self._open_calls, self._failed)
            self._groups[file, point_set] = group
        self._changed.add(group)
        if process.pid in group.processes:
            return
        group.join(process)
        if group.bystanders:
            group.bystanders.discard(process.pid)
        # Another mount can show the same file under another name. Its shared link would count these calls again.
        for other in self._kin(file.id.kin):
            if other is not group:
                self._add_bystander(other, process.pid)

    def leave(self, process: ProbedProcess, files: Collection[MappedFile], now: bool = False) -> list[LinkGroup]:
        """Takes a process's probes off these files. Returns the groups that it was in."""
        left = [each for each in self._groups.values() if each.file in files and process.pid in each.processes]
        for group in left:
            group.leave(process, now)
            if process.job.sampled or not group.shared:
                self._changed.add(group)
            if not (group.processes or group.file.guarded):
                self._close(group)  # Its file could be rewritten under a link that lingered.
        return left

    def close_where(self, wanted: Callable[[LinkGroup], bool]) -> list[LinkGroup]:
        """Takes these groups' probes off before it returns, and lets go of their files."""
        groups = list(filter(wanted, self._groups.values()))
        for group in groups:
            self._close(group)
        return groups

    def _close(self, group: LinkGroup) -> None:
        group.close()
        self._table.release(group.point_set)
        self._changed.discard(group)
        del self._groups[group.file, group.point_set]

    def _kin(self, kin: int) -> list[LinkGroup]:
        return [group for group in self._groups.values() if group.file.id.kin == kin]

    def follow_other(self, event: Event) -> None:
        """For an event of a process that is not selected."""
        match event:
            case Mapped(pid=pid, mapping=mapping):
                for group in self._kin(mapping.file.kin):
                    self._add_bystander(group, pid)
            case Forked(pid, parent):
                for group in self._groups.values():
                    if parent in group.processes or parent in (group.bystanders or ()):
                        self._add_bystander(group, pid)
            case Overrun():
                for group in self._groups.values():
                    group.bystanders = None
                    self._changed.add(group)

    def trapped_other(self, pid: int, point: int) -> None:
        """A process that is not traced has run into a probe."""
        for group in self._groups.values():
            if group.shared and point in group.point_set.points and pid not in group.processes:
                self._add_bystander(group, pid)

    def _add_bystander(self, group: LinkGroup, pid: int) -> None:
        if group.bystanders is not None:
            group.bystanders.add(pid)
            if group.shared:
                self._changed.add(group)

    def follow_budget(self, jobs: Collection[JobBudget]) -> None:
        """Makes the links match, now that the budget samples other functions in these jobs."""
        for group in self._groups.values() if jobs else ():
            if any(process.job in jobs for process in group.processes.values()):
                self._changed.add(group)
                group.end_drains()
        self.arrange()

    def open_window(self) -> None:
        for group in self._groups.values():
            group.open_window()

    def close_window(self, drain: bool) -> None:
        for group in self._groups.values():
            group.close_window(drain)

    def arrange(self) -> None:
        """Carries out every change since the last call. Shared links that must go, go first."""
        for group in sorted(self._changed, key=lambda group: not group.shared):
            self._changed.discard(group)
            share = self._may_share(group)
            if group.shared and not share:
                self._unshare(group)
            group.arrange(share)

    def _may_share(self, group: LinkGroup) -> bool:
        if group.joined <= SHARE_ABOVE or not self._sees_everyone or (not group.processes and not group.shared):
            return False
        if self._system_libs and group.libs & self._system_libs:
            return False
        if any(other is not group and other.processes for other in self._kin(group.file.id.kin)):
            return False
        if group.bystanders is None:
            # A process that hides its maps even from root is noticed by its first hit.
            others = maps.mappers(group.file.id, procfs.pids() - group.processes.keys())
            others -= maps.hidden(others)
            group.bystanders = {pid for pid in others if not self._others.is_selected(pid)}
        # One that has come and gone already is no reason to move the probes.
        return not (any(map(_is_running, group.bystanders)) if group.shared else group.bystanders)

    def _unshare(self, group: LinkGroup) -> None:
        """Closes the shared link first if need be, which leaves a gap.

        While the processes' own links overlap the shared one, the bystanders' return addresses are replaced too.
        """
        can_overlap = len(group.processes) <= _OVERLAP_UP_TO and self._linker.kind is not LinkKind.PERF
        if not (group.processes and can_overlap and self._others.survive_return_probes(group.bystanders or ())):
            group.close()
            for process in group.processes.values():
                self._missed(process, group)

    def tidy(self) -> None:
        """Closes what is no longer needed, and notices bystanders that have gone."""
        for group in list(self._groups.values()):
            group.end_drains()
            if not group.processes and time.monotonic() - group.emptied > _LINGER_S:
                self._close(group)
            elif group.bystanders:
                group.bystanders = set(filter(_is_running, group.bystanders))
                if not group.bystanders:
                    group.bystanders = None
                    self._changed.add(group)

    @property
    def any_shared(self) -> bool:
        return any(group.shared for group in self._groups.values())

    @property
    def idle(self) -> bool:
        return not self._groups

    def links(self) -> list[Link]:
        return [link for group in self._groups.values() for link in group.links()]


def _is_running(pid: int) -> bool:
    found = procfs.stat(pid)
    return bool(found and found.has_memory)
