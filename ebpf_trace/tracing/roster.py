"""Which processes are selected, kept true by the kernel's events, and when each is next to be looked at."""

import os
import select
import time
from collections.abc import Callable, Iterable

from ebpf_trace.process.handle import Gone, ProcessHandle
from ebpf_trace.targets.events import Event, Execed, Exited, Forked, Mapped, Overrun
from ebpf_trace.targets.selection import Selection
from ebpf_trace.tracing.member import Member

_BATCH_NS = 5_000_000
"""A program maps its libraries in a rush, and most forks are followed by an exec."""
_HELD_NS = 150_000_000
"""A held process is looked at when it stops. This is for one that does not."""
_EXIT_NS = 500_000_000
"""A process that outlives its main thread by this long is not merely exiting."""
_REMEMBER_NS = 2_000_000_000


class Roster:
    def __init__(self, selection: Selection, ready: select.epoll, ended: Callable[[Member], None]) -> None:
        """`ready` gets each member's pidfd. `ended` takes over a member's target."""
        self._selection = selection
        self._ready = ready
        self._ended = ended
        self.members: dict[int, Member] = {}
        self.had_members = False
        self._by_pidfd: dict[int, Member] = {}
        self._due_ns: dict[Member, int] = {}
        self._departed_ns: dict[int, int] = {}
        """Selected processes that have just ended. Their children may be announced yet."""

    def find(self) -> None:
        for pid in self._selection.find():
            if pid not in self.members:
                self.adopt(pid)

    def adopt(self, pid: int, held: bool = False) -> Member | None:
        try:
            target = ProcessHandle(pid)
        except Gone:
            self._departed_ns[pid] = time.monotonic_ns()
            return None
        if os.getpid() in (pid, target.ppid):
            target.close()
            return None
        self.members[pid] = self._by_pidfd[target.pidfd] = member = Member(target, held)
        self.had_members = True
        self._ready.register(target.pidfd, select.EPOLLIN)
        self.look_soon(member)
        return member

    def consider(self, pid: int) -> Member | None:
        """A process that is no member, but might be."""
        return self.adopt(pid) if self._selection.admits(pid) else None

    def follow(self, events: Iterable[Event]) -> list[Event]:
        """Returns the events that concern processes that are not selected."""
        return [event for event in events if not self._follow(event)]

    def _follow(self, event: Event) -> bool:
        if isinstance(event, Overrun):
            self.find()
            for each in self.members.values():
                self.look_soon(each)
                each.announced = None
                each.exit_due_ns = each.exit_due_ns or time.monotonic_ns()  # Its event may be among the lost.
            return False
        member = self.members.get(event.pid)
        match event:
            case Forked(pid, parent):
                if member and member.target.alive():
                    return True
                if member:
                    self.end(member)
                self._departed_ns.pop(pid, None)
                if self._selection.follows_children and (parent in self.members or parent in self._departed_ns):
                    self.adopt(pid, held=parent in self.members and self.members[parent].held)
                    return True
                # A process that is selected for what it is, not for whose child it is, was selected as its parent.
                return parent in self.members and self.consider(pid) is not None
            case Execed(pid) if member:
                member.execed = True
                self.end(member)
                if self._selection.by_mappings:
                    return True
                self.adopt(pid, member.held)
            case Execed(pid) if not self._selection.by_mappings:
                return pid in self._departed_ns or self.consider(pid) is not None
            case Mapped(mapping=mapping) if member:
                if member.announced is not None:
                    member.announced.append(mapping)
                self.look_soon(member)
            case Mapped(pid) if self._selection.may_matter(event):
                return self.consider(pid) is not None
            case Exited(pid, thread) if member and thread == pid:
                self._due_ns[member] = member.exit_due_ns = time.monotonic_ns() + _EXIT_NS
        return member is not None or event.pid in self._departed_ns

    def look_soon(self, member: Member) -> None:
        due_ns = time.monotonic_ns() + (_HELD_NS if member.held else _BATCH_NS)
        self._due_ns[member] = min(self._due_ns.get(member, due_ns), due_ns)

    def looked_at(self, member: Member) -> None:
        self._due_ns.pop(member, None)
        if member.exit_due_ns and member.exit_due_ns > time.monotonic_ns():
            self._due_ns[member] = member.exit_due_ns

    def due(self) -> list[Member]:
        now_ns = time.monotonic_ns()
        return [member for member, due_ns in self._due_ns.items() if due_ns <= now_ns]

    @property
    def next_due_ns(self) -> int | None:
        return min(self._due_ns.values(), default=None)

    def end_exited(self, descriptors: Iterable[int]) -> None:
        for member in filter(None, map(self._by_pidfd.get, descriptors)):
            if not member.target.alive():  # The number may have been given out again since it was readable.
                self.end(member)

    def end(self, member: Member) -> None:
        self._ready.unregister(member.target.pidfd)
        del self.members[member.pid], self._by_pidfd[member.target.pidfd]
        self._due_ns.pop(member, None)
        self._departed_ns[member.pid] = time.monotonic_ns()
        self._ended(member)

    def tidy(self) -> None:
        long_ago_ns = time.monotonic_ns() - _REMEMBER_NS
        self._departed_ns = {pid: when_ns for pid, when_ns in self._departed_ns.items() if when_ns > long_ago_ns}
        if self._selection.changes_unannounced:
            self.find()

    @property
    def idle(self) -> bool:
        return not (self.members or self._departed_ns or self._selection.changes_unannounced)
