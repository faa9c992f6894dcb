"""The libraries that a run traces, chosen by name."""

import difflib
import pickle
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from ebpf_trace import PROBES
from ebpf_trace.cache import stamp
from ebpf_trace.catalog.library import LibrarySpec, Written, nothing_written
from ebpf_trace.catalog.model import Api
from ebpf_trace.catalog.parse import read_library
from ebpf_trace.catalog.roles import PARALLEL, Role, catalog_files, with_role
from ebpf_trace.errors import UsageError
from ebpf_trace.memos import remembered


@dataclass(frozen=True, slots=True)
class Catalog:
    libraries: tuple[LibrarySpec, ...]
    """The libraries that --lib chose."""
    markers: tuple[LibrarySpec, ...] = ()
    """Marker libraries. They are probed in a traced process, but having one is no reason to trace a process."""
    requests: tuple[LibrarySpec, ...] = ()
    """The libraries of --probe and --probes.

    One that has a built-in library's name asks for functions of that library.
    """
    notes: tuple[str, ...] = ()
    specs: Mapping[str, LibrarySpec] = field(init=False, repr=False, compare=False)
    """Every library that a function may belong to, by name."""

    def __post_init__(self) -> None:
        by_name = {library.name: library for library in built_in()}
        bases = (by_name.get(request.name, request) for request in self.requests)
        object.__setattr__(self, "specs", {spec.name: spec for spec in (*self.libraries, *self.markers, *bases)})

    def with_role(self, *roles: Role) -> set[str]:
        """The names of this catalog's libraries that have any of these roles."""
        return {name for name, spec in self.specs.items() if not spec.roles.isdisjoint(roles)}

    def with_plugin(self, file_name: str) -> list[str]:
        """The names of the libraries that load a file of this name as a part of themselves."""
        return [name for name, spec in self.specs.items() if file_name in spec.plugins]

    @property
    def names(self) -> list[str]:
        """The names of the libraries that the user asked for."""
        return list(dict.fromkeys(spec.name for spec in (*self.libraries, *self.requests)))

    @property
    def runtimes(self) -> set[str]:
        """The names of the parallel libraries. They are known to handle their own errors and thread cancellation."""
        return self.with_role(*PARALLEL)

    @property
    def embedded(self) -> set[str]:
        """The names of the libraries that are only a small part of their files."""
        return {name for name, spec in self.specs.items() if spec.embedded}

    @property
    def cxx_parts(self) -> set[str]:
        """`recognise` must be given the mangled symbols that contain one of these, besides the plain ones."""
        return {part for spec in self.specs.values() for part in spec.cxx}

    @property
    def readers(self) -> set[str]:
        rules = [rule for spec in (*self.specs.values(), *self.requests) for rule in spec.rules]
        return {rule.reader for rule in rules if rule.reader} | {"value" for rule in rules if "value" in rule.fields}

    def requests_in(self, defined: Collection[str], imports: Collection[str], file_name: str) -> list[LibrarySpec]:
        return [request for request in self.requests if request.is_in(defined, imports, file_name)]

    def recognise(
        self, defined: Collection[str], imports: Collection[str], file_name: str, written: Written = nothing_written
    ) -> dict[str, Api]:
        """Finds the functions to trace in a file, by symbol.

        Among symbols at one address, the first has the best name.
        """
        requests = self.requests_in(defined, imports, file_name)
        found: dict[str, Api] = {}
        variants = (library for library in built_in() if library.variant_of)
        imitated = {each.variant_of for each in variants if each.is_in(defined, imports, file_name)}
        bases = {request.name: self.specs[request.name] for request in requests if request.name not in imitated}
        for library in (each for each in (*self.libraries, *self.markers) if each.name not in imitated):
            for symbol, api in library.recognise(defined, imports, file_name, written).items():
                known = found.setdefault(symbol, api)
                if api.is_marker and not known.reader_config and not known.binding:
                    # MPI_Pcontrol is both a marker and an MPI call with a row.
                    found[symbol] = replace(known, reader_config=api.reader_config)
        for library in (base for base in bases.values() if not base.own and base not in self.libraries):
            for symbol, api in library.recognise(defined, imports, file_name, written).items():
                if api.support or any(api.name in request.functions for request in requests):
                    found.setdefault(symbol, replace(api, listed=False))
        for request in requests:
            found = {symbol: request.amend(api) for symbol, api in found.items()}
            for symbol, api in request.recognise(defined, imports, file_name, written).items():
                found.setdefault(symbol, api)
        return found


@cache
def built_in() -> tuple[LibrarySpec, ...]:
    with_role()  # What it parses is remembered only if that is done now.
    sources = [*catalog_files().values(), *Path(__file__).parent.glob("*.py")]
    version = ascii(sorted(stamp(str(path)) for path in sources))
    return remembered(lambda _: tuple(map(read_library, catalog_files().values())), version, pickle)


def load(names: Iterable[str] = (), regions: bool = False, pauses: bool = False) -> Catalog:
    """Builds the catalog for --lib.

    `names` may hold aliases and commas, in any letter case. If it is empty, the default libraries are chosen.
    """
    words = [word.strip() for name in names for word in name.split(",")]
    libraries = map(_find, filter(None, words)) if words else (library for library in built_in() if library.default)
    chosen = {library.name: library for library in libraries}
    if not chosen:
        raise UsageError("--lib names no library", _choices())
    markers = [each for each in built_in() if regions and Role.MARKERS in each.roles and each.name not in chosen]
    if pauses:
        markers.append(read_library(PROBES / "catalog/optional/pauses.toml"))
    return Catalog(tuple(chosen.values()), tuple(markers))


def known_as(word: str) -> LibrarySpec | None:
    key = word.lower().partition(".so")[0]
    return _by_name().get(key) or _by_name().get(key.removeprefix("lib"))


@cache
def _by_name() -> dict[str, LibrarySpec]:
    return {name: library for library in built_in() for name in (library.name, *library.aliases)}


def _find(word: str) -> LibrarySpec:
    if library := known_as(word):
        return library
    nearest = difflib.get_close_matches(word.lower().removeprefix("lib"), _by_name(), n=1, cutoff=0.5)
    hint = f"Did you mean {_by_name()[nearest[0]].name}? " if nearest else ""
    raise UsageError(f"unknown library {word!r}", hint + _choices())


def _choices() -> str:
    return f"--lib takes {', '.join(library.name for library in built_in())}. For any other, use --probe."
