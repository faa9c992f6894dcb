"""Parses .gfl interposition tables.

Each line describes one function: LIB_ID|type|name|code|declarations|names|parameter to log|.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ebpf_trace.catalog.library import Rule
from ebpf_trace.catalog.names import Names
from ebpf_trace.catalog.readers import MAX_ARGUMENT
from ebpf_trace.catalog.value import QUALIFIERS, Value, integer_type
from ebpf_trace.errors import UsageError
from ebpf_trace.text import printable

_FORMAT = "Write each function as LIB_ID|type|name|code|declarations|names|parameter to log|."
_NAME = r"[A-Za-z_]\w*"
_MOST_LINE_CHARS = 4096
_VECTOR_REGISTERS = 8
_KNOWN = re.compile(r"\b(void|float|double|MPI_(Comm|Datatype|Errhandler|File|Group|Info|Message|Op|Request|Win))\b")
"""The types, other than integers and pointers, for which we know how they are passed."""


class _Mistake(Exception):
    pass


class _Unreadable(Exception):
    """The line is valid, but a probe cannot read the parameter that it asks to log."""


@dataclass(frozen=True, slots=True)
class Entry:
    line: int
    library: str
    name: str
    code: int
    value: Value | None
    caveat: str | None
    """A note for the user: why the parameter is not logged, or why another may be logged in its place."""


def parse_table(text: str, source: str) -> tuple[dict[str, list[Rule]], list[str]]:
    """Returns the rules for each library ID, and notes for the user. `source` is the file's name in messages."""
    entries: dict[tuple[str, str], Entry] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.partition("#")[0].strip():
            try:
                entry = _entry(number, line)
                first = entries.setdefault((entry.library, entry.name), entry)
                if (first.code, first.value) != (entry.code, entry.value):
                    raise _Mistake(f"{entry.name} is on line {first.line} too, with another code or parameter")
            except _Mistake as mistake:
                raise UsageError(printable(f"{source}, line {number}: {mistake}"), _FORMAT) from None
    if not entries:
        raise UsageError(printable(f"{source} names no function"), _FORMAT)

    by_code: dict[int, list[str]] = defaultdict(list)
    for entry in entries.values():
        by_code[entry.code].append(entry.name)
    rules: dict[str, list[Rule]] = defaultdict(list)
    for entry in entries.values():
        fields: dict[str, Any] = {"value": entry.value} if entry.value else {}
        if len(by_code[entry.code]) > 1:
            fields["group"] = f"code {entry.code}"
        rules[entry.library].append(Rule(Names([entry.name]), fields))
    notes = [f"{source}, line {each.line}: {each.caveat}" for each in entries.values() if each.caveat]
    return rules, notes


def _entry(number: int, line: str) -> Entry:
    if len(line) > _MOST_LINE_CHARS:
        raise _Mistake(f"it is longer than {_MOST_LINE_CHARS:,} characters")
    fields = [field.strip() for field in line.split("|")]
    if len(fields) < 7 or not fields[6] or any(fields[7:]):
        raise _Mistake(f"it has {len(fields) - (not fields[-1])} fields, not 7")
    library, result, name, code, declarations, _, logged = fields[:7]
    if not re.fullmatch(r"[\w.+-]+", library):
        raise _Mistake(f"{library!r} is not a library ID, such as LIBC")
    if not re.fullmatch(_NAME, name):
        raise _Mistake(f"{name!r} is not a function's name")
    if not re.fullmatch(r"[+-]?[0-9]{1,18}", code):
        raise _Mistake(f"the code {code!r} is not a number")
    try:
        value, unknown = _value("".join(logged.split()), result, list(_parameters(declarations)))
        caveat = unknown and f"{logged} is logged on the assumption that {unknown} is an integer or a pointer."
    except _Unreadable as reason:
        value, caveat = None, f"{name} is traced, but {logged} is not logged: {reason}."
    # An ID in capitals, such as LIBC, means the library of that name in lower case.
    return Entry(number, library.lower() if library.isupper() else library, name, int(code), value, caveat)


def _parameters(declarations: str) -> Iterator[tuple[str, str]]:
    """Yields each parameter's name and type. Arrays and functions are given as pointers."""
    for declaration in re.sub(r"\)\s*\([^()]*\)", ")", declarations).split(","):
        words = re.findall(r"\w+|\*", re.sub(r"\[[^]]*]", "*", declaration))
        names = [word for word in words if word != "*" and word not in QUALIFIERS]
        name = names[-1] if len(names) > 1 else ""
        yield name, " ".join(word for word in words if word != name)


def _value(logged: str, result: str, parameters: list[tuple[str, str]]) -> tuple[Value | None, str | None]:
    """Returns how to read the logged value. Also returns any unknown type that could change which register holds it."""
    if logged == "-1":
        return None, None
    if logged == "getpid()":
        return Value("pid"), None
    match = re.fullmatch(rf"(\*?)({_NAME})|(strlen)\(({_NAME})\)", logged)
    if not match:
        raise _Mistake(f"it cannot log {logged!r}, only an argument, *argument, strlen(argument), getpid() or -1")
    operation, name = match[1] or match[3], match[2] or match[4]
    names = [each for each, _ in parameters]
    if name not in names:
        raise _Mistake(f"it logs {name}, which is not among its declarations")
    *before, kind = (kind for _, kind in parameters[: names.index(name) + 1])
    pointee, star, _ = kind.rpartition("*")
    if operation and not star:
        raise (_Mistake if integer_type(kind) else _Unreadable)(f"{name} is not declared as a pointer")
    if "*" not in result and {"struct", "union"} & set(result.split()):
        raise _Unreadable("a large result is passed as a hidden first argument")
    argument = _place(before)
    unknown = next((each for each in (result, *before) if not integer_type(each) and not _KNOWN.search(each)), None)
    steady = bool(operation) and "const" in pointee.split()
    if operation == "strlen":
        return Value("strlen", argument, steady=steady), unknown
    kind = pointee.strip() if operation else kind
    if not (shape := integer_type(kind)):
        raise _Unreadable(f"only integers and pointers can be, and {kind} is not known to be one")
    return Value("pointee" if operation else "argument", argument, *shape, steady), unknown


def _place(before: list[str]) -> int:
    """An argument's number among the integer and pointer arguments. Floating-point ones use other registers."""
    by_value = [set(kind.split()) for kind in before if "*" not in kind]
    floats = sum(bool(words & {"float", "double"}) for words in by_value)
    if floats > _VECTOR_REGISTERS or any(
        words & {"struct", "union", "complex", "_Complex"} or words >= {"long", "double"} for words in by_value
    ):
        raise _Unreadable("its place depends on the size of an argument before it")
    if len(before) - floats >= MAX_ARGUMENT:
        raise _Unreadable(f"only the first {MAX_ARGUMENT} arguments can be")
    return len(before) - floats + 1
