"""The control thread: it follows the selected processes, keeps them probed, and keeps the budget.

It owns all of that state. It never reads a user's file or memory, so no job can hold up another's budget.
"""

import errno
import os
import select
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

from ebpf_trace.errors import TraceError
from ebpf_trace.kernel.constants import AlertKind
from ebpf_trace.kernel.links import Linker
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.kernel.records import Alert
from ebpf_trace.linux import procfs
from ebpf_trace.process.files import MappedFile
from ebpf_trace.process.handle import Unreadable
from ebpf_trace.targets.events import Events
from ebpf_trace.tracing import notes
from ebpf_trace.tracing.attach.attacher import Attacher
from ebpf_trace.tracing.attach.holds import Holds
from ebpf_trace.tracing.attach.point_table import PointTable
from ebpf_trace.tracing.budget.governor import Governor
from ebpf_trace.tracing.budget.job_budget import JobBudget
from ebpf_trace.tracing.budget.policy import Budget
from ebpf_trace.tracing.follow.selected_process import SelectedProcess
from ebpf_trace.tracing.follow.selected_processes import SelectedProcesses
from ebpf_trace.tracing.read.collector import Collector
from ebpf_trace.tracing.settings import Settings

_TIDY_NS = 1_000_000_000
_DOZE_NS, _IDLE_DOZE_NS = 25_000_000, 50_000_000
"""Events gather for this long, as each program that starts on the node would wake the tracer ten times or more."""
_HELD_DOZE_NS = 3_000_000
"""A held process tells of its next stop by mail, and its events until then can wait for that."""
_START_NS = 5_000_000_000
"""On a shared node, one slow file keeps the other jobs waiting at the start for no longer than this."""
_HOT_MARKERS = (
    "Region markers came too often for the budget, so regions and pauses were not read for part of the run. "
    "Raise --max-overhead, or give --exact."
)

_NO_MAIN_THREAD = "The main thread of {} has exited. The kernel may not trace its other threads."


class _Stop(NamedTuple):
    """A started command's process is stopped until this is answered."""

    answer: "Future[None]"
    inspection: int
    """The number of the inspection that will have seen all that it has mapped."""
    first: bool
    """It is the stop after a fork or an exec."""
    late: bool


class Control:
    def __init__(
        self,
        settings: Settings,
        selected: SelectedProcesses,
        events: Events,
        maps: Maps,
        table: PointTable,
        linker: Linker,
        collector: Collector,
        run_notes: notes.Notes,
        gained_library: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._selected = selected
        self._events = events
        self._maps = maps
        self._collector = collector
        self._notes = run_notes
        self._gained_library = gained_library
        self.attacher = Attacher(settings, maps, table, linker, selected, run_notes, collector.update)
        self.holds = Holds(maps, linker, selected.inspector.parsers.scope)
        self._governor: Governor | None = None
        if settings.max_overhead is not None:
            jobs, links = self.attacher.jobs, self.attacher.links
            self._governor = Governor(Budget(settings.max_overhead), maps, table, jobs, links, self._markers_stopped)
        self._stops: dict[SelectedProcess, list[_Stop]] = {}
        self._awaiting_slot: dict[SelectedProcess, bool] = {}
        """With whether each is late."""
        self._tidy_due_ns: int | None = None
        self._own_mounts = set(map(_mount_of, ("/", "/proc/self/cwd")))
        """These are busy with or without us."""
        self._mounts_seen: set[int] = set()
        self.uses_other_mounts = False
        self.mounts_to_free = 0
        """How often a mount's last process has ended. Any thread may read these two."""
        self._starting = True
        self.unread: frozenset[int] = frozenset()
        """The processes that were there at the start, and that `start` did not wait for. Any thread may read it."""
        self._stopping = self._only_others = False
        self._released_ns = 0
        for descriptor in (*events.filenos(), maps.alerts.fd, selected.mailbox.fd):
            selected.ready.register(descriptor, select.EPOLLIN)

    def start(self) -> None:
        """Probes the processes that are there now. What is there before tracing begins is not late."""
        deadline_ns = time.monotonic_ns() + _START_NS if self._settings.shared_node else None
        # One round judges who is selected, one inspects those, and one sees what they have loaded meanwhile.
        for _ in range(3):
            due_ns = self._step([])
            work = self._selected.under_way()
            while work & self._selected.under_way() and (not deadline_ns or time.monotonic_ns() < deadline_ns):
                due_ns = self._step(self._wait(min(filter(None, (due_ns, deadline_ns)), default=None)))
        self._starting = False
        if deadline_ns and time.monotonic_ns() >= deadline_ns:
            self.unread = self._selected.unread()
        self._go_live()

    def run(self) -> None:
        """Until `stop` is posted, or the last target has ended."""
        ready: list[int] = []
        while True:
            due_ns = self._step(ready)
            if self._stopping or self._selected.is_over():
                return
            ready = self._doze(due_ns) or self._wait(due_ns)

    def _doze(self, due_ns: int | None) -> list[int]:
        """Waits a moment for anything but more events, after other processes' or after letting a held one go on."""
        if self._only_others and not self.attacher.links.any_shared:
            until_ns = time.monotonic_ns() + (_DOZE_NS if self._selected.by_pid else _IDLE_DOZE_NS)
        elif (until_ns := self._released_ns + _HELD_DOZE_NS) < time.monotonic_ns():
            return []
        for descriptor in self._events.filenos():
            self._selected.ready.modify(descriptor, 0)
        try:
            return self._wait(min(until_ns, due_ns or until_ns))
        finally:
            for descriptor in self._events.filenos():
                self._selected.ready.modify(descriptor, select.EPOLLIN)

    def stop(self) -> None:
        self._stopping = True

    def note_exits(self) -> None:
        """For the last profile, once `run` has returned."""
        self._selected.end_exited(self._wait(0))
        for process in self._selected.take_news().ended:
            self.attacher.detach(process)

    def is_in_the_way(self) -> bool:
        """Whether anyone could notice our links and open files now. Call it after `note_exits`.

        The link of a process that has ended traps nobody. But it keeps its mount busy, as our own code does.
        """
        mounts = {*self._mounts_seen, *map(_mount_of, ("/", sys.executable, sys.prefix, __file__))}
        return bool(self._selected.by_pid or self.attacher.links.any_shared or mounts - _first_root())

    def _wait(self, until_ns: int | None) -> list[int]:
        timeout_s = None if until_ns is None else max(until_ns - time.monotonic_ns(), 0) / 1e9
        return [descriptor for descriptor, _ in self._selected.ready.poll(timeout_s)]

    def _step(self, ready: list[int]) -> int | None:
        """Does all that is due, and returns when more will be."""
        selected = self._selected
        # Mail and alerts can be about a process whose fork or exec has not been read yet, so they are taken first.
        mail, alerts = selected.mailbox.take(), self._maps.alerts.read()
        self._only_others = selected.follow(self._events.read()) and not {*ready}.isdisjoint(self._events.filenos())
        selected.end_exited(ready)
        self._handle_news()
        for work in mail:
            work()
        for alert in alerts:
            self._on_alert(alert)
        self._handle_news()
        for process, late in list(self._awaiting_slot.items()):
            self._attach(process, late)
        if self._tidy_due_ns is None or time.monotonic_ns() >= self._tidy_due_ns:
            selected.tidy()
            self.attacher.tidy()
            if self._governor:
                self._governor.leave_room(self._collector.meter.crowding)
            idle = selected.idle and self.attacher.links.idle
            self._tidy_due_ns = None if idle else time.monotonic_ns() + _TIDY_NS
        inspection_due_ns = selected.start_inspections(everything=self._starting)
        if self._starting:
            return inspection_due_ns
        self._go_live()
        if self.unread:
            self.unread &= selected.unread()
        self._answer_stops()
        if self._governor:
            self._governor.sample()
        times_ns = (inspection_due_ns, self._tidy_due_ns, self._governor.due_ns if self._governor else None)
        return min((time_ns for time_ns in times_ns if time_ns is not None), default=None)

    def _handle_news(self) -> None:
        news = self._selected.take_news()
        for process in news.ended:
            self._awaiting_slot.pop(process, None)
            self.unread -= {process.pid}
            if process.outlived_main_thread and not process.inspection.identity:
                self._notes.add(_NO_MAIN_THREAD.format(f"PID {process.pid}"), None)
            if not process.execed:
                self.holds.forget(process.pid)
            if (ended_job := self.attacher.detach(process)) and self._governor:
                self._governor.forget(ended_job)
            self._let_go_of_mounts(process)
        for event in news.others:
            self.attacher.links.follow_other(event)
        for pid, failed, error in news.failed:
            self._fail(pid, failed, error)
        for process in news.inspected:
            if self._selected.by_pid.get(process.pid) is process:
                self._on_inspection(process)

    def _let_go_of_mounts(self, ended: SelectedProcess) -> None:
        """If no selected process uses a mount any more, our links and open files must not keep it from `umount`."""
        unused = ended.inspection.mounts - self._own_mounts
        for process in self._selected.by_pid.values():
            if not unused:
                return
            unused -= process.inspection.mounts
        if unused:
            self.attacher.links.close_where(lambda group: group.file.mount in unused and not group.processes)
            self._collector.hurry()
            self.mounts_to_free += 1

    def before_write(self, file: MappedFile) -> None:
        for process in self.attacher.unprobe(file):
            process.doubt_mappings()
            self._selected.inspect_now(process)

    def on_exit(self, pid: int) -> None:
        """A started command's process has exited, and its parent has not been told yet."""
        if process := self._selected.by_pid.get(pid):
            self._selected.end_exited([process.handle.pidfd])
            self._handle_news()

    def _on_inspection(self, process: SelectedProcess) -> None:
        inspection = process.inspection
        self._mounts_seen |= inspection.mounts
        self.uses_other_mounts = not self._mounts_seen <= self._own_mounts
        for note in inspection.notes:
            self._notes.add(note, inspection.identity)
        if stops := self._stops.get(process):
            late = any(stop.late for stop in stops)
        else:
            from_start = self._starting or process.pid in self.unread
            late = not from_start and (not process.held or self.holds.has_run_on(process.pid))
        late |= self.holds.follow(process, is_stopped=bool(stops) and not late)
        self._attach(process, late or self._awaiting_slot.get(process, False))
        if inspection.main_thread_gone and inspection.identity:
            if self._starting or process.outlived_main_thread:
                self.attacher.mark_inexact(process)
                self._notes.add(_NO_MAIN_THREAD.format(inspection.identity.comm), inspection.identity)
            elif not process.main_thread_ended_ns:
                self._selected.await_exit(process)

    def _attach(self, process: SelectedProcess, late: bool) -> None:
        self._awaiting_slot.pop(process, None)
        try:
            if not self.attacher.attach(process, late):
                self._awaiting_slot[process] = late
                self._collector.hurry()
        except Exception as error:
            self._fail(process.pid, process, error)

    def _fail(self, pid: int, process: SelectedProcess | None, error: Exception) -> None:
        """A process is the unit of failure. Only a run with one target ends, and only for a cause that has a cure."""
        identity = process.inspection.identity if process else None
        if isinstance(error, Unreadable):
            self._notes.add(f"{error.cause} It cannot be traced.", identity)
        elif not self._settings.shared_node and (
            isinstance(error, TraceError) or (isinstance(error, OSError) and error.errno == errno.EMFILE)
        ):
            raise error
        else:
            self._notes.add(notes.of_failure(pid, "probed", error), identity)
        if process:
            self.attacher.mark_inexact(process)

    def _on_alert(self, alert: Alert) -> None:
        if alert.kind == AlertKind.BUDGET and self._governor:
            self._governor.over_budget(alert.id)
        elif alert.kind == AlertKind.BYSTANDER and self._selected.is_bystander(alert.id):
            self.attacher.links.trapped_other(alert.id, point=alert.slot)
        elif alert.kind == AlertKind.PARALLEL and (process := self.attacher.in_slot(alert.slot)):
            process.add_body(alert.id)
            self._selected.inspect_now(process)

    def _go_live(self) -> None:
        if self.attacher.go_live():
            self._gained_library()

    def _markers_stopped(self, job: JobBudget) -> None:
        for identity in self.attacher.identities_in(job)[:1]:
            self._notes.add(_HOT_MARKERS, identity)

    def on_stop(self, pid: int, answer: "Future[None]", first: bool, late: bool = False) -> None:
        """A started command's process has stopped, after a fork or an exec if `first`, or else in its loader."""
        process = self._selected.by_pid.get(pid) or (self._selected.adopt(pid) if first else None)
        if process is None:
            answer.set_result(None)
            return
        if first:
            self.attacher.never_ran(process)
            if process in self._awaiting_slot:
                self._awaiting_slot[process] = False
        elif self.holds.has_unloaded(pid) or self.attacher.may_have_unloaded(process):
            process.doubt_mappings()
        stop = _Stop(answer, process.inspections_begun + process.has_changed, first, late)
        self._stops.setdefault(process, []).append(stop)
        self._selected.inspect_now(process)

    def _answer_stops(self) -> None:
        stops, self._stops = self._stops, {}
        for process, waiting in stops.items():
            ended = self._selected.by_pid.get(process.pid) is not process
            finished = process.inspections_finished
            for stop in waiting:
                if not ended and (finished < stop.inspection or process in self._awaiting_slot):
                    self._stops.setdefault(process, []).append(stop)
                    continue
                if stop.first and not ended:
                    with suppress(ProcessLookupError):
                        self.holds.begin(process)
                stop.answer.set_result(None)
                self._released_ns = time.monotonic_ns()

    def release(self, pid: int) -> None:
        """A started command's process is followed from now on without being stopped."""
        self.holds.release(pid)
        if process := self._selected.by_pid.get(pid):
            process.held = False


def _first_root() -> set[int]:
    """The mount that PID 1 has as its root, which nobody unmounts. A chroot or a mount namespace has another."""
    try:
        mounts = map(bytes.split, procfs.read("/proc/1/mountinfo").splitlines())
    except OSError:
        return set()
    return {int(fields[0]) for fields in mounts if fields[4] == b"/"}


def _mount_of(path: str) -> int:
    fd = os.open(path, os.O_PATH)
    try:
        return procfs.mount_of(fd)
    finally:
        os.close(fd)
