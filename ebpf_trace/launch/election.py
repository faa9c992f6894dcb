"""Choosing the one supervisor, of a job step's ranks on this node, that starts the tracer for them all."""

import errno
import hashlib
import os
import socket
import time
from collections.abc import Sequence
from typing import NamedTuple

from ebpf_trace.launch.link import new_socket, peer_of
from ebpf_trace.launch.step import Step

_ATTEMPTS = 200
_RETRY_S = 0.01


class Seat(NamedTuple):
    """With neither socket, the address is someone else's, and this rank needs a tracer of its own."""

    listener: socket.socket | None = None
    """We won. The other ranks wait here for the tracer that we start."""
    link: socket.socket | None = None
    """We lost. This leads to the winner's tracer."""


def address_of(step: Step, tracer_arguments: Sequence[str]) -> str:
    """An abstract address, which leaves nothing behind. Ranks that ask for different things do not share a tracer."""
    pid_namespace = os.stat("/proc/self/ns/pid").st_ino
    key = ascii((step.name, list(tracer_arguments), os.environ.get("SUDO_UID"), pid_namespace))
    return f"\0ebpf-trace/{os.geteuid()}/{hashlib.sha256(key.encode()).hexdigest()[:32]}"


def elect(address: str) -> Seat:
    for _ in range(_ATTEMPTS):
        candidate = new_socket()
        try:
            candidate.bind(address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            candidate.listen(socket.SOMAXCONN)
            return Seat(listener=candidate)
        # Any user can take an abstract address, so neither wait on it nor hand anything over before checking.
        candidate.setblocking(False)
        if candidate.connect_ex(address) == 0:
            if peer_of(candidate).uid == os.geteuid():
                candidate.setblocking(True)
                return Seat(link=candidate)
            candidate.close()
            break
        candidate.close()
        time.sleep(_RETRY_S)  # the winner is between bind and listen, or is just leaving
    return Seat()
