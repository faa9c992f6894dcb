"""The sampler's thread, and what the collector asks of it."""

import queue
import random
import threading
import time
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ebpf_trace.catalog.model import Api
from ebpf_trace.errors import TraceError
from ebpf_trace.kernel.compiler import compile_sampler
from ebpf_trace.kernel.constants import State
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.kernel.sampling import KernelSampler
from ebpf_trace.process.address_space import vdso_at
from ebpf_trace.process.handle import Gone, Unreadable
from ebpf_trace.profile.model import Location, Neighbour, Process, PythonCaller, ThreadTime
from ebpf_trace.profile.stacks import Stacks
from ebpf_trace.text import decode, printable
from ebpf_trace.tracing import notes
from ebpf_trace.tracing.read.in_flight import frames_of
from ebpf_trace.tracing.sample import attribution, pace
from ebpf_trace.tracing.sample.code import Modules
from ebpf_trace.tracing.sample.computing import Computing
from ebpf_trace.tracing.sample.looks import Looks
from ebpf_trace.tracing.sample.naming import Namer
from ebpf_trace.tracing.sample.python_sites import with_python_site
from ebpf_trace.tracing.sample.sampled_process import Cell, SampledProcess
from ebpf_trace.tracing.sample.watches import Watches
from ebpf_trace.tracing.settings import Settings
from ebpf_trace.tracing.traced_process import NumberedFunction, TracedProcess

if TYPE_CHECKING:
    from ebpf_trace.tracing.sample.python_looks import PythonLooks

_MOST_PENDING_BYTES = 8 << 20
"""Of stacks that wait for a child to read their unwind rules."""
_MOST_UNNAMED = 30_000
_UNLOADED_NS = 2_000_000_000
"""How long we may keep a file open that its process has unmapped. A file that is in nobody's way waits for the next
batch, except under `serve`: MPI_Init unloads plugins, and a batch then would cost every job 0.2 s."""
_FEWEST_SAMPLES = 25
"""With fewer, a process's functions are not worth a child process."""
_BATCH_SPACING = 100
"""After a batch that only a live view needed, the next waits this many times as long as it took."""
_MOST_NEIGHBOURS = 64
_WITHOUT = {
    "sched_entity.cfs_rq": "a CPU quota from other preemption, or say who preempts a thread",
    "cfs_rq.rq": "who preempts a thread",
    "rq.cpu": "who preempts a thread",
}
"""What cannot be told on a kernel that lacks a field. One with no `throttle_count` has no quotas."""


class Sampled(NamedTuple):
    """The sampler's part of one process's entry."""

    thread_times: tuple[ThreadTime, ...]
    neighbours: tuple[Neighbour, ...]
    stacks: Stacks | None
    cost_ns: float
    meanings: Mapping[Hashable, attribution.Meaning]
    python_callers: tuple[PythonCaller, ...]
    python_lines: Mapping[int, tuple[int, Location | None]]
    """By thread, when its last Python look began and the user's line in it."""

    def added_to(self, entry: Process, now_ns: int) -> Process:
        if self.python_lines:
            calls = (with_python_site(each, now_ns, self.python_lines, self.python_callers) for each in entry.in_flight)
            entry = replace(entry, in_flight=tuple(calls), python_callers=self.python_callers if self.stacks else ())
        overhead = round((entry.overhead or 0) + self.cost_ns / (entry.observed_ns + entry.paused_ns or 1), 6)
        return replace(
            entry, thread_times=self.thread_times, neighbours=self.neighbours, stacks=self.stacks, overhead=overhead
        )


class Sampler:
    """Its own thread calls `run`. Any thread may read from it, and takes the lock that guards all of its state.

    It loads nothing into the kernel until a process has lived long enough to be sampled.
    """

    def __init__(
        self,
        settings: Settings,
        maps: Maps,
        functions: Sequence[NumberedFunction],
        wait_libs: int,
        run_notes: notes.Notes,
    ) -> None:
        self._settings = settings
        self._maps = maps
        self._functions = functions
        self._wait_libs = wait_libs
        self._notes = run_notes
        self._modules = Modules(settings.catalog)
        self._namer = Namer(run_notes)
        self._computing = Computing()
        self._kernel: KernelSampler | None = None
        self._python: PythonLooks | None = None
        self._young: dict[int, TracedProcess] = {}
        self._processes: dict[int, SampledProcess] = {}
        """Both are by serial."""
        self.lead_totals: Mapping[int, tuple[int, Mapping[Cell, float]]] = {}
        """By serial, a time and the lead thread's cells up to it. It is replaced whole, so it needs no lock."""
        self._collected_ns = self._collect_due_ns = self._batch_due_ns = 0
        self._lock = threading.Lock()
        self._updates: queue.SimpleQueue[TracedProcess] = queue.SimpleQueue()
        self._news = threading.Event()
        self._stopping = not settings.stacks
        self.computing: Mapping[int, Collection[int]] = {}
        """By serial, the threads that the last ticks found at work. It is replaced whole, and needs no lock."""
        self.fullness = 0.0
        """The collector sets it: see `Crowding`."""

    def update(self, traced: TracedProcess) -> None:
        """The control thread calls this. It never waits."""
        if not self._stopping:
            self._updates.put(traced)
            if traced.slot.serial not in self._processes and not self._young:
                self._news.set()

    def stop(self) -> None:
        self._stopping = True
        self._news.set()

    def run(self) -> None:
        due_ns = None
        while not self._stopping:
            self._news.wait(None if due_ns is None else max(due_ns - time.monotonic_ns(), 0) / 1e9)
            self._news.clear()
            try:
                due_ns = self._step()
            except Exception as error:  # The probes' counts are worth having without this.
                cause = error.cause if isinstance(error, TraceError) else str(error).strip().rpartition("\n")[2]
                self._notes.add_for_all(f"Where the time goes is not sampled, and no cause is given: {cause[:200]}.")
                self._stopping, self.computing = True, {}
        with self._lock:
            if self._kernel:
                self._kernel.stop_ticks()

    def close(self) -> None:
        """Call it after the last reading."""
        with self._lock:
            self._processes.clear()
            if self._python:
                self._python.close()
            if self._kernel:
                self._kernel.close()
            self._kernel = None

    def read(self, serials: Collection[int], brief: bool, last: bool) -> dict[int, Sampled]:
        """A `brief` reading has no stacks. A running process's may be some seconds old, unless this is `last`."""
        with self._lock:
            self._catch_up()
            processes = {serial: self._processes[serial] for serial in serials if serial in self._processes}
            if not processes:
                return {}
            now_ns = time.monotonic_ns()
            self._collect(now_ns)
            if now_ns >= self._batch_due_ns or last:
                self._batch(list(processes.values()), names=not brief)
            elif not brief:
                self._batch([each for each in processes.values() if each.traced.ended_ns])
            found = {}
            for serial, process in processes.items():
                with self._isolated(process):
                    times, neighbours = attribution.thread_times(process), attribution.neighbours(process)
                    found[serial] = Sampled(
                        times,
                        neighbours,
                        None if brief else process.stacks,
                        process.tick_cost_ns,
                        attribution.meanings(process),
                        process.python_callers,
                        attribution.python_lines(process),
                    )
            return found

    def asleep(self, serial: int) -> dict[int, dict[str, int]]:
        """The registers of a process's threads that are off the CPU, by thread."""
        with self._lock:
            if not (self._kernel and (process := self._processes.get(serial))):
                return {}
            watches = {each.tid: each.watch for each in process.threads.values()}
            found = {tid: self._kernel.registers_of(watch) for tid, watch in watches.items() if watch is not None}
            return {tid: registers for tid, registers in found.items() if tid and registers}

    def forget(self, serials: Collection[int]) -> None:
        """Drops these processes, which have ended, and lets go of their files."""
        with self._lock:
            self._catch_up()
            for serial in serials:
                if process := self._processes.pop(serial, None):
                    self._watches.forget(process)
                    self._looks.forget(process)
                    if self._python:
                        self._python.forget(process)

    def name_all(self) -> None:
        """Call it before a file is rewritten, or to get ahead of the last reading."""
        with self._lock:
            if self._processes:
                self._collect(time.monotonic_ns())
                self._namer.name([each for each in self._processes.values() if each.samples >= _FEWEST_SAMPLES])

    @contextmanager
    def _isolated(self, process: SampledProcess) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            identity = process.traced.identity
            self._notes.add(notes.of_failure(identity.pid, "sampled in full", error), identity)

    def _step(self) -> int | None:
        """Does all that is due, and returns when more will be."""
        with self._lock:
            self._catch_up()
            begin_ns = self._next_beginning()
        if begin_ns and begin_ns <= time.monotonic_ns() and not self._kernel and not self._stopping:
            self._load()
        with self._lock:
            now_ns = time.monotonic_ns()
            self._catch_up()
            if self._kernel and not self._stopping:
                if self._begin(now_ns) or now_ns >= self._collect_due_ns:
                    self._collect(now_ns)
                    self._plan(now_ns)
                self._take_looks(now_ns)
                self._keep_bounded(now_ns)
            times_ns = [self._next_beginning()]
            if self._processes:
                times_ns += [self._collect_due_ns, self._looks.due_ns, self._python.due_ns if self._python else None]
            elif self._kernel:
                self._kernel.stop_ticks()
            due_ns = min(filter(None, times_ns), default=None)
            return due_ns if due_ns or self._updates.empty() else now_ns

    def _load(self) -> None:
        compiled = compile_sampler()
        kernel = KernelSampler(compiled, self._maps, self._wait_libs)
        self._watches, self._looks = Watches(self._settings, kernel, self._notes), Looks(kernel)
        self._kernel = kernel
        if lack := next((_WITHOUT[field] for field in compiled.missing if field in _WITHOUT), None):
            self._notes.add_for_all(f"On this kernel, the samples cannot tell {lack}.")

    def _catch_up(self) -> None:
        for _ in range(self._updates.qsize()):
            traced = self._updates.get()
            if process := self._processes.get(traced.slot.serial):
                process.follow(traced, time.monotonic_ns())
            elif traced.ended_ns is None:
                self._young[traced.slot.serial] = traced
            else:
                self._young.pop(traced.slot.serial, None)

    def _next_beginning(self) -> int | None:
        return min(((traced.began_ns or 0) + pace.FIRST_NS for traced in self._young.values()), default=None)

    def _begin(self, now_ns: int) -> bool:
        """Takes on the processes that are old enough, and with them the nearly so. Returns whether there were any."""
        if (self._next_beginning() or now_ns + 1) > now_ns:
            return False
        for serial, traced in list(self._young.items()):
            if now_ns - (traced.began_ns or 0) >= pace.FIRST_NS // 2:
                del self._young[serial]
                with suppress(Gone, Unreadable):
                    vdso = vdso_at(address) if (address := traced.handle.vdso_address()) else None
                    self._processes[serial] = SampledProcess(traced, vdso, self._modules, now_ns)
        return True

    def _collect(self, now_ns: int) -> None:
        """Takes the kernel's sums and looks."""
        assert self._kernel
        by_pid = {process.traced.handle.pid: process for process in self._processes.values()}
        for (task, address, serial, state, cpu), (time_ns, count, pid, visible, comm) in self._kernel.take_samples():
            if not (process := self._processes.get(serial)):
                continue
            if state == State.NEIGHBOUR:
                same_job = pid in by_pid and by_pid[pid].job == process.job
                name = printable(decode(comm.partition(b"\0")[0]))
                is_shown = visible or same_job or not self._settings.shared_node
                who = Neighbour(pid or None, name, cpu, 0, same_job) if is_shown else Neighbour(None, None, cpu, 0)
                process.neighbours[who] += time_ns
            else:
                process.add_sample(task, address, state, time_ns, count, is_blocked=bool(cpu))
                self._computing.add(process, task, address, state, time_ns)
        if (computing := self._computing.threads(now_ns)) is not None:
            self.computing = computing
        self._take_looks(now_ns)
        self._watches.refresh(self._processes)
        cost = pace.TICK_COST_NS / (self._kernel.control.period_ns or float("inf"))
        for process in self._processes.values():
            process.collected()
            until_ns = min(process.traced.ended_ns or now_ns, now_ns)
            process.tick_cost_ns += max(until_ns - max(self._collected_ns, process.began_ns), 0) * cost
            if len(process.neighbours) > _MOST_NEIGHBOURS:
                process.neighbours = Counter(dict(process.neighbours.most_common(_MOST_NEIGHBOURS // 2)))
        self._collected_ns = now_ns
        self.lead_totals = {serial: (now_ns, attribution.lead_cells(each)) for serial, each in self._processes.items()}
        if self._kernel.control.dropped:
            self._notes.add_for_all("Some samples of where the time goes were dropped, as the tracer fell behind.")

    def _plan(self, now_ns: int) -> None:
        assert self._kernel
        alive = [process for process in self._processes.values() if process.traced.ended_ns is None]
        age_ns = now_ns - max((process.began_ns for process in alive), default=0)
        self._collect_due_ns = now_ns + pace.collect_ns(age_ns, len(alive), self.fullness)
        if alive:
            # A period that keeps changing cannot fall in step with a loop.
            period_ns = pace.tick_ns(age_ns, self._settings.max_overhead) * random.uniform(1, 1.15)
            self._kernel.tick_every(round(period_ns))
        self._looks.plan(alive, now_ns)
        pythons = [process for process in alive if process.runs_python]
        if pythons and not self._python:
            from ebpf_trace.tracing.sample.python_looks import PythonLooks

            self._python = PythonLooks(self._kernel, self._probed_call, self._notes, self._settings.shared_node)
        if self._python:
            self._python.plan(pythons, now_ns, self.fullness, self._settings.max_overhead)

    def _probed_call(self, index: int) -> tuple[Api, int] | None:
        frames = [frame for frame in frames_of(self._maps.threads[index]) if frame.row]
        return (self._functions[frames[-1].function].api, frames[-1].start_ns) if frames else None

    def _take_looks(self, now_ns: int) -> None:
        for look in self._looks.take(now_ns):
            if process := self._processes.get(look.serial):
                with self._isolated(process):
                    self._namer.add_look(process, look)
        for process, sight in self._python.take(now_ns) if self._python else ():
            with self._isolated(process):
                process.note_sight(sight)
                self._namer.add_look(process, sight.first, sight)

    def _keep_bounded(self, now_ns: int) -> None:
        processes = list(self._processes.values())
        if sum(each.unnamed for each in processes) > _MOST_UNNAMED:
            self._batch(processes)
        elif sum(each.pending_bytes for each in processes) > _MOST_PENDING_BYTES:
            self._batch(processes, names=False)
        if overdue := [each for each in processes if each.unloaded_ns and now_ns - each.unloaded_ns > _UNLOADED_NS]:
            self._namer.name([process for process in overdue if process.holds_unloaded(not self._settings.shared_node)])
            for process in overdue:
                process.unloaded_ns = None

    def _batch(self, processes: Sequence[SampledProcess], names: bool = True) -> None:
        """Unwinds the looks that are pending. With `names`, it then brings the processes' stacks up to date."""
        processes = [process for process in processes if process.samples >= _FEWEST_SAMPLES]
        if not processes:
            return
        began_ns = time.monotonic_ns()
        if names:
            self._namer.name(processes)
            for process in processes:
                with self._isolated(process):
                    process.stacks = attribution.stacks(process)
                    process.python_callers = attribution.python_callers(process)
        else:
            self._namer.unwind(processes)
        now_ns = time.monotonic_ns()
        age_ns = now_ns - max(process.began_ns for process in processes)
        self._batch_due_ns = now_ns + min((now_ns - began_ns) * _BATCH_SPACING, age_ns)
