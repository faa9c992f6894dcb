"""Inspecting a process from outside: what it maps, what could harm it, who it is, and where its probes belong.

An inspection reads the process's memory map and parses its files, so it runs on a worker thread. It changes nothing:
it takes the last inspection, and returns a new one. No BPF is involved.
"""

import resource
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from ebpf_trace.abi.world import read_world
from ebpf_trace.catalog.roles import Role
from ebpf_trace.kernel.constants import ProcessFlag
from ebpf_trace.kernel.features import seccomp_stops_returns
from ebpf_trace.kernel.links import raise_descriptor_limit
from ebpf_trace.linux import maps, procfs
from ebpf_trace.process.address_space import AddressSpace, Code, open_code
from ebpf_trace.process.files import MappedFile, OpenFiles
from ebpf_trace.process.handle import Gone, ProcessHandle, Unreadable
from ebpf_trace.process.identity import claimed_rank, describe, with_rank, with_world
from ebpf_trace.process.ranks import Rank
from ebpf_trace.profile.labels import labels_of
from ebpf_trace.profile.model import Process
from ebpf_trace.tracing.follow.writers import Writers
from ebpf_trace.tracing.parse.answers import FileFacts, Placement, Plan
from ebpf_trace.tracing.parse.parsers import Parsers, User
from ebpf_trace.tracing.settings import Settings
from ebpf_trace.tracing.shares import DESCRIPTORS, Tenant


class Changes(NamedTuple):
    """What has happened to a process since its last inspection."""

    mapped: tuple[maps.Mapping, ...] = ()
    """The new mappings that events have told of."""
    relist: bool = True
    """Events may not have told all, so /proc is asked."""
    bodies: frozenset[int] = frozenset()
    """The addresses of all the OpenMP region bodies that it has been seen to run."""
    check_main_thread: bool = False


class Body(NamedTuple):
    """The function that a compiler made of an OpenMP region's body."""

    file: MappedFile
    offset: int
    placement: Placement


@dataclass(frozen=True, slots=True)
class Inspection:
    space: AddressSpace = field(default_factory=AddressSpace)
    facts: Mapping[MappedFile, FileFacts] = field(default_factory=dict)
    """For each file of the space."""
    library_kb: int | None = None
    """The size of its libraries' code when its mappings were last listed. None if events have added some since."""
    user: User | None = None
    identity: Process | None = None
    """Its entry in the profile, without the numbers. None until it maps something to trace."""
    claimed: Rank | None = None
    """What the launcher's variables say of a process that maps MPI. The library may say otherwise."""
    timing: int = 0
    plans: Mapping[MappedFile, Plan] = field(default_factory=dict)
    """For each file that has functions of the catalog."""
    bodies: Mapping[int, Body] = field(default_factory=dict)
    """By address."""
    body_lib: str | None = None
    """The threading runtime whose functions open its OpenMP regions, if any of those is probed."""
    main_thread_gone: bool = False
    notes: tuple[str, ...] = ()
    """Only those that this inspection has added."""

    @property
    def mounts(self) -> set[int]:
        return {file.mount for file in self.facts}


def library_kb(pid: int) -> int | None:
    """No event tells of an unmapping. But it changes this number, which is far cheaper to read than the mappings."""
    size = procfs.status(pid).get(b"VmLib")
    return int(size[0]) if size else None


class Inspector:
    """Any thread but the control thread may use it."""

    def __init__(self, settings: Settings) -> None:
        raise_descriptor_limit()
        self._settings = settings
        self.parsers = Parsers(settings)
        self.slow_links = False
        """Whether only the essential functions are traced. Set it before the first inspection."""
        self.writers: Writers | None = None
        """Set by a tracer, before the first inspection."""
        self._files = OpenFiles()
        self._facts: weakref.WeakKeyDictionary[MappedFile, FileFacts] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self._descriptors = settings.shares(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2, DESCRIPTORS)

    def inspect(self, handle: ProcessHandle, last: Inspection, changes: Changes) -> Inspection:
        """Raises Gone or Unreadable."""
        notes: list[str] = []
        found = self.mapped_files(handle, last, changes, notes.append)
        new_facts = [facts for file, facts in found.facts.items() if file not in last.facts]
        gained_library = any(facts.functions for facts in new_facts)
        if gained_library:
            found = replace(found, identity=self._identify(handle, found))
        if found.identity and (user := found.user):
            if new_facts:
                embedded = self._settings.catalog.embedded
                framework = ProcessFlag.HAS_FRAMEWORK * any(each.lib in embedded for each in found.identity.libraries)
                found = replace(found, timing=self._choose_timing(handle, found, notes.append) | framework)
            found = self._with_plans(found, user, last, changes.bodies)
            if gained_library:
                found = _with_mpi_rank(handle, found, is_new=last.identity is None)
        check = bool(found.identity) and (gained_library or changes.check_main_thread)
        return replace(found, main_thread_gone=check and handle.pid not in handle.threads(), notes=tuple(notes))

    def mapped_files(
        self, handle: ProcessHandle, last: Inspection, changes: Changes, note: Callable[[str], None]
    ) -> Inspection:
        """The last inspection, with its space and facts brought up to date. Raises Gone or Unreadable."""
        # A launcher may change its user between a fork and an exec. A process that is traced keeps the one it has.
        user = last.user if last.user and last.identity else User(*handle.ids())
        facts = dict(last.facts)

        def open_file(mapping: maps.Mapping) -> MappedFile:
            file = self._files.open(handle, mapping)
            if file not in facts:
                facts[file] = self._facts_of(file, handle.pid, user)
                for problem in facts[file].problems:
                    note(problem)
            return file

        space, size_kb = last.space, None if changes.mapped else last.library_kb
        relist = changes.relist
        if not relist:
            # Open MPI loads a hundred plugins while it is held, and listing its mappings for each is the slow part.
            added = list(open_code(changes.mapped, open_file, note))
            relist = len(added) < len(changes.mapped)
            for code in added:
                space = space.with_code(code)
        if relist:
            size_kb = library_kb(handle.pid)
            # A mapping that is announced again may be of a file that has been rewritten, so it is opened again.
            current = (code for code in last.space if not (code.file and code.file.outdated))
            known = {code.mapping: code for code in current if code.mapping not in changes.mapped}
            listed = handle.mappings(executable_only=True)
            unknown = (mapping for mapping in listed if mapping not in known)
            space = AddressSpace([*filter(None, map(known.get, listed)), *open_code(unknown, open_file, note)])
        facts = {file: facts[file] for file in space.files()}
        return replace(last, space=space, facts=facts, library_kb=size_kb, user=user)

    def libs_in(self, handle: ProcessHandle, mapping: maps.Mapping) -> set[str]:
        """The catalog's libraries that one mapped file has functions of. Raises Gone or Unreadable."""
        return self._facts_of(self._files.open(handle, mapping), handle.pid, User(*handle.ids())).libs

    def survives_return_probes(self, pid: int) -> bool:
        """Whether a bystander would survive having its return addresses replaced."""
        try:
            with ProcessHandle(pid) as handle:
                problems: list[str] = []
                found = self.mapped_files(handle, Inspection(), Changes(), problems.append)
                return not (problems or _risk(handle, found.facts.values()) or _hazards(found.facts.values()))
        except Gone:
            return True
        except Unreadable:
            return False

    def _facts_of(self, file: MappedFile, pid: int, user: User) -> FileFacts:
        """The first process to need a file pays for its descriptor, for as long as the file stays open."""
        if (facts := self._facts.get(file)) and not facts.unread:
            return facts
        facts = self.parsers.facts(file, user)
        with self._lock:
            if self._settings.shared_node and file not in self._facts:
                tenant = Tenant(user.uid, pid)
                if not self._descriptors.take(tenant):
                    raise Unreadable(f"PID {pid} maps more files than its share. The rest cannot be traced.")
                weakref.finalize(file, self._descriptors.give_back, tenant)
            self._facts[file] = facts
        if self.writers and (facts.functions or facts.has_symtab):
            self.writers.guard(file)
        if not file.is_unchanged():  # It was written while it was read.
            file.outdated = True
        return facts

    def _identify(self, handle: ProcessHandle, found: Inspection) -> Process:
        """Called whenever a process gains a library, which can make it a rank."""
        identity = found.identity or describe(handle)
        libraries = (*identity.libraries, *(each for facts in found.facts.values() for each in facts.libraries))
        identity = replace(identity, libraries=tuple(dict.fromkeys(libraries)))
        if identity.rank is not None:
            return identity
        libs = {library.lib for library in libraries}
        # A script that happens to map libgomp does not take the rank from the MPI program that it starts.
        telling = libs & self._settings.catalog.with_role(Role.RANKS) or libs & self._settings.telling_libs or libs
        with self._lock:
            ids = {file.id for file, facts in self._facts.items() if facts.libraries and facts.libs & telling}
        return with_rank(identity, handle, partial(_maps_any, ids))

    def _choose_timing(self, handle: ProcessHandle, found: Inspection, note: Callable[[str], None]) -> int:
        """A process's timing only ever becomes more careful."""
        choice = self._settings.return_probes
        if found.timing & ProcessFlag.AT_EXITS or choice == "always":
            return found.timing
        if choice == "never":
            return ProcessFlag.AT_EXITS
        if risk := _risk(handle, found.facts.values()):
            note(f"{handle.comm()} is timed at its functions' exits, which leaves return addresses alone: {risk}.")
            return ProcessFlag.AT_EXITS
        hazards = _hazards(found.facts.values())
        timing = found.timing | sum(hazards)
        if timing != found.timing:
            note(
                f"Some functions of {handle.comm()} are timed at their exits, which leaves return addresses "
                f"alone: {' and '.join(hazards.values())}."
            )
        return timing

    def _with_plans(self, found: Inspection, user: User, last: Inspection, bodies_run: Collection[int]) -> Inspection:
        same_timing = found.timing == last.timing
        plans = {
            file: (same_timing and last.plans.get(file))
            or self.parsers.plan(file, user, found.timing & facts.concerns, self.slow_links)
            for file, facts in found.facts.items()
            if facts.functions
        }
        body_lib = last.body_lib if plans.keys() == last.plans.keys() else _region_opener(found.facts, plans)
        bodies = self._bodies(found, user, bodies_run, last.bodies if same_timing else {}) if body_lib else {}
        if self.writers:  # A stripped program is probed too, once a region has named one of its bodies.
            for file in {body.file for body in bodies.values() if not body.file.guarded}:
                self.writers.guard(file)
        return replace(found, plans=plans, bodies=bodies, body_lib=body_lib)

    def _bodies(
        self, found: Inspection, user: User, bodies_run: Collection[int], known: Mapping[int, Body]
    ) -> dict[int, Body]:
        """A body with a symbol is probed at once. Any other is found when its region opens, and misses that run.

        Those are asked about singly. They turn up in other groups in each run, which no stored answer would match.
        """
        named = {
            code.address_of(offset) for code in found.space if code.file for offset in found.facts[code.file].bodies
        }
        bodies = {}
        wanted: dict[tuple[Code, MappedFile, int], list[int]] = defaultdict(list)
        for address in sorted({*filter(None, named), *bodies_run}):
            if (code := found.space.at(address)) and code.file:
                body = known.get(address)
                if body and (body.file, body.offset) == (code.file, code.offset_of(address)):
                    bodies[address] = body
                else:
                    wanted[code, code.file, 0 if address in named else address].append(address)
        for (code, file, _), addresses in wanted.items():
            offsets = list(map(code.offset_of, addresses))
            placements = self.parsers.place_bodies(file, user, offsets, found.timing & found.facts[file].concerns)
            for address, offset, placement in zip(addresses, offsets, placements, strict=True):
                if placement:
                    bodies[address] = Body(file, offset, placement)
        return bodies


def _with_mpi_rank(handle: ProcessHandle, found: Inspection, is_new: bool) -> Inspection:
    """Asks the library of a process that may be past MPI_Init. For any other, the BPF reader asks later."""
    for code in found.space:
        plan = found.plans.get(code.file) if code.file else None
        if found.identity and plan and plan.layout and plan.layout.mpi:
            claimed = found.claimed or claimed_rank(found.identity, handle)
            world = read_world(handle, plan.layout.mpi, plan.load_bias(code.mapping))
            identity = with_world(found.identity, world, claimed)
            labels = labels_of(identity) if is_new else identity.labels
            return replace(found, identity=replace(identity, labels=labels), claimed=claimed)
    return found


def _region_opener(facts: Mapping[MappedFile, FileFacts], plans: Mapping[MappedFile, Plan]) -> str | None:
    for file, plan in plans.items():
        for index, placement in plan.placements.items():
            api = facts[file].functions[index].api
            if placement and api.reader_config and api.reader_config.reader == "parallel":
                return api.lib
    return None


def _risk(handle: ProcessHandle, files: Collection[FileFacts]) -> str | None:
    """Why all of a process's return addresses must be left alone."""
    if risk := next((facts.risk for facts in files if facts.risk), None):
        return risk
    return "it runs under a seccomp filter" if seccomp_stops_returns() and handle.seccomp() else None


def _hazards(files: Collection[FileFacts]) -> dict[int, str]:
    """Why some of a process's return addresses must be left alone, by timing flag."""
    hazards = {flag: reason for facts in reversed(list(files)) for flag, reason in facts.hazards.items()}
    return {flag: reason for flag, reason in hazards.items() if any(facts.concerns & flag for facts in files)}


def _maps_any(files: Collection[maps.FileId], pid: int) -> bool:
    try:
        with ProcessHandle(pid) as handle:
            return any(mapping.file in files for mapping in handle.mappings(executable_only=True))
    except (Gone, Unreadable):
        return False
