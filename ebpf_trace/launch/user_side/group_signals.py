"""Telling a signal to the supervisor's whole process group from a signal to the supervisor alone.

The command is in that group, so it already has every signal of the first kind, and only the second kind is forwarded.
The kernel does not say which kind a signal is. So a second process, the witness, waits in the same group: a signal that
reaches the witness too was sent to the group.
"""

import ctypes
import os
import signal
import socket
from contextlib import suppress
from pathlib import Path

from ebpf_trace.launch.protocol.sockets import readable

# How long the witness waits for its copy of a signal. Slurm and systemd signal a job's processes one by one, and
# `timeout` signals its child and then the group.
_GRACE_S = 0.03
_ANSWER_S = 1.0
_WATCH_S = 0.1
_WATCH = 0
_PR_SET_NAME = 15
_NAME = b"signal-witness"

STOP_SIGNALS = frozenset({signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU})


class GroupSignalWitness:
    """Create it while the supervisor has one thread and blocks all signals. It ends when the supervisor does."""

    def __init__(self, command_pid: int) -> None:
        supervisor = os.getpid()
        self._line, line = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.closerange(0, line.fileno())
                os.closerange(line.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
                _rename()
                _serve(line, supervisor, command_pid)
            finally:
                os._exit(0)
        line.close()
        self._line.settimeout(_ANSWER_S)
        self._questions = 0

    def also_got(self, number: int) -> bool:
        """Whether that signal reached the witness too. False if the witness has been stopped or killed."""
        self._questions = (self._questions + 1) % 256
        with suppress(OSError):
            self._line.send(bytes([number, self._questions]), socket.MSG_NOSIGNAL)
            while answer := self._line.recv(2):
                if answer[1] == self._questions:
                    return bool(answer[0])
        return False

    def continue_supervisor_with_command(self) -> None:
        """Have the witness continue the supervisor once the command is no longer stopped.

        Call it before the supervisor stops. Whoever continues or kills the command may not know of the supervisor.
        """
        with suppress(OSError):
            self._line.send(bytes([_WATCH, 0]), socket.MSG_NOSIGNAL)

    def close(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        self._line.close()


def _status_fields(pid: int) -> list[bytes]:
    """/proc/PID/stat from its third field, the state."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def _rename() -> None:
    """Change the witness's name and command line.

    Otherwise `pkill ebpf-trace` would reach the witness too, look like a signal to the group, and not be forwarded.
    """
    ctypes.CDLL(None).prctl(_PR_SET_NAME, _NAME)
    start, end = map(int, _status_fields(os.getpid())[45:47])
    ctypes.memmove(start, _NAME.ljust(end - start, b"\0"), end - start - 1)


def _serve(line: socket.socket, supervisor: int, command: int) -> None:
    while request := line.recv(2):
        number, question = request
        if number != _WATCH:
            line.send(bytes([signal.sigtimedwait({number}, _GRACE_S) is not None, question]))
            continue
        while signal.sigtimedwait(STOP_SIGNALS, 0):
            pass
        while not readable([line.fileno()], _WATCH_S):
            if _status_fields(command)[0] not in b"Tt" and _status_fields(supervisor)[0] in b"Tt":
                os.kill(supervisor, signal.SIGCONT)
                break
