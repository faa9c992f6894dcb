"""The running tracer, as the commands use it: it is started, asked for profiles, and stopped."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

from ebpf_trace.analysis.ranks import notes_on_ranks
from ebpf_trace.errors import TraceError
from ebpf_trace.kernel.calibration import recent_costs
from ebpf_trace.kernel.features import LinkKind
from ebpf_trace.kernel.links import Linker
from ebpf_trace.process.files import MappedFile
from ebpf_trace.profile.groups import with_members
from ebpf_trace.profile.model import Process, Profile
from ebpf_trace.targets.events import Events
from ebpf_trace.targets.selection import Selection
from ebpf_trace.text import printable
from ebpf_trace.tracing import notes
from ebpf_trace.tracing.attach.point_table import PointTable
from ebpf_trace.tracing.control import Control
from ebpf_trace.tracing.follow.inspection import Inspector
from ebpf_trace.tracing.follow.selected_processes import SelectedProcesses
from ebpf_trace.tracing.follow.writers import Writers
from ebpf_trace.tracing.jobs import JobLabels
from ebpf_trace.tracing.kernel_side import KernelSide, explained
from ebpf_trace.tracing.mailbox import Mailbox
from ebpf_trace.tracing.read.collector import Collector
from ebpf_trace.tracing.read.timeline import CallSink
from ebpf_trace.tracing.sample.sampler import Sampler
from ebpf_trace.tracing.settings import Settings

T = TypeVar("T")

_CLOSE_S = 1
_SLOW_CLOSE_S = 40
"""Perf links take 0.1 s each, and the kernel lets a writer go on after 45 s."""
_SLOW_LINKS = (
    "This kernel's links are slow to close, so only the essential functions are traced. "
    "`ebpf-trace list --links perf` shows them, and --func adds more."
)


class Tracer:
    """Any thread may use it once `start` has returned.

    `changed` is called when a process has gained a library, and when `finished` is set.
    """

    def __init__(
        self,
        settings: Settings,
        selection: Selection,
        sink: CallSink | None = None,
        changed: Callable[[], None] = lambda: None,
        inspector: Inspector | None = None,
    ) -> None:
        self._settings = settings
        self._selection = selection
        self._sink = sink
        self._changed = changed
        self._inspector = inspector or Inspector(settings)
        self.notes = notes.Notes()
        self.live = False
        """Whether any process has been probed."""
        self.finished = False
        """The last target has ended, or `failure` has happened."""
        self.failure: Exception | None = None
        self._run_id = os.urandom(8).hex()
        self._mailbox = Mailbox()
        self._mounts_freed = 0
        self._threads: list[threading.Thread] = []
        self._stopped: tuple[int, float] | None = None

    def start(self, kernel: KernelSide | None = None) -> None:
        """Returns once the processes that are selected now are probed. On a shared node, see `unread`."""
        settings = self._settings
        kernel = kernel or KernelSide(settings, self._sink is not None)
        with explained():
            kind = kernel.link_kind
            self._inspector.slow_links = kind is LinkKind.PERF
            if kind is LinkKind.PERF:
                self.notes.add(_SLOW_LINKS)
            self._inspector.writers = self._writers = Writers(self._before_write)
            self._events = Events()
            # The processes' files are parsed while the programs are compiled and loaded.
            self._selected = selected = SelectedProcesses(self._selection, self._inspector, self._mailbox)
            selected.find()
            selected.start_inspections(everything=True)

            self._maps, self._programs = maps, programs = kernel.load(self._selection.description, len(selected.by_pid))
            self._linker = linker = Linker(programs, kind)
            maps.control.slower_than_ns = settings.slower_than_ns
            maps.control.running = True
            table = PointTable(settings, maps, programs, recent_costs(maps, linker))
            self._sampler = sampler = Sampler(settings, maps, table.functions, table.wait_libs, self.notes)
            parsers = self._inspector.parsers
            self._collector = collector = Collector(
                settings, maps, table.functions, programs, parsers, sampler, self.notes, self._freed, self._sink
            )
            self._control = Control(
                settings, selected, self._events, maps, table, linker, collector, self.notes, self._gained_library
            )
            try:
                self._control.start()
            except BaseException:
                self._detach()
                raise
        self._start_time = time.time()
        for name, work in (("control", self._run_control), ("collector", collector.run), ("sampler", sampler.run)):
            self._threads.append(threading.Thread(target=self._guarded, args=(work,), name=name, daemon=True))
            self._threads[-1].start()

    def stop(self) -> Profile:
        """Begins to take the probes off, and returns the last profile, without findings. Call `await_gone` later."""
        self._collector.note_callers()
        self._maps.control.running = False
        self._stopped = time.monotonic_ns(), time.time()
        self._mailbox.post(self._control.stop)
        self._collector.stop()
        self._sampler.stop()
        for thread in self._threads:
            thread.join()
        # The control thread has ended, so its state is ours now.
        self._control.note_exits()
        self._control.holds.save()
        self._programs.save_needs()
        self._events.close()
        self._is_in_the_way = self._control.is_in_the_way()
        self._gone = ThreadPoolExecutor(1).submit(self._detach)
        with ThreadPoolExecutor(1) as namer:  # Samples and call sites are each looked up by children of their own.
            naming = namer.submit(self._sampler.name_all)
            profile = self.measured()
        naming.result()
        self._sampler.close()
        return profile

    def await_gone(self, out_of_the_way: Callable[[], None] = lambda: None) -> None:
        """Waits the 0.1 s that the kernel takes to close the links. If that delays nobody, it first says so."""
        if not self._is_in_the_way:
            self._writers.let_go_of_all()
            out_of_the_way()
        self._gone.result()

    def snapshot(self) -> Profile:
        """The profile for the live view, whose findings are about now."""
        from ebpf_trace.analysis.findings import with_findings  # Probes are placed without waiting for this import.

        return with_findings(self.measured(), recent=True)

    def totals(self) -> Profile:
        """A cheaper profile for metrics: it has no findings, and a running process no call sites, peers or sizes."""
        return self.measured(brief=True)

    def measured(self, brief: bool = False) -> Profile:
        """The profile without findings, for a caller that judges only a part of it."""
        now_ns, end_time = self._stopped or (None, time.time())
        processes = self._collector.processes(now_ns, brief)
        processes.sort(key=lambda each: (each.job or "", each.rank is None, each.rank or 0, each.pid or 0))
        jobs = {process.job for process in processes}
        sizes = {process.world_size for process in processes if process.world_size}
        lost = self._maps.lost()
        return Profile(
            run_id=self._run_id,
            host=os.uname().nodename,
            target=self._selection.description,
            start_time=self._start_time,
            end_time=end_time,
            job=jobs.pop() if len(jobs) == 1 else None,
            world_size=sizes.pop() if len(sizes) == 1 else None,
            max_overhead=self._settings.max_overhead,
            processes=tuple(with_members(processes)),
            lost=lost,
            notes=(
                *self.notes,
                *map(printable, self._inspector.parsers.coverage_notes()),
                *notes_on_ranks(processes),
                *notes.of_markers(processes),
                *notes.of_steps(processes),
                *notes.of_losses(lost, self._settings.limits, self._settings.shared_node),
            ),
        )

    def lost_by(self, job: JobLabels) -> dict[str, int]:
        return self._control.attacher.slots.accounts.lost_by(job)

    def forget(self, jobs: set[JobLabels]) -> None:
        """Drops these jobs' ended processes, notes and losses from later profiles."""
        self._collector.forget(lambda process: JobLabels.of(process) in jobs)
        for job in jobs:
            self.notes.forget(job)
            self._control.attacher.slots.accounts.forget(job)

    def running(self) -> list[Process]:
        """Who is traced now, without their numbers."""
        return list(self._control.attacher.identities.copy().values())

    def mapped_names(self) -> list[str]:
        """The names of the files that the selected processes map."""
        inspections = [process.inspection for process in self._selected.by_pid.copy().values()]
        return list(dict.fromkeys(file.name for inspection in inspections for file in inspection.facts))

    @property
    def unread(self) -> bool:
        """Whether a process that was there at the start is not probed yet, because its files are still being read."""
        return bool(self._control.unread)

    @property
    def found_other_tracer(self) -> bool:
        return self._control.attacher.found_other_tracer

    def hold(self, pid: int) -> None:
        """A started command's process is stopped after a fork or an exec. Probes it, and has it stop for dlopen."""
        self._mailbox.ask(partial(self._control.on_stop, pid, first=True))
        self._free_mounts()

    def follow(self, pid: int) -> None:
        """A started command's process has run without a hold. Its children will be held."""

        def adopt() -> None:
            if pid not in self._selected.by_pid:
                self._selected.adopt(pid, held=True)

        self._mailbox.post(adopt)

    def loaded(self, pid: int, in_time: bool) -> None:
        """A started command's process is stopped after a change to its libraries. Probes the new ones."""
        self._control.holds.answer(pid)
        self._mailbox.ask(partial(self._control.on_stop, pid, first=False, late=not in_time))
        self._collector.settle_unloaded()

    def exited(self, pid: int) -> None:
        """A started command's process has exited. Its parent is told once this returns."""
        if self._control.uses_other_mounts:
            self._call(partial(self._control.on_exit, pid))
            self._free_mounts()

    def _free_mounts(self) -> None:
        """Closes the ended processes' files, if that frees a mount. The command's next step may unmount it."""
        if self._mounts_freed != (due := self._control.mounts_to_free):
            self._collector.tidy()
            self._call(lambda: None)  # The control thread has then dropped what the collector freed.
            self._linker.await_closes(_CLOSE_S)
            self._mounts_freed = due

    def _before_write(self, file: MappedFile) -> None:
        with suppress(TraceError):
            self._call(lambda: self._control.before_write(file))
            self._linker.await_closes(_SLOW_CLOSE_S)
        if self.live:
            self._collector.look_up_all()

    def is_traced(self, pid: int) -> bool:
        return pid in self._control.attacher.identities

    def signalled(self, pid: int) -> int:
        """How often the loader probe has signalled a started command's process."""
        return self._control.holds.signalled(pid)

    def release(self, pid: int) -> None:
        """A started command's process is followed from now on without being stopped."""
        self._call(partial(self._control.release, pid))

    def _call(self, function: Callable[[], T]) -> T:
        def work(answer: "Future[T]") -> None:
            answer.set_result(function())

        return self._mailbox.ask(work)

    def _freed(self, serials: list[int]) -> None:
        self._mailbox.post(partial(self._control.attacher.freed, serials))

    def _gained_library(self) -> None:
        self.live = True
        self._changed()

    def _run_control(self) -> None:
        try:
            self._control.run()
        finally:
            self._mailbox.close()
        if not self._stopped:
            self._finish()

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            with explained():
                work()
        except Exception as error:
            self._maps.control.running = False
            self.failure = self.failure or error
            self._finish()

    def _finish(self) -> None:
        self.finished = True
        self._changed()

    def _detach(self) -> None:
        """Takes every probe off. The maps can still be read."""
        self._maps.control.running = False
        self._control.attacher.close()
        self._linker.shut_down([*self._control.attacher.links.links(), *self._control.holds.links()])
        self._programs.close()
