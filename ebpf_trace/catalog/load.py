"""The libraries that a run traces, chosen by name."""

import difflib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache

from ebpf_trace import PROBES
from ebpf_trace.catalog.library import LibrarySpec
from ebpf_trace.catalog.model import Api
from ebpf_trace.catalog.parse import read_library
from ebpf_trace.errors import UsageError


@dataclass(frozen=True, slots=True)
class Catalog:
    libraries: tuple[LibrarySpec, ...]

    def recognise(self, defined: Collection[str], imports: Collection[str], file_name: str) -> dict[str, Api]:
        """The functions to trace in a file, by symbol. Of symbols that share an address, the first names it best."""
        found: dict[str, Api] = {}
        for library in self.libraries:
            for symbol, api in library.recognise(defined, imports, file_name).items():
                found.setdefault(symbol, api)
        return found


@cache
def built_in() -> tuple[LibrarySpec, ...]:
    return tuple(read_library(path) for path in sorted((PROBES / "catalog").glob("*.toml")))


def load(names: Iterable[str] = ()) -> Catalog:
    """`names` are as typed after --lib: aliases, commas, any case. None at all means the default set."""
    words = [word.strip() for name in names for word in name.split(",")]
    if not words:
        return Catalog(tuple(library for library in built_in() if library.default))
    chosen = {library.name: library for library in map(_find, filter(None, words))}
    if not chosen:
        raise UsageError("--lib names no library", _choices())
    return Catalog(tuple(chosen.values()))


def _find(word: str) -> LibrarySpec:
    known = {name: library for library in built_in() for name in (library.name, *library.aliases)}
    key = word.lower().partition(".so")[0]
    key = key if key in known else key.removeprefix("lib")
    if key in known:
        return known[key]
    nearest = difflib.get_close_matches(key, known, n=1, cutoff=0.5)
    hint = f"Did you mean {known[nearest[0]].name}? " if nearest else ""
    raise UsageError(f"unknown library {word!r}", hint + _choices())


def _choices() -> str:
    return f"--lib takes {', '.join(library.name for library in built_in())}."
