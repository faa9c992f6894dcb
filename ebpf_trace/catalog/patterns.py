"""Name patterns: shell globs with {a,b} alternatives."""

import re
from collections.abc import Iterable
from functools import cached_property

_WILDCARDS = {"*": ".*", "?": ".", "{": "(?:", ",": "|", "}": ")"}


def problem(pattern: str) -> str | None:
    """Why `pattern` is none, or None if it is one."""
    depth = 0
    for char in pattern:
        depth += (char == "{") - (char == "}")
        if depth < 0:
            break
        if char == "," and not depth:
            return "has a comma outside { }"
    return "has unbalanced { }" if depth else None if pattern else "is empty"


class Patterns:
    """Any of several patterns. They are compiled at first use, as most runs meet few of the libraries."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self.patterns = tuple(patterns)

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        sources = ("".join(_WILDCARDS.get(char) or re.escape(char) for char in each) for each in self.patterns)
        return re.compile("|".join(sources) or "(?!)")

    def __contains__(self, name: str) -> bool:
        return self._regex.fullmatch(name) is not None

    def __bool__(self) -> bool:
        return bool(self.patterns)
