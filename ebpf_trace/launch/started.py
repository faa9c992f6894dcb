"""`ebpf-trace -- COMMAND` in the tracer's process: taking commands over from their supervisors until all end."""

import os
import selectors
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from ebpf_trace.errors import TraceError, UsageError
from ebpf_trace.launch import srun
from ebpf_trace.launch.holder import WAKE_SIGNAL, Holder, Probes
from ebpf_trace.launch.link import Handover, peer_of, send_ended, send_go
from ebpf_trace.launch.output import expand, per_node, tagged
from ebpf_trace.linux import procfs
from ebpf_trace.text import printable

_LINGER_S = 2.0
"""How long to wait for a step's other ranks when the commands so far have all ended."""
_STOP_S = 5.0
_WAKE_EVERY_S = 0.002


@dataclass(frozen=True, slots=True)
class _Member:
    link: socket.socket
    handover: Handover
    streams: list[int]


class Started:
    """Make it on the main thread, and put the whole run inside its `with`, which tells the supervisors how it ended."""

    def __init__(self, spec: str) -> None:
        try:
            link, *listeners = (socket.socket(fileno=int(number)) for number in spec.split(","))
            self._speaker = _Member(link, *Handover.receive(link))
            """Whose standard error is ours."""
        except (OSError, OverflowError, ValueError):
            raise UsageError("--started-by is for ebpf-trace's own use", "Use `ebpf-trace -- COMMAND`.") from None
        for inherited in (link, *listeners):
            inherited.set_inheritable(False)
        self._listener = listeners[0] if listeners else None
        self._uid = peer_of(link).uid
        self._step = self._speaker.handover.step
        self._running: dict[socket.socket, _Member] = {}
        self._holders: list[Holder] = []
        self._server: threading.Thread | None = None
        self._bell, self._bell_rope = socket.socketpair()
        self.job = self._speaker.handover.job
        self.selection = srun.CommandSelection(self._speaker.handover.description)
        self.done = threading.Event()
        self.notes: list[str] = []
        """What was said on standard error about the run, for the profile."""
        signal.signal(WAKE_SIGNAL, lambda *_: None)
        if self._step:
            # The launcher has bound us to one rank's cores.
            os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.stop()
        status = 0 if error is None else error.status if isinstance(error, TraceError) else 1
        for link in {self._speaker.link, *self._running}:
            send_ended(link, status)
            link.detach()  # Closed by our exit, so that a supervisor outlasts our last words.
        if self._listener:
            self._listener.detach()  # Likewise, so that a late rank starts its own tracer after our file is written.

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

    def follow(self, probes: Probes) -> None:
        """Let the command run, held for `probes`; likewise the commands of the step's other ranks as they come."""
        self._server = threading.Thread(target=self._serve, args=(probes,), name="supervisors", daemon=True)
        self._server.start()

    def stop(self) -> None:
        """Let go of every process. Whatever still runs, runs on."""
        if self._server is None:
            return
        self._bell_rope.close()
        self._server.join()
        self._server = None
        deadline = time.monotonic() + _STOP_S
        while self._holders and time.monotonic() < deadline:
            self._holders = [holder for holder in self._holders if not holder.ask_to_stop()]
            time.sleep(_WAKE_EVERY_S)

    def _serve(self, probes: Probes) -> None:
        try:
            self._take(self._speaker, probes)
            with selectors.DefaultSelector() as selector:
                for source in filter(None, (self._bell, self._listener, *self._running)):
                    selector.register(source, selectors.EVENT_READ, source)
                while self._running or self._expects_more():
                    ready = [key.data for key, _ in selector.select(None if self._running else _LINGER_S)]
                    if not ready or self._bell in ready:
                        break
                    for source in ready:
                        self._attend(source, selector, probes)
        finally:
            self.done.set()

    def _expects_more(self) -> bool:
        if self._step is None or self._listener is None:
            return False
        return self._step.local_size is None or len(self._holders) < self._step.local_size

    def _attend(self, source: socket.socket, selector: selectors.BaseSelector, probes: Probes) -> None:
        if source is self._listener:
            link = source.accept()[0]
            if peer_of(link).uid == self._uid:
                selector.register(link, selectors.EVENT_READ, link)
            else:
                link.close()
        elif source in self._running:
            selector.unregister(source)
            self._leave(source)
        elif not self._welcome(source, probes):
            selector.unregister(source)
            source.close()

    def _welcome(self, link: socket.socket, probes: Probes) -> bool:
        try:
            member = _Member(link, *Handover.receive(link))
        except (OSError, ValueError):
            return False
        if member.handover.streams != self._speaker.handover.streams or not self._take(member, probes):
            for stream in member.streams:
                os.close(stream)
            return False
        self._pass_the_word()
        return True

    def _take(self, member: _Member, probes: Probes) -> bool:
        """A supervisor may hand over only its own child."""
        command = procfs.stat(member.handover.pid)
        if command is None or command.ppid != peer_of(member.link).pid or not command.has_memory:
            return False
        answered = threading.Event()

        def seized(refusal: OSError | None) -> None:
            if isinstance(refusal, PermissionError):
                self._say("the command cannot be held, as ptrace is in use or forbidden: first calls may be missed.")
            send_go(member.link)
            answered.set()

        self._running[member.link] = member
        self._holders.append(Holder(member.handover.pid, probes, seized, self._execed))
        answered.wait(_STOP_S)
        return True

    def _leave(self, link: socket.socket) -> None:
        member = self._running.pop(link)
        if member is self._speaker:
            self._pass_the_word()
        else:
            _dismiss(member)

    def _pass_the_word(self) -> None:
        """Only the last rank to end waits for the summary. A launcher must learn at once of a rank that has failed,
        and some wait for its streams to close, so we move to those of a rank that is still running."""
        if self._speaker.link in self._running or not self._running:
            return
        former, self._speaker = self._speaker, next(iter(self._running.values()))
        for number, stream in zip(self._speaker.handover.streams, self._speaker.streams, strict=True):
            os.dup2(stream, number)
        _dismiss(former)

    def _execed(self, pid: int) -> None:
        if self.selection.note_exec(pid):
            self._say(srun.ADVICE)

    def _say(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            with suppress(OSError):
                print(f"ebpf-trace: {note}", file=sys.stderr, flush=True)


def _dismiss(member: _Member) -> None:
    for stream in member.streams:
        os.close(stream)
    send_ended(member.link, 0)
    member.link.close()
