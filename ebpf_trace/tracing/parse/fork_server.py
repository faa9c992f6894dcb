"""A clean process from which parsers are forked on a shared node.

A parser that is forked from the tracer starts at once, but has a copy of the tracer's memory. Under `serve` that holds
other users' profiles and the TLS key, so there the parsers come from this process, which has only the settings.
"""

import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

from ebpf_trace.linux.syscall import memfd_create
from ebpf_trace.tracing.settings import Settings

_IDS = struct.Struct("=II")
_START = "import sys; sys.path += sys.argv[2:]; from ebpf_trace.tracing.parse.fork_server import main; main()"


class ForkServer:
    """It is started when first needed, and again if it has been killed. It ends when its socket is closed."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def _start(self) -> None:
        self._link, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs, open(memfd_create("settings"), "w+b") as settings:
            pickle.dump(self._settings, settings)
            settings.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-B", "-c", _START, str(theirs.fileno()), Path(__file__).parents[3]],
                stdin=settings,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={},
                start_new_session=True,
            )

    def fork_parser(self, uid: int, gid: int) -> tuple[socket.socket, int]:
        """Returns the parser's socket and a pidfd."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            self._link.send(_IDS.pack(uid, gid))
            _, fds, _, _ = socket.recv_fds(self._link, 1, 2, socket.MSG_CMSG_CLOEXEC)
        if len(fds) != 2:
            for fd in fds:
                os.close(fd)
            raise ChildProcessError("no process could be started to read it")
        return socket.socket(fileno=fds[0]), fds[1]


def main() -> None:
    from ebpf_trace.tracing.parse.child import fork_parser, load_all_code  # The tracer itself needs none of it.

    settings = pickle.load(sys.stdin.buffer)
    link = socket.socket(fileno=int(sys.argv[1]))
    os.setpriority(os.PRIO_PROCESS, 0, max(os.getpriority(os.PRIO_PROCESS, 0), 0))  # Parsing must not outrank jobs.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the parsers.
    load_all_code()
    while request := link.recv(_IDS.size):
        parser, pidfd = fork_parser(settings, *_IDS.unpack(request))
        with parser:
            socket.send_fds(link, [b"."], [parser.fileno(), pidfd])
        os.close(pidfd)
