"""Reading and checking a catalog file."""

import difflib
import re
import tomllib
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from ebpf_trace.catalog import patterns
from ebpf_trace.catalog.library import AS_WRITTEN, LibrarySpec, Rule, Spelling
from ebpf_trace.catalog.patterns import Patterns
from ebpf_trace.catalog.readers import MAX_ARGUMENT, MAX_TYPES, MAX_WORD, READERS, Reader
from ebpf_trace.errors import UsageError
from ebpf_trace.text import printable

T = TypeVar("T")

_KINDS = {str: "a string", bool: "true or false", int: "an integer", list: "a list", dict: "a table"}
_FLAGS = ("essential", "returns", "runs_user_code", "inner", "sized", "support")
_RULE_KEYS = ("names", "forms", "category", "errors", "benign", "worth", "read", "refine", *_FLAGS)
_SPELLING_KEYS = ("symbol", "name", "case", "binding", "form")
_LIBRARY_KEYS = (
    *("name", "title", "aliases", "default", "system", "hides", "defines", "imports", "files", "profiled"),
    *("functions", "ignore", "spelling", "rule", "error_names"),
)


class _Table:
    """A TOML table that knows where it is, so that every complaint can say so."""

    def __init__(self, values: dict[str, Any], where: str, keys: Collection[str]) -> None:
        self.values = values
        self.where = where
        for key in values:
            if key not in keys:
                self.fail(f"unknown key {key!r}", suggest(key, keys))

    def fail(self, cause: str, cure: str | None = None) -> NoReturn:
        raise UsageError(printable(f"{self.where}: {cause}"), cure)

    def get(self, key: str, default: T) -> T:
        value: T = self.values.get(key, default)
        if type(value) is not type(default):
            self.fail(f"{key} must be {_KINDS[type(default)]}, not {value!r}")
        return value

    def required(self, key: str) -> str:
        return self.get(key, "") or self.fail(f"{key} is missing")

    def number(self, key: str, lowest: int, highest: int) -> int:
        value = self.get(key, 0)
        if not lowest <= value <= highest:
            self.fail(f"{key} must be from {lowest} to {highest}, not {value}")
        return value

    def choice(self, key: str, choices: Collection[T]) -> T:
        value: T = self.values[key]
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            self.fail(f"{key} cannot be {value!r}", f"Use one of: {', '.join(map(str, choices))}.")
        return value

    def strings(self, key: str) -> tuple[str, ...]:
        value = self.values.get(key, [])
        values = value if isinstance(value, list) else [value]
        if not all(isinstance(each, str) for each in values):
            self.fail(f"{key} must be a string or a list of strings")
        return tuple(values)

    def patterns(self, key: str) -> Patterns:
        for pattern in self.strings(key):
            if problem := patterns.problem(pattern):
                self.fail(f"the pattern {pattern!r} in {key} {problem}")
        return Patterns(self.strings(key))

    def tables(self, key: str, keys: Collection[str]) -> Iterator["_Table"]:
        values = self.values.get(key, [])
        if not isinstance(values, list) or not all(isinstance(each, dict) for each in values):
            self.fail(f"write {key} as [[{key}]]")
        for number, each in enumerate(values, 1):
            yield _Table(each, f"{self.where}, {key} {number}", keys)


def suggest(word: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(word, known, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]}?" if nearest else f"Use one of: {', '.join(known)}."


def read_library(path: Path) -> LibrarySpec:
    try:
        return parse_library(path.read_text(encoding="utf-8"), str(path))
    except OSError as error:
        raise UsageError(printable(f"cannot read {path}: {error.strerror}")) from None
    except UnicodeDecodeError:
        raise UsageError(printable(f"{path} is not UTF-8 text")) from None


def parse_library(text: str, source: str) -> LibrarySpec:
    """`source` names the file in error messages."""
    try:
        table = _Table(tomllib.loads(text), source, _LIBRARY_KEYS)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(printable(f"{source} is not valid TOML: {error}")) from None
    name = table.required("name")
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,31}", name):
        table.fail(f"{name!r} cannot name a library", "Use up to 32 lower-case letters, digits, - and _.")
    spellings = tuple(map(_spelling, table.tables("spelling", _SPELLING_KEYS))) or (AS_WRITTEN,)
    forms = sorted({spelling.form for spelling in spellings})
    rules = tuple(_rule(each, forms) for each in table.tables("rule", _RULE_KEYS))
    functions = table.patterns("functions") or Patterns(each for rule in rules for each in rule.names.patterns)
    if not functions:
        table.fail("it names no function", 'Add functions = ["name", ...].')
    return LibrarySpec(
        name=name,
        title=printable(table.get("title", name)),
        rules=rules,
        functions=functions,
        aliases=table.strings("aliases"),
        default=table.get("default", False),
        system=table.get("system", False),
        hides=frozenset((name, *table.strings("hides"))),
        defines=table.strings("defines"),
        imports=table.strings("imports"),
        files=table.patterns("files"),
        profiled=table.get("profiled", False),
        spellings=spellings,
        ignore=table.patterns("ignore"),
        error_names=_error_names(table),
    )


def _spelling(table: _Table) -> Spelling:
    try:
        symbol = re.compile(table.required("symbol"))
    except re.error as error:
        table.fail(f"symbol is not a regular expression: {error}")
    if "name" not in symbol.groupindex:
        table.fail("symbol has no group (?P<name>...)")
    name = table.get("name", "{name}")
    if re.search("[{}]", re.sub(r"\{(" + "|".join(symbol.groupindex) + r")\}", "", name)):
        table.fail("name may have only the named groups of symbol in braces")
    case = table.choice("case", ("lower", "upper", "capitalize")) if "case" in table.values else None
    return Spelling(symbol, name, case, table.get("binding", False), table.get("form", "plain"))


def _rule(table: _Table, forms: Collection[str]) -> Rule:
    names = table.patterns("names") or table.fail("names is missing")
    for form in table.strings("forms"):
        if form not in forms:
            table.fail(f"no spelling has the form {form!r}", suggest(form, forms))
    given = table.values
    fields: dict[str, Any] = {flag: table.get(flag, False) for flag in _FLAGS if flag in given}
    if "category" in given:
        fields["category"] = printable(table.required("category"))
    if "errors" in given:
        errors = table.choice("errors", ("nonzero", "negative", "null", "none"))
        fields["errors"] = None if errors == "none" else errors
    if "benign" in given:
        fields["benign"] = table.number("benign", -(2**31), 2**31 - 1)
    if "worth" in given:
        fields["worth"] = table.choice("worth", (0, 1, 2))
    rule = Rule(names, fields, frozenset(table.strings("forms")))
    for key in ("read", "refine"):
        readers = _Table(table.get(key, {}), f"{table.where}, {key}", READERS)
        for name in readers.values:
            if rule.reader:
                table.fail("a rule can have only one read or refine")
            values = _Table(readers.get(name, {}), f"{readers.where}.{name}", READERS[name].keys)
            rule = replace(rule, reader=name, settings=_settings(values, READERS[name]), refines=key == "refine")
    return rule


def _settings(table: _Table, reader: Reader) -> dict[str, int]:
    settings = {}
    for key in table.values:
        if key in reader.flags:
            settings[key] = int(table.get(key, False))
        elif key in reader.choices:
            settings[key] = reader.choices[key].index(table.choice(key, reader.choices[key]))
        elif key in reader.tables:
            sizes: list[Any] = table.get(key, [])
            if len(sizes) > MAX_TYPES or not all(type(size) is int and 0 <= size < 16 for size in sizes):
                table.fail(f"{key} must be up to {MAX_TYPES} numbers from 0 to 15")
            settings[key] = sum(size << 4 * place for place, size in enumerate(sizes))
        elif key in reader.numbers:
            settings[key] = table.number(key, 0, reader.numbers[key])
        else:
            in_record = "record" in table.values and key != "record"
            settings[key] = table.number(key, 1, MAX_WORD if in_record else MAX_ARGUMENT)
    return settings


def _error_names(table: _Table) -> dict[int, str]:
    names: dict[str, Any] = table.get("error_names", {})
    for code, name in names.items():
        if not re.fullmatch(r"-?[0-9]{1,10}", code) or not isinstance(name, str):
            table.fail(f"error_names cannot have {code} = {name!r}", 'Write each as 2 = "OUT_OF_MEMORY".')
    return {int(code): printable(name) for code, name in names.items()}
