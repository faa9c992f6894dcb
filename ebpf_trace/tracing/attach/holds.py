"""The probes on the dynamic loader that stop a started command's processes when their libraries change.

A hold outlasts an exec, as the kernel's links do.
"""

import os
import threading
from contextlib import suppress
from dataclasses import dataclass, field

from ebpf_trace.kernel.links import Link, Linker
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.process.files import MappedFile
from ebpf_trace.tracing.follow.inspection import library_kb
from ebpf_trace.tracing.follow.selected_process import SelectedProcess


@dataclass(slots=True)
class _Hold:
    pidfd: int
    links: dict[MappedFile, Link] = field(default_factory=dict)
    earlier: int = 0
    """Signals counted on a former main thread."""
    answered: int = 0
    library_kb: int | None = None
    """The size of its libraries' code at its last stop."""


class Holds:
    """The control thread makes and ends the holds. A holder calls `signalled` and `answer` itself, under the lock.

    Open MPI stops in its loader hundreds of times as it starts, and a trip to the control thread for each would show.
    """

    def __init__(self, maps: Maps, linker: Linker) -> None:
        self._maps = maps
        self._linker = linker
        self._holds: dict[int, _Hold] = {}
        self._lock = threading.RLock()

    def begin(self, process: SelectedProcess) -> None:
        hold = self._holds.get(process.pid)
        if hold is None:
            hold = self._holds[process.pid] = _Hold(os.dup(process.handle.pidfd))
        elif not self._maps.hold(hold.pidfd).held:
            # Another thread called exec and took the main thread's place. The links and the count went with the old.
            self._linker.close(hold.links.values())
            hold.links, hold.earlier = {}, hold.answered
        process.held, hold.library_kb = True, process.inspection.library_kb
        self._maps.set_held(hold.pidfd, True)
        for file, facts in process.inspection.facts.items():
            if facts.loader_offset is not None and file not in hold.links:
                with suppress(OSError):  # With no link at all, it counts as having run on.
                    hold.links[file] = self._linker.attach_loader(file.fd, process.pid, facts.loader_offset)

    def signalled(self, pid: int) -> int:
        with self._lock:
            hold = self._holds.get(pid)
            return hold.earlier + self._maps.hold(hold.pidfd).signalled if hold else 0

    def answer(self, pid: int) -> bool:
        """Records a stop in the loader. Returns whether its libraries have changed since the last one."""
        size_kb = library_kb(pid)
        with self._lock:
            if hold := self._holds.get(pid):
                before_kb, hold.library_kb, hold.answered = hold.library_kb, size_kb, self.signalled(pid)
                return size_kb is None or size_kb != before_kb
        return True

    def has_run_on(self, pid: int) -> bool:
        """Whether the process may have run a new library's code without being stopped.

        ld.so calls its hook before and after loading a library, and each call sends one signal. Two unanswered signals
        mean that the process was not held.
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
