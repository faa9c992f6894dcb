"""Remembering, from run to run, what Python would otherwise work out again each time that the tracer starts.

A .pyc file lacks the methods of dataclasses and named tuples, which are written and compiled at every import. That is a
third of the time to import the tracer, and parsing the catalog's TOML comes on top.
"""

import builtins
import collections
import dataclasses
import marshal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from importlib.util import MAGIC_NUMBER
from types import ModuleType
from typing import Any, TypeVar, cast

from ebpf_trace.cache import Shelf

T = TypeVar("T")

_SHELF = Shelf("memos", 1 << 20)
_open: ContextVar[tuple[dict[str, bytes], dict[str, bytes]] | None] = ContextVar("memos", default=None)
"""The stored results and those that have been used, by their texts."""


@contextmanager
def memos(name: str) -> Iterator[None]:
    """In this block and on this thread, `remembered` uses the results that the last block of this name stored."""
    key = MAGIC_NUMBER + name.encode()
    entry = _SHELF.find(key)
    stored, used = marshal.loads(entry) if entry else {}, dict[str, bytes]()
    # These two modules run the text that they write with a built-in function, which a global of theirs overrides.
    vars(dataclasses)["exec"], vars(collections)["eval"] = partial(_run, "exec"), partial(_run, "eval")
    token = _open.set((stored, used))
    try:
        yield
    finally:
        _open.reset(token)
    if not used.keys() <= stored.keys():
        _SHELF.store(key, marshal.dumps(used))


def remembered(parse: Callable[[str], T], text: str, codec: ModuleType = marshal) -> T:
    """`parse(text)`, which must depend on nothing else. `codec` is `marshal` or `pickle`, whichever can store it."""
    if (found := _open.get()) is None:
        return parse(text)
    stored, used = found
    used[text] = stored.get(text) or codec.dumps(parse(text))
    return cast(T, codec.loads(used[text]))


def _run(mode: str, text: str, *namespaces: Any) -> Any:
    return builtins.eval(remembered(lambda source: compile(source, "<string>", mode), text), *namespaces)
