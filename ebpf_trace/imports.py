"""Importing many modules quickly."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """Keeps the garbage collector away from all that exists at the end of the block, for good.

    Modules make many objects and no garbage. The collector would walk them again and again, which takes time, and
    makes a forked child copy their pages. Use it only before any process is traced: a frozen cycle is never freed.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
