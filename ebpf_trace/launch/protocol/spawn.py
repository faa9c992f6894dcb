"""How the tracer's process is started: as root, isolated, in a clean environment and in a session of its own.

In its own session the tracer gets neither Ctrl-C, which the command may survive, nor Ctrl-Z, which would stop it while
it holds the command. A supervisor that is root calls `spawn` itself. Any other calls `send_request`, and the program
that sudo runs for it calls `spawn_as_requested`.
"""

import fcntl
import json
import os
import signal
import socket
import sys
from collections.abc import Mapping, Sequence

from ebpf_trace.launch.protocol.sockets import receive_with_descriptors
from ebpf_trace.linux.spawn import spawn_in_session

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PRESENTATION = ("TERM", "COLORTERM", "NO_COLOR", "COLUMNS", "LANG", "LC_ALL", "LC_CTYPE")


def send_request(link: socket.socket, descriptors: Mapping[int, int]) -> None:
    """Send what the tracer would have inherited from the supervisor, had sudo not come between them."""
    umask = os.umask(0o077)
    os.umask(umask)
    request = {"numbers": list(descriptors), "umask": umask, "environment": _only(_PRESENTATION, os.environ)}
    socket.send_fds(link, [json.dumps(request).encode()], list(descriptors.values()))


def spawn_as_requested(link: socket.socket, arguments: Sequence[str]) -> None:
    """Receive what `send_request` sent, and start the tracer with it."""
    message, descriptors = receive_with_descriptors(link)
    request = json.loads(message)
    os.umask(request["umask"])
    environment = {**os.environ, **_only(_PRESENTATION, request["environment"])}
    spawn(arguments, dict(zip(request["numbers"], descriptors, strict=True)), environment)


def spawn(arguments: Sequence[str], descriptors: Mapping[int, int], environment: Mapping[str, str]) -> int:
    """Start the tracer and return its PID. `descriptors` maps each number in the tracer to one of the caller's."""
    # The sources are first copied above every target, so that no dup2 overwrites the source of a later one.
    with open(os.devnull, "r+b") as null:
        sources = {0: null.fileno(), 1: null.fileno(), **descriptors}  # Standard input and output are the command's.
        copies = {
            number: fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, max(sources) + 1) for number, each in sources.items()
        }
    try:
        return spawn_in_session(
            [sys.executable, "-I", "-m", "ebpf_trace", *arguments],
            {"PATH": _PATH, **_only((*_PRESENTATION, "SUDO_UID", "SUDO_GID"), environment)},
            copies,
            (signal.SIGHUP, signal.SIGINT, signal.SIGTERM),
        )
    finally:
        for copy in copies.values():
            os.close(copy)


def _only(names: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    return {name: environment[name] for name in names if name in environment}
