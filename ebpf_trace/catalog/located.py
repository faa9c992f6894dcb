"""A TOML table that remembers its position in the file, so that every error can name a line."""

import difflib
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

from ebpf_trace.catalog.patterns import Patterns, problem
from ebpf_trace.errors import UsageError
from ebpf_trace.text import printable

T = TypeVar("T")
P = TypeVar("P", bound=Patterns)

_KINDS = {str: "a string", bool: "true or false", int: "an integer", list: "a list", dict: "a table"}


class Table:
    def __init__(
        self,
        values: dict[str, Any],
        keys: Collection[str] | None,
        source: str,
        lines: Sequence[str],
        start: Callable[[], int] = lambda: 0,
    ) -> None:
        """`keys` are the allowed keys, and None allows any.

        `start` finds the index of the table's first line. That is slow, so it is called only for an error.
        """
        self.values: dict[str, Any] = {key: each.strip() if type(each) is str else each for key, each in values.items()}
        self._source, self._lines, self._start = source, lines, start
        for key in values:
            if keys is not None and key not in keys:
                self.fail(key, f"unknown key {key!r}", suggest(key, keys))

    def _line_of(self, key: str, text: str = "") -> int:
        """Searches the text for a key's line, since tomllib keeps no positions.

        Falls back to the table's first line.
        """
        assigned = re.compile(rf"""(?:^|[{{\[,.])\s*["']?{re.escape(key)}["']?\s*[=.\]]""")
        indices = range(self._start(), len(self._lines))
        first = next((at for at in indices if assigned.search(self._lines[at].partition("#")[0])), None)
        if first is None:
            return self._start()
        return next((at for at in range(first, len(self._lines)) if text in self._lines[at]), first)

    def fail(self, key: str | None, cause: str, cure: str | None = None, text: str = "") -> NoReturn:
        """Raises UsageError with the key's line. For a list that spans several lines, `text` picks the line."""
        line = self._line_of(key, text) if key else self._start()
        raise UsageError(printable(f"{self._source}, line {line + 1}: {cause}"), cure)

    def get(self, key: str, default: T) -> T:
        value: T = self.values.get(key, default)
        if type(value) is not type(default):
            self.fail(key, f"{key} must be {_KINDS[type(default)]}, not {value!r}")
        return value

    def required(self, key: str) -> str:
        return self.get(key, "") or self.fail(key if key in self.values else None, f"{key} is missing")

    def number(self, key: str, lowest: int, highest: int) -> int:
        value = self.get(key, 0)
        if not lowest <= value <= highest:
            self.fail(key, f"{key} must be from {lowest} to {highest}, not {value}")
        return value

    def choice(self, key: str, choices: Collection[T]) -> T:
        value: T = self.values[key]
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            self.fail(key, f"{key} cannot be {value!r}", f"Use one of: {', '.join(map(str, choices))}.")
        return value

    def strings(self, key: str) -> tuple[str, ...]:
        value = self.values.get(key, [])
        values = value if isinstance(value, list) else [value]
        if not all(isinstance(each, str) for each in values):
            self.fail(key, f"{key} must be a string or a list of strings")
        return tuple(each.strip() for each in values)

    def patterns(self, key: str, kind: type[P]) -> P:
        for pattern in self.strings(key):
            if (why := problem(pattern)) and not (key == "files" and "/" in pattern):
                self.fail(key, f"the pattern {pattern!r} in {key} {why}", text=pattern)
        return kind(self.strings(key))

    def table(self, key: str, keys: Collection[str] | None) -> "Table":
        values: dict[str, Any] = self.get(key, {})
        return Table(values, keys, self._source, self._lines, partial(self._line_of, key) if values else self._start)

    def tables(self, key: str, keys: Collection[str]) -> Iterator["Table"]:
        values = self.values.get(key, [])
        if not isinstance(values, list) or not all(isinstance(each, dict) for each in values):
            self.fail(key, f"write {key} as [[{key}]]")
        for index, each in enumerate(values):
            yield Table(each, keys, self._source, self._lines, partial(self._start_of, key, index))

    def _start_of(self, key: str, index: int) -> int:
        starts = [at for at, line in enumerate(self._lines) if "".join(line.split()).startswith(f"[[{key}]]")]
        return starts[index] if index < len(starts) else self._line_of(key)


def suggest(word: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(word, known, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]}?" if nearest else f"Use one of: {', '.join(known)}."
