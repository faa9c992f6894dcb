"""Name patterns: shell globs with {a,b} alternatives."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

_WILDCARDS = {"*": ".*", "?": ".", "{": "(?:", "}": ")"}
_PLAIN = re.compile(r"[^{}()<>,]+")
_MOST_CHARS = 2048
_MOST_BRACES = 32


def _scan(pattern: str) -> Iterator[tuple[str, int, bool]]:
    """Yields each character, the depth of braces after it, and whether it is a comma that separates patterns.

    Commas inside C++'s ( ) and < > do not.
    """
    brackets = [0]
    for char in pattern:
        if char == "{":
            brackets.append(0)
        elif char == "}" and brackets:
            brackets.pop()
        elif brackets:
            brackets[-1] = max(brackets[-1] + (char in "(<") - (char in ")>"), 0)
        yield char, len(brackets) - 1, char == "," and not any(brackets[-1:])


def alternatives(pattern: str, most: int = 64) -> list[str] | None:
    """A valid pattern with its braces multiplied out. None if that makes more than `most`."""
    done, pending = [], [pattern]
    while pending:
        text = pending.pop()
        if (start := text.find("{")) < 0:
            done.append(text)
            continue
        end = next(at for at, (_, depth, _) in enumerate(_scan(text)) if at > start and not depth)
        inner = "".join("\n" if comma and not depth else char for char, depth, comma in _scan(text[start + 1 : end]))
        pending += (text[:start] + each + text[end + 1 :] for each in inner.split("\n"))
        if len(done) + len(pending) > most:
            return None
    return done


def split(text: str) -> list[str]:
    """Splits a comma-separated list of patterns."""
    marked = "".join("\n" if separates and not depth else char for char, depth, separates in _scan(text))
    return [pattern.strip() for pattern in marked.split("\n") if pattern.strip()] or [""]


def problem(pattern: str) -> str | None:
    """Says what is wrong with a pattern. None if it is valid."""
    if len(pattern) > _MOST_CHARS:
        return f"is longer than {_MOST_CHARS:,} characters"
    depth = 0
    for _, depth, separates in _scan(_PLAIN.sub("", pattern)):
        if not 0 <= depth <= _MOST_BRACES:
            break
        if separates and not depth:
            return "has a comma outside { }"
    return "has unbalanced { }" if depth else None if pattern else "is empty"


def expression(pattern: str) -> str:
    chars = _scan(re.sub(r"\*+", "*", pattern))
    return "".join("|" if separates else _WILDCARDS.get(char) or re.escape(char) for char, _, separates in chars)


class Patterns:
    """Matches a name against several patterns. They are compiled at first use, because most runs meet few libraries."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self.patterns = tuple(patterns)

    def _expression(self, pattern: str) -> str:
        return expression(pattern)

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return re.compile("|".join(map(self._expression, self.patterns)) or "(?!)")

    @property
    def fullmatch(self) -> Callable[[str], object]:
        """The same test as `in`, in the form that is quickest for `filter`."""
        return self._regex.fullmatch

    def __contains__(self, name: str) -> bool:
        return self._regex.fullmatch(name) is not None

    def __bool__(self) -> bool:
        return bool(self.patterns)
