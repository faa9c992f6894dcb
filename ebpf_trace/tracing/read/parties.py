"""Whom a process's MPI calls were with: its communicators, and its time by communicator and by peer."""

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from operator import add
from struct import Struct
from typing import NamedTuple

from ebpf_trace.abi.objects import MpiObjects, name_in
from ebpf_trace.kernel.constants import MAX_RUNS, Described, With
from ebpf_trace.kernel.reader_records import Description
from ebpf_trace.process.handle import Gone
from ebpf_trace.profile import sums
from ebpf_trace.profile.communicators import Communicator, runs_of
from ebpf_trace.profile.model import CommunicatorTime, FunctionRow, PeerWait
from ebpf_trace.tracing.read.sites import Numbers
from ebpf_trace.tracing.traced_process import NumberedFunction

Entries = Iterable[tuple[int, int, Numbers]]
"""Details of one kind: (function, ID, numbers)."""

_PART = Struct("=4Q")
_PARTS = ctypes.sizeof(Description) // _PART.size
_MOST_RANKS = 1 << 24
_MOST_LISTED = 1 << 16
"""A process controls the sizes of its communicators, so we list only so many members one by one."""


class Party(NamedTuple):
    communicator: Communicator | None
    code: int
    """A world rank, or a member of `With`."""

    @property
    def rank(self) -> int | None:
        return self.code if self.code >= 0 else None

    @property
    def wildcard(self) -> bool:
        return self.code == With.ANY


class Communicators:
    """One process's, by the IDs that the probes gave them."""

    def __init__(self) -> None:
        self.unlisted = 0
        """How many the probes had left without members, when they were last read."""
        self._by_id: dict[int, Communicator] = {}
        self._from_outside: dict[int, Communicator | None] = {}

    def party(self, packed: int) -> Party:
        return Party(self._by_id.get(packed >> 32), ctypes.c_int32(packed).value)

    def update(self, entries: Entries, objects: MpiObjects) -> None:
        """Takes in the probes' descriptions. Members that they could not list are read from the process, once."""
        parts: dict[int, dict[int, Numbers]] = defaultdict(dict)
        for part, number, numbers in entries:
            parts[number][part] = numbers
        for number, words in parts.items():
            if 0 not in words:
                continue
            address, *first = words[0]
            raw = b"".join(_PART.pack(*words.get(part, (0, 0, 0, 0))) for part in range(1, _PARTS))
            communicator, listed = _described(_PART.pack(0, *first) + raw)
            if not communicator.members:
                if number not in self._from_outside:
                    self._from_outside[number] = _completed(communicator, listed, address, objects)
                communicator = self._from_outside[number] or communicator
            self._by_id[number] = communicator


@lru_cache(maxsize=4096)
def _described(raw: bytes) -> tuple[Communicator, frozenset[int]]:
    """Also returns the members that are listed, if those are not all."""
    record = Description.from_buffer_copy(raw)
    context = record.context if record.flags & Described.CONTEXT else None
    communicator = Communicator(
        context, (), record.size, name_in(bytes(record.name)), bool(record.flags & Described.INTER)
    )
    runs = record.members[: min(record.runs, MAX_RUNS)]
    if len(runs) == 1 and 1 < runs[0].count == record.size <= _MOST_RANKS and runs[0].first >= 0 and runs[0].step > 0:
        return replace(communicator, members=((runs[0].first, record.size, runs[0].step),)), frozenset()
    if sum(run.count for run in runs) > _MOST_LISTED:
        return communicator, frozenset()
    listed = frozenset(run.first + index * run.step for run in runs for index in range(run.count))
    if len(listed) == record.size and min(listed, default=-1) >= 0:
        return replace(communicator, members=runs_of(listed)), frozenset()
    return communicator, listed


def _completed(partial: Communicator, listed: frozenset[int], address: int, objects: MpiObjects) -> Communicator | None:
    """The communicator may have been freed since, and another made at its address."""
    with suppress(Gone):
        found = objects.communicator_at(address) if (partial.size or 0) <= _MOST_LISTED else None
        if found and (found.context, found.size) == (partial.context, partial.size) and listed <= set(found.ranks()):
            return replace(partial, members=found.members)
    return None


def whole_run_numbers(row: FunctionRow, calls: int, total_ns: int) -> tuple[int, int]:
    """Of a part of a row's calls. A sampled function's estimate is divided as its samples were."""
    if not row.sampled:
        return calls, total_ns
    return (
        round(calls * sums.best_calls(row) / max(row.calls, 1)),
        round(total_ns * sums.best_ns(row) / max((row.total_ns or 0) + row.spin_ns, 1)),
    )


def times_by_party(
    entries: Entries,
    communicators: Communicators,
    functions: Sequence[NumberedFunction],
    rows: Mapping[tuple[str, str], FunctionRow],
) -> tuple[tuple[CommunicatorTime, ...], tuple[PeerWait, ...]]:
    """`rows` are by library and name."""
    # Most functions share a few parties, and plain numbers add up many times faster than rows.
    totals: defaultdict[tuple[int, str, bool], list[int]] = defaultdict(lambda: [0, 0])
    for function, packed, (calls, total_ns, _, _) in entries:
        api = functions[function].api
        if calls and (row := rows.get((api.lib, api.name))):
            total = totals[packed, api.lib, row.sampled]
            total[:] = map(add, total, whole_run_numbers(row, calls, total_ns))
    times, waits = [], []
    for (packed, lib, sampled), (calls, total_ns) in totals.items():
        party = communicators.party(packed)
        collective = (calls, total_ns) if party.code == With.ALL else (0, 0)
        communicator = party.communicator or Communicator()
        times.append(CommunicatorTime(communicator, calls, total_ns, *collective, sampled=sampled))
        if party.code not in (With.ALL, With.NOBODY):
            waits.append(PeerWait(lib, party.rank, calls, total_ns, party.wildcard, sampled))
    return (
        tuple(sorted(sums.combine(times), key=lambda each: -each.total_ns)),
        tuple(sorted(sums.combine(waits), key=lambda each: -each.total_ns)),
    )
