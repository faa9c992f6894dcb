"""Asks a process's MPI library which requests are still pending, and keeps the answers for when it has been killed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from ebpf_trace.abi.objects import MpiObjects
from ebpf_trace.abi.requests import Requests
from ebpf_trace.kernel.c_types import field_bytes
from ebpf_trace.kernel.constants import MAX_AWAITED, MAX_DEPTH
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.kernel.reader_records import Awaited, Waits
from ebpf_trace.kernel.records import ThreadRecord
from ebpf_trace.process.handle import Gone
from ebpf_trace.profile.model import Request
from ebpf_trace.tracing.traced_process import TracedProcess

_FIRST_LOOK_NS = 500_000_000
_LOOKS_PER_AGE = 4
"""A wait is looked at again when it is a quarter older."""


class RequestLook(NamedTuple):
    pending: bool | None = None
    described: Request | None = None
    """From the library's own object, for a request that the probes did not see start."""


def waits_of(thread: ThreadRecord) -> Waits:
    return Waits.from_buffer_copy(thread, field_bytes(ThreadRecord, "waits").start)


def incomplete_at_entry(waits: Waits) -> list[Awaited]:
    listed = waits.requests[: min(waits.count, MAX_AWAITED)]
    return [each for index, each in enumerate(listed) if waits.pending >> index & 1]


class Library:
    """One process's MPI library, for one reading."""

    def __init__(self, maps: Maps, traced: TracedProcess) -> None:
        self._maps = maps
        self._traced = traced

    @cached_property
    def objects(self) -> MpiObjects:
        return MpiObjects(self._traced.handle.read, self._maps.abi(self._traced.slot.number).mpi)

    @cached_property
    def _requests(self) -> Requests:
        return Requests(self.objects)

    def look(self, awaited: Awaited) -> RequestLook:
        with suppress(Gone):
            pending = self.objects.is_pending(awaited.handle)
            return RequestLook(
                pending, self._requests.pending(awaited.handle) if pending and not awaited.party else None
            )
        return RequestLook()


class _Kept(NamedTuple):
    start_ns: int
    due_ns: int
    looks: Mapping[int, RequestLook]


class LastLooks:
    """The latest look at the requests of each long wait."""

    def __init__(self, maps: Maps) -> None:
        self._maps = maps
        self._by_thread: dict[int, _Kept] = {}

    def due(self, now_ns: int) -> dict[int, list[ThreadRecord]]:
        """The threads whose calls are due for a look, by their process's serial. It forgets the calls that are over."""
        threads = [self._maps.threads[index] for index in self._maps.threads_in_calls()]
        wanted = {thread.task for thread in threads} | {self._maps.threads[i].task for i in self._maps.ended_threads()}
        self._by_thread = {task: kept for task, kept in self._by_thread.items() if task in wanted}
        found = defaultdict(list)
        for thread in threads:
            start_ns, kept = _latest_start_ns(thread), self._by_thread.get(thread.task)
            if now_ns >= (kept.due_ns if kept and kept.start_ns == start_ns else start_ns + _FIRST_LOOK_NS):
                found[thread.serial].append(thread)
        return found

    def take(self, traced: TracedProcess, threads: Iterable[ThreadRecord], now_ns: int) -> None:
        library = Library(self._maps, traced)
        for thread in threads:
            start_ns, waits = _latest_start_ns(thread), waits_of(thread)
            awaited = incomplete_at_entry(waits) if waits.start_ns == start_ns else []
            looks = {each.handle: look for each in awaited if (look := library.look(each)).pending is not None}
            due_ns = now_ns + (now_ns - start_ns) // _LOOKS_PER_AGE
            # If the process is dying, the look before says more.
            self._by_thread[thread.task] = _Kept(start_ns, due_ns, {**self.of(waits, thread), **looks})

    def of(self, waits: Waits, thread: ThreadRecord) -> Mapping[int, RequestLook]:
        """By handle."""
        kept = self._by_thread.get(thread.task)
        return kept.looks if kept and kept.start_ns == waits.start_ns else {}


def _latest_start_ns(thread: ThreadRecord) -> int:
    return thread.frames[(thread.depth - 1) % MAX_DEPTH].start_ns
