"""How the tracer's process is started: as root, isolated, in a clean environment and in a session of its own.

In its own session the tracer gets neither Ctrl-C, which the command may survive, nor Ctrl-Z, which would stop it while
it holds the command.
"""

import fcntl
import os
import signal
import sys
from collections.abc import Mapping, Sequence

from ebpf_trace.launch.descriptors import inherited_descriptors
from ebpf_trace.linux.spawn import spawn_in_session

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PRESENTATION = ("TERM", "COLORTERM", "NO_COLOR", "COLUMNS", "LANG", "LC_ALL", "LC_CTYPE")


def presentation(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that say how the user's terminal shows text."""
    return _only(_PRESENTATION, environment)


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
            inherited_descriptors() - copies.keys(),
            (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGCHLD),
        )
    finally:
        for copy in copies.values():
            os.close(copy)


def _only(names: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    return {name: environment[name] for name in names if name in environment}
