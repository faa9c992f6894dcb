"""One library of the catalog, and how its functions are picked out of a file's symbols."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ebpf_trace.catalog.hazards import KEEP_RETURN_ADDRESS
from ebpf_trace.catalog.model import MARKER_READERS, Api
from ebpf_trace.catalog.patterns import Patterns
from ebpf_trace.catalog.readers import UNREAD_MARKER, reader_config
from ebpf_trace.catalog.roles import Role, library_by_prefix

Written = Callable[[Patterns], Mapping[str, str]]
"""Returns demangled names by symbol: at least those of a file's mangled symbols that may match the patterns."""


def nothing_written(_: Patterns) -> Mapping[str, str]:
    return {}


@dataclass(frozen=True, slots=True)
class Spelling:
    """One way in which a function's name becomes a symbol, such as PMPI_Send or mpi_send_ for MPI_Send."""

    symbol: re.Pattern[str]
    name: str
    """The reported name, with the expression's named groups in braces."""
    case: str | None = None
    """The str method that is applied to the group `name`."""
    binding: bool = False
    form: str = "plain"
    """Lets a rule tell argument layouts apart, as in MPI_Send and MPI_Send_c."""

    @property
    def is_as_written(self) -> bool:
        return self == AS_WRITTEN

    def read(self, symbol: str) -> "Spelled | None":
        match = self.symbol.fullmatch(symbol)
        if match is None:
            return None
        groups = match.groupdict("")
        if self.case:
            groups["name"] = getattr(groups["name"], self.case)()
        return Spelled(symbol, self.name.format_map(groups), self, bool(groups.get("profiling")))


class Spelled(NamedTuple):
    symbol: str
    name: str
    spelling: Spelling
    profiling: bool


AS_WRITTEN = Spelling(re.compile(r"(?P<name>[^.]+)"), "{name}")
"""The spelling of a library that lists none.

It leaves out symbols with a dot, such as f.cold, which are pieces that the compiler split off.
"""
_CLONE = replace(AS_WRITTEN, form="clone")
"""The spelling of a compiler's copy of a whole function. The copy may take different arguments."""


@dataclass(frozen=True, slots=True)
class Rule:
    """Sets fields of `Api` for the functions that it names. Later rules override earlier ones."""

    names: Patterns
    fields: Mapping[str, Any]
    forms: frozenset[str] = frozenset()
    reader: str | None = None
    settings: Mapping[str, int] = field(default_factory=dict)
    refines: bool = False
    """The settings amend those of an earlier rule for the same reader, and do nothing where there is none."""


@dataclass(frozen=True, slots=True, eq=False)
class LibrarySpec:
    name: str
    title: str
    rules: tuple[Rule, ...]
    functions: Patterns
    """The reported names that are traced."""
    roles: frozenset[Role] = frozenset()
    aliases: tuple[str, ...] = ()
    default: bool = False
    system: bool = False
    """Nearly every process maps it, so having it does not make a process interesting."""
    hides: frozenset[str] = frozenset()
    """Other libraries that this one uses internally. Their calls inside its functions are not counted."""
    defines: tuple[str, ...] = ()
    """A file holds the library if it defines one of these, or imports a symbol that starts as one of `imports`."""
    imports: tuple[str, ...] = ()
    files: Patterns = field(default_factory=Patterns)
    plugins: Patterns = field(default_factory=Patterns)
    """Names of files that the library loads as parts of itself. Calls from them are not the application's."""
    profiled: bool = False
    """A function counts only where the file defines or imports a profiling spelling of it."""
    cxx_beside: tuple[str, ...] = ()
    """C++ functions are looked for in a file that defines one of these."""
    cxx: tuple[str, ...] = ()
    """`defines` and the spellings also see the mangled symbols that contain one of these."""
    embedded: bool = False
    """It is a small part of a framework's files. Only the time inside its functions is time in the library."""
    service_threads: Patterns = field(default_factory=Patterns)
    """The names of the threads that it runs for itself. Their waiting is not the rank's."""
    variant_of: str = ""
    """Another library whose symbols this one has too. A file that holds this one does not hold that one."""
    spellings: tuple[Spelling, ...] = (AS_WRITTEN,)
    ignore: Patterns = field(default_factory=Patterns)
    error_names: Mapping[int, str] = field(default_factory=dict)
    own: bool = False
    """The library comes from --probe or --probes, not from the built-in catalog."""
    source: str = ""
    """The file or option that asked for it."""

    def error_name(self, code: int) -> str:
        return self.error_names.get(code, str(code))

    def recognise(
        self, defined: Collection[str], imports: Collection[str], file_name: str, written: Written = nothing_written
    ) -> dict[str, Api]:
        """Finds this library's functions in a file, by symbol.

        Among symbols at one address, the first has the best name.
        """
        if not self.is_in(defined, imports, file_name):
            return {}
        has_cxx = self.own or any(symbol in defined for symbol in self.cxx_beside)
        names = written(self._cxx_functions) if has_cxx else {}
        found = list(self._spell([symbol for symbol in defined if symbol not in names] if names else defined))
        found += (
            Spelled(symbol, name, _CLONE if "." in symbol else AS_WRITTEN, False)
            for symbol, name in names.items()
            if self._wants(name)
        )
        implemented = {each.name for each in found if each.profiling}
        if self.profiled:
            known = implemented | {each.name for each in self._spell(imports) if each.profiling}
            if self._wraps_by_dlsym(defined, imports):
                known |= {each.name for each in found if not each.spelling.binding}
            found = [each for each in found if each.name in known]
        found.sort(key=lambda each: (each.spelling.binding, len(each.name), each.profiling, each.symbol))

        described: dict[tuple[str, str, bool], Api] = {}
        result = {}
        for symbol, name, spelling, _ in found:
            wrapper = self.profiled and name not in implemented
            key = (name, spelling.form, spelling.binding or wrapper)
            if key not in described:
                described[key] = self.describe(*key)
            result[symbol] = described[key]
        return result

    def describe(self, name: str, form: str = "plain", binding: bool = False) -> Api:
        """Applies the rules to a function, given its reported name."""
        # Unless a user's file says otherwise, every call inside its functions is the application's.
        plain = Api(self.name, name, essential=self.own, runs_user_code=self.own and not self.hides, own=self.own)
        return replace(plain, binding=binding, **self._fields(name, form, binding))

    def describe_symbol(self, symbol: str) -> Api | None:
        """The function that a symbol stands for, if it is one of this library's."""
        spelled = next(self._spell([symbol]), None)
        return self.describe(spelled.name, spelled.spelling.form, spelled.spelling.binding) if spelled else None

    def is_called_by(self, imports: Collection[str]) -> bool:
        """Whether a file imports one of this library's functions by a name that programs use, not a profiling name."""
        candidates = [symbol for symbol in imports if library_by_prefix(symbol) == self.name]
        return any(not each.profiling for each in self._spell(candidates))

    def amend(self, api: Api) -> Api:
        """Applies a user's rules on top of a function that a built-in library already describes."""
        if not self._wants(api.name):
            return api
        return replace(replace(api, listed=True, essential=True), **self._fields(api.name, "plain", api.binding))

    def _fields(self, name: str, form: str, binding: bool) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        reader: str | None = None
        settings: dict[str, int] = {}
        for rule in self.rules:
            if (not rule.forms or form in rule.forms) and name in rule.names:
                fields |= rule.fields
                if rule.reader and not rule.refines:
                    reader, settings = rule.reader, dict(rule.settings)
                elif rule.reader == reader:
                    settings |= rule.settings
        if reader in MARKER_READERS and form == _CLONE.form:
            reader, settings, form = "marker", UNREAD_MARKER, "plain"
        if binding and not settings.get("by_reference"):
            fields["support"] = False
        elif reader and form != _CLONE.form:
            fields["reader_config"] = reader_config(reader, settings)
            if reader in MARKER_READERS:
                fields |= {"category": "marker", "listed": False, "runs_user_code": False}
        if binding or form == _CLONE.form:
            fields.pop("value", None)
        if self.own and name in KEEP_RETURN_ADDRESS:
            fields["returns"] = False
        return fields

    @property
    def _cxx_functions(self) -> Patterns:
        """Each pattern costs a search of a file's symbols. A built-in library's C++ names have their parameters."""
        return self.functions if self.own else Patterns(each for each in self.functions.patterns if "(" in each)

    def _wants(self, name: str) -> bool:
        return name in self.functions and name not in self.ignore

    def is_in(self, defined: Collection[str], imports: Collection[str], file_name: str) -> bool:
        if self.files and file_name.rpartition("/")[2] not in self.files:
            return False
        if not self.defines and not self.imports:
            return True
        return (
            any(symbol in defined for symbol in self.defines)
            or (bool(self.imports) and any(symbol.startswith(self.imports) for symbol in imports))
            or self._wraps_by_dlsym(defined, imports)
        )

    def _wraps_by_dlsym(self, defined: Collection[str], imports: Collection[str]) -> bool:
        """Whether a file is a tool, such as EZTrace, that defines the functions and finds the real ones with dlsym.

        A serial stand-in for MPI defines them too, but imports none.
        """
        if not self.profiled or "dlsym" not in imports or any(symbol in defined for symbol in self.defines):
            return False
        return any(symbol[1:] in defined for symbol in self.defines) and self.is_called_by(imports)

    def _spell(self, symbols: Collection[str]) -> Iterator[Spelled]:
        # A framework has a hundred thousand symbols, so the first sieve runs no Python for each.
        sieves = (self.functions if each.is_as_written else each.symbol for each in self.spellings)
        candidates = {symbol for sieve in sieves for symbol in filter(sieve.fullmatch, symbols)}
        for symbol in sorted(candidates):
            for spelling in self.spellings:
                if spelled := spelling.read(symbol):
                    if self._wants(spelled.name):
                        yield spelled
                    break
