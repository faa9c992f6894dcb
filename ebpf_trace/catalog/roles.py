"""What each library is for. Code asks for a library's role, and never tests its name.

The functions here answer for the built-in libraries, by the name that a profile stores. They parse only the top of
each catalog file, so a report does not pay for loading the whole catalog.
"""

import re
import tomllib
from collections.abc import Mapping
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Any

from ebpf_trace import PROBES
from ebpf_trace.memos import remembered


class Role(StrEnum):
    """A word of a catalog file's `roles` key."""

    RANKS = "ranks"
    """A process that uses the library is a rank, and its time in the library is time spent waiting for other ranks."""
    MESSAGES = "messages"
    """A send or a receive blocks until its peer takes part, so a cycle of such calls is a deadlock."""
    ASYNCHRONOUS = "asynchronous"
    """Its collectives, sends and receives only start an operation. The rank waits for that in another call."""
    THREADS = "threads"
    """A threading runtime: it runs the program's code on a team of threads."""
    GPU_RUNTIME = "gpu_runtime"
    """It launches kernels, copies memory and waits for a GPU. Its catalog file has a [gpu] table."""
    GPU_COLLECTIVES = "gpu_collectives"
    """It enqueues communication between GPUs."""
    MARKERS = "markers"
    """Its functions mark regions or pauses, and have no rows of their own."""


GPU = (Role.GPU_RUNTIME, Role.GPU_COLLECTIVES)
"""The roles whose calls may wait for a GPU."""
PARALLEL = (Role.RANKS, Role.THREADS, *GPU)
"""The roles that make a process part of a parallel job."""


@cache
def with_role(*roles: Role) -> frozenset[str]:
    """The names of the built-in libraries that have any of these roles."""
    return frozenset(name for name, keys in _top_keys().items() if not set(roles).isdisjoint(keys.get("roles", ())))


def title_of(lib: str) -> str:
    """A library's name for people. A profile may name one that this version does not have."""
    return str(_top_keys().get(lib, {}).get("title", lib))


@cache
def loaders() -> Mapping[str, str]:
    """By the Python file in which a rank waits for its workers' batches, the name of that data loader."""
    return {module: name for keys in _top_keys().values() for module, name in keys.get("loaders", {}).items()}


def library_by_prefix(function: str) -> str | None:
    """The built-in library whose functions start as this one's name does."""
    match = _prefixes().match(function)
    return list(_top_keys())[int(match.lastgroup[1:])] if match and match.lastgroup else None


@cache
def catalog_files() -> Mapping[str, Path]:
    """Each built-in library's file, which is named after the library."""
    return {path.stem: path for path in sorted((PROBES / "catalog").glob("*.toml"))}


@cache
def _top_keys() -> Mapping[str, Mapping[str, Any]]:
    """TOML puts a file's own keys before its first table."""
    texts = {name: path.read_text(encoding="utf-8") for name, path in catalog_files().items()}
    return {name: remembered(tomllib.loads, text.partition("\n[")[0]) for name, text in texts.items()}


@cache
def _prefixes() -> re.Pattern[str]:
    numbered = enumerate(_top_keys().values())
    return re.compile("|".join(f"(?P<_{number}>{keys['prefix']})" for number, keys in numbered if "prefix" in keys))
