"""Reading the kernel's tables, and emptying them of what has ended. It never holds up the attaching of probes."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from ebpf_trace.catalog.load import Catalog
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.kernel.records import C
from ebpf_trace.linux import procfs
from ebpf_trace.profile.model import Process
from ebpf_trace.tracing import calls, places, regions, survey
from ebpf_trace.tracing.archive import Archive
from ebpf_trace.tracing.budget import Gaps
from ebpf_trace.tracing.member import Member
from ebpf_trace.tracing.readout import Reading, Readout
from ebpf_trace.tracing.sites import SiteTable
from ebpf_trace.tracing.slots import Slots
from ebpf_trace.tracing.stacks import Stacks, frames_of

_ABANDON_AFTER_NS = 1_000_000_000
"""A thread that ends inside a call may only be the first of a process that is exiting."""
_CALLERS_EVERY_NS = 1_000_000_000
_LONGEST_REFRESH_NS = 30_000_000_000


class Recorder:
    def __init__(
        self,
        catalog: Catalog,
        maps: Maps,
        table: SiteTable,
        slots: Slots,
        gaps: Callable[[int], Mapping[int, Gaps]],
        find_caller: Callable[[int, int], None],
        sink: calls.CallSink | None,
    ) -> None:
        self._maps = maps
        self._table = table
        self._slots = slots
        self.gaps = gaps
        self._sink = sink
        self._readout = Readout(catalog, maps, table)
        self._stacks = Stacks(maps, table.functions, find_caller)
        self._callers_due_ns = 0
        self._archive = Archive(maps.limits.processes)
        self._lock = threading.Lock()

    def processes(self, now_ns: int | None = None, brief: bool = False) -> list[Process]:
        """Every process so far, as of now or of the moment when the probes were stopped."""
        with self._lock:
            self._drain_timeline()
            self._stacks.note_callers()
            members = list(self._slots.owners.values())
            readings = self._read(members, now_ns or time.monotonic_ns())
            return [*self._entries(readings, brief), *self._archive]

    def tend(self) -> None:
        """Call it about once a second."""
        self.reap()
        with self._lock:
            now_ns = time.monotonic_ns()
            for member in list(self._slots.owners.values()):
                # Threads and their CPUs change mostly at the start.
                wait_ns = min(member.refreshed_ns - member.began_ns, _LONGEST_REFRESH_NS)
                if member.ended_ns is None and now_ns - member.refreshed_ns > wait_ns:
                    survey.refresh(member)
            self._free_threads(now_ns)
            if now_ns >= self._callers_due_ns:
                self._callers_due_ns = now_ns + _CALLERS_EVERY_NS
                self._stacks.note_callers()

    def note_callers(self) -> None:
        """Before recording stops."""
        with self._lock:
            self._stacks.note_callers()

    def reap(self) -> None:
        with self._lock:
            ended = [member for member in list(self._slots.owners.values()) if member.ended_ns is not None]
            self._drain_timeline()
            if not ended:
                return
            readings = self._read(ended, time.monotonic_ns())
            self._archive.add(self._entries(readings))
            for reading in readings:
                member = reading.member
                for kind, details in reading.details.items():
                    for function, key, _ in details:
                        self._maps.free_detail((member.slot, function, kind, key))
                for index in reading.rows:
                    self._maps.free_row(member.slot, index)
                for index in reading.threads:
                    if self._maps.threads[index].ended_ns:
                        self._maps.free_thread(index)
                member.target.close()
                self._slots.take_back(member)

    def forget(self, unwanted: Callable[[Process], bool]) -> None:
        with self._lock:
            self._archive.forget(unwanted)

    def frames(self, member: Member) -> Iterator[tuple[int, int, int]]:
        """A process's calls in flight, as (generation, site, start_ns)."""
        for index in self._maps.threads_by_serial().get(member.serial, ()):
            yield from (
                (frame.generation, frame.site, frame.start_ns) for frame in frames_of(self._maps.threads[index])
            )

    def _read(self, members: Iterable[Member], now_ns: int) -> list[Reading]:
        # Details first: each has its row by then.
        details = list(self._maps.details())
        rows, threads, gaps_now = self._maps.rows_by_serial(), self._maps.threads_by_serial(), self.gaps(now_ns)
        readings = {}
        for member in members:
            until_ns, own = member.ended_ns or now_ns, threads.get(member.serial, [])
            gaps = gaps_now if member.gaps_at_end is None else member.gaps_at_end
            in_flight = [] if member.execed else list(self._stacks.calls(member, own, until_ns, gaps))
            passes = regions.open_passes(self._maps, member, own, until_ns)
            passes.add(member.left_open)
            readings[member.slot] = Reading(member, until_ns, gaps, rows.get(member.serial, []), own, in_flight, passes)
        for (slot, function, kind, key), numbers in details:
            if slot in readings:
                readings[slot].details[kind].append((function, key, numbers))
        places.resolve(wanted for reading in readings.values() for wanted in reading.addresses())
        return list(readings.values())

    def _entries(self, readings: Iterable[Reading], brief: bool = False) -> Iterator[Process]:
        for reading in readings:
            process = self._readout.process(reading, brief)
            is_rank = process.rank is not None and not reading.member.execed
            if not process.ended or process.functions or process.in_flight or process.regions or is_rank:
                yield process

    def _free_threads(self, now_ns: int) -> None:
        for index in self._maps.ended_threads():
            thread = self._maps.threads[index]
            member = self._slots.owners.get(thread.serial)
            if member:
                if (
                    now_ns - thread.ended_ns < _ABANDON_AFTER_NS
                    or member.ended_ns
                    or not procfs.live_thread(member.pid)
                ):
                    continue
                counted = (frame for frame in frames_of(thread) if frame.row and not frame.flags & C.FRAME_PAUSED)
                member.abandoned.update(frame.function for frame in counted)
                member.left_open.add(regions.open_passes(self._maps, member, [index], now_ns))
            self._maps.free_thread(index)

    def _drain_timeline(self) -> None:
        if self._sink and self._maps.timeline and (records := self._maps.timeline.read()):
            calls.deliver(records, self._slots.owners, self._table.functions, self._readout, self._sink)
