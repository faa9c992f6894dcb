"""Parses and checks a catalog file, or a user's probe file in the same format."""

import re
import tomllib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from ebpf_trace.catalog.gpu import parse_gpu
from ebpf_trace.catalog.library import AS_WRITTEN, LibrarySpec, Rule, Spelling
from ebpf_trace.catalog.located import Table, suggest
from ebpf_trace.catalog.names import FileNames, Names
from ebpf_trace.catalog.patterns import Patterns
from ebpf_trace.catalog.readers import MAX_ARGUMENT, MAX_TYPES, MAX_WORD, READERS, Reader
from ebpf_trace.catalog.roles import Role
from ebpf_trace.catalog.value import Value, integer_type
from ebpf_trace.errors import UsageError
from ebpf_trace.text import printable

_FLAGS = ("essential", "returns", "runs_user_code", "calls_back", "inner", "sized", "support", "cancellable", "throws")
_RULE_KEYS = (
    *("names", "forms", "category", "errors", "benign", "worth", "read", "refine", "value", "type", "group"),
    *_FLAGS,
)
_SPELLING_KEYS = ("symbol", "name", "case", "binding", "form")
_LIBRARY_KEYS = (
    *("name", "title", "aliases", "default", "system", "hides", "defines", "imports", "files", "profiled"),
    *("cxx_beside", "functions", "ignore", "spelling", "rule", "error_names"),
)
_BUILT_IN_KEYS = (
    *_LIBRARY_KEYS,
    *("roles", "prefix", "plugins", "gpu", "cxx", "embedded", "service_threads", "loaders", "variant_of"),
)
"""A stored profile holds only a library's name, so a user's file cannot give its library a role."""
_MOST_KEY_PARTS = 32
_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{_MOST_KEY_PARTS}}}""")
"""tomllib's time and memory grow with the square of the number of parts in a dotted key."""
_VALUES = "Use argN, *argN, strlen(argN), result or getpid(). Arguments count from 1."


def read_library(path: Path) -> LibrarySpec:
    library = parse_library(path.read_text(encoding="utf-8"), str(path))
    if library.name != path.stem:
        raise UsageError(f"{path} describes the library {library.name}", f"Name the file {library.name}.toml.")
    if not library.variant_of:
        return library
    base = read_library(path.with_stem(library.variant_of))
    error_names = {**base.error_names, **library.error_names}
    return replace(library, spellings=base.spellings, rules=(*base.rules, *library.rules), error_names=error_names)


def parse_library(text: str, source: str, own: bool = False) -> LibrarySpec:
    """`source` names the file in error messages. A user's `own` file needs no name, and has looser patterns."""
    lines = text.split("\n")
    if own and (deep := _DEEP_KEY.search(text)):
        line = text.count("\n", 0, deep.start()) + 1
        raise UsageError(printable(f"{source}, line {line}: a dotted key has more than {_MOST_KEY_PARTS} parts"))
    try:
        table = Table(tomllib.loads(text), _LIBRARY_KEYS if own else _BUILT_IN_KEYS, source, lines)
    except (ValueError, RecursionError) as error:
        reason = str(error).replace("at end of document", f"at line {len(text.rstrip().splitlines())}, the last")
        raise UsageError(printable(f"{source} is not valid TOML: {reason}")) from None
    name = table.get("name", "").lower() if own else table.required("name")
    if name and not re.fullmatch(r"[a-z][a-z0-9_-]{0,31}", name):
        table.fail("name", f"{name!r} cannot name a library", "Use up to 32 letters, digits, - and _.")
    kind = Names if own else Patterns
    spellings = tuple(map(_spelling, table.tables("spelling", _SPELLING_KEYS))) or (AS_WRITTEN,)
    forms = sorted({spelling.form for spelling in spellings})
    rules = tuple(_rule(each, forms, kind) for each in table.tables("rule", _RULE_KEYS))
    functions = table.patterns("functions", kind)
    ruled = [each for rule in rules for each in rule.names.patterns]
    if own and functions:  # A rule that names a function outright would otherwise do nothing, and say nothing.
        ruled = [*functions.patterns, *(each for each in ruled if "*" not in each and each not in functions)]
    if own or not functions:
        functions = kind(dict.fromkeys(ruled))
    if not functions:
        table.fail("functions", "it names no function", 'Add functions = ["name", ...].')
    return LibrarySpec(
        name=name,
        title=printable(table.get("title", name)),
        rules=rules,
        functions=functions,
        roles=_roles(table),
        aliases=table.strings("aliases"),
        default=table.get("default", False),
        system=table.get("system", False),
        hides=frozenset(table.strings("hides")),
        defines=table.strings("defines"),
        imports=table.strings("imports"),
        files=table.patterns("files", FileNames if own else Patterns),
        plugins=table.patterns("plugins", Patterns),
        profiled=table.get("profiled", False),
        cxx_beside=table.strings("cxx_beside"),
        cxx=table.strings("cxx"),
        embedded=table.get("embedded", False),
        service_threads=table.patterns("service_threads", Patterns),
        variant_of=table.get("variant_of", ""),
        spellings=spellings,
        ignore=table.patterns("ignore", kind),
        error_names=_error_names(table.table("error_names", None)),
        own=own,
    )


def _roles(table: Table) -> frozenset[Role]:
    """Also checks the keys that roles.py and gpu.py read for themselves."""
    words = table.get("roles", list[Any]())
    for word in words:
        if word not in list(Role):
            table.fail("roles", f"there is no role {word!r}", suggest(str(word), list(Role)))
    table.get("prefix", "")
    if Role.GPU_RUNTIME in words:
        parse_gpu(table)
    return frozenset(map(Role, words))


def _spelling(table: Table) -> Spelling:
    try:
        symbol = re.compile(table.required("symbol"))
    except (re.error, RecursionError, OverflowError) as error:
        table.fail("symbol", f"symbol is not a regular expression: {error}")
    if "name" not in symbol.groupindex:
        table.fail("symbol", "symbol has no group (?P<name>...)")
    name = table.get("name", "{name}")
    if re.search("[{}]", re.sub(r"\{(" + "|".join(symbol.groupindex) + r")\}", "", name)):
        table.fail("name", "name may have only the named groups of symbol in braces")
    case = table.choice("case", ("lower", "upper", "capitalize")) if "case" in table.values else None
    return Spelling(symbol, name, case, table.get("binding", False), table.get("form", "plain"))


def _rule(table: Table, forms: Collection[str], kind: type[Patterns]) -> Rule:
    names = table.patterns("names", kind) or table.fail(None, "this rule has no names", 'Add names = ["f", ...].')
    for form in table.strings("forms"):
        if form not in forms:
            table.fail("forms", f"no spelling has the form {form!r}", suggest(form, forms))
    given = table.values
    fields: dict[str, Any] = {flag: table.get(flag, False) for flag in _FLAGS if flag in given}
    fields |= {key: printable(table.required(key)) for key in ("category", "group") if key in given}
    if "errors" in given:
        errors = table.choice("errors", ("nonzero", "negative", "null", "minus_one", "none"))
        fields["errors"] = None if errors == "none" else errors
    if "benign" in given:
        fields["benign"] = table.number("benign", -(2**31), 2**31 - 1)
    if "worth" in given:
        fields["worth"] = table.choice("worth", (0, 1, 2))
    if "value" in given or "type" in given:
        fields["value"] = _value(table)
    rule = Rule(names, fields, frozenset(table.strings("forms")))
    for key in ("read", "refine"):
        readers = table.table(key, READERS)
        for name in readers.values:
            if rule.reader:
                table.fail(key, "a rule can have only one read or refine")
            settings = _settings(readers.table(name, READERS[name].keys), READERS[name])
            rule = replace(rule, reader=name, settings=settings, refines=key == "refine")
    return rule


def _value(table: Table) -> Value:
    text = "".join(table.required("value").split())
    match = re.fullmatch(r"(\*?)arg([0-9]{1,3})|(strlen)\(arg([0-9]{1,3})\)|result|getpid\(\)", text)
    if not match:
        table.fail("value", f"value cannot be {text!r}", _VALUES)
    argument = int(match[2] or match[4] or 1)
    if not 1 <= argument <= MAX_ARGUMENT:
        table.fail("value", f"only arg1 to arg{MAX_ARGUMENT} can be logged")
    if match[3] or text == "getpid()":
        return Value("strlen", argument, steady=True) if match[3] else Value("pid")
    if "type" not in table.values:
        table.fail("value", f"the type of {text} is missing", 'Add its C type, such as type = "int" or "size_t".')
    kind = table.required("type")
    shape = integer_type(kind) or table.fail(
        "type", f"{kind!r} is not known as an integer or a pointer", "Use one such as int, long, size_t or uint32_t."
    )
    if text == "result":
        return Value("result", 0, *shape, steady=True)
    return Value("pointee" if match[1] else "argument", argument, *shape, steady="const" in kind.split())


def _settings(table: Table, reader: Reader) -> dict[str, int]:
    settings = {}
    for key in table.values:
        if key in reader.flags:
            settings[key] = int(table.get(key, False))
        elif key in reader.choices:
            settings[key] = reader.choices[key].index(table.choice(key, reader.choices[key]))
        elif key in reader.tables:
            sizes: list[Any] = table.get(key, [])
            if len(sizes) > MAX_TYPES or not all(type(size) is int and 0 <= size < 16 for size in sizes):
                table.fail(key, f"{key} must be up to {MAX_TYPES} numbers from 0 to 15")
            settings[key] = sum(size << 4 * place for place, size in enumerate(sizes))
        elif key in reader.numbers:
            settings[key] = table.number(key, 0, reader.numbers[key])
        else:
            in_record = "record" in table.values and key != "record"
            settings[key] = table.number(key, 1, MAX_WORD if in_record else reader.most_arguments)
    return settings


def _error_names(table: Table) -> dict[int, str]:
    for code, name in table.values.items():
        if not re.fullmatch(r"-?[0-9]{1,10}", code) or not isinstance(name, str):
            table.fail(code, f"error_names cannot have {code} = {name!r}", 'Write each as 2 = "OUT_OF_MEMORY".')
    return {int(code): printable(name) for code, name in table.values.items()}
