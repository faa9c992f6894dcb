"""`ebpf-trace list`: what would be traced, and where."""

import os
import stat
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import click

from ebpf_trace.binaries.elf.file import BadElf
from ebpf_trace.catalog.coverage import Coverage
from ebpf_trace.cli import options
from ebpf_trace.errors import TraceError
from ebpf_trace.kernel.features import LinkKind, link_kinds
from ebpf_trace.linux.maps import FileId, Mapping
from ebpf_trace.process.handle import Gone, ProcessHandle
from ebpf_trace.targets.selection import Selection
from ebpf_trace.text import printable
from ebpf_trace.tracing import survey
from ebpf_trace.tracing.files import File, Files, Function
from ebpf_trace.tracing.member import Member
from ebpf_trace.tracing.notes import Notes
from ebpf_trace.tracing.settings import Settings
from ebpf_trace.views import units


@click.command("list")
@click.argument("paths", metavar="[FILE]...", nargs=-1)
@options.targets
@options.functions
def command(paths: Sequence[str], pids: Sequence[str], job: str | None, cgroup: str | None, **choices: Any) -> None:
    """Show what would be traced, and where.

    It looks in the given files, or in those that the targets map, or else in the system's libraries.
    """
    settings, notes = options.settings_from(**choices), Notes()
    known = Files(settings.catalog)
    files = [_open(path, settings, known.coverage) for path in paths]
    for text in (text for file in files for text in survey.problems_of(file)):
        notes.add(text)
    if pids or job is not None or cgroup is not None:
        files += _mapped(options.selection_from(pids, job, cgroup), known, notes)
    elif not paths:
        files = list(_installed(settings, known.coverage))
    slow_links = (settings.links or _best_links()) is LinkKind.PERF
    sections: list[str] = []
    for file in files:
        try:
            sections += filter(None, ["\n".join(_describe(file, settings, slow_links))])
        except BadElf as error:
            notes.add(f"{file.path} cannot be traced: {error.cause}")
    for text in known.coverage.notes():
        notes.add(text)
    if output := "\n\n".join([*sections, *notes]):
        click.echo(output)
    if not sections:
        libs = ", ".join(settings.catalog.names)
        raise TraceError(f"no function of {libs} would be traced there", "Check --lib, --func and --exclude.")


def _best_links() -> LinkKind | None:
    with suppress(OSError):  # It takes root to find out.
        return link_kinds()[0]
    return None


def _open(path: str, settings: Settings, coverage: Coverage) -> File:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise TraceError(f"cannot open {printable(path)}: {error.strerror}") from None
    found = os.fstat(fd)
    if not stat.S_ISREG(found.st_mode):
        raise TraceError(f"{printable(path)} is not a regular file", "Give a library or a program.")
    shown = printable(os.path.realpath(path))
    return File(fd, Mapping(0, 0, 0, True, FileId(found.st_dev, found.st_ino), shown), settings.catalog, coverage)


def _mapped(selection: Selection, files: Files, notes: Notes) -> list[File]:
    found: dict[File, None] = {}
    for pid in selection.find():
        with suppress(Gone), ProcessHandle(pid) as target:
            member = Member(target)
            survey.look(member, files, notes.add)
            found |= dict.fromkeys(member.files())
    return list(found)


def _installed(settings: Settings, coverage: Coverage) -> Iterator[File]:
    """Only here does a file's name matter: it narrows the search."""
    specs = [settings.catalog.specs[name] for name in settings.catalog.names]
    names = [name for each in specs for name in (each.name, *each.aliases)]
    stems = tuple(f"lib{name}" + ".so" * (len(name) == 1) for name in names)
    listing = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True).stdout
    entries = (os.fsdecode(line).strip().partition(" => ") for line in listing.splitlines())
    paths = [path for name, _, path in entries if path and name.startswith(stems)]
    paths += (typed for request in settings.catalog.requests for typed in request.files.patterns if "/" in typed)
    for path in sorted(set(map(os.path.realpath, paths))):
        with suppress(TraceError):
            yield _open(path, settings, coverage)


def _describe(file: File, settings: Settings, slow_links: bool) -> Iterator[str]:
    functions = [each for each in file.functions if settings.shows(each.api, slow_links) or each.api.is_marker]
    if not functions:
        return
    libs = ", ".join(" ".join(filter(None, (library.lib, library.version))) for library in file.libraries)
    yield f"{file.path} ({libs}): {units.plural(len({each.api.name for each in functions}), 'function')}"
    width = max(len(function.api.name) for function in functions)
    for function in sorted(functions, key=lambda function: (function.api.name, function.symbol.address)):
        api = function.api
        yield f"  {printable(api.name):{width}}  {api.category:14}  {_where(file, function)}"


def _where(file: File, function: Function) -> str:
    sites, address = file.sites(function), function.symbol.address
    if not sites or not sites.countable:
        return f"{address:#x}: cannot be traced"
    symbol = printable(file.elf.function_at(address) or f"{address:#x}")
    return f"{symbol}+{sites.fast.address - address:#x}" + ("" if sites.fast.emulated else ", single-stepped")
