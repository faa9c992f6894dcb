"""The tracer's process that a supervisor starts for itself.

Root starts it before importing the supervisor, so that the two Pythons load side by side. Keep this module light.
"""

import os
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import count

from ebpf_trace.errors import TraceError
from ebpf_trace.launch.descriptors import descriptor_of, fill_standard_descriptors, inherited_descriptors
from ebpf_trace.launch.protocol.spawn import spawn

Start = Callable[[Sequence[str], Mapping[int, int]], int | None]
"""Given the tracer's arguments and descriptors, it returns the tracer's PID if that is our own child."""


def streams_for(arguments: Sequence[str]) -> tuple[int, ...]:
    """The inherited descriptors that a tracer with these arguments needs: stderr, and any that an option names."""
    fill_standard_descriptors()
    named = {descriptor_of("".join(argument.partition("/")[1:])) for argument in arguments}
    return tuple(sorted({2} | {number for number in inherited_descriptors() if number in named}))


def as_root(arguments: Sequence[str], descriptors: Mapping[int, int]) -> int:
    return spawn(arguments, descriptors, os.environ)


class OwnTracer:
    """It waits for a handover on `link`. With a `listener`, it takes the other ranks' commands too."""

    def __init__(
        self,
        arguments: Sequence[str],
        streams: Sequence[int],
        start: Start = as_root,
        listener: socket.socket | None = None,
    ) -> None:
        self.link, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ends = [far_end, listener] if listener else [far_end]
        free = (number for number in count(3) if number not in streams)
        sockets = {next(free): end.fileno() for end in ends}
        descriptors = {number: number for number in streams} | sockets
        try:
            self._pid = start(["--started-by", ",".join(map(str, sockets)), *arguments], descriptors)
        finally:
            for end in ends:
                end.close()

    def cancel(self) -> None:
        """For one that has been handed no command."""
        if self._pid:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)

    def early_status(self) -> int:
        """For one that has ended without an answer. If it refused its options, it has said why."""
        status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1]) if self._pid else 0
        if status <= 0:
            raise TraceError("the tracer died while it was starting, so the command was not run")
        return status
