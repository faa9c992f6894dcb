"""The value that a probe file asks to log with each call, and the C types that it can have."""

import os
import re
from dataclasses import dataclass

SOURCES = ("argument", "pointee", "strlen", "pid", "result")
"""In the order of `enum value_source` in probes/readers/value.h."""

_NAMED = {
    (1, False): "bool _Bool",
    (4, True): "pid_t MPI_Fint",
    (4, False): "mode_t uid_t gid_t socklen_t useconds_t",
    (8, True): "ssize_t off_t off64_t time_t ptrdiff_t intptr_t intmax_t MPI_Aint MPI_Count MPI_Offset",
    (8, False): "size_t uintptr_t uintmax_t dev_t ino_t nfds_t pthread_t",
}
_TYPEDEFS = {name: shape for shape, names in _NAMED.items() for name in names.split()} | {
    f"{'' if signed else 'u'}int{8 * size}_t": (size, signed) for size in (1, 2, 4, 8) for signed in (True, False)
}
_SIZES = {"char": 1, "short": 2, "long": 8, "int": 4, "unsigned": 4, "signed": 4}
QUALIFIERS = frozenset(("const", "volatile", "register", "restrict", "__restrict"))


@dataclass(frozen=True, slots=True)
class Value:
    source: str
    argument: int = 0
    """The argument's number, counted from 1 among those that are integers or pointers."""
    bytes: int = 8
    signed: bool = False
    steady: bool = False
    """The call does not change the value, so the reader can try again at return if it could not read it at entry."""


def integer_type(text: str) -> tuple[int, bool] | None:
    """A C type's size in bytes, and whether it is signed. None unless it is a pointer or a known integer type."""
    if "*" in text:
        return 8, False
    words = [word for word in re.findall(r"\S+", text) if word not in QUALIFIERS]
    if len(words) == 1 and words[0] in _TYPEDEFS:
        return _TYPEDEFS[words[0]]
    if words[:1] == ["enum"]:
        return 4, True
    if not words or not _SIZES.keys() >= set(words):
        return None
    unsigned = "unsigned" in words or (words == ["char"] and os.uname().machine == "aarch64")
    return next(size for word, size in _SIZES.items() if word in words), not unsigned
