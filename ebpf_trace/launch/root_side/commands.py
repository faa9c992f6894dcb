"""The tracer's side of `ebpf-trace -- COMMAND`: it takes commands over from their supervisors until all have ended.

There is one command, or one for each rank on this node when a launcher runs ebpf-trace once per rank.
"""

import os
import selectors
import signal
import socket
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from ebpf_trace.errors import TraceError, UsageError
from ebpf_trace.launch.output import Output, expand, per_node, tagged
from ebpf_trace.launch.protocol.messages import Handover, send_ended, send_go
from ebpf_trace.launch.protocol.sockets import peer_of
from ebpf_trace.launch.root_side import srun_ranks
from ebpf_trace.launch.root_side.head_start import HeadStart
from ebpf_trace.launch.root_side.holder import WAKE_SIGNAL, Holder, Probes
from ebpf_trace.linux import procfs
from ebpf_trace.text import printable, say

_LINGER_S = 2.0
"""How long to wait for a step's other ranks when the commands so far have all ended."""
_STOP_S = 5.0
_WAKE_EVERY_S = 0.002


@dataclass(frozen=True, slots=True)
class _Supervisor:
    """A supervisor that has handed over its command."""

    link: socket.socket
    handover: Handover
    streams: list[int]
    """The tracer's descriptors for `handover.streams`."""


class StartedCommands:
    """The commands that this tracer was started for. `spec` is the value of `--started-by`: its sockets' descriptors.

    Create it on the main thread. Put the whole run inside its `with` block, whose end tells the supervisors how the run
    ended.
    """

    def __init__(self, spec: str, options: str) -> None:
        """`options` stands for those that choose what is traced."""
        try:
            link, *listeners = (socket.socket(fileno=int(number)) for number in spec.split(","))
            self._reporter = _Supervisor(link, *Handover.receive(link))
            """The supervisor whose streams the tracer writes to, and which waits for the summary."""
        except BrokenPipeError:
            raise  # The supervisor was killed as it started, and there is nothing to say.
        except (OSError, OverflowError, ValueError):
            raise UsageError("--started-by is for ebpf-trace's own use", "Use `ebpf-trace -- COMMAND`.") from None
        for inherited in (link, *listeners):
            inherited.set_inheritable(False)
        self._listener = listeners[0] if listeners else None
        self._uid = peer_of(link).uid
        self._step = self._reporter.handover.step
        self._running: dict[socket.socket, _Supervisor] = {}
        self._holders: list[Holder] = []
        self._probes: Future[Probes] = Future()
        self.head_start = HeadStart(self._reporter.handover.pid, self._reporter.handover.description, options)
        self._is_early = self._has_hung_up = False
        self._server: threading.Thread | None = None
        self._stop_receiver, self._stop_sender = socket.socketpair()
        self.job = self._reporter.handover.job
        self.selection = srun_ranks.CommandSelection(self._reporter.handover.description)
        self.done = threading.Event()
        self.notes: list[str] = []
        """The notes that were printed on standard error. They belong in the profile too."""
        signal.signal(WAKE_SIGNAL, lambda *_: None)
        if self._step:
            # The tracer has inherited one rank's CPU binding, and must not take its time from that rank alone.
            os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if not self._probes.done():
            self._probes.set_exception(TraceError("the tracer could not start"))
            if self._is_early:
                say("the launcher has started already, so the command runs on untraced.")
        self.stop()
        if self._has_hung_up:
            return
        status = 0 if error is None else error.status if isinstance(error, TraceError) else 1
        for link in {self._reporter.link, *self._running}:
            send_ended(link, status)
            # A supervisor exits when its socket closes. Leave that to the tracer's exit, after its last output.
            link.detach()
        if self._listener:
            # While this stays open, a late rank waits. It starts its own tracer only after the output file is written.
            self._listener.detach()

    def hang_up(self) -> None:
        """Lets the supervisors exit before the tracer does. It first gives up all that it inherited from them."""
        self._has_hung_up = True
        os.chdir("/")
        with suppress(OSError):
            sys.stderr.flush()
        with open(os.devnull, "r+b") as null:
            for number in self._reporter.handover.streams:
                os.dup2(null.fileno(), number)
        for supervisor in ({self._reporter.link: self._reporter} | self._running).values():
            _dismiss(supervisor)
        if self._listener:
            self._listener.close()

    def output_pattern(self, pattern: str) -> str:
        """The name for `--output`, changed so that no other tracer of the same launch has it."""
        if self._step is None:
            return pattern
        if not self._step.one_node:
            pattern = per_node(pattern)
        taken = self._listener is None
        with suppress(OSError):
            # The launcher's start time is known only to a clock tick.
            taken |= os.stat(expand(pattern, self.job)).st_mtime > self._step.start_time + 0.02
        own = tagged(pattern, f"rank{self._step.rank}") if taken else pattern
        if own != pattern:
            name = printable(expand(own, self.job))
            self._say(f"rank {self._step.rank} could not join this node's tracer, so its own writes {name}.")
        return own

    def start_early(self, output: str | None) -> None:
        """Let the command run before `follow`, if it is a launcher that is known to need no hold."""
        if self.head_start.is_proven and not self._step:
            if output:
                Output(output, self.job)  # A bad name must keep the command from running.
            self._is_early = True
            self._start_serving()

    def follow(self, probes: Probes) -> None:
        """Hold the command for `probes` and let it run. Do the same for each other rank that hands over a command."""
        self._probes.set_result(probes)
        if not self._is_early:
            self._start_serving()

    def _start_serving(self) -> None:
        self._server = threading.Thread(target=self._serve, name="supervisors", daemon=True)
        self._server.start()

    def stop(self) -> None:
        """Stop holding processes. Those that have not ended go on running."""
        if self._server is None:
            return
        self._stop_sender.close()
        self._server.join()
        self._server = None
        deadline = time.monotonic() + _STOP_S
        while [holder for holder in self._holders if not holder.ask_to_stop()] and time.monotonic() < deadline:
            time.sleep(_WAKE_EVERY_S)

    def _serve(self) -> None:
        try:
            self._take(self._reporter)
            with selectors.DefaultSelector() as selector:
                for source in filter(None, (self._stop_receiver, self._listener, *self._running)):
                    selector.register(source, selectors.EVENT_READ, source)
                while self._running or self._expects_more():
                    ready = [key.data for key, _ in selector.select(None if self._running else _LINGER_S)]
                    if not ready or self._stop_receiver in ready:
                        break
                    for source in ready:
                        self._on_readable(source, selector)
        finally:
            self.done.set()

    def _expects_more(self) -> bool:
        if self._step is None or self._listener is None:
            return False
        return self._step.local_size is None or len(self._holders) < self._step.local_size

    def _on_readable(self, source: socket.socket, selector: selectors.BaseSelector) -> None:
        if source is self._listener:
            link = source.accept()[0]
            if peer_of(link).uid == self._uid:
                selector.register(link, selectors.EVENT_READ, link)
            else:
                link.close()
        elif source in self._running:
            selector.unregister(source)
            self._on_command_ended(source)
        elif not self._receive_handover(source):
            selector.unregister(source)
            source.close()

    def _receive_handover(self, link: socket.socket) -> bool:
        try:
            supervisor = _Supervisor(link, *Handover.receive(link))
        except (OSError, ValueError):
            return False
        if supervisor.handover.streams != self._reporter.handover.streams or not self._take(supervisor):
            for stream in supervisor.streams:
                os.close(stream)
            return False
        self._change_reporter()
        return True

    def _take(self, supervisor: _Supervisor) -> bool:
        """Start holding the command. False if it has ended, or is not a child of the supervisor that names it."""
        command = procfs.stat(supervisor.handover.pid)
        if command is None or command.ppid != peer_of(supervisor.link).pid or not command.has_memory:
            return False
        answered = threading.Event()

        def seized(refusal: OSError | None) -> None:
            if isinstance(refusal, PermissionError):
                self._say("the command cannot be held, as ptrace is in use or forbidden: first calls may be missed.")
            send_go(supervisor.link)
            answered.set()

        self._running[supervisor.link] = supervisor
        self._holders.append(Holder(supervisor.handover.pid, self._probes, seized, self._execed))
        answered.wait(_STOP_S)
        return True

    def _on_command_ended(self, link: socket.socket) -> None:
        supervisor = self._running.pop(link)
        if supervisor is self._reporter:
            self._change_reporter()
        else:
            _dismiss(supervisor)

    def _change_reporter(self) -> None:
        """If the reporter's command has ended, switch to the streams of a rank that is still running.

        Only the last rank to end waits for the summary. A launcher must learn at once of a rank that has failed, and
        some launchers wait until that rank's streams are closed.
        """
        if self._reporter.link in self._running or not self._running:
            return
        former, self._reporter = self._reporter, next(iter(self._running.values()))
        for number, stream in zip(self._reporter.handover.streams, self._reporter.streams, strict=True):
            os.dup2(stream, number)
        _dismiss(former)

    def _execed(self, pid: int) -> bool:
        if self.selection.note_exec(pid):
            self._say(srun_ranks.ADVICE)
        return self.head_start.covers_exec(pid) and self._is_early

    def _say(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            with suppress(OSError):
                print(f"ebpf-trace: {note}", file=sys.stderr, flush=True)


def _dismiss(supervisor: _Supervisor) -> None:
    for stream in supervisor.streams:
        os.close(stream)
    send_ended(supervisor.link, 0)
    supervisor.link.close()
