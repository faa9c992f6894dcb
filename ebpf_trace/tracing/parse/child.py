"""A parser process: it gives up the tracer's privileges, and then answers questions until its socket is closed."""

import os
import pickle
import socket
from collections.abc import Callable, Hashable

import msgspec

from ebpf_trace.binaries.confined_child import data_bytes, give_up_rights, leave_parent
from ebpf_trace.catalog.roles import library_by_prefix
from ebpf_trace.linux.syscall import pidfd_open
from ebpf_trace.tracing.parse.analysis import FileAnalysis
from ebpf_trace.tracing.parse.questions import DEMANGLE, PIECE_BYTES, Answer, Question
from ebpf_trace.tracing.settings import Settings

_MEMORY_BYTES = 2 << 30
_KEPT_ANALYSES = 4


def fork_parser(settings: Settings, uid: int, gid: int) -> tuple[socket.socket, int]:
    """Starts a parser as a child of this process. Returns its socket and a pidfd."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with theirs:
        if pid := os.fork():
            return ours, pidfd_open(pid)
        try:
            leave_parent([theirs.fileno()])
            demangle = load_all_code()
            give_up_rights(uid, gid, data_bytes() + _MEMORY_BYTES, must_switch=False)
            _Parser(settings, demangle).serve(theirs)
        finally:
            os._exit(0)


def load_all_code() -> Callable[[str], str]:
    """The user may be unable to read our files, so nothing can be loaded once we have become that user.

    Returns the demangler, which only a parser loads.
    """
    import ebpf_trace.binaries.code.callbacks  # noqa: F401
    from ebpf_trace.binaries.code.processors import processor
    from ebpf_trace.binaries.demangle import demangle

    processor(os.uname().machine)
    library_by_prefix("")  # It reads the catalog's files the first time.
    return demangle


class _Parser:
    def __init__(self, settings: Settings, demangle: Callable[[str], str]) -> None:
        self._settings = settings
        self._demangle = demangle
        self._nothing = os.open(os.devnull, os.O_RDONLY)
        self._kept: dict[Hashable, tuple[int, FileAnalysis]] = {}
        """The last files that had something to trace, as more questions about them will follow."""

    def serve(self, link: socket.socket) -> None:
        while True:
            message, fds, _, _ = socket.recv_fds(link, PIECE_BYTES, 1)
            if not message:
                return
            question = pickle.loads(message)
            answer: object
            if question.method == DEMANGLE:
                answer, sources = self._demangle(*question.arguments), None
            else:
                answer, sources = self._about_file(question, *fds)
            data = msgspec.msgpack.encode(Answer(msgspec.msgpack.encode(answer), sources))
            for start in range(0, len(data) + 1, PIECE_BYTES - 1):
                link.send(data[start : start + PIECE_BYTES - 1] + b".")

    def _about_file(self, question: Question, fd: int) -> tuple[object, list[int] | None]:
        """An analysis keeps its descriptor's number between questions, but the file is not left open under it."""
        key = question.content, question.path
        if key in self._kept:
            number, analysis = self._kept.pop(key)
            os.dup2(fd, number)
            os.close(fd)
        else:
            number, analysis = fd, FileAnalysis(fd, question.path, self._settings)
        answer = getattr(analysis, question.method)(*question.arguments)
        if question.method == "facts" and not (answer.functions or answer.bodies):
            os.close(number)
            return answer, analysis.sources
        os.dup2(self._nothing, number)
        self._kept[key] = number, analysis
        if len(self._kept) > _KEPT_ANALYSES:
            os.close(self._kept.pop(next(iter(self._kept)))[0])
        return answer, analysis.sources
