"""What the addresses in one process's records stand for, although it may map other code at the same address later.

The kernel counts calls by address. When code is unmapped, the numbers so far at its addresses are *settled*: they move
to an ID of their own, and are subtracted from what the kernel has there from then on.
"""

from collections import defaultdict
from collections.abc import Iterable
from operator import add, sub
from typing import NamedTuple

from ebpf_trace.kernel.constants import DetailKind
from ebpf_trace.process.address_space import Code
from ebpf_trace.profile.model import Location
from ebpf_trace.tracing.parse.answers import FileFacts
from ebpf_trace.tracing.traced_process import TracedProcess

Numbers = tuple[int, ...]
"""(calls, total_ns, bytes, unsized)."""
RawDetail = tuple[tuple[int, ...], Numbers]
"""An entry of the details table. Its key is (slot, function, kind, ID)."""
Details = dict[int, list[tuple[int, int, Numbers]]]
"""By kind: (function, ID, numbers)."""

_NOTHING = (0, 0, 0, 0)


class Site(NamedTuple):
    location: Location
    libs: frozenset[str]
    """The catalog's libraries that its file is a part of. Empty for the program's own code."""


_UNKNOWN = Site(Location(), frozenset())


class _Unloaded(NamedTuple):
    code: Code
    facts: FileFacts | None
    unseen: bool
    """The process was not stopped meanwhile, so what replaced this code may have made calls already."""


def address_key(detail: RawDetail) -> tuple[int, bool]:
    """A caller's or a body's address, and whether it is an instruction's own rather than a return address."""
    (_, _, kind, address), _ = detail
    return address, kind == DetailKind.PARALLEL


class ProcessSites:
    def __init__(self, traced: TracedProcess) -> None:
        self.known: dict[tuple[int, bool], Site] = {}
        """By address, and whether that is an instruction's own. A negative address is the ID of settled numbers."""
        self.unloaded: list[_Unloaded] = []
        """Oldest first. These files stay open until the sites in them have been looked up."""
        self.body_points = dict(traced.bodies)
        """The probe point of each OpenMP region's body, by address or ID."""
        self._traced = traced
        self._settled: dict[tuple[int, ...], Numbers] = {}
        """By key: how much of the kernel's numbers has been moved."""
        self._ids: dict[tuple[Site, bool], int] = {}
        self._moved: dict[tuple[int, int, int], Numbers] = {}
        """By function, kind and ID."""

    def follow(self, traced: TracedProcess) -> None:
        before, self._traced = self._traced.inspection, traced
        if before.space is not traced.inspection.space:
            kept = set(map(id, traced.inspection.space))  # Most are the very same objects, which is quick to see.
            for code in before.space:
                if id(code) not in kept and not _is_same(code, traced.inspection.space.at(code.mapping.start)):
                    facts = before.facts[code.file] if code.file else None
                    self.unloaded.append(_Unloaded(code, facts, traced.loads_unseen))
        # A body in unmapped code keeps its point until its numbers have been settled.
        self.body_points.update(each for each in traced.bodies.items() if not self._unloaded_at(each[0]))

    def code_at(self, address: int) -> tuple[Code | None, FileFacts | None]:
        """The code that the unsettled numbers at an address belong to."""
        if unloaded := self._unloaded_at(address):
            return unloaded[0].code, unloaded[0].facts
        inspection = self._traced.inspection
        code = inspection.space.at(address)
        return code, inspection.facts[code.file] if code and code.file else None

    def _unloaded_at(self, address: int) -> list[_Unloaded]:
        return [each for each in self.unloaded if each.code.mapping.start <= address < each.code.mapping.end]

    def in_unloaded(self, details: Iterable[RawDetail]) -> list[RawDetail]:
        """The entries that have new calls at an address of unmapped code."""
        return [
            (key, numbers)
            for key, numbers in details
            if key[2] in (DetailKind.CALLER, DetailKind.PARALLEL)
            and numbers != self._settled.get(key, _NOTHING)
            and self._unloaded_at(key[3])
        ]

    def settle(self, details: Iterable[RawDetail]) -> None:
        """Takes what `in_unloaded` returned, once those addresses have been looked up."""
        for detail in details:
            (key, numbers), (address, exact) = detail, address_key(detail)
            site = _UNKNOWN if self._is_ambiguous(address) else self.known[address, exact]
            moved_id = self._ids.setdefault((site, exact), -1 - len(self._ids))
            self.known[moved_id, exact] = site
            if exact and site is not _UNKNOWN and address in self.body_points:
                self.body_points[moved_id] = self.body_points[address]
            place, new = (key[1], key[2], moved_id), map(sub, numbers, self._settled.get(key, _NOTHING))
            self._moved[place] = tuple(map(add, self._moved.get(place, _NOTHING), new))
            self._settled[key] = numbers
        self.known = {key: site for key, site in self.known.items() if not self._unloaded_at(key[0])}
        self.body_points |= self._traced.bodies
        self.unloaded.clear()

    def _is_ambiguous(self, address: int) -> bool:
        """Whether different code may have made calls from one address. No line is better than another file's."""
        unloaded = self._unloaded_at(address)
        later = [each.code for each in unloaded[1:]] + list(filter(None, [self._traced.inspection.space.at(address)]))
        return any(each.unseen for each in unloaded) and not all(_is_same(unloaded[0].code, code) for code in later)

    def by_kind(self, details: Iterable[RawDetail]) -> Details:
        found: Details = defaultdict(list)
        for key, numbers in details:
            if key in self._settled:
                numbers = tuple(map(sub, numbers, self._settled[key]))
                if not numbers[0]:
                    continue
            found[key[2]].append((key[1], key[3], numbers))
        for (function, kind, moved_id), numbers in self._moved.items():
            found[kind].append((function, moved_id, numbers))
        return found


def _is_same(code: Code, other: Code | None) -> bool:
    """Whether an address means the same in both. `mprotect` splits a mapping, and a reload opens its file again."""
    if other is None or code.offset_of(0) != other.offset_of(0):
        return False
    return code.file.content[:4] == other.file.content[:4] if code.file and other.file else code.file is other.file
