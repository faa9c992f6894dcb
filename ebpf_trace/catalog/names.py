"""Patterns as a user types them: for functions of C, C++ and Fortran, and for files."""

import os
import re
from collections.abc import Callable, Iterator

from ebpf_trace.catalog.patterns import Patterns, expression

_OPERATOR = re.compile(r"\boperator(\(\)|\[\]|[^\w\s(]+| [^(]+)")
_ANONYMOUS = "(anonymous namespace)::"


class Names(Patterns):
    """Also matches a function by the shorter names that a programmer would call it."""

    @property
    def fullmatch(self) -> Callable[[str], object]:
        return self.__contains__

    def __contains__(self, name: str) -> bool:
        if "(" not in name and not name.endswith("_"):
            return self._regex.fullmatch(name) is not None
        return any(map(self._regex.fullmatch, short_names(name)))


def short_names(name: str) -> Iterator[str]:
    """`int ns::f<int>(int)` is also `ns::f<int>(int)`, `ns::f<int>` and `ns::f`. Fortran's `solve_` is `solve`."""
    yield name
    if "(" not in name:
        if name.endswith("_"):
            yield name[:-1]
        return
    name = re.sub(r"\[abi:\w+\]| \[(base|deleting)\]$", "", name.replace(_ANONYMOUS, ""))
    # Hide the brackets and spaces in an operator's name from the scan below.
    masked = _OPERATOR.sub(lambda match: "x" * len(match[0]), name)
    start, depth, plain = 0, 0, ""
    for at, char in enumerate(masked):
        if char == "(" and not depth:
            # A lambda or another local entity must not match the name of the function around it.
            if not re.search(r"\)[ a-z&]*::", masked[at:]):
                yield from (name[start:], name[start:at], plain)
            return
        if char in "<>":
            depth += 1 if char == "<" else -1
        elif char == " " and not depth:
            start, plain = at + 1, ""
        elif not depth:
            plain += name[at]


class FileNames(Patterns):
    """Matches a mapped file such as libfoo.so.1.2 by foo, libfoo, libfoo.so, or the path of a link to it."""

    def _expression(self, pattern: str) -> str:
        if "/" in pattern:
            return re.escape(os.path.basename(os.path.realpath(os.path.expanduser(pattern))))
        name = expression(pattern)
        # A Python wheel adds a hash to the names of the libraries that it brings.
        return rf"{name}(?:\.[0-9.]+)?|(?:lib)?{name}(?:-[0-9a-f.]+|\.cpython-[^.]+)?\.so(?:\..*)?"
