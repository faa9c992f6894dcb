"""The user's own functions, from --probes FILE and --probe LIB:GLOB."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ebpf_trace.catalog import patterns
from ebpf_trace.catalog.gfl import parse_table
from ebpf_trace.catalog.library import LibrarySpec, Rule
from ebpf_trace.catalog.load import Catalog, known_as
from ebpf_trace.catalog.names import FileNames, Names
from ebpf_trace.catalog.parse import parse_library
from ebpf_trace.errors import UsageError
from ebpf_trace.text import printable

MAX_FILE_CHARS = 1 << 20
MAX_PATTERNS = 8192
MAX_LIBRARIES = 32
"""The BPF programs keep one bit for each library in a 32-bit mask."""

_EXAMPLE = "Write it as --probe 'libfftw3:fftw_execute*' or --probe './app:Solver::step'."
_TABLE_LINE = re.compile(r"^[^#=\"'\n|]*\|", re.MULTILINE)


def with_own(catalog: Catalog, paths: Sequence[str], probes: Sequence[str]) -> Catalog:
    notes: list[str] = []
    requests = (*(spec for path in paths for spec in _read(path, notes)), *map(_one_line, probes))
    catalog = replace(catalog, requests=requests, notes=tuple(notes))
    if len(catalog.specs) > MAX_LIBRARIES:
        raise UsageError(f"more than {MAX_LIBRARIES} libraries are named", "Trace fewer at once.")
    if sum(len(request.functions.patterns) for request in requests) > MAX_PATTERNS:
        raise UsageError(f"more than {MAX_PATTERNS:,} functions are named", "Trace fewer at once.")
    return catalog


def _read(path: str, notes: list[str]) -> list[LibrarySpec]:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_FILE_CHARS + 1).replace("\N{NO-BREAK SPACE}", " ")
    except OSError as error:
        raise UsageError(printable(f"cannot read {path}: {error.strerror}")) from None
    if "\0" in text:
        raise UsageError(printable(f"{path} is not UTF-8 text"), "Save it as UTF-8. To name a library, use --probe.")
    if len(text) > MAX_FILE_CHARS:
        raise UsageError(printable(f"{path} is over the limit of {MAX_FILE_CHARS >> 20} MiB"), "Is it a probe file?")
    suffix = Path(path).suffix.lower()
    if suffix == ".gfl" or (suffix != ".toml" and _TABLE_LINE.search(text)):
        tables, said = parse_table(text, path)
        notes += said
        return [_library(library, rules, Path(path).name) for library, rules in tables.items()]
    return [_located(parse_library(text, path, own=True), Path(path).name)]


def _one_line(text: str) -> LibrarySpec:
    library, _, glob = (part.strip() for part in text.partition(":"))
    if not library or not glob or glob.startswith(":"):
        raise UsageError(f"--probe '{printable(text)}' does not name both a library and a function", _EXAMPLE)
    globs = patterns.split(glob)
    for pattern in globs if "/" in library else (library, *globs):
        if problem := patterns.problem(pattern):
            raise UsageError(printable(f"--probe: the pattern {pattern!r} {problem}"), _EXAMPLE)
    return _library(library, [Rule(Names(globs), {})], "--probe")


def _library(typed: str, rules: Iterable[Rule], source: str) -> LibrarySpec:
    """`typed` is what the user wrote: the name of a built-in library, or of a file."""
    rules = tuple(rules)
    functions = Names(pattern for rule in rules for pattern in rule.names.patterns)
    return _located(LibrarySpec("", "", rules, functions, files=FileNames([typed]), own=True), source)


def _located(spec: LibrarySpec, source: str) -> LibrarySpec:
    """Gives the user's library its final name. A built-in library is recognised by the catalog's own symbols."""
    typed = spec.files.patterns[0] if spec.files else spec.name
    base = known_as(spec.name or typed) if spec.name or "/" not in typed else None
    if base and base.embedded:
        # The rest of a framework's code is the program's work. It must not get the role of the part that we know.
        if known_as(typed) is base and typed.removeprefix("lib") == base.name:
            spec = replace(spec, files=FileNames([*spec.files.patterns, f"{base.name}{{,_*}}"]))
        spec, base = replace(spec, name=spec.name and _name_of(spec.name)), None
    if base and not (spec.defines or spec.imports) and all(known_as(each) is base for each in spec.files.patterns):
        spec = replace(spec, files=base.files, defines=base.defines, imports=base.imports)
    elif not (spec.files or spec.defines or spec.imports):
        raise UsageError(printable(f"{source} does not say where its functions are"), 'Add files = "libNAME".')
    name = base.name if base else spec.name or _name_of(os.path.basename(typed) or Path(source).stem)
    return replace(spec, name=name, title=printable(typed or name), source=printable(source))


def _name_of(file_name: str) -> str:
    """Makes a library name from a file name.

    It never equals a built-in name, because that would give the library the built-in one's role.
    """
    name = re.sub(r"[^a-z0-9_]+", "-", file_name.lower().partition(".so")[0].removeprefix("lib")).strip("-")[:28]
    base = known_as(name)
    return f"{name}-own" if base and (name == base.name or not base.embedded) else name or "own"
