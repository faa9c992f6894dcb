"""Finds the file that holds a process's CPython interpreter."""

import re
from typing import NamedTuple

from ebpf_trace.linux import procfs
from ebpf_trace.linux.maps import Mapping
from ebpf_trace.process.handle import ProcessHandle

_NAME = re.compile(r"(?:lib)?python(?:3(?:\.\d+[dmt]*)?)?(?:\.so[.\d]*)?|libpython3\.\d+[dmt]*-\w+\.so[.\d]*")
_VERSION = re.compile(r"python3\.(\d+)|\.cpython-3(\d+)")
_BSS_BYTES = 1 << 20
"""More than any interpreter has."""


class Interpreter(NamedTuple):
    first: Mapping
    """The start of its file."""
    minor: int | None
    """The 12 of 3.12, if the name of a mapped file tells."""
    code: range
    variables: range
    """The addresses of its static variables."""

    @property
    def module(self) -> str:
        """The name of its file."""
        return self.first.path.rpartition("/")[2]

    def is_gil(self, address: int) -> bool:
        """Whether a blocked thread waits for the GIL, given the first argument of its system call.

        The GIL is the only futex among the static variables that a thread waits on for long. Python's other locks are
        on the heap or on a stack. This needs no symbol, and Debian's interpreter has none for `take_gil`.
        """
        return address in self.variables


def is_interpreter(file_name: str) -> bool:
    """Whether a mapped file is named like CPython's executable or library."""
    return bool(_NAME.fullmatch(file_name))


def find(process: ProcessHandle) -> Interpreter | None:
    """Raises what the handle does. Where the executable only starts libpython, that is the larger of the two."""
    mappings = process.mappings()
    named = [each for each in mappings if is_interpreter(each.path.rpartition("/")[2])]
    code = max((each for each in named if each.executable), key=lambda each: each.end - each.start, default=None)
    if not code:
        return None
    theirs = [each for each in named if each.file == code.file]
    first, last = theirs[0], theirs[-1]
    versions = (_VERSION.search(each.path) for each in (first, *mappings))
    minor = next((int(found[1] or found[2]) for found in versions if found), None)
    return Interpreter(first, minor, range(code.start, code.end), range(last.start, _end_of_bss(process.pid, last.end)))


def _end_of_bss(pid: int, start: int) -> int:
    """The variables that start as zeros are in the next mapping, which has no file."""
    try:
        found = re.search(rb"^0*%x-(\w+) rw-p \w+ 00:00 0 *$" % start, procfs.read(f"/proc/{pid}/maps"), re.MULTILINE)
    except OSError:
        return start
    return min(int(found[1], 16), start + _BSS_BYTES) if found else start
