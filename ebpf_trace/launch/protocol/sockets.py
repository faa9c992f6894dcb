"""The Unix sockets between a supervisor and the tracer. They keep messages apart, and can carry descriptors."""

import os
import select
import socket
import struct
from collections.abc import Iterable
from typing import NamedTuple

MAX_MESSAGE_BYTES = 8192
_MAX_DESCRIPTORS = 16


class Peer(NamedTuple):
    pid: int
    uid: int
    gid: int


def peer_of(link: socket.socket) -> Peer:
    """The process at the other end, as the kernel recorded it when it connected, listened or made the pair."""
    return Peer(*struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)))


def readable(descriptors: Iterable[int], timeout_s: float | None = None) -> set[int]:
    """Wait until some of the descriptors can be read. It uses poll, as select cannot take a descriptor past 1,023."""
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return {descriptor for descriptor, _ in poll.poll(None if timeout_s is None else timeout_s * 1000)}


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def receive_with_descriptors(link: socket.socket) -> tuple[bytes, list[int]]:
    message, descriptors, _, _ = socket.recv_fds(link, MAX_MESSAGE_BYTES, _MAX_DESCRIPTORS)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return message, descriptors
