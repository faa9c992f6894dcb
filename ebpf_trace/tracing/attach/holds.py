"""The probes on the dynamic loader that stop a started command's processes when their libraries change.

A process is stopped at every change while it starts. One that goes on to load more gets a filter in the kernel, which
lets it load dull files, and unload, without a stop. A hold outlasts an exec, as the kernel's links do.
"""

import mmap
import os
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from ebpf_trace.kernel.hold_records import MAX_WATCHED, STOP_AT_UNLOAD, HoldFilter, LoaderSite
from ebpf_trace.kernel.links import Link, Linker
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.linux import procfs
from ebpf_trace.process.files import MappedFile
from ebpf_trace.tracing.attach.dull_files import DullFiles
from ebpf_trace.tracing.follow.inspection import Inspection
from ebpf_trace.tracing.follow.selected_process import SelectedProcess


@dataclass(slots=True)
class _Hold:
    pidfd: int
    links: dict[tuple[MappedFile, LoaderSite], Link] = field(default_factory=dict)
    """By the loader's file, and the first of the link's sites."""
    earlier: int = 0
    """Signals counted on a former main thread."""
    answered: int = 0
    answered_at_exec: int = 0
    watched: list[int] | None = None
    """What its filter holds, if it has one."""
    unloads: int = 0


class Holds:
    """The control thread makes and ends the holds. A holder calls `signalled` and `answer` itself, under the lock."""

    def __init__(self, maps: Maps, linker: Linker, scope: bytes) -> None:
        self._maps = maps
        self._linker = linker
        self._scope = scope
        self._holds: dict[int, _Hold] = {}
        self._noted: weakref.WeakSet[MappedFile] = weakref.WeakSet()
        self._lock = threading.RLock()

    @cached_property
    def _dull(self) -> DullFiles:
        return DullFiles(self._maps.dull_files[0], self._scope)

    def begin(self, process: SelectedProcess) -> None:
        hold = self._holds.get(process.pid)
        if hold is None:
            hold = self._holds[process.pid] = _Hold(os.dup(process.handle.pidfd))
        elif not self._maps.hold(hold.pidfd).held:
            # Another thread called exec and took the main thread's place. The links and the count went with the old.
            self._linker.close(hold.links.values())
            hold.links, hold.earlier = {}, hold.answered
        self._filter(hold, None)
        process.held = True
        hold.answered_at_exec, hold.unloads = hold.answered, 0
        self._maps.set_held(hold.pidfd, True, _code_pages(process.pid))
        for file, facts in process.inspection.facts.items():
            if facts.loader_offset is not None:  # With no link at all, it counts as having run on.
                self._attach(hold, process.pid, file, [(facts.loader_offset, LoaderSite.HOOK)])

    def _attach(self, hold: _Hold, pid: int, file: MappedFile, sites: list[tuple[int, LoaderSite]]) -> bool:
        if (key := (file, sites[0][1])) not in hold.links:
            with suppress(OSError):
                hold.links[key] = self._linker.attach_loader(file.fd, pid, sites)
        return key in hold.links

    def follow(self, process: SelectedProcess, is_stopped: bool) -> bool:
        """Takes in a new inspection. Returns whether a file in it was wrongly known as dull, and so got no stop."""
        hold, inspection = self._holds.get(process.pid), process.inspection
        if not (hold and hold.links and process.held):
            return False
        passed_over = False
        for file, facts in inspection.facts.items():
            if file not in self._noted and not facts.unread:
                passed_over |= self._dull.note(file.content, facts.is_dull) and not facts.is_dull
                self._noted.add(file)
        # Most processes never load anything more, and the filter's probes would only slow their start.
        loads_more = is_stopped and hold.answered - hold.answered_at_exec > 1
        if hold.watched is not None or (loads_more and self._probe_system_calls(hold, process)):
            watched = list(_watched(inspection))
            self._filter(hold, watched if len(watched) <= MAX_WATCHED else None)
        return passed_over

    def _probe_system_calls(self, hold: _Hold, process: SelectedProcess) -> bool:
        """Returns whether it could be done for all of the process's loaders."""
        loaders = {file: facts for file, facts in process.inspection.facts.items() if facts.loader_offset is not None}
        for file, facts in loaders.items():
            sites = [(at, LoaderSite.MAP) for at in facts.loader_maps]
            sites += [(at, LoaderSite.UNMAP) for at in facts.loader_unmaps]
            if not (facts.loader_maps and facts.loader_unmaps and self._attach(hold, process.pid, file, sites)):
                return False
        return True

    def _filter(self, hold: _Hold, watched: list[int] | None) -> None:
        if watched != hold.watched:
            hold.watched = watched
            self._maps.set_hold_filter(hold.pidfd, HoldFilter(watched is not None, tuple(watched or ())))

    def has_unloaded(self, pid: int) -> bool:
        """Whether a filter has let the process unload a file that is not dull, since this was last asked."""
        hold = self._holds.get(pid)
        if hold is None or hold.watched is None:
            return False
        before, hold.unloads = hold.unloads, self._maps.hold(hold.pidfd).unloads
        return hold.unloads != before

    def signalled(self, pid: int) -> int:
        with self._lock:
            hold = self._holds.get(pid)
            return hold.earlier + self._maps.hold(hold.pidfd).signalled if hold else 0

    def answer(self, pid: int) -> None:
        """Records a stop in the loader."""
        with self._lock:
            if hold := self._holds.get(pid):
                hold.answered = self.signalled(pid)

    def has_run_on(self, pid: int) -> bool:
        """Whether the process may have run a new library's code without being stopped.

        A thread stops at its first signal, and one that blocks the signal counts as two. So two unanswered signals mean
        that the process was not held.
        """
        with self._lock:
            hold = self._holds.get(pid)
            return hold is None or not hold.links or self.signalled(pid) - hold.answered > 1

    def release(self, pid: int) -> None:
        """Stops signalling the process. `signalled` still answers for it."""
        if hold := self._holds.get(pid):
            self._maps.set_held(hold.pidfd, False)
            self._linker.close(hold.links.values())
            hold.links = {}

    def forget(self, pid: int) -> None:
        """Call it once the process has exited."""
        with self._lock:
            hold = self._holds.pop(pid, None)
        if hold:
            self._linker.close(hold.links.values())
            os.close(hold.pidfd)

    def links(self) -> list[Link]:
        return [link for hold in self._holds.values() for link in hold.links.values()]

    def save(self) -> None:
        """Keeps the dull files for later runs."""
        if "_dull" in vars(self):
            self._dull.save()


def _code_pages(pid: int) -> int:
    status = procfs.status(pid)
    return sum(int(status.get(key, [b"0"])[0]) for key in (b"VmExe", b"VmLib")) * 1024 // mmap.PAGESIZE


def _watched(inspection: Inspection) -> Iterable[int]:
    """A probed file that no lease guards could be rewritten once it is unloaded, so its probes must come off then."""
    probed = {*inspection.plans, *(body.file for body in inspection.bodies.values())}
    for mapping, file in inspection.space:
        if file and not inspection.facts[file].is_dull:
            yield mapping.start | STOP_AT_UNLOAD * (file in probed and not file.guarded)
