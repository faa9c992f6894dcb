"""Finds, in a Python file, the loops that only wait. It runs in a confined child, with the user's rights.

A Python loop keeps its variables on the heap, so no stack shows whether it gets anywhere. Its source does: a `while`
that only tests and sleeps changes nothing, however often it goes round.
"""

import ast
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_MOST_BYTES = 4 << 20
_TESTS = frozenset(
    {"is_set", "locked", "empty", "full", "is_alive", "done", "ready", "is_completed", "exists", "isfile", "is_file"}
    | {"len", "Test", "Testall", "Iprobe", "iprobe"}
)
"""Functions that by convention only answer a question. Any other call may do work, or read a clock."""


def answer(request: Any) -> Iterator[list[tuple[int, int, bool]]]:
    """A file that is newer than the process may not be what it runs, so it has no such loops."""
    with suppress(OSError, ValueError, SyntaxError, RecursionError, MemoryError):
        yield waiting_loops(_source(request["path"], request["started"]))


def _source(path: str, started: float) -> bytes:
    # The process's root is our working directory.
    with open(os.open(path.lstrip("/"), os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
        found = os.fstat(file.fileno())
        return file.read(_MOST_BYTES) if stat.S_ISREG(found.st_mode) and found.st_mtime <= started else b""


def waiting_loops(source: bytes) -> list[tuple[int, int, bool]]:
    """Each one's first and last line, and whether it is only a sleep with no end."""
    loops = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.While))
    return [(loop.lineno, loop.body[-1].end_lineno or 0, _only_sleeps(loop)) for loop in loops if _only_waits(loop)]


def _only_sleeps(loop: ast.While) -> bool:
    return isinstance(loop.test, ast.Constant) and all(isinstance(each, ast.Expr) for each in loop.body)


def _only_waits(node: ast.stmt) -> bool:
    match node:
        case ast.While(test, body) | ast.If(test, body, []):
            return _only_tests(test) and all(map(_only_waits, body))
        case ast.Expr(ast.Call(function, arguments)):
            return _name(function) in ("sleep", "sched_yield") and all(map(_only_tests, arguments))
    return isinstance(node, ast.Pass | ast.Continue | ast.Break)


def _only_tests(expression: ast.expr) -> bool:
    return not any(
        isinstance(node, ast.NamedExpr | ast.Await | ast.Yield | ast.YieldFrom)
        or (isinstance(node, ast.Call) and _name(node.func) not in _TESTS)
        for node in ast.walk(expression)
    )


def _name(function: ast.expr) -> str | None:
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", None)
