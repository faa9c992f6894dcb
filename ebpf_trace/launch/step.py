"""Recognising that a launcher has started ebpf-trace once per rank."""

import os
from dataclasses import dataclass

from ebpf_trace.process.ranks import launcher_of, parent_launcher


@dataclass(frozen=True, slots=True)
class Step:
    """One launch of several ranks, as one of them sees it."""

    name: str
    """The same for all of the launch's ranks on this node, and for no others."""
    rank: int
    local_size: int | None
    one_node: bool
    """Known to have no ranks elsewhere."""
    start_time: float
    """When the launcher's process on this node started, in seconds since the epoch."""


def current_step() -> Step | None:
    """None unless this process is one of several ranks."""
    environ = os.environ
    launcher = launcher_of(os.getpid(), environ)
    if launcher is None or (rank := launcher.rank(environ)) is None:
        return None
    size, local_size = launcher.size(environ), launcher.local_size(environ)
    # An srun inside an interactive shell passes the variable on to its ranks, but not the terminal.
    if size == 1 or (launcher.terminal_variable in environ and _has_terminal()):
        return None
    parent = parent_launcher(os.getpid(), environ, launcher)
    pid, start_time = (parent.pid, parent.start_time) if parent else (0, 0.0)
    # An address is used again by the next launch, which must not join a tracer that is about to end.
    unique_id = None if launcher.address_variables or launcher.address_options else launcher.launch_id(environ)
    return Step(unique_id or f"pid {pid}", rank, local_size, size is not None and size == local_size, start_time)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
