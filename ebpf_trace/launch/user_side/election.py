"""Electing the supervisor that starts the tracer for all ranks of one launch on this node.

The supervisors all try to bind the same socket address. The one that succeeds has won, and the others connect to it.
"""

import errno
import os
import socket
import time
from collections.abc import Sequence
from typing import NamedTuple

from ebpf_trace.launch.protocol.messages import Step
from ebpf_trace.launch.protocol.sockets import new_socket, peer_of

_ATTEMPTS = 200
_RETRY_S = 0.01


class ElectionResult(NamedTuple):
    """If neither socket is set, another user has the address, and this rank needs a tracer of its own."""

    listener: socket.socket | None = None
    """Set for the winner, which passes it to the tracer. The other supervisors connect to it."""
    link: socket.socket | None = None
    """Set for the others: a connection to the winner's tracer."""


def address_of(step: Step, tracer_arguments: Sequence[str]) -> str:
    """The address is abstract, so it leaves no file behind. Ranks with different options get different addresses."""
    import hashlib  # It loads OpenSSL, and only a supervisor that is one of several ranks needs it.

    pid_namespace = os.stat("/proc/self/ns/pid").st_ino
    key = ascii((step.name, list(tracer_arguments), os.environ.get("SUDO_UID"), pid_namespace))
    return f"\0ebpf-trace/{os.geteuid()}/{hashlib.sha256(key.encode()).hexdigest()[:32]}"


def elect(address: str) -> ElectionResult:
    for _ in range(_ATTEMPTS):
        candidate = new_socket()
        try:
            candidate.bind(address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            candidate.listen(socket.SOMAXCONN)
            return ElectionResult(listener=candidate)
        # Any user can bind an abstract address. So do not block on it, and check its owner before sending anything.
        candidate.setblocking(False)
        if candidate.connect_ex(address) == 0:
            if peer_of(candidate).uid == os.geteuid():
                candidate.setblocking(True)
                return ElectionResult(link=candidate)
            candidate.close()
            break
        candidate.close()
        time.sleep(_RETRY_S)  # the winner is between bind and listen, or is just leaving
    return ElectionResult()
