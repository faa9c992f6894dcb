"""The descriptors that ebpf-trace inherits."""

import os
import re
from contextlib import suppress

_NUMBERED = re.compile(r"/(?:dev|proc/self)/fd/([0-9]{1,9})")
_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}


def descriptor_of(name: str) -> int | None:
    """The inherited descriptor that a name such as /dev/stdout stands for."""
    numbered = _NUMBERED.fullmatch(name)
    return int(numbered[1]) if numbered else _STREAMS.get(name)


def fill_standard_descriptors() -> None:
    """Open /dev/null on any closed standard stream, so that no file or socket gets its number. An exec closes it."""
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(number)


def inherited_descriptors() -> set[int]:
    """Those that an exec would leave open."""
    found = set()
    for number in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # The descriptor that read the directory is closed by now.
            if os.get_inheritable(number):
                found.add(number)
    return found
