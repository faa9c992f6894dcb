"""`ebpf-trace list`: what would be traced, and where."""

import os
import stat
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import click

from ebpf_trace.cli import options
from ebpf_trace.errors import TraceError
from ebpf_trace.kernel.features import LinkKind, link_kinds
from ebpf_trace.linux.maps import FileId
from ebpf_trace.process.files import MappedFile
from ebpf_trace.process.handle import Gone, ProcessHandle, Unreadable
from ebpf_trace.targets.selection import Selection
from ebpf_trace.text import printable
from ebpf_trace.tracing.follow.inspection import Changes, Inspection, Inspector
from ebpf_trace.tracing.notes import Notes
from ebpf_trace.tracing.parse.answers import FileFacts, PointsInWords
from ebpf_trace.tracing.parse.parsers import User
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
    inspector = Inspector(settings)
    ourselves = User(os.getuid(), os.getgid())
    files = dict.fromkeys(map(_open, paths), ourselves)
    for file in files:
        for problem in inspector.parsers.facts(file, ourselves).problems:
            notes.add(problem)
    if pids or job is not None or cgroup is not None:
        files |= _mapped(options.selection_from(pids, job, cgroup), inspector, notes)
    elif not paths:
        files = dict.fromkeys(_installed(settings), ourselves)
    slow_links = (settings.links or _best_links()) is LinkKind.PERF
    sections = []
    for file, user in files.items():
        facts = inspector.parsers.facts(file, user)
        described = inspector.parsers.describe_points(file, user, slow_links) if facts.functions else PointsInWords()
        if described.problem:
            notes.add(f"{file.path} cannot be traced: {described.problem}")
        if described.points:
            sections.append("\n".join(_describe(file, facts, described.points)))
    for text in inspector.parsers.coverage_notes():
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


def _open(path: str) -> MappedFile:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise TraceError(f"cannot open {printable(path)}: {error.strerror}") from None
    found = os.fstat(fd)
    if not stat.S_ISREG(found.st_mode):
        raise TraceError(f"{printable(path)} is not a regular file", "Give a library or a program.")
    shown = printable(os.path.realpath(path))
    return MappedFile(fd, FileId(found.st_dev, found.st_ino), shown)


def _mapped(selection: Selection, inspector: Inspector, notes: Notes) -> dict[MappedFile, User]:
    files: dict[MappedFile, User] = {}
    for pid in selection.find():
        with suppress(Gone), ProcessHandle(pid) as handle:
            try:
                found = inspector.mapped_files(handle, Inspection(), Changes(), notes.add)
            except Unreadable as error:
                notes.add(f"{error.cause} It cannot be traced.")
            else:
                files |= dict.fromkeys(found.facts, User(handle.uid, handle.gid))
    return files


def _installed(settings: Settings) -> Iterator[MappedFile]:
    """The installed files that may be traced. Their names only narrow the search: their symbols decide."""
    specs = [settings.catalog.specs[name] for name in settings.catalog.names]
    names = [name for each in specs for name in (each.name, *each.aliases)]
    stems = tuple(f"lib{name}" + ".so" * (len(name) == 1) for name in names)
    listing = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True).stdout
    entries = (os.fsdecode(line).strip().partition(" => ") for line in listing.splitlines())
    paths = [path for name, _, path in entries if path and name.startswith(stems)]
    paths += (typed for request in settings.catalog.requests for typed in request.files.patterns if "/" in typed)
    for path in sorted(set(map(os.path.realpath, paths))):
        with suppress(TraceError):
            yield _open(path)


def _describe(file: MappedFile, facts: FileFacts, points: Mapping[int, str]) -> Iterator[str]:
    functions = [(facts.functions[index], where) for index, where in points.items()]
    names = {function.api.name for function, _ in functions}
    libs = ", ".join(" ".join(filter(None, (library.lib, library.version))) for library in facts.libraries)
    yield f"{file.path} ({libs}): {units.plural(len(names), 'function')}"
    width = max(map(len, names))
    for function, where in sorted(functions, key=lambda each: (each[0].api.name, each[0].symbol.address)):
        yield f"  {function.api.name:{width}}  {function.api.category:14}  {printable(where)}"
