"""The started command's process.

It is forked at once, so that it inherits all that the supervisor did. It then waits before its exec until the tracer
holds it.
"""

import ctypes
import errno
import os
import pwd
import shutil
import signal
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from ebpf_trace.launch.sudo_user import User
from ebpf_trace.linux.syscall import pidfd_open
from ebpf_trace.text import printable


class Command:
    """Create it while the supervisor has one thread and blocks all signals. `mask` is what was blocked before."""

    def __init__(self, arguments: Sequence[str], user: User | None, mask: Iterable[int]) -> None:
        # While SIGCHLD is ignored, the kernel discards a child's status.
        on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._gate, gate = socket.socketpair()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self._gate.close()
                signal.signal(signal.SIGCHLD, on_child)
                _restore_signals(mask)
                _start(arguments, user, gate)
            finally:
                os._exit(126)
        gate.close()
        self.pidfd = pidfd_open(self.pid)

    def is_runnable(self) -> bool:
        """False if the command cannot be run. The child has then printed why, and exits as a shell would."""
        return bool(self._gate.recv(1))

    def let_go(self) -> None:
        """Let the child exec the command."""
        with self._gate, suppress(BrokenPipeError):
            self._gate.send(b"!", socket.MSG_NOSIGNAL)

    def abandon(self) -> None:
        """Make the child exit without running the command, as it does if the supervisor dies.

        It has no effect after `let_go`.
        """
        self._gate.close()


def _restore_signals(mask: Iterable[int]) -> None:
    # Python sets these two to be ignored as it starts, and keeps no record of how they were.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start(arguments: Sequence[str], user: User | None, gate: socket.socket) -> None:
    # os.environ is not used, because Python may have added LC_CTYPE to it.
    environment = Path("/proc/self/environ").read_bytes().split(b"\0")[:-1]
    name = arguments[0]
    if user:
        environment = _with_account(environment, user)
        try:
            user.become()
        except OSError as error:
            _refuse(name, f"cannot become user {user.uid}: {error.strerror}", 126)
    if not shutil.which(name):
        _explain(name)
    gate.send(b"?", socket.MSG_NOSIGNAL)
    if gate.recv(1):
        # Unlike Python's, the C library's execvpe runs a script that has no #! line, as a shell does.
        execvpe = ctypes.CDLL(None, use_errno=True).execvpe
        execvpe(os.fsencode(name), _strings(map(os.fsencode, arguments)), _strings(environment))
        _refuse_for(name, ctypes.get_errno())


def _with_account(environment: list[bytes], user: User) -> list[bytes]:
    """Replace root's name, home and shell, which sudo set, by the user's. The user cannot write in root's home."""
    try:
        root, account = pwd.getpwuid(0), pwd.getpwuid(user.uid)
    except KeyError:
        return environment
    replacements = {
        os.fsencode(f"{variable}={getattr(root, field)}"): os.fsencode(f"{variable}={getattr(account, field)}")
        for variable, field in (("HOME", "pw_dir"), ("USER", "pw_name"), ("LOGNAME", "pw_name"), ("SHELL", "pw_shell"))
    }
    return [replacements.get(entry, entry) for entry in environment]


def _strings(values: Iterable[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    terminated = [*values, None]
    return (ctypes.c_char_p * len(terminated))(*terminated)


def _explain(name: str) -> NoReturn:
    if "/" not in name:
        if name and shutil.which(name, mode=os.F_OK):
            _refuse_for(name, errno.EACCES)
        _refuse(name, "command not found", 127)
    try:
        os.stat(name)
    except OSError as error:
        _refuse_for(name, error.errno or errno.ENOENT)
    _refuse_for(name, errno.EISDIR if os.path.isdir(name) else errno.EACCES)


def _refuse_for(name: str, code: int) -> NoReturn:
    _refuse(name, os.strerror(code), 127 if code == errno.ENOENT else 126)


def _refuse(name: str, reason: str, status: int) -> NoReturn:
    os.write(2, f"ebpf-trace: cannot run {printable(name)}: {reason}\n".encode())
    os._exit(status)
