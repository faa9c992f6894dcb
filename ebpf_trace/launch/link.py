"""What a supervisor and the tracer say to each other, over a Unix socket.

The supervisor sends a `Handover`. The tracer answers `go` once it holds the command, and `ended` before it hangs up.
The supervisor shuts its side when the command has ended; its death looks the same.
"""

import json
import os
import select
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import NamedTuple

from ebpf_trace.launch.step import Step

_MAX_MESSAGE_BYTES = 8192
_MAX_STREAMS = 16
_GO = b"go"


class Peer(NamedTuple):
    pid: int
    uid: int
    gid: int


def peer_of(link: socket.socket) -> Peer:
    """Who connected, listened or made the pair, as the kernel saw it."""
    return Peer(*struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)))


def readable(descriptors: Iterable[int], timeout_s: float | None = None) -> set[int]:
    """Not through select, which cannot name a descriptor past 1,023."""
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return {descriptor for descriptor, _ in poll.poll(None if timeout_s is None else timeout_s * 1000)}


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


@dataclass(frozen=True, slots=True)
class Handover:
    pid: int
    """The command, which waits before its exec."""
    description: str
    job: str | None
    step: Step | None
    streams: tuple[int, ...]
    """The supervisor's descriptors that the tracer writes to or reads: stderr, and any that an option names."""

    def send(self, link: socket.socket) -> None:
        socket.send_fds(link, [json.dumps(asdict(self)).encode()], self.streams)

    @classmethod
    def receive(cls, link: socket.socket) -> tuple["Handover", list[int]]:
        """Also returns our copies of the streams. Raises ValueError for anything but a handover."""
        message, copies = receive_with_descriptors(link)
        try:
            fields = json.loads(message)
            step = Step(**fields["step"]) if fields["step"] else None
            streams = tuple(number for number, _ in zip(fields["streams"], copies, strict=True))
            return cls(int(fields["pid"]), fields["description"], fields["job"], step, streams), copies
        except (KeyError, TypeError, ValueError) as error:
            for copy in copies:
                os.close(copy)
            raise ValueError("not a handover") from error


def receive_with_descriptors(link: socket.socket) -> tuple[bytes, list[int]]:
    message, descriptors, _, _ = socket.recv_fds(link, _MAX_MESSAGE_BYTES, _MAX_STREAMS)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return message, descriptors


def send_go(link: socket.socket) -> None:
    _send(link, _GO)


def send_ended(link: socket.socket, status: int) -> None:
    _send(link, b"%d" % status)


def _send(link: socket.socket, message: bytes) -> None:
    with suppress(ConnectionError):  # the supervisor may have been killed
        link.send(message, socket.MSG_NOSIGNAL)


class Answer(NamedTuple):
    """With neither field set, the tracer has hung up."""

    go: bool = False
    status: int | None = None


def receive_answer(link: socket.socket) -> Answer:
    try:
        message = link.recv(_MAX_MESSAGE_BYTES)
    except ConnectionResetError:
        return Answer()
    return Answer(message == _GO, int(message) if message.isdigit() else None)
