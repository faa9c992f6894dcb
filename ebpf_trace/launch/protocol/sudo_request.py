"""Passing to the tracer, past sudo, what it would have inherited from the supervisor.

A supervisor that is not root calls `send_request`. The program that sudo runs for it calls `spawn_as_requested`.
"""

import json
import os
import socket
from collections.abc import Mapping, Sequence

from ebpf_trace.launch.protocol.sockets import receive_with_descriptors
from ebpf_trace.launch.protocol.spawn import presentation, spawn


def send_request(link: socket.socket, descriptors: Mapping[int, int]) -> None:
    umask = os.umask(0o077)
    os.umask(umask)
    request = {"numbers": list(descriptors), "umask": umask, "environment": presentation(os.environ)}
    socket.send_fds(link, [json.dumps(request).encode()], list(descriptors.values()))


def spawn_as_requested(link: socket.socket, arguments: Sequence[str]) -> None:
    message, descriptors = receive_with_descriptors(link)
    request = json.loads(message)
    os.umask(request["umask"])
    environment = {**os.environ, **presentation(request["environment"])}
    spawn(arguments, dict(zip(request["numbers"], descriptors, strict=True)), environment)
