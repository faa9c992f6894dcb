"""Looking at a process from outside: what it maps, what could harm it, and who it is. No BPF is involved."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from ebpf_trace.kernel.features import seccomp_stops_returns
from ebpf_trace.linux.maps import Mapping
from ebpf_trace.process.handle import Gone, ProcessHandle, Unmapped, Unreadable
from ebpf_trace.process.identity import with_rank
from ebpf_trace.process.owner import owner_of
from ebpf_trace.profile.model import Process
from ebpf_trace.tracing.files import File, Files, Mapped
from ebpf_trace.tracing.member import Member
from ebpf_trace.tracing.notes import listed

_MAKE_RANKS = {"mpi", "shmem"}


def look(member: Member, files: Files, note: Callable[[str], None]) -> None:
    """Adds the mappings that are new to the member. Raises Gone."""
    announced, member.announced = member.announced, None
    # Open MPI loads and unloads a hundred plugins, each while it is held, and listing its mappings is the slow part.
    # On some file systems events name a file by another device than /proc does.
    devices = {mapping.file.device for mapping in member.mapped}
    trusted = member.held and announced is not None and all(each.file.device in devices for each in announced)
    if not (trusted and _add(member, announced or (), files, note)):
        try:
            mappings = member.target.mappings(executable_only=True)
        except Unreadable as error:
            note(f"{error.cause} It cannot be traced.")
            return
        _add(member, mappings, files, note)
    member.announced = []


def _add(member: Member, mappings: Iterable[Mapping], files: Files, note: Callable[[str], None]) -> bool:
    """False if one is no longer there."""
    all_there = True
    for mapping in mappings:
        if mapping in member.mapped:
            continue
        try:
            file = files.open(member.target, mapping)
        except Unmapped:
            all_there = False
            continue
        except Unreadable as error:
            member.mapped[mapping] = None
            note(error.cause)
            continue
        member.mapped[mapping] = file
        member.fresh.append(Mapped(mapping, file))
        for text in problems_of(file):
            note(text)
    return all_there


def problems_of(file: File) -> Iterator[str]:
    if file.problem:
        yield f"{file.path} cannot be traced, because {file.problem}."
    if names := sorted({api.name for api in file.unresolved}):
        yield f"{listed(names)} in {file.name} cannot be traced: the code that it chooses at load time was not found."


def hazards_of(member: Member) -> dict[int, str]:
    """Why the return addresses of some of its functions must be left alone, by flag."""
    files = member.files()
    hazards = {flag: reason for file in reversed(files) for flag, reason in file.hazards.items()}
    return {flag: reason for flag, reason in hazards.items() if any(file.concerns & flag for file in files)}


def risk_of(member: Member) -> str | None:
    """Why its return addresses must be left alone."""
    if risk := next((file.risk for file in member.files() if file.risk), None):
        return risk
    if seccomp_stops_returns() and member.target.seccomp():
        return "it runs under a seccomp filter"
    return None


def is_harmless(pid: int, files: Files) -> bool:
    """Whether a process that is not selected would survive having its return addresses replaced."""
    try:
        with ProcessHandle(pid) as target:
            member = Member(target)
            problems: list[str] = []
            look(member, files, problems.append)
            return not (problems or risk_of(member) or hazards_of(member))
    except Gone:
        return True
    except Unreadable:
        return False


def identify(member: Member, files: Files, telling_libs: set[str]) -> None:
    """Call it whenever it gains a library, which can make it a rank. Raises Gone or Unreadable."""
    target = member.target
    if member.identity.pid is None:
        owner = owner_of(target)
        member.gid = target.gid
        refresh(member)
        member.identity = Process(
            target.pid,
            "",
            host=os.uname().nodename,
            job=owner.job,
            uid=owner.uid,
            labels=owner.labels,
            start_time=target.start_time,
        )
    if member.identity.rank is None:
        libs = member.libs()
        # A script that happens to map libgomp does not take the rank from the MPI program that it starts.
        telling = libs & _MAKE_RANKS or libs & telling_libs or libs
        ids = {file.id for file in files if any(library.lib in telling for library in file.libraries)}

        def is_worker(pid: int) -> bool:
            try:
                with ProcessHandle(pid) as ancestor:
                    return any(mapping.file in ids for mapping in ancestor.mappings(executable_only=True))
            except (Gone, Unreadable):
                return False

        member.identity = with_rank(member.identity, target, is_worker)


def refresh(member: Member) -> None:
    """Reads what a process can change without an event."""
    member.refreshed_ns = time.monotonic_ns()
    with suppress(Gone, Unreadable):
        target = member.target
        member.comm, member.affinity = target.comm(), target.affinity()
        member.threads = max(member.threads, len(target.threads()))
