"""One library of the catalog, and how its functions are picked out of a file's symbols."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ebpf_trace.catalog.model import Api
from ebpf_trace.catalog.patterns import Patterns
from ebpf_trace.catalog.readers import reading


@dataclass(frozen=True, slots=True)
class Spelling:
    """One way to write a function as a symbol."""

    symbol: re.Pattern[str]
    name: str
    """The reported name, with the expression's named groups in braces."""
    case: str | None = None
    """The str method that is applied to the group `name`."""
    binding: bool = False
    form: str = "plain"
    """Lets a rule tell argument layouts apart, as in MPI_Send and MPI_Send_c."""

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
"""For a library with no spellings. A dot marks a piece that the compiler split off, such as f.cold."""


@dataclass(frozen=True, slots=True)
class Rule:
    """Fields of `Api` for the functions that it names. Later rules override earlier ones."""

    names: Patterns
    fields: Mapping[str, Any]
    forms: frozenset[str] = frozenset()
    reader: str | None = None
    settings: Mapping[str, int] = field(default_factory=dict)
    refines: bool = False
    """The settings amend those of an earlier rule for the same reader, and do nothing where there is none."""


@dataclass(frozen=True, slots=True)
class LibrarySpec:
    name: str
    title: str
    rules: tuple[Rule, ...]
    functions: Patterns
    """The reported names that are traced."""
    aliases: tuple[str, ...] = ()
    default: bool = False
    system: bool = False
    """Nearly every process maps it, so having it does not make a process interesting."""
    hides: frozenset[str] = frozenset()
    defines: tuple[str, ...] = ()
    """A file holds the library if it defines one of these, or imports a symbol that starts as one of `imports`."""
    imports: tuple[str, ...] = ()
    files: Patterns = field(default_factory=Patterns)
    profiled: bool = False
    """A function counts only where the file defines or imports a profiling spelling of it."""
    spellings: tuple[Spelling, ...] = (AS_WRITTEN,)
    ignore: Patterns = field(default_factory=Patterns)
    error_names: Mapping[int, str] = field(default_factory=dict)

    def error_name(self, code: int) -> str:
        return self.error_names.get(code, str(code))

    def recognise(self, defined: Collection[str], imports: Collection[str], file_name: str) -> dict[str, Api]:
        """This library's functions in a file, by symbol. Of symbols that share an address, the first names it best."""
        if not self._is_in(defined, imports, file_name):
            return {}
        found = list(self._spell(defined))
        implemented = {each.name for each in found if each.profiling}
        if self.profiled:
            known = implemented | {each.name for each in self._spell(imports) if each.profiling}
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
        """What the rules say of a function, by its reported name."""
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
        if binding and not settings.get("by_reference"):
            fields["support"] = False
        elif reader:
            fields["reading"] = reading(reader, settings)
        return Api(self.name, name, binding=binding, **fields)

    def _is_in(self, defined: Collection[str], imports: Collection[str], file_name: str) -> bool:
        if self.files and file_name.rpartition("/")[2] not in self.files:
            return False
        if not self.defines and not self.imports:
            return True
        return any(symbol in defined for symbol in self.defines) or (
            bool(self.imports) and any(symbol.startswith(self.imports) for symbol in imports)
        )

    def _spell(self, symbols: Collection[str]) -> Iterator[Spelled]:
        for symbol in symbols:
            for spelling in self.spellings:
                if spelled := spelling.read(symbol):
                    if spelled.name in self.functions and spelled.name not in self.ignore:
                        yield spelled
                    break
