"""The collector reads the kernel's tables, and empties them of what has ended. It never holds up the control thread."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ebpf_trace.abi.objects import MpiObjects
from ebpf_trace.catalog.roles import Role
from ebpf_trace.kernel.constants import DetailKind
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.kernel.programs import Programs
from ebpf_trace.kernel.records import CallRecord
from ebpf_trace.linux import procfs
from ebpf_trace.process.symbolize import Address, Symbolizer
from ebpf_trace.profile.model import Process
from ebpf_trace.tracing import notes
from ebpf_trace.tracing.budget.crowding import Meter
from ebpf_trace.tracing.gpu.monitor import GpuMonitor
from ebpf_trace.tracing.parse.parsers import Parsers
from ebpf_trace.tracing.quiet.lookout import Lookout
from ebpf_trace.tracing.read import regions, timeline
from ebpf_trace.tracing.read.archive import Archive
from ebpf_trace.tracing.read.collected_process import CollectedProcess
from ebpf_trace.tracing.read.entries import EntryBuilder
from ebpf_trace.tracing.read.in_flight import CallsInFlight, uncounted_calls
from ebpf_trace.tracing.read.kernel_records import KernelRecords
from ebpf_trace.tracing.read.recorder import Recorder, interval_ns
from ebpf_trace.tracing.read.sites import Details, RawDetail, Site, address_key
from ebpf_trace.tracing.sample.sampler import Sampler
from ebpf_trace.tracing.settings import Settings
from ebpf_trace.tracing.traced_process import NumberedFunction, TracedProcess

_BATCH_S = 0.25
_QUIET_S = 1.0
_TIMELINE_S = 0.05
_ABANDON_AFTER_NS = 1_000_000_000
"""A thread that ends inside a call may only be the first of a process that is exiting."""
_CALLERS_EVERY_NS = 1_000_000_000
_LATE = "Libraries that are loaded while tracing are probed a moment later: calls may be missed."


class Collector:
    """Its own thread calls `run`. Any thread may ask for processes, and takes the lock that guards all of its state."""

    def __init__(
        self,
        settings: Settings,
        maps: Maps,
        functions: Sequence[NumberedFunction],
        programs: Programs,
        parsers: Parsers,
        sampler: Sampler,
        run_notes: notes.Notes,
        freed: Callable[[list[int]], None],
        sink: timeline.CallSink | None,
    ) -> None:
        """`freed` is told the serials of the processes whose records have been taken out of the kernel."""
        self._catalog = settings.catalog
        self._maps = maps
        self._functions = functions
        self._sampler = sampler
        self._notes = run_notes
        self._freed = freed
        self._sink = sink
        self._entries = EntryBuilder(settings.catalog, maps, functions, parsers)
        self._in_flight = CallsInFlight(maps, functions, programs.find_caller)
        self._lookout = Lookout(settings, maps, functions, self._in_flight, sampler, run_notes)
        self._gpus = GpuMonitor(settings.catalog, maps, run_notes)
        self.meter = Meter()
        self._symbolizer = Symbolizer()
        self._archive = Archive(maps.limits.processes)
        self._processes: dict[int, CollectedProcess] = {}
        """By serial, until their records have been freed."""
        self._rank_libs = settings.catalog.with_role(Role.RANKS, Role.GPU_COLLECTIVES)
        self._callers_due_ns = self._history_due_ns = 0
        self._quiet_s = _QUIET_S
        self._lock = threading.Lock()
        self._updates: queue.SimpleQueue[TracedProcess] = queue.SimpleQueue()
        self._news = threading.Event()
        self._hurry = threading.Event()
        self._stopping = self._has_finished = False

    def update(self, traced: TracedProcess) -> None:
        """The control thread calls this. It never waits."""
        self._sampler.update(traced)
        self._gpus.update(traced)
        self._updates.put(traced)
        self._news.set()

    def hurry(self) -> None:
        """Has the ended processes' slots freed at once. It never waits."""
        self._hurry.set()
        self._news.set()

    def stop(self) -> None:
        self._stopping = True
        self._gpus.stop()
        self.hurry()

    def run(self) -> None:
        """It tidies soon after a process has come or gone, now and then while any is traced, and otherwise never."""
        with self._lock:  # The tracer works hardest in the moments from now, so they must be inside the first span.
            self._catch_up()
            self.meter.read([each.cpu for each in self._processes.values()], ())
        while True:
            quiet_s, batch_s = (0, _TIMELINE_S) if self._sink else (self._quiet_s, _BATCH_S)
            if self._news.wait(quiet_s if self._processes else None) or self._sink:
                self._hurry.wait(batch_s)
            self._news.clear()
            self._hurry.clear()
            if self._stopping:
                return
            self.tidy()

    def processes(self, now_ns: int | None = None, brief: bool = False) -> list[Process]:
        """Every process so far, as of now or of the moment when the probes were stopped."""
        with self._lock:
            self._catch_up()
            self._in_flight.note_callers()
            self._meter_cpus(time.monotonic_ns())
            if now_ns:
                self._lookout.finish(now_ns)
            records = self._read(list(self._processes.values()), now_ns or time.monotonic_ns())
            if now_ns:
                for each in records:
                    self._deliver_open_regions(each.process, each.threads, each.until_ns)
                self._has_finished = True
            return [*self._entries_of(records, brief, last=now_ns is not None), *self._archive]

    def note_callers(self) -> None:
        """Call it before recording stops."""
        with self._lock:
            self._in_flight.note_callers()

    def settle_unloaded(self) -> None:
        """Reads the call sites in code that has been unmapped, before other code at its addresses can run."""
        with self._lock:
            self._catch_up()
            if changed := [each for each in self._processes.values() if each.sites.unloaded]:
                self._settle(changed, self._details_of(changed))

    def look_up_all(self) -> None:
        """Looks up every call site so far. Call it before a file is rewritten."""
        self._sampler.name_all()
        with self._lock:
            self._catch_up()
            self._in_flight.note_callers()
            self._read(list(self._processes.values()), time.monotonic_ns())

    def forget(self, unwanted: Callable[[Process], bool]) -> None:
        with self._lock:
            self._archive.forget(unwanted)

    @contextmanager
    def _isolated(self, process: CollectedProcess) -> Iterator[None]:
        """A process controls much of what its records hold. An error in reading them costs only a note on it."""
        try:
            yield
        except Exception as error:
            identity = process.traced.identity
            self._notes.add(notes.of_failure(identity.pid, "read in full", error), identity)

    def _catch_up(self) -> None:
        # A process is published before the probes record anything for it, so every call read here has its process.
        calls = self._maps.timeline.read() if self._maps.timeline else []
        for _ in range(self._updates.qsize()):
            traced = self._updates.get()
            if known := self._processes.get(traced.slot.serial):
                known.update(traced)
            else:
                self._processes[traced.slot.serial] = CollectedProcess.of(traced)
        self._deliver(calls)

    def _deliver_open_regions(self, process: CollectedProcess, threads: Iterable[int], until_ns: int) -> None:
        if self._sink and not self._has_finished:
            self._deliver(list(regions.open_slices(self._maps, process.traced, threads, until_ns)))

    def _deliver(self, calls: Sequence[CallRecord]) -> None:
        if self._sink and calls:
            owned = timeline.by_process(calls, self._processes)
            self._look_up((process, timeline.addresses(records)) for process, records in owned.items())
            for process, records in owned.items():
                finished = []
                with self._isolated(process):
                    finished = timeline.calls_of(process, records, self._functions, self._entries)
                timeline.deliver(process, self._entries.identity(process).rank, finished, self._sink)

    def tidy(self) -> None:
        self.settle_unloaded()
        with self._lock:
            self._tidy()

    def _tidy(self) -> None:
        now_ns = time.monotonic_ns()
        self._meter_cpus(now_ns)
        if ended := [each for each in self._processes.values() if each.traced.ended_ns is not None]:
            self._free(self._read(ended, now_ns))
        for process in self._processes.values():
            with self._isolated(process):
                process.refresh(now_ns)
        self._list_members()
        self._free_threads(now_ns)
        self._lookout.tick([process.traced for process in self._processes.values()], now_ns)
        if now_ns >= self._callers_due_ns:
            self._callers_due_ns = now_ns + _CALLERS_EVERY_NS
            self._in_flight.note_callers()
            self._look_at_requests(now_ns)
        if now_ns >= self._history_due_ns:
            self._extend_histories(time.monotonic_ns())

    def _meter_cpus(self, now_ns: int) -> None:
        if self.meter.is_due(now_ns):
            processes = self._processes.values()
            cpus = set().union(*{each.affinity for each in processes})
            self.meter.read([each.cpu for each in processes], cpus)
            self._sampler.fullness = self.meter.crowding.fullness

    def _extend_histories(self, now_ns: int) -> None:
        ranks = [each for each in self._processes.values() if not self._rank_libs.isdisjoint(each.traced.libraries)]
        rows, threads = (self._maps.rows_by_serial(), self._maps.threads_by_serial()) if ranks else ({}, {})
        for process in ranks:
            serial = process.traced.slot.serial
            self._record(process, rows.get(serial, ()), threads.get(serial, ()), now_ns)
        ages_ns = [now_ns - process.recorder.began_ns for process in ranks if process.recorder]
        every_ns = interval_ns(min(ages_ns), len(ages_ns)) if ages_ns else 0
        self._history_due_ns, self._quiet_s = now_ns + every_ns, min(every_ns / 1e9 or _QUIET_S, _QUIET_S)

    def _record(self, process: CollectedProcess, rows: Sequence[int], threads: Sequence[int], now_ns: int) -> None:
        traced = process.traced
        starts_ns = (start.time_ns for lib, start in traced.libraries.items() if lib in self._rank_libs)
        if not process.recorder and (began_ns := min(starts_ns, default=None)):
            process.recorder = Recorder(self._maps, self._functions, began_ns)
        if process.recorder:
            with self._isolated(process):
                looked_ns = self._lookout.unseen_wait_ns(traced.slot.serial, now_ns)
                process.recorder.read(traced, rows, threads, now_ns, looked_ns)
                self._add_samples(process.recorder, traced)

    def _add_samples(self, recorder: Recorder, traced: TracedProcess) -> None:
        if totals := self._sampler.lead_totals.get(traced.slot.serial):
            recorder.add_samples(*totals)

    def _read(self, processes: Sequence[CollectedProcess], now_ns: int) -> list[KernelRecords]:
        # Details first: each has its row by then.
        details = self._details_of(processes)
        self._settle([process for process in processes if process.sites.unloaded], details)
        rows, threads = self._maps.rows_by_serial(), self._maps.threads_by_serial()
        found = []
        for process in processes:
            traced = process.traced
            until_ns, own = traced.ended_ns or now_ns, threads.get(traced.slot.serial, [])
            records = KernelRecords(process, until_ns, rows.get(traced.slot.serial, []), own, traced.gaps(now_ns))
            records.keys = [key for key, _ in details[traced.slot.number]]
            records.details = process.sites.by_kind(details[traced.slot.number])
            found.append(records)
            self._record(process, records.rows, own, until_ns)
            with self._isolated(process):
                self._describe_communicators(process, records.details)
                if traced.execed:
                    for index in own:
                        records.cut_short.update(uncounted_calls(self._maps.threads[index]))
                else:
                    calls = self._in_flight.calls(traced, own, until_ns, records.gaps, process.communicators)
                    records.in_flight = list(calls)
                records.passes = regions.open_passes(self._maps, traced, own, until_ns)
                records.passes.add(process.left_open)
        self._look_up((records.process, records.addresses()) for records in found)
        return found

    def _describe_communicators(self, process: CollectedProcess, details: Details) -> None:
        if entries := details[DetailKind.COMMUNICATOR]:
            objects = MpiObjects(process.traced.handle.read, self._maps.abi(process.traced.slot.number).mpi)
            process.communicators.update(entries, objects)

    def _look_at_requests(self, now_ns: int) -> None:
        last_looks = self._in_flight.last_looks
        for serial, threads in last_looks.due(now_ns).items():
            if process := self._processes.get(serial):
                with self._isolated(process):
                    last_looks.take(process.traced, threads, now_ns)

    def _list_members(self) -> None:
        """Reads the members of the communicators that are too large for the probes, while those still exist."""
        counts = {each: self._maps.abi(each.traced.slot.number).comms_unlisted for each in self._processes.values()}
        if changed := [process for process, count in counts.items() if count != process.communicators.unlisted]:
            details = self._details_of(changed)
            for process in changed:
                process.communicators.unlisted = counts[process]
                with self._isolated(process):
                    self._describe_communicators(process, process.sites.by_kind(details[process.traced.slot.number]))

    def _details_of(self, processes: Iterable[CollectedProcess]) -> dict[int, list[RawDetail]]:
        """By slot."""
        rows, slots = self._maps.rows_by_serial(), (process.traced.slot for process in processes)
        by_slot = {each.number: [*self._maps.first_callers(each.number, rows.get(each.serial, ()))] for each in slots}
        for key, numbers in self._maps.details():
            if key[0] in by_slot:
                by_slot[key[0]].append((key, numbers))
        return by_slot

    def _settle(self, processes: Sequence[CollectedProcess], details: Mapping[int, list[RawDetail]]) -> None:
        """Looks up the sites in unmapped code, keeps their numbers apart from later code's, and closes its files."""
        found = {each: each.sites.in_unloaded(details[each.traced.slot.number]) for each in processes}
        self._look_up((process, map(address_key, raw)) for process, raw in found.items())
        for process, raw in found.items():
            process.sites.settle(raw)

    def _look_up(self, wanted: Iterable[tuple[CollectedProcess, Iterable[tuple[int, bool]]]]) -> None:
        """Adds the addresses that are new to each process's sites."""
        askers, addresses = [], []
        for process, keys in wanted:
            for key in set(keys).difference(process.sites.known):
                code, facts = process.sites.code_at(key[0])
                libs: Iterable[str] = ()
                if code and code.file and facts and not facts.is_executable:
                    libs = facts.libs or self._catalog.with_plugin(code.file.name)
                askers.append((process, key, frozenset(libs)))
                addresses.append(Address(process.traced.handle, *process.traced.user, code, *key))
        for (process, key, libs), location in zip(askers, self._symbolizer.locate(addresses), strict=True):
            process.sites.known[key] = Site(location, libs)

    def _entries_of(
        self, readings: Sequence[KernelRecords], brief: bool = False, last: bool = False
    ) -> Iterator[Process]:
        self._find_helpers()
        sampled = self._sampler.read([records.process.traced.slot.serial for records in readings], brief, last)
        for records in readings:
            traced, entry = records.process.traced, None
            if traced.late:
                self._notes.add(_LATE)
            with self._isolated(records.process):
                entry = self._lookout.added_to(self._entries.entry(records, brief), records)
            if entry is None:
                yield replace(traced.identity, ended=traced.ended_ns is not None)
                continue
            if part := sampled.get(traced.slot.serial):
                entry = part.added_to(entry, records.until_ns)
            entry = records.process.cpu.added_to(entry)
            entry = self._gpus.added_to(entry, traced.slot.serial, records.until_ns)
            if recorder := records.process.recorder:
                self._add_samples(recorder, traced)
                entry = recorder.added_to(entry, part.meanings if part else {}, brief)
            if entry.rank is None and records.process.helper_of:
                entry = replace(entry, helper_of=records.process.helper_of)
            is_rank = entry.rank is not None and not traced.execed
            explains = is_rank or (entry.helper_of is not None and entry.stacks)
            if not entry.ended or entry.functions or entry.in_flight or entry.regions or explains:
                yield entry

    def _find_helpers(self) -> None:
        """A rank that no launcher started is known only from its library, which may be long after it started others."""
        unplaced = [each for each in self._processes.values() if each.ancestors and not each.helper_of]
        by_pid = {each.traced.handle.pid: each for each in self._processes.values()} if unplaced else {}
        for process in unplaced:
            above = (pid for pid in process.ancestors if pid in by_pid)
            process.helper_of = next(
                (pid for pid in above if self._entries.identity(by_pid[pid]).rank is not None), None
            )

    def _free(self, ended: list[KernelRecords]) -> None:
        self._archive.add(self._entries_of(ended))
        for records in ended:
            self._deliver_open_regions(records.process, records.threads, records.until_ns)
            slot = records.process.traced.slot
            for key in records.keys:
                self._maps.free_detail(key, slot.accounts)
            for index in records.rows:
                self._maps.free_row(slot.number, index, slot.accounts)
            for index in records.threads:
                thread = self._maps.threads[index]
                if thread.ended_ns and thread.serial == slot.serial:
                    self._maps.free_thread(index)
            del self._processes[slot.serial]
        if ended:
            serials = [records.process.traced.slot.serial for records in ended]
            self._sampler.forget(serials)
            self._lookout.forget(serials)
            self._gpus.forget(serials)
            self._freed(serials)

    def _free_threads(self, now_ns: int) -> None:
        """Frees the records of the threads that ended inside a call or a region, while their process went on."""
        ended = self._maps.ended_threads()
        if ended:
            self._catch_up()  # A thread's process may be newer than our last look at the updates.
        for index in ended:
            thread = self._maps.threads[index]
            if process := self._processes.get(thread.serial):
                traced = process.traced
                is_exiting = traced.ended_ns or not procfs.live_thread(traced.handle.pid)
                if now_ns - thread.ended_ns < _ABANDON_AFTER_NS or is_exiting:
                    continue
                process.abandoned.update(uncounted_calls(thread))
                process.left_open.add(regions.open_passes(self._maps, traced, [index], now_ns))
                self._deliver_open_regions(process, [index], now_ns)
            self._maps.free_thread(index)
