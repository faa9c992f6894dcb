"""The running tracer: it follows the selected processes, keeps them probed, and yields profiles."""

import errno
import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.catalog.model import MARKER_READERS
from ebpf_trace.errors import TraceError
from ebpf_trace.kernel.compiler import compile_probes
from ebpf_trace.kernel.features import require_kernel, require_privileges
from ebpf_trace.kernel.links import out_of_descriptors, raise_descriptor_limit
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.kernel.records import C
from ebpf_trace.process.handle import Gone, Unreadable
from ebpf_trace.profile.model import Process, Profile
from ebpf_trace.targets.events import Events, Forked, Mapped, Overrun
from ebpf_trace.targets.selection import Selection
from ebpf_trace.text import printable
from ebpf_trace.tracing import notes, survey
from ebpf_trace.tracing.calls import CallSink
from ebpf_trace.tracing.engine import Engine
from ebpf_trace.tracing.files import Files
from ebpf_trace.tracing.member import Member
from ebpf_trace.tracing.roster import Roster
from ebpf_trace.tracing.settings import Settings

_TIDY_NS = 1_000_000_000
_BATCH_S = 0.25
_QUIET_S = 1.0
_TIMELINE_S = 0.05
_DOZE_S = 0.05
"""With no process to trace, the node exporter lets events gather: each program that starts would wake it ten times."""


class Tracer:
    """Any thread may use it once `start` has returned. `changed` is called when `live` or `finished` is set."""

    def __init__(
        self,
        settings: Settings,
        selection: Selection,
        sink: CallSink | None = None,
        changed: Callable[[], None] = lambda: None,
        files: Files | None = None,
    ) -> None:
        self._settings = settings
        self._selection = selection
        self._sink = sink
        self._changed = changed
        self.notes = notes.Notes()
        self.live = False
        """Whether any process has been probed."""
        self.finished = False
        """The last target has ended, or `failure` has happened."""
        self.failure: Exception | None = None
        self._run_id = os.urandom(8).hex()
        self._files = files or Files(settings.catalog)
        self._ready = select.epoll()
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._roster = Roster(selection, self._ready, self._dismiss)
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._busy = threading.Event()
        self._threads: list[threading.Thread] = []
        self._stopped: tuple[int, float] | None = None
        self._tidy_due_ns: int | None = None

    def start(self) -> None:
        """Returns once the processes that are selected now are probed."""
        require_privileges()
        require_kernel()
        raise_descriptor_limit()
        with _explained(), ThreadPoolExecutor(1) as compiler:
            # Few programs have markers, so only the node exporter, which must not stall later, compiles those now.
            readers = self._settings.readers.difference(() if self._selection.by_mappings else MARKER_READERS)
            code = compiler.submit(compile_probes, readers, timeline=self._sink is not None)
            self._events = Events()
            self._roster.find()
            for member in self._roster.members.values():
                with suppress(Gone):
                    survey.look(member, self._files, self.notes.add)
            is_selected = self._roster.members.__contains__
            maps = Maps(self._settings.limits, timeline=self._sink is not None)
            self._engine = Engine(
                self._settings, maps, code.result(), self._files, is_selected, self.notes.add, self._sink
            )
            try:
                # What is there before tracing begins is not late.
                self._follow_events()
                for member in list(self._roster.members.values()):
                    self._probe(member, late=False)
                self._arrange()
            except BaseException:
                self._engine.detach()
                raise
        self._start_time = time.time()
        for descriptor in (*self._events.filenos(), self._engine.maps.alerts.fd, self._bell):
            self._ready.register(descriptor, select.EPOLLIN)
        for name, work in (("tracer", self._follow), ("recorder", self._tend)):
            self._threads.append(threading.Thread(target=self._guarded, args=(work,), name=name, daemon=True))
            self._threads[-1].start()

    def stop(self) -> Profile:
        """Takes the probes off, and returns the last profile."""
        self._engine.recorder.note_callers()
        self._engine.maps.control.running = False
        self._stopped = time.monotonic_ns(), time.time()
        self._stopping.set()
        self._busy.set()
        os.eventfd_write(self._bell, 1)
        for thread in self._threads:
            thread.join()
        with self._lock, ThreadPoolExecutor(1) as closer:
            self._end_exited()
            self._events.close()
            closing = closer.submit(self._engine.detach)
            profile = self.snapshot()
            closing.result()
        return profile

    def snapshot(self) -> Profile:
        return with_findings(self.measured())

    def totals(self) -> Profile:
        """For metrics, at less cost: with no findings and, for a running process, no call sites, peers or sizes."""
        return self.measured(brief=True)

    def measured(self, brief: bool = False) -> Profile:
        """With no findings, for a caller that judges a part of it."""
        now_ns, end_time = self._stopped or (None, 0.0)
        end_time = end_time or time.time()
        processes = self._engine.recorder.processes(now_ns, brief)
        processes.sort(key=lambda each: (each.job or "", each.rank is None, each.rank or 0, each.pid or 0))
        jobs = {process.job for process in processes}
        sizes = {process.world_size for process in processes if process.world_size}
        lost = self._engine.maps.lost()
        asked = map(printable, self._files.coverage.notes())
        return Profile(
            run_id=self._run_id,
            host=os.uname().nodename,
            target=self._selection.description,
            start_time=self._start_time,
            end_time=end_time,
            job=jobs.pop() if len(jobs) == 1 else None,
            world_size=sizes.pop() if len(sizes) == 1 else None,
            max_overhead=self._settings.max_overhead,
            processes=tuple(processes),
            lost=lost,
            notes=(*self.notes, *asked, *notes.of_markers(processes), *notes.of_losses(lost, self._settings.limits)),
        )

    def forget(self, unwanted: Callable[[Process], bool]) -> None:
        """Drops processes that have ended from later profiles."""
        self._engine.recorder.forget(unwanted)

    def members(self) -> list[Member]:
        return list(self._roster.members.values())

    @property
    def has_rival(self) -> bool:
        return self._engine.outfitter.has_rival

    def hold(self, pid: int) -> None:
        """A started command's process is stopped after a fork or an exec. Probe it, and have it stop for dlopen."""
        with self._while_held():
            self._follow_events()
            self._end_exited()  # On a busy machine, holds can follow one another before our own thread gets a turn.
            member = self._roster.members.get(pid) or self._roster.adopt(pid)
            if member:
                self._probe(member, late=False)
                with suppress(ProcessLookupError):
                    self._engine.holds.begin(member)

    def loaded(self, pid: int, in_time: bool) -> None:
        """It is stopped after a change to its libraries."""
        with self._while_held():
            self._follow_events()
            self._engine.holds.answer(pid)
            if member := self._roster.members.get(pid):
                self._probe(member, late=not in_time)

    def signalled(self, pid: int) -> int:
        with self._lock:
            return self._engine.holds.signalled(pid)

    def release(self, pid: int) -> None:
        """It is followed from now on without being stopped."""
        with self._lock:
            if not self._stopped:
                self._engine.holds.release(pid)
            if member := self._roster.members.get(pid):
                member.held = False

    @contextmanager
    def _while_held(self) -> Iterator[None]:
        with self._lock:
            if self._stopped:
                raise TraceError("tracing has stopped")
            try:
                with _explained():
                    yield
                    self._arrange()
            except TraceError as error:
                self._finish(error)
                raise
            finally:
                os.eventfd_write(self._bell, 1)  # What is due may have changed.

    def _end_exited(self) -> None:
        self._roster.end_exited([descriptor for descriptor, _ in self._ready.poll(0)])

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            with _explained():
                work()
        except Exception as error:
            self._engine.maps.control.running = False
            self._finish(error)

    def _finish(self, failure: Exception | None = None) -> None:
        self.failure = self.failure or failure
        self.finished = True
        self._changed()

    def _tend(self) -> None:
        """Soon after a process has come or gone, now and then while any is traced, and otherwise never."""
        quiet_s, batch_s = (0, _TIMELINE_S) if self._sink else (_QUIET_S, _BATCH_S)
        while not self._stopping.is_set():
            news = self._busy.wait(quiet_s if self._engine.slots.owners else None)
            if (news or self._sink) and self._stopping.wait(batch_s):
                return
            self._busy.clear()
            self._engine.recorder.tend()

    def _follow(self) -> None:
        ready: list[int] = []
        while True:
            with self._lock:
                if self._stopping.is_set():
                    return
                due_ns = self._step(ready)
            timeout_s = None if due_ns is None else max(due_ns - time.monotonic_ns(), 0) / 1e9
            ready = [descriptor for descriptor, _ in self._ready.poll(timeout_s)]
            if ready and self._selection.by_mappings and not self._roster.members:
                self._stopping.wait(_DOZE_S)

    def _step(self, ready: list[int]) -> int | None:
        """Does all that is due, and returns when more will be."""
        engine, roster = self._engine, self._roster
        with suppress(BlockingIOError):
            os.eventfd_read(self._bell)
        # An alert can be about a process whose fork has not been read yet, and a fork about one that has exited.
        alerts = engine.maps.alerts.read()
        self._follow_events()
        roster.end_exited(ready)
        for alert in alerts:
            self._on_alert(alert.kind, alert.slot, alert.id)
        for member in roster.due():
            self._probe(member, late=not member.held or engine.holds.has_run_on(member.pid))
        if self._tidy_due_ns is None or time.monotonic_ns() >= self._tidy_due_ns:
            roster.tidy()
            engine.probing.tidy()
            idle = not self._files.expire() and roster.idle and engine.probing.idle
            self._tidy_due_ns = None if idle else time.monotonic_ns() + _TIDY_NS
        self._arrange()
        if engine.governor:
            engine.governor.sample(len(engine.slots.owners))
        selection = self._selection
        began = roster.had_members or not selection.changes_unannounced
        if selection.ends_with_last_target and began and not roster.members and not self.finished:
            roster.find()
            if not roster.members:
                self._finish()
        times_ns = (roster.next_due_ns, self._tidy_due_ns, engine.governor.due_ns if engine.governor else None)
        return min((time_ns for time_ns in times_ns if time_ns is not None), default=None)

    def _follow_events(self) -> None:
        probing = self._engine.probing
        for event in self._roster.follow(self._events.read()):
            match event:
                case Mapped(pid=pid, mapping=mapping):
                    probing.mapped_by_other(pid, mapping.file.kin)
                case Forked(pid, parent):
                    probing.forked_other(pid, parent)
                case Overrun():
                    probing.forget_bystanders()

    def _on_alert(self, kind: int, slot: int, subject: int) -> None:
        engine, members = self._engine, self._roster.members
        if kind == C.ALERT_BUDGET and engine.governor:
            engine.governor.over_budget(subject)
        elif kind == C.ALERT_BYSTANDER and subject not in members and not self._roster.consider(subject):
            engine.probing.trapped_other(subject, site=slot)
        elif kind == C.ALERT_PARALLEL:
            member = engine.slots.owners.get(engine.maps.processes[slot].serial)
            if member and member.ended_ns is None:
                engine.outfitter.add_body(member, subject)

    def _probe(self, member: Member, late: bool) -> None:
        self._roster.looked_at(member)
        try:
            survey.look(member, self._files, self.notes.add)
            self._engine.outfitter.equip(member, late)
        except Gone:
            pass
        except Unreadable as error:
            self.notes.add(f"{error.cause} It cannot be traced.")

    def _arrange(self) -> None:
        self._engine.probing.arrange(self._roster.members.__contains__)
        if self._engine.outfitter.go_live():
            self.live = True
            self._busy.set()
            self._changed()

    def _dismiss(self, member: Member) -> None:
        if not member.execed:
            self._engine.holds.forget(member.pid)
        self._engine.outfitter.dismiss(member)
        self._busy.set()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise out_of_descriptors(0) from error
        raise TraceError(f"the kernel refused a request: {error.strerror}", "Run `ebpf-trace doctor`.") from error
