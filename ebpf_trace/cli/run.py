"""One run of the tracer: opening the outputs, tracing until the run ends, and writing the profile and the summary."""

import importlib
import queue
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, TextIO

from ebpf_trace.binaries import confined
from ebpf_trace.catalog.load import built_in
from ebpf_trace.catalog.roles import Role
from ebpf_trace.cli.ending import signals_that_end
from ebpf_trace.errors import TraceError
from ebpf_trace.kernel.features import require_privileges
from ebpf_trace.launch.descriptors import fill_standard_descriptors
from ebpf_trace.launch.output import Output, open_stream
from ebpf_trace.memos import memos
from ebpf_trace.profile.model import Profile
from ebpf_trace.targets.selection import Selection
from ebpf_trace.text import say
from ebpf_trace.tracing.attach.other_tracers import SECOND_TRACER
from ebpf_trace.tracing.kernel_side import KernelSide
from ebpf_trace.tracing.notes import listed
from ebpf_trace.tracing.settings import Settings
from ebpf_trace.tracing.tracer import Tracer
from ebpf_trace.views import units
from ebpf_trace.views.timeline import Timeline

if TYPE_CHECKING:
    from ebpf_trace.launch.root_side.commands import StartedCommands
    from ebpf_trace.views.prometheus import Server

_YOUNG_S = 30
"""While a job is young, an import would delay its holds and the budget's answers."""
_STOP = "stop"


@dataclass(frozen=True, slots=True)
class Request:
    settings: Settings
    duration_s: float | None = None
    output: str | None = None
    listen: str | None = None
    timeline: str | None = None
    all_rows: bool = False
    closing_kind: str | None = None
    """The kind of finding to print again, below the summary."""


def attached(request: Request, selection: Selection, job: str | None, tui: bool) -> int:
    """Traces processes that are already running."""
    require_privileges()
    fill_standard_descriptors()
    with _Run(request, selection, job) as run:
        tracer = run.tracer
        if left_out := _left_out(tracer, request.settings):
            tracer.notes.add(left_out)
        if tracer.live:
            run.announce()
            if left_out:
                say(left_out)
        else:
            say(f"waiting: {_nothing_yet(tracer, selection, request.settings)}")
        showing = tui and all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout))
        run.watch(quiet=showing)
        if showing:
            from ebpf_trace.views import live

            live.run(tracer.snapshot, run.done)
        else:
            run.wait()
        run.finish(sys.stdout)
        tracer.await_gone()
    if not tracer.live:
        libs = ", ".join(request.settings.catalog.names)
        raise TraceError(
            f"nothing was traced: {selection.description} mapped none of {libs}",
            left_out or "Check the target and --lib. `ebpf-trace list -p PID` shows what would be traced.",
        )
    return 0


def started(request: Request, commands: "StartedCommands", kernel: KernelSide) -> int:
    """The tracer's side of `ebpf-trace -- COMMAND`."""
    with _Run(request, commands.selection, commands.job, commands.output_pattern, kernel) as run:
        run.announce()
        commands.follow(run.tracer)
        run.watch(quiet=False)
        run.stop_after(commands.done)
        run.wait()
        commands.stop()
        for note in commands.notes:
            run.tracer.notes.add(note)
        profile = run.finish(sys.stderr, launched=True)
        commands.head_start.learn({each.pid for each in profile.processes if each.pid})
        run.close()
        run.tracer.await_gone(commands.hang_up)
    return 0


class _Run(ExitStack):
    """The tracer and its outputs. They are checked or opened first, so that a bad one fails before any probe is set."""

    def __init__(
        self,
        request: Request,
        selection: Selection,
        job: str | None,
        own_name: Callable[[str], str] = str,
        kernel: KernelSide | None = None,
    ) -> None:
        super().__init__()
        self._request = request
        self._selection = selection
        self._job = job
        self._news: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._announced = self._warned = False
        self.done = threading.Event()
        self._output = Output(own_name(request.output), job) if request.output else None
        self._server: Server | None = None
        if request.listen:
            from ebpf_trace.views import prometheus

            self._server = prometheus.Server(request.listen)
        stream = request.timeline and self.enter_context(open_stream(own_name(request.timeline), job))
        self._timeline = Timeline(stream) if stream else None
        self.enter_context(signals_that_end(self.ask_to_stop))
        confined.allow_forks()
        self.tracer = Tracer(request.settings, selection, self._timeline, lambda: self._news.put(None))
        self.tracer.start(kernel)
        if self._server:
            self._server.start(self.tracer.totals, healthy=lambda: not self.tracer.failure)

    def ask_to_stop(self) -> None:
        self._news.put(_STOP)

    def wait(self) -> None:
        if not self.done.wait(_YOUNG_S):
            _import_outputs()  # An upgrade during a long run must not cost its outputs.
            self.done.wait()

    def stop_after(self, event: threading.Event) -> None:
        def wait() -> None:
            event.wait()
            self.ask_to_stop()

        threading.Thread(target=wait, daemon=True).start()

    def announce(self) -> None:
        self._announced = True
        running = self.tracer.running()
        libs = sorted({library.lib for process in running for library in process.libraries})
        what = f": {', '.join(libs)} in {units.plural(len(running), 'process', 'processes')}" if running else ""
        where = f"; metrics at {self._server.url}" if self._server else ""
        say(f"tracing {self._selection.description}{what}{where}")
        self._warn_of_other_tracer()

    def _warn_of_other_tracer(self) -> None:
        if self.tracer.found_other_tracer and not self._warned:
            self._warned = True
            say(SECOND_TRACER)

    def watch(self, quiet: bool) -> None:
        """Starts a thread that sets `done` when the run is over. Unless `quiet`, it also says when tracing begins."""
        deadline = self._request.duration_s and time.monotonic() + self._request.duration_s

        def watch() -> None:
            try:
                with suppress(queue.Empty):
                    while self._news.get(timeout=deadline and max(deadline - time.monotonic(), 0)) != _STOP:
                        if self.tracer.live and not quiet:
                            self._warn_of_other_tracer() if self._announced else self.announce()
                        if self.tracer.finished or (deadline and time.monotonic() > deadline):
                            break
            finally:
                self.done.set()

        threading.Thread(target=watch, name="watch", daemon=True).start()

    def finish(self, summary: TextIO | None, launched: bool = False) -> Profile:
        """Stops the tracer and writes every output, whatever becomes of the others. Then it reports each failure."""
        if self._server:
            self._server.close()
        with ThreadPoolExecutor(1) as importer:  # Stopping mostly waits for the children that look addresses up.
            importer.submit(_import_outputs)
            measured = self.tracer.stop()
        from ebpf_trace.analysis.findings import with_findings
        from ebpf_trace.profile.file import to_json
        from ebpf_trace.views.summary import print_summary

        profile = with_findings(replace(measured, launched=launched))
        failures: list[Exception] = []

        @contextmanager
        def failure_kept() -> Iterator[None]:
            try:
                yield
            except Exception as error:
                failures.append(error)

        if self._output:
            with failure_kept():
                self._output.for_job(self._job or profile.job).write(to_json(profile))
        if self._timeline:
            with failure_kept():
                self._timeline.close(profile.lost["timeline_full"])
        if summary:
            with failure_kept():
                print_summary(profile, summary, self._request.all_rows)
                closing = (each for each in profile.findings if each.kind == self._request.closing_kind)
                summary.writelines(f"\n{each.text}\n" for each in closing)
        if self.tracer.failure:
            failures.append(self.tracer.failure)
        for failure in failures[:-1]:
            say(failure.cause if isinstance(failure, TraceError) else repr(failure))
        if failures:
            self.tracer.await_gone()
            raise failures[-1]
        return profile


@cache
def _import_outputs() -> None:
    """Only the end of a run needs these modules."""
    with memos("outputs"):
        for module in ("analysis.findings", "profile.file", "views.summary"):
            importlib.import_module(f"ebpf_trace.{module}")


def _left_out(tracer: Tracer, settings: Settings) -> str:
    """What to add if --lib leaves out a library through which the ranks wait for one another. Its file's name tells."""
    chosen, specs = settings.catalog.names, built_in()
    others = [spec for spec in specs if Role.RANKS in spec.roles and spec.name not in chosen]
    names = tracer.mapped_names() if others and not settings.catalog.with_role(Role.RANKS) else ()
    found = [spec for spec in others if any(re.match(rf"lib{spec.name}[._-]", name) for name in names)]
    if not found or not settings.catalog.libraries:
        return ""
    libs = ",".join([*(spec.name for spec in settings.catalog.libraries), *(spec.name for spec in found)])
    titles = " and ".join(spec.title for spec in found)
    cure = f"The job uses {titles}, which --lib leaves out. To see which rank waits for which, give --lib {libs}."
    mapped = {library.lib for process in tracer.totals().processes for library in process.libraries}
    return f"No process maps {', '.join(chosen)} yet. {cure}" if mapped and mapped.isdisjoint(chosen) else cure


def _nothing_yet(tracer: Tracer, selection: Selection, settings: Settings) -> str:
    libs = ", ".join(settings.catalog.names)
    names = tracer.mapped_names()
    maps = f" It maps {listed(names, 12)}." if names else ""
    return " ".join([f"{selection.description} maps none of {libs} yet.{maps}", *tracer.notes])
