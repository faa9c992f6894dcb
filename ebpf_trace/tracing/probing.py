"""Which links exist: a group for each traced file, shared among its processes where no bystander would be trapped."""

import time
from collections.abc import Callable, Iterable

from ebpf_trace.binaries.elf.file import BadElf, Symbol
from ebpf_trace.kernel.features import LinkKind
from ebpf_trace.kernel.links import Link, Linker
from ebpf_trace.kernel.maps import in_first_pid_namespace
from ebpf_trace.kernel.records import C
from ebpf_trace.linux import maps, procfs
from ebpf_trace.tracing.files import File, Function
from ebpf_trace.tracing.groups import SHARE_ABOVE, Group, InFlight
from ebpf_trace.tracing.member import Member
from ebpf_trace.tracing.sites import BODY, SiteTable, TableFull

_LINGER_S = 2.0
_OVERLAP_UP_TO = 16
"""Links for more processes than this take too long to make while a bystander waits to be rid of the shared one."""
_MAX_BODIES = 256


class Probing:
    def __init__(
        self,
        table: SiteTable,
        linker: Linker,
        system_libs: set[str],
        in_flight: InFlight,
        is_harmless: Callable[[int], bool],
        note: Callable[[str], None],
    ) -> None:
        self._table = table
        self._linker = linker
        self._system_libs = system_libs
        self._in_flight = in_flight
        self._is_harmless = is_harmless
        self._note = note
        self._groups: dict[tuple[File, int], Group] = {}
        self._changed: set[Group] = set()
        self._unprobed: frozenset[int] = frozenset()
        self._sees_everyone = in_first_pid_namespace()

    def _group(self, file: File, member: Member) -> Group:
        timing = member.timing & file.concerns
        if (file, timing) not in self._groups:
            try:
                sites = self._table.add_file(file, timing, self._note)
            except (BadElf, TableFull) as error:
                self._note(f"{file.path} cannot be traced: {error.cause}")
                sites = []
            self._groups[file, timing] = Group(file, sites, self._linker, self._in_flight)
        return self._groups[file, timing]

    def join(self, member: Member, file: File) -> None:
        group = self._group(file, member)
        if member.pid not in group.members:
            group.join(member)
            self._changed.add(group)
        if group.bystanders:
            group.bystanders.discard(member.pid)
        # Another mount can show the same file under another name. Its shared link would count these calls again.
        for other in self._kin(file.id.kin):
            if other is not group:
                self._add_bystander(other, member.pid)

    def leave(self, member: Member, now: bool = False, only_mistimed: bool = False) -> set[File]:
        """Takes its probes off, and returns the files that they were on."""
        left = set()
        for (file, timing), group in self._groups.items():
            stays = only_mistimed and timing == member.timing & file.concerns
            if group.members.get(member.pid) is member and not stays:
                group.leave(member, now)
                self._table.price(group.sites.values() if not group.shared else (), group.scopes)
                left.add(file)
        return left

    def opens_regions(self, member: Member, file: File) -> bool:
        """Whether a function that starts OpenMP regions is probed in this file."""
        sites = self._group(file, member).sites.values()
        return any(site.api.reader_config and site.api.reader_config.reader == "parallel" for site in sites)

    def add_body(self, member: Member, file: File, offset: int) -> int | None:
        """Times an OpenMP region's body, in each process that is probed in its file. Returns the site's index."""
        group = self._group(file, member)
        bodies = {site.offset: site for site in group.sites.values() if site.api is BODY}
        site = bodies.get(offset)
        if site is None and len(bodies) < _MAX_BODIES:
            address = file.elf.address(offset)
            name = file.elf.function_at(address)
            symbol = Symbol(address, file.elf.functions[name].size if name else 0, False)
            timing = member.timing & file.concerns
            if site := self._table.add(file, Function(BODY, symbol), timing, C.SITE_SILENT | C.SITE_BODY):
                group.sites[site.index] = site
                self._changed.add(group)
        self.join(member, file)
        return site.index if site else None

    def _kin(self, kin: int) -> list[Group]:
        return [group for group in self._groups.values() if group.file.id.kin == kin]

    def mapped_by_other(self, pid: int, kin: int) -> None:
        """A process that is not selected has mapped a file."""
        for group in self._kin(kin):
            self._add_bystander(group, pid)

    def trapped_other(self, pid: int, site: int) -> None:
        """A process that is not selected has run into a probe."""
        for group in self._groups.values():
            if group.shared and site in group.sites:
                self._add_bystander(group, pid)

    def forked_other(self, pid: int, parent: int) -> None:
        for group in self._groups.values():
            if parent in group.members or parent in (group.bystanders or ()):
                self._add_bystander(group, pid)

    def _add_bystander(self, group: Group, pid: int) -> None:
        if group.bystanders is not None:
            group.bystanders.add(pid)
            if group.shared:
                self._changed.add(group)

    def forget_bystanders(self) -> None:
        """After events were lost: look again."""
        for group in self._groups.values():
            group.bystanders = None
            self._changed.add(group)

    def set_unprobed(self, functions: Iterable[int]) -> None:
        now = frozenset(functions)
        differing = now ^ self._unprobed
        self._unprobed = now
        for group in self._groups.values():
            if any(site.function in differing for site in group.sites.values()):
                self._changed.add(group)
                group.end_drains(now)

    def _may_share(self, group: Group, is_selected: Callable[[int], bool]) -> bool:
        libs = {library.lib for library in group.file.libraries}
        if group.joined <= SHARE_ABOVE or not self._sees_everyone or libs & self._system_libs:
            return False
        if any(other is not group and other.members for other in self._kin(group.file.id.kin)):
            return False
        if group.bystanders is None:
            # A process that hides its maps even from root is noticed by its first hit.
            others = maps.mappers(group.file.id) - maps.hidden() - group.members.keys()
            group.bystanders = {pid for pid in others if not is_selected(pid)}
        # One that has come and gone already is no reason to move the probes.
        return not (any(map(_is_running, group.bystanders)) if group.shared else group.bystanders)

    def arrange(self, is_selected: Callable[[int], bool]) -> None:
        """Carries out every change since the last call."""
        # Shared links that must go, go first.
        for group in sorted(self._changed, key=lambda group: not group.shared):
            self._changed.discard(group)
            share = self._may_share(group, is_selected)
            if group.shared and not share:
                self._unshare(group)
            self._table.price(group.sites.values(), 1 if share else len(group.members))
            group.arrange(share, self._unprobed, lambda member, error, file=group.file: self._fail(member, file, error))  # type: ignore[misc]

    def _unshare(self, group: Group) -> None:
        """While both kinds of link are on, a bystander's return addresses are replaced, like a member's."""
        if (
            len(group.members) <= _OVERLAP_UP_TO
            and self._linker.kind is not LinkKind.PERF
            and all(map(self._is_harmless, group.bystanders or ()))
        ):
            return
        group.close()
        for member in group.members.values():
            member.inexact.update(library.lib for library in group.file.libraries)
        if group.members:
            self._note(
                f"Another process mapped {group.file.name}. Calls were missed while the probes were moved off it."
            )

    def _fail(self, member: Member, file: File, error: OSError) -> None:
        member.inexact.update(library.lib for library in file.libraries)
        if member.target.alive():
            self._note(f"{file.path} cannot be traced: the kernel refused to probe it ({error.strerror}).")

    def tidy(self) -> None:
        """Closes what is no longer needed, and notices bystanders that have gone."""
        for key, group in list(self._groups.items()):
            group.end_drains(self._unprobed)
            if not group.members and time.monotonic() - group.emptied > _LINGER_S:
                group.close()
                self._table.remove(group.sites.values())
                self._changed.discard(group)
                del self._groups[key]
            elif group.bystanders:
                group.bystanders = set(filter(_is_running, group.bystanders))
                if not group.bystanders:
                    group.bystanders = None
                    self._changed.add(group)

    @property
    def idle(self) -> bool:
        return not self._groups

    def links(self) -> list[Link]:
        return [link for group in self._groups.values() for link in group.links()]


def _is_running(pid: int) -> bool:
    found = procfs.stat(pid)
    return bool(found and found.has_memory)
