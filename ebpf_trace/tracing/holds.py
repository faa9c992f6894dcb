"""The loader probes of a started command's processes. They outlast an exec, as the kernel's links do."""

import os
from contextlib import suppress
from dataclasses import dataclass, field

from ebpf_trace.kernel.links import Link, Linker
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.tracing.files import File
from ebpf_trace.tracing.member import Member


@dataclass(slots=True)
class _Hold:
    pidfd: int
    links: dict[File, Link] = field(default_factory=dict)
    earlier: int = 0
    """Signals counted on a former main thread."""
    answered: int = 0


class Holds:
    def __init__(self, maps: Maps, linker: Linker) -> None:
        self._maps = maps
        self._linker = linker
        self._holds: dict[int, _Hold] = {}

    def begin(self, member: Member) -> None:
        hold = self._holds.get(member.pid)
        if hold is None:
            hold = self._holds[member.pid] = _Hold(os.dup(member.target.pidfd))
        elif not self._maps.is_held(hold.pidfd):
            # Another thread called exec and took the main thread's place. The links and the count went with the old.
            self._linker.close(hold.links.values())
            hold.links, hold.earlier = {}, hold.answered
        member.held = True
        self._maps.set_held(hold.pidfd, True)
        for file in member.files():
            if file.loader_offset is not None and file not in hold.links:
                with suppress(OSError):  # With no link at all, it counts as having run on.
                    hold.links[file] = self._linker.attach_loader(file.fd, member.pid, file.loader_offset)

    def signalled(self, pid: int) -> int:
        hold = self._holds.get(pid)
        return hold.earlier + self._maps.signalled(hold.pidfd) if hold else 0

    def answer(self, pid: int) -> None:
        if hold := self._holds.get(pid):
            hold.answered = self.signalled(pid)

    def has_run_on(self, pid: int) -> bool:
        """The loader signals before and after each change, so a process that ignored one has two to answer for."""
        hold = self._holds.get(pid)
        return hold is None or not hold.links or self.signalled(pid) - hold.answered > 1

    def release(self, pid: int) -> None:
        """Its count can still be asked for."""
        if hold := self._holds.get(pid):
            self._maps.set_held(hold.pidfd, False)
            self._linker.close(hold.links.values())
            hold.links = {}

    def forget(self, pid: int) -> None:
        """Once it has exited."""
        if hold := self._holds.pop(pid, None):
            self._linker.close(hold.links.values())
            os.close(hold.pidfd)

    def links(self) -> list[Link]:
        return [link for hold in self._holds.values() for link in hold.links.values()]
