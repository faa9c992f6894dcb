"""Recognising that a launcher has started ebpf-trace once per rank."""

import os

from ebpf_trace.launch.protocol.messages import Step
from ebpf_trace.process.ranks import launcher_of, parent_launcher


def current_step() -> Step | None:
    """None unless this process is one of several ranks."""
    environ = os.environ
    launcher = launcher_of(os.getpid(), environ)
    if launcher is None or (rank := launcher.rank(environ)) is None:
        return None
    size, local_size = launcher.size(environ), launcher.local_size(environ)
    # An interactive shell is no rank. The ranks of an srun inside it inherit its variable, but not its terminal.
    if size == 1 or (launcher.terminal_variable in environ and _has_terminal()):
        return None
    parent = parent_launcher(os.getpid(), environ, launcher)
    pid, start_time = (parent.pid, parent.start_time) if parent else (0, 0.0)
    # The next launch may have the same address, and must not join this one's tracer. The launcher's PID differs.
    unique_id = None if launcher.address_variables or launcher.address_options else launcher.launch_id(environ)
    return Step(unique_id or f"pid {pid}", rank, local_size, size is not None and size == local_size, start_time)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
