"""Which processes are selected, kept up to date by the kernel's events, and when each is next inspected."""

import os
import select
import time
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ebpf_trace.errors import TraceError
from ebpf_trace.linux import procfs
from ebpf_trace.process.handle import Gone, ProcessHandle
from ebpf_trace.targets.events import Event, Execed, Exited, Forked, Mapped, Overrun
from ebpf_trace.targets.selection import Selection
from ebpf_trace.tracing.follow.inspection import Inspection, Inspector, library_kb
from ebpf_trace.tracing.follow.selected_process import EXIT_NS, SelectedProcess
from ebpf_trace.tracing.mailbox import Mailbox
from ebpf_trace.tracing.workers import Workers

_BATCH_NS = 5_000_000
"""A program maps its libraries in a rush, and most forks are followed by an exec."""
_HELD_NS = 150_000_000
"""A held process is inspected when it stops. This delay is for one that does not stop."""
_PATIENCE_NS = 250_000_000
"""A process whose inspection takes longer than this is a bystander meanwhile, since no budget covers it yet."""
_BYSTANDER_WAIT_S = 0.15
_REMEMBER_NS = 2_000_000_000
_UNMAP_CHECKS_PER_TIDY = 4
_NO_USER = -1
_MOST_EVENTS_KEPT = 256


@dataclass(eq=False, slots=True)
class _Candidate:
    """A process that a worker is judging by the files that it maps."""

    since_ns: int
    events: deque[Event] = field(default_factory=lambda: deque(maxlen=_MOST_EVENTS_KEPT))
    """If it is not selected after all, these are a bystander's."""
    changed: bool = False


class News(NamedTuple):
    """What has happened since the control thread last asked."""

    ended: list[SelectedProcess]
    inspected: list[SelectedProcess]
    failed: list[tuple[int, SelectedProcess | None, Exception]]
    """With the PID."""
    others: list[Event]
    """The events of processes that are not selected."""


class SelectedProcesses:
    """Only the control thread uses it. The workers' results come back through the mailbox."""

    def __init__(self, selection: Selection, inspector: Inspector, mailbox: Mailbox) -> None:
        self.selection = selection
        self.inspector = inspector
        self.mailbox = mailbox
        self.ready = select.epoll()
        """Each selected process's pidfd is registered here."""
        self._workers = Workers()
        self.by_pid: dict[int, SelectedProcess] = {}
        self._ever_had_any = False
        self._by_pidfd: dict[int, SelectedProcess] = {}
        self._candidates: dict[int, _Candidate] = {}
        self._due_ns: dict[SelectedProcess, int] = {}
        self._departed_ns: dict[int, int] = {}
        """Selected processes that have just ended. Their children's events may be yet to come."""
        self._unchecked: list[int] = []
        self._news = News([], [], [], [])

    def take_news(self) -> News:
        news, self._news = self._news, News([], [], [], [])
        return news

    def is_selected(self, pid: int) -> bool:
        """Whether a process is selected, or may be about to be."""
        return pid in self.by_pid or pid in self._candidates

    def under_way(self) -> set[object]:
        """A token for each piece of work that the workers have not finished."""
        inspections = ((each, each.inspecting_since_ns) for each in self.by_pid.values() if each.inspecting_since_ns)
        return {*inspections, *self._candidates.values()}

    def unread(self) -> frozenset[int]:
        """The processes that are still being judged, or whose first inspection has not finished."""
        new = (pid for pid, each in self.by_pid.items() if not each.inspections_finished)
        return frozenset((*self._candidates, *new))

    def find(self) -> None:
        if self.selection.by_mappings:
            for pid in procfs.pids():
                if pid not in self.by_pid:
                    self.consider(pid)
            return
        for pid in self.selection.find():
            if pid not in self.by_pid:
                self.adopt(pid)

    def adopt(self, pid: int, held: bool = False) -> SelectedProcess | None:
        try:
            handle = ProcessHandle(pid)
        except Gone:
            self._departed_ns[pid] = time.monotonic_ns()
            return None
        except TraceError as error:
            self._news.failed.append((pid, None, error))
            return None
        process = SelectedProcess(handle, held)
        if os.getpid() in (pid, handle.ppid):
            return None
        self.by_pid[pid] = self._by_pidfd[handle.pidfd] = process
        self._ever_had_any = True
        self.ready.register(handle.pidfd, select.EPOLLIN)
        self._inspect_soon(process)
        return process

    def consider(self, pid: int, event: Event | None = None) -> bool:
        """For a process that is not selected. Returns whether it now is, or may be once its files have been read."""
        if not self.selection.by_mappings:
            return self.selection.admits(pid) and self.adopt(pid) is not None
        candidate = self._candidates.get(pid)
        if candidate:
            candidate.changed = True
        else:
            candidate = self._candidates[pid] = _Candidate(time.monotonic_ns())
            self._judge(pid, candidate)
        if event:
            candidate.events.append(event)
        return True

    def _judge(self, pid: int, candidate: _Candidate) -> None:
        def judge() -> None:
            try:
                verdict: bool | Exception = self.selection.admits(pid)
            except Exception as error:
                verdict = error.with_traceback(None)
            self.mailbox.post(partial(judged, verdict))

        def judged(verdict: bool | Exception) -> None:
            del self._candidates[pid]
            if isinstance(verdict, Exception):
                self._news.failed.append((pid, None, verdict))
            if verdict is False and candidate.changed:
                self._candidates[pid] = again = _Candidate(candidate.since_ns, candidate.events)
                self._judge(pid, again)
            elif not (verdict is True and (pid in self.by_pid or self.adopt(pid))):
                self._news.others.extend(candidate.events)

        self._workers.submit(int(procfs.status(pid).get(b"Uid", [b"0"])[0]), judge)

    def is_bystander(self, pid: int) -> bool:
        """For a process that has run into a probe and is not traced."""
        if process := self.by_pid.get(pid):
            since_ns = process.inspecting_since_ns
        elif candidate := self._candidates.get(pid):
            since_ns = candidate.since_ns
        else:
            return not self.consider(pid) or pid in self._candidates
        return since_ns is not None and time.monotonic_ns() - since_ns > _PATIENCE_NS

    def survive_return_probes(self, pids: Collection[int]) -> bool:
        """Whether these bystanders would survive having their return addresses replaced. No answer in time is a no."""
        answer: Future[bool] = Future()

        def judge(pids: tuple[int, ...] = tuple(pids)) -> None:
            try:
                answer.set_result(all(map(self.inspector.survives_return_probes, pids)))
            except Exception:
                answer.set_result(False)

        self._workers.submit(_NO_USER, judge)
        return not wait([answer], _BYSTANDER_WAIT_S).not_done and answer.result()

    def follow(self, events: Sequence[Event]) -> bool:
        """Returns whether all were of other processes."""
        others = [event for event in events if not self._follow(event)]
        self._news.others.extend(others)
        return len(others) == len(events) and not any(isinstance(event, Overrun) for event in others)

    def _follow(self, event: Event) -> bool:
        """Returns whether the event is a selected process's."""
        if isinstance(event, Overrun):
            self.find()
            for each in self.by_pid.values():
                each.doubt_mappings()
                each.main_thread_ended_ns = each.main_thread_ended_ns or 0  # Its event may be among the lost.
                self._inspect_soon(each)
            return False
        process = self.by_pid.get(event.pid)
        match event:
            case Forked(pid, parent):
                if process and process.handle.alive():
                    return True
                if process:
                    self._end(process)
                self._departed_ns.pop(pid, None)
                if self.selection.follows_children and (parent in self.by_pid or parent in self._departed_ns):
                    self.adopt(pid, held=parent in self.by_pid and self.by_pid[parent].held)
                    return True
                # Other selections go by what a process is, and a child starts as a copy of its parent.
                return self.is_selected(parent) and self.consider(pid, event)
            case Execed(pid) if process:
                process.execed = True
                self._end(process)
                if not self.selection.by_mappings:
                    self.adopt(pid, process.held)
            case Execed(pid) if not self.selection.by_mappings:
                return pid in self._departed_ns or self.consider(pid)
            case Mapped(mapping=mapping) if process:
                process.announce(mapping)
                self._inspect_soon(process)
            case Mapped(pid) if self.selection.may_matter(event):
                return self.consider(pid, event)
            case Mapped(pid) if pid in self._candidates:
                self._candidates[pid].events.append(event)
                return True
            case Exited(pid, thread) if process and thread == pid:
                self.await_exit(process)
        return process is not None or event.pid in self._departed_ns

    def await_exit(self, process: SelectedProcess) -> None:
        """Its main thread has ended. If the process is still there in a moment, it was not merely exiting."""
        process.main_thread_ended_ns = time.monotonic_ns()
        self._due_ns[process] = process.main_thread_ended_ns + EXIT_NS

    def _inspect_soon(self, process: SelectedProcess) -> None:
        due_ns = time.monotonic_ns() + (_HELD_NS if process.held else _BATCH_NS)
        self._due_ns[process] = min(self._due_ns.get(process, due_ns), due_ns)

    def inspect_now(self, process: SelectedProcess) -> None:
        """If anything has changed. An inspection that is under way finishes first."""
        if process.has_changed:
            self._due_ns[process] = 0

    def start_inspections(self, everything: bool = False) -> int | None:
        """Starts those that are due, and returns when more will be. With `everything`, none waits for its turn."""
        now_ns = time.monotonic_ns()
        later = []
        for process, due_ns in list(self._due_ns.items()):
            if process.inspecting_since_ns:
                continue
            if due_ns <= now_ns or (everything and process.has_changed):
                self._start_inspection(process)
            else:
                later.append(due_ns)
        return min(filter(None, [*later, self._workers.unblock()]), default=None)

    def _start_inspection(self, process: SelectedProcess) -> None:
        del self._due_ns[process]
        ended_ns = process.main_thread_ended_ns
        if ended_ns and ended_ns + EXIT_NS > time.monotonic_ns():
            self._due_ns[process] = ended_ns + EXIT_NS
        handle, last, changes = process.handle, process.inspection, process.begin_inspection()

        def inspect() -> None:
            try:
                result: Inspection | Exception = self.inspector.inspect(handle, last, changes)
            except Exception as error:
                result = error.with_traceback(None)
            self.mailbox.post(partial(self._inspected, process, result))

        self._workers.submit(last.user.uid if last.user else handle.uid, inspect)

    def _inspected(self, process: SelectedProcess, result: Inspection | Exception) -> None:
        process.inspecting_since_ns = None
        if self.by_pid.get(process.pid) is not process or isinstance(result, Gone):
            return
        if isinstance(result, Exception):
            process.doubt_mappings()
            self._news.failed.append((process.pid, process, result))
        else:
            process.inspection = result
            self._news.inspected.append(process)

    def end_exited(self, descriptors: Iterable[int]) -> None:
        for process in filter(None, map(self._by_pidfd.get, descriptors)):
            if not process.handle.alive():  # The number may have been given out again since it was readable.
                self._end(process)

    def _end(self, process: SelectedProcess) -> None:
        self.ready.unregister(process.handle.pidfd)
        del self.by_pid[process.pid], self._by_pidfd[process.handle.pidfd]
        self._due_ns.pop(process, None)
        self._departed_ns[process.pid] = time.monotonic_ns()
        self._news.ended.append(process)

    def tidy(self) -> None:
        """Call it about once a second."""
        long_ago_ns = time.monotonic_ns() - _REMEMBER_NS
        self._departed_ns = {pid: when_ns for pid, when_ns in self._departed_ns.items() if when_ns > long_ago_ns}
        if self.selection.changes_unannounced:
            self.find()
        # The processes take turns, so that a full node costs no more than a small job.
        self._unchecked = self._unchecked or list(self.by_pid)
        turn, self._unchecked = self._unchecked[:_UNMAP_CHECKS_PER_TIDY], self._unchecked[_UNMAP_CHECKS_PER_TIDY:]
        for process in filter(None, map(self.by_pid.get, turn)):
            is_settled = process.inspection.user and process not in self._due_ns
            if is_settled and process.may_have_unmapped(library_kb(process.pid)):
                process.doubt_mappings()
                self._inspect_soon(process)

    def is_over(self) -> bool:
        """Whether the selection's last target has ended. A cgroup may be empty at first."""
        began = self._ever_had_any or not self.selection.changes_unannounced
        if self.by_pid or not (self.selection.ends_with_last_target and began):
            return False
        self.find()
        return not self.by_pid

    @property
    def idle(self) -> bool:
        return not (self.by_pid or self._departed_ns or self.selection.changes_unannounced)
