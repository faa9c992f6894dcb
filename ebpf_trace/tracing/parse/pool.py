"""The parser processes that are running: which one gets a question, with whose rights, and for how long."""

import os
import pickle
import signal
import socket
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import msgspec

from ebpf_trace.catalog.roles import library_by_prefix
from ebpf_trace.linux.syscall import P_PIDFD, pidfd_send_signal
from ebpf_trace.tracing.parse.fork_server import ForkServer
from ebpf_trace.tracing.parse.questions import PIECE_BYTES, Answer, Question
from ebpf_trace.tracing.settings import Settings

_IDLE_S, _MOST_IDLE_S = 0.3, 3.0
"""A program's files come in a rush. Then a parser's memory is given back, later if it had much work."""
_MOST_ANSWER_BYTES = 64 << 20


class Confinement(NamedTuple):
    """A parser's rights, and the files that it is shown.

    A crafted file might take a parser over. So one parser sees only the files of one owner on one file system, and
    can lie about nothing that this owner could not have rewritten.
    """

    uid: int
    gid: int
    file_owner: int | None = None
    device: int | None = None
    mapped_by: int | None = None
    """For a file with no lasting identity, the user who maps it. A FUSE file or an image can claim any owner, and
    its device number may go to another mount. So what is stored of such a file is only for that user's jobs."""


@dataclass(eq=False, slots=True)
class _Parser:
    link: socket.socket
    pidfd: int
    confinement: Confinement
    files: set[Hashable] = field(default_factory=set)
    """Those that it has read. A second question about one costs it little, while another would start afresh."""
    kept_until: float = 0

    def ask(self, question: Question, fds: list[int], limit_s: float) -> Answer:
        began = time.monotonic()
        deadline = began + limit_s
        socket.send_fds(self.link, [pickle.dumps(question)], fds)
        answer = bytearray()
        while len(answer) < _MOST_ANSWER_BYTES:
            self.link.settimeout(max(deadline - time.monotonic(), 1e-3))
            piece = self.link.recv(PIECE_BYTES)
            if not piece:
                raise ChildProcessError("the process that read it failed")
            answer += piece[:-1]
            if len(piece) < PIECE_BYTES:
                self.files.add(question.content)
                now = time.monotonic()
                self.kept_until = max(self.kept_until, now + max(_IDLE_S, min(2 * (now - began), _MOST_IDLE_S)))
                return msgspec.msgpack.decode(answer, type=Answer)
        raise ChildProcessError("it has too many functions")

    def kill(self) -> None:
        self.link.close()
        with suppress(ProcessLookupError, PermissionError):  # Without the right to kill it, it ends with its socket.
            pidfd_send_signal(self.pidfd, signal.SIGKILL)

    def reap(self) -> bool:
        """Whether it has gone. One that reads from a dead file server cannot die yet."""
        with suppress(ChildProcessError):  # It is the fork server's child.
            if not os.waitid(P_PIDFD, self.pidfd, os.WEXITED | os.WNOHANG):
                return False
        os.close(self.pidfd)
        return True


def _fork_here(settings: Settings, uid: int, gid: int) -> tuple[socket.socket, int]:
    """The parsers' code is loaded once here, and not in each of them. A run that finds every answer kept skips it."""
    from ebpf_trace.tracing.parse.child import fork_parser

    library_by_prefix("")
    return fork_parser(settings, uid, gid)


class ParserPool:
    """Any thread may ask. Each question that is under way has a parser to itself, so a slow file delays no other."""

    def __init__(self, settings: Settings) -> None:
        self._fork = ForkServer(settings).fork_parser if settings.shared_node else partial(_fork_here, settings)
        self._lock = threading.Lock()
        self._idle: list[_Parser] = []
        self._dying: list[_Parser] = []
        self._sweeping = False

    def ask(self, confinement: Confinement, question: Question, fds: list[int], limit_s: float) -> Answer:
        """Raises TimeoutError, another OSError or MsgspecError."""
        parser = self._take(confinement, question) or _Parser(
            *self._fork(confinement.uid, confinement.gid), confinement
        )
        try:
            answer = parser.ask(question, fds, limit_s)
        except BaseException:
            parser.kill()
            with self._lock:
                self._dying.append(parser)
                self._start_sweeping()
            raise
        with self._lock:
            self._idle.append(parser)
            self._start_sweeping()
        return answer

    def _take(self, confinement: Confinement, question: Question) -> _Parser | None:
        with self._lock:
            fitting = (parser for parser in reversed(self._idle) if parser.confinement == confinement)
            if best := max(fitting, key=lambda parser: question.content in parser.files, default=None):
                self._idle.remove(best)
            return best

    def _start_sweeping(self) -> None:
        if not self._sweeping:
            self._sweeping = True
            threading.Thread(target=self._sweep, name="parsers", daemon=True).start()

    def _sweep(self) -> None:
        while True:
            time.sleep(_IDLE_S / 2)
            with self._lock:
                self._dying = [parser for parser in self._dying if not parser.reap()]
                for parser in [each for each in self._idle if each.kept_until < time.monotonic()]:
                    self._idle.remove(parser)
                    self._dying.append(parser)
                    parser.kill()
                if not (self._idle or self._dying):
                    self._sweeping = False
                    return
