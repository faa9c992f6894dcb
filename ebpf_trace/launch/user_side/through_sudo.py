"""Starting the tracer's process for a supervisor that is not root."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ebpf_trace.errors import TraceError
from ebpf_trace.launch.protocol.sockets import new_socket, peer_of, readable
from ebpf_trace.launch.protocol.sudo_request import send_request
from ebpf_trace.linux.syscall import pidfd_open

_NO_INPUT_OR_OUTPUT = tuple((os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in (0, 1))
_UNDER_SUDO = "ebpf_trace.launch.root_side.under_sudo"
_CURE = "Tracing needs root: ask for the right to use sudo. Without a terminal, sudo must need no password."


def through_sudo(command_pidfd: int, arguments: Sequence[str], descriptors: Mapping[int, int]) -> None:
    """`descriptors` maps each number in the tracer to one of ours.

    If the command is killed while sudo waits for a password, sudo is ended too.
    """
    name = f"ebpf-trace/sudo/{os.urandom(16).hex()}"
    with new_socket() as listener:
        listener.bind(f"\0{name}")
        listener.listen()
        sudo = _run_sudo([sys.executable, "-I", "-m", _UNDER_SUDO, name, *arguments])
        pidfd = pidfd_open(sudo)
        while (ready := readable([listener.fileno(), pidfd, command_pidfd])) == {listener.fileno()}:
            with listener.accept()[0] as link:
                if peer_of(link).uid == 0:
                    send_request(link, descriptors)
        os.close(pidfd)
    if command_pidfd in ready:
        with suppress(PermissionError):
            os.kill(sudo, signal.SIGTERM)
    elif os.waitpid(sudo, 0)[1]:
        raise TraceError("sudo did not start the tracer, so the command was not run", _CURE)


def _run_sudo(command: Sequence[str]) -> int:
    try:
        return os.posix_spawnp(
            "sudo", ["sudo", "--", *command], os.environ, file_actions=_NO_INPUT_OR_OUTPUT, setsigmask=()
        )
    except OSError as error:
        raise TraceError(f"cannot run sudo: {error.strerror}", "Tracing needs root: run ebpf-trace as root.") from error
