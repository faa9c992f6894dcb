"""Starting the tracer's process: as root, isolated, in a clean environment and in a session of its own.

Outside our session it gets neither Ctrl-C, which the command may survive, nor Ctrl-Z, which would freeze the command's
holds. sudo closes descriptors and, for as long as it runs, may take over the terminal. So it runs only this module,
which fetches the descriptors from the supervisor, starts the tracer and exits.
"""

import fcntl
import json
import os
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ebpf_trace.errors import TraceError
from ebpf_trace.launch.link import new_socket, peer_of, readable, receive_with_descriptors

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PRESENTATION = ("TERM", "COLORTERM", "NO_COLOR", "COLUMNS", "LANG", "LC_ALL", "LC_CTYPE")
_CURE = "Tracing needs root: ask for the right to use sudo. Without a terminal, sudo must need no password."


def spawn_tracer(arguments: Sequence[str], descriptors: Mapping[int, int], command_pidfd: int) -> None:
    """`descriptors` maps each number in the tracer to one of ours. Gives up on sudo if the command is killed."""
    if os.geteuid() == 0:
        _spawn(arguments, descriptors, os.environ)
        return
    name = f"ebpf-trace/sudo/{os.urandom(16).hex()}"
    with new_socket() as listener:
        listener.bind(f"\0{name}")
        listener.listen()
        sudo = _run_sudo([sys.executable, "-I", "-m", __name__, name, *arguments])
        pidfd = os.pidfd_open(sudo)
        while (ready := readable([listener.fileno(), pidfd, command_pidfd])) == {listener.fileno()}:
            with listener.accept()[0] as link:
                if peer_of(link).uid == 0:
                    _send_request(link, descriptors)
        os.close(pidfd)
    if command_pidfd in ready:
        with suppress(PermissionError):
            os.kill(sudo, signal.SIGTERM)
    elif os.waitpid(sudo, 0)[1]:
        raise TraceError("sudo did not start the tracer, so the command was not run", _CURE)


def _run_sudo(command: Sequence[str]) -> int:
    try:
        return os.posix_spawnp("sudo", ["sudo", "--", *command], os.environ, file_actions=_silence(), setsigmask=())
    except OSError as error:
        raise TraceError(f"cannot run sudo: {error.strerror}", "Tracing needs root: run ebpf-trace as root.") from error


def _silence() -> list[tuple[int, int, str, int, int]]:
    return [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in (0, 1)]


def _send_request(link: socket.socket, descriptors: Mapping[int, int]) -> None:
    umask = os.umask(0o077)
    os.umask(umask)
    request = {"numbers": list(descriptors), "umask": umask, "environment": _only(_PRESENTATION, os.environ)}
    socket.send_fds(link, [json.dumps(request).encode()], list(descriptors.values()))


def _only(names: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    return {name: environment[name] for name in names if name in environment}


def _spawn(arguments: Sequence[str], descriptors: Mapping[int, int], environment: Mapping[str, str]) -> None:
    # Copied above every target first, so that no dup2 overwrites the source of a later one.
    copies = {
        number: fcntl.fcntl(source, fcntl.F_DUPFD_CLOEXEC, max(descriptors) + 1)
        for number, source in descriptors.items()
    }
    try:
        os.posix_spawn(
            sys.executable,
            [sys.executable, "-I", "-m", "ebpf_trace", *arguments],
            {"PATH": _PATH, **_only((*_PRESENTATION, "SUDO_UID", "SUDO_GID"), environment)},
            file_actions=[*_silence(), *((os.POSIX_SPAWN_DUP2, copy, number) for number, copy in copies.items())],
            setsid=True,
            setsigmask=(),
            setsigdef=(signal.SIGHUP, signal.SIGINT, signal.SIGTERM),
        )
    finally:
        for copy in copies.values():
            os.close(copy)


def _under_sudo(name: str, arguments: Sequence[str]) -> int:
    with new_socket() as link:
        if link.connect_ex(f"\0{name}") or str(peer_of(link).uid) != os.environ.get("SUDO_UID"):
            return 1
        message, descriptors = receive_with_descriptors(link)
    request = json.loads(message)
    os.umask(request["umask"])
    environment = {**os.environ, **_only(_PRESENTATION, request["environment"])}
    _spawn(arguments, dict(zip(request["numbers"], descriptors, strict=True)), environment)
    return 0


if __name__ == "__main__":
    sys.exit(_under_sudo(sys.argv[1], sys.argv[2:]))
