"""The messages between a supervisor and the tracer.

1. The supervisor sends a `Handover`, which names its command.
2. The tracer answers `go` once it holds the command. The supervisor then lets the command exec.
3. The supervisor shuts down its end of the socket when the command has ended. Its death looks the same.
4. The tracer sends `ended`, with its own exit status, and closes the socket.
"""

import json
import os
import socket
from contextlib import suppress
from typing import NamedTuple

from ebpf_trace.launch.protocol.sockets import MAX_MESSAGE_BYTES, receive_with_descriptors

_GO = b"go"


class Step(NamedTuple):
    """A launch that runs ebpf-trace once per rank, as one of its ranks sees it."""

    name: str
    """The same for all of the launch's ranks on this node, and for no others."""
    rank: int
    local_size: int | None
    one_node: bool
    """True if the launch is known to have no ranks on other nodes."""
    start_time: float
    """When the launcher's process on this node started, in seconds since the epoch."""


class Handover(NamedTuple):
    """A supervisor's request that the tracer trace its command."""

    pid: int
    """The command's process, which has been forked and waits before its exec."""
    description: str
    job: str | None
    step: Step | None
    streams: tuple[int, ...]
    """The supervisor's descriptors that the tracer writes to or reads: stderr, and any that an option names."""

    def send(self, link: socket.socket) -> None:
        socket.send_fds(link, [json.dumps(self._asdict()).encode()], self.streams)

    @classmethod
    def receive(cls, link: socket.socket) -> tuple["Handover", list[int]]:
        """Also returns the receiver's descriptors for `streams`. Raises ValueError for any other message.

        Raises BrokenPipeError if the supervisor has gone without sending one.
        """
        message, copies = receive_with_descriptors(link)
        if not (message or copies):
            raise BrokenPipeError
        try:
            fields = json.loads(message)
            step = Step(*fields["step"]) if fields["step"] else None
            streams = tuple(number for number, _ in zip(fields["streams"], copies, strict=True))
            return cls(int(fields["pid"]), fields["description"], fields["job"], step, streams), copies
        except (KeyError, TypeError, ValueError) as error:
            for copy in copies:
                os.close(copy)
            raise ValueError("not a handover") from error


def send_go(link: socket.socket) -> None:
    _send(link, _GO)


def send_ended(link: socket.socket, status: int) -> None:
    _send(link, b"%d" % status)


def _send(link: socket.socket, message: bytes) -> None:
    with suppress(ConnectionError):  # the supervisor may have been killed
        link.send(message, socket.MSG_NOSIGNAL)


class Answer(NamedTuple):
    """A message from the tracer. With neither field set, the tracer has closed the socket."""

    go: bool = False
    status: int | None = None


def receive_answer(link: socket.socket) -> Answer:
    try:
        message = link.recv(MAX_MESSAGE_BYTES)
    except ConnectionResetError:
        return Answer()
    return Answer(message == _GO, int(message) if message.isdigit() else None)
