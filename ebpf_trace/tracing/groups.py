"""The links on one file, for the processes that are probed there in the same way."""

import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from ebpf_trace.kernel.features import LinkKind
from ebpf_trace.kernel.links import EVERY_PROCESS, Link, Linker
from ebpf_trace.tracing.files import File
from ebpf_trace.tracing.member import Member
from ebpf_trace.tracing.sites import Site

SHARE_ABOVE = 4
"""Every hit walks every link on its instruction, so more processes than this share one link if they can."""
_SETTLE_S = 0.001

InFlight = Callable[[Member], Iterable[tuple[int, int, int]]]
"""A process's calls in flight, as (generation, site, start_ns)."""


@dataclass(frozen=True, slots=True)
class _Drain:
    """Hears the returns of calls that were in flight when their session link closed."""

    member: Member
    calls: frozenset[tuple[int, int, int]]
    link: Link


class Group:
    def __init__(self, file: File, sites: list[Site], linker: Linker, in_flight: InFlight) -> None:
        self.file = file
        self.sites = {site.index: site for site in sites}
        self.members: dict[int, Member] = {}
        self.joined = 0
        """How many processes have ever been members."""
        self.emptied = time.monotonic()
        self.bystanders: set[int] | None = None
        """Other processes that map the file. None until sharing is considered."""
        self._linker = linker
        self._in_flight = in_flight
        self._links: dict[int, list[Link]] = {}
        """By PID, or under EVERY_PROCESS."""
        self._drains: list[_Drain] = []

    @property
    def shared(self) -> bool:
        return EVERY_PROCESS in self._links

    @property
    def scopes(self) -> int:
        return len(self._links)

    @property
    def draining(self) -> bool:
        return bool(self._drains)

    def links(self) -> list[Link]:
        return [*(link for links in self._links.values() for link in links), *(drain.link for drain in self._drains)]

    def join(self, member: Member) -> None:
        self.members[member.pid] = member
        self.joined += 1

    def leave(self, member: Member, now: bool = False) -> None:
        del self.members[member.pid]
        self._linker.close(self._links.pop(member.pid, []), now)
        if not self.members:
            self.emptied = time.monotonic()

    def close(self) -> None:
        """Takes every probe off before it returns. The next `arrange` puts them back."""
        links, self._links, self._drains = self.links(), {}, []
        self._linker.close(links, now=True)

    def arrange(self, share: bool, unprobed: Collection[int], failed: Callable[[Member, OSError], None]) -> None:
        """Makes the links match the members and the functions that are wanted. New links come before old ones go."""
        wanted = {index for index, site in self.sites.items() if site.function not in unprobed}
        before, self._links = self._links, {}
        retired = []
        try:
            for pid in [EVERY_PROCESS] if share else list(self.members):
                links = before.pop(pid, [])
                retired += [link for link in links if not link.sites <= wanted]
                self._links[pid] = kept = [link for link in links if link.sites <= wanted]
                try:
                    self._attach(pid, wanted.difference(*(link.sites for link in kept)))
                except OSError as error:
                    for member in self.members.values() if share else [self.members[pid]]:
                        failed(member, error)
        finally:
            retired += [link for links in before.values() for link in links]
            self._drain(retired, wanted)
            self._linker.close(retired, now=EVERY_PROCESS in before)

    def _attach(self, pid: int, indices: set[int]) -> None:
        # The functions that the budget gives up first have a link of their own, so that the rest stay as they are.
        for cheap in (False, True):
            probes = [self.sites[index].probe for index in indices if (self.sites[index].api.worth == 0) == cheap]
            if probes:
                self._links[pid] += self._linker.attach(self.file.fd, pid, probes)

    def _drain(self, retired: list[Link], wanted: set[int]) -> None:
        generations = {link.generation for link in retired if link.sites & wanted}
        if self._linker.kind is not LinkKind.SESSION or not generations:
            return
        time.sleep(_SETTLE_S)  # for calls that are being entered, and for short ones to return
        for member in self.members.values():
            calls = frozenset(
                (generation, site, start_ns)
                for generation, site, start_ns in self._in_flight(member)
                if generation in generations and site in wanted and self.sites[site].probe.at_return
            )
            if calls:
                probes = [self.sites[site].probe for site in {site for _, site, _ in calls}]
                try:
                    link = self._linker.attach_returns(self.file.fd, member.pid, probes)
                except ProcessLookupError:
                    continue
                self._drains.append(_Drain(member, calls, link))

    def end_drains(self, unprobed: Collection[int]) -> None:
        def needed(drain: _Drain) -> bool:
            running = drain.calls.intersection(self._in_flight(drain.member)) if drain.member.ended_ns is None else ()
            # The budget comes first: a drain traps every call of its functions.
            return bool(running) and all(self.sites[site].function not in unprobed for site in drain.link.sites)

        drains, self._drains = self._drains, list(filter(needed, self._drains))
        self._linker.close(drain.link for drain in drains if drain not in self._drains)
