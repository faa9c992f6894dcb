"""Takes the looks that read Python stacks. Each costs milliseconds, so all processes share one allowance."""

import random
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from ebpf_trace.catalog.model import Api
from ebpf_trace.kernel.constants import State
from ebpf_trace.kernel.sampling import KernelSampler, RawLook
from ebpf_trace.linux.registers import NATIVE, PC
from ebpf_trace.process.handle import Gone, ProcessHandle, Unreadable
from ebpf_trace.process.python.interpreter import Interpreter, find
from ebpf_trace.process.python.merge import PythonThread
from ebpf_trace.process.python.reader import PythonReader
from ebpf_trace.tracing import notes
from ebpf_trace.tracing.sample import pace
from ebpf_trace.tracing.sample.sampled_process import SampledProcess
from ebpf_trace.tracing.sample.sights import BLOCKED, Sight
from ebpf_trace.tracing.workers import Workers

ProbedCall = Callable[[int], tuple[Api, int] | None]
"""Given the index of a thread's record, the innermost traced call that it is in, and when that began."""

_THREADS = 4
_LOOKS_PER_READ = 5
_READS_TO_PAIR = 3
_FIRST_COST_NS = 3_000_000
_COSTLY_NS = 50_000_000
_FAILURES = 4
_REST_NS = 30_000_000_000
_PREFERRED = 3
_FEW = 4
_SHARED_AGE_NS = 30_000_000_000
"""On a shared node some job is always young, so none counts as younger than this."""
_FUTEX_ADDRESS, _FUTEX_OPERATION = NATIVE.system_call_arguments[:2]
_FUTEX_WAITS = (0, 9)
_LEAST_CHANCE = 0.25


@dataclass(slots=True)
class _Target:
    """A worker owns it while `is_busy`."""

    is_busy: bool = False
    interpreter: Interpreter | None = None
    python_threads: set[int] = field(default_factory=set)
    reads: dict[str, int] = field(default_factory=dict)
    """By what the first thread was doing."""
    failures: int = 0
    rests_until_ns: int = 0


@dataclass(eq=False, slots=True)
class _Watched:
    """One thread, during one look."""

    tid: int
    watch: int
    began_ns: int = 0
    call: tuple[Api, int] | None = None
    """The traced call that it has been in since the look began."""
    looks: list[RawLook] = field(default_factory=list)
    after: list[RawLook] = field(default_factory=list)
    reads: list[PythonThread | None] = field(default_factory=list)
    first_read: tuple[int, int] | None = None
    is_lost: bool = False

    @property
    def is_certain(self) -> bool:
        """A read cannot be torn if the thread did not run, or stayed in one call."""
        return bool(self.call) or all(each is self.looks[0] for each in (*self.looks, *self.after))

    @property
    def reads_agree(self) -> bool:
        return len({read and read.frames for read in self.reads}) == 1


class PythonLooks:
    """Turns come at random times that do not depend on what is found, so the looks are a fair sample of the time."""

    def __init__(self, kernel: KernelSampler, probed_call: ProbedCall, run_notes: notes.Notes, is_shared: bool) -> None:
        self._least_age_ns = _SHARED_AGE_NS * is_shared
        self._kernel = kernel
        self._probed_call = probed_call
        self._notes = run_notes
        self._reader = PythonReader()
        self._workers = Workers()
        self._targets: dict[SampledProcess, _Target] = {}
        self._taken: deque[tuple[SampledProcess, Sight]] = deque()
        self._cost_ns: float = _FIRST_COST_NS
        """The recent mean of a turn."""
        self._share = pace.python_share(0)
        self.due_ns: int | None = None

    def plan(self, processes: Collection[SampledProcess], now_ns: int, fullness: float, budget: float | None) -> None:
        """Call it with the Python processes that are alive."""
        self._targets = {process: self._targets.get(process) or _Target() for process in processes}
        if processes:
            # Helpers come and go with each epoch, which must not keep the pace of a young job up.
            leaders = [each for each in processes if each.traced.identity.helper_of is None] or processes
            age_ns = max(now_ns - max(each.began_ns for each in leaders), self._least_age_ns)
            self._share = pace.python_share(age_ns, fullness, budget)
            self.due_ns = self.due_ns or now_ns
        else:
            self.close()

    def forget(self, process: SampledProcess) -> None:
        if self._targets.pop(process, None) and not self._targets:
            self.close()

    def close(self) -> None:
        self.due_ns = None
        self._reader.close()

    def take(self, now_ns: int) -> Iterator[tuple[SampledProcess, Sight]]:
        """Yields the looks that have been taken, and has a worker take the next if its time has come."""
        while self._taken:
            yield self._taken.popleft()
        self._workers.unblock()
        if self.due_ns is None or now_ns < self.due_ns:
            return
        gap_ns = self._cost_ns / self._share
        self.due_ns = now_ns + round(gap_ns * random.uniform(0.2, 1.8))
        if odds := self._odds(now_ns):
            (process,) = random.choices([*odds], [*odds.values()])
            target = self._targets[process]
            target.is_busy = True
            weight_ns = gap_ns * sum(odds.values()) / odds[process]
            task = partial(self._turn, process, target, _chosen_threads(process, target), weight_ns)
            self._workers.submit(process.traced.user.uid, task)

    def _odds(self, now_ns: int) -> dict[SampledProcess, int]:
        """The processes in focus are preferred, and those that have hardly been seen."""
        return {
            process: _PREFERRED if process.in_focus or sum(target.reads.values()) < _FEW else 1
            for process, target in self._targets.items()
            if not target.is_busy and now_ns >= target.rests_until_ns and process.traced.ended_ns is None
        }

    def _turn(self, process: SampledProcess, target: _Target, threads: list[_Watched], weight_ns: float) -> None:
        before_ns, identity = time.thread_time_ns() + self._reader.cpu_ns(), process.traced.identity
        try:
            with suppress(Gone):
                sights = self._look(process.traced.handle, target, threads, weight_ns)
                serial = process.traced.slot.serial
                self._taken.extend([(process, each) for each in sights if each.first.serial == serial])
        except Exception as error:
            target.failures += 1
            if target.failures >= _FAILURES:
                target.rests_until_ns = time.monotonic_ns() + _REST_NS * (
                    target.failures > _FAILURES or not target.reads
                )
                if not isinstance(error, Unreadable):
                    self._notes.add(notes.of_failure(identity.pid, "read as Python", error), identity)
                elif not target.reads:  # Otherwise it is likely to be ending.
                    self._notes.add(error.cause, identity)
        finally:
            cost_ns = time.thread_time_ns() + self._reader.cpu_ns() - before_ns
            self._cost_ns += (min(cost_ns, _COSTLY_NS) + pace.PYTHON_TURN_NS - self._cost_ns) / 16
            if cost_ns > _COSTLY_NS:  # One such process must not use up the others' allowance.
                target.rests_until_ns = max(target.rests_until_ns, time.monotonic_ns() + round(cost_ns / self._share))
            target.is_busy = False

    def _look(self, handle: ProcessHandle, target: _Target, threads: list[_Watched], weight_ns: float) -> list[Sight]:
        target.interpreter = interpreter = target.interpreter or find(handle)
        if not (interpreter and threads and (glance := self._kernel.look_now(threads[0].watch))):
            return []
        # A rank that mostly waits would have few looks at its work. Passing over some of the others costs little.
        doing = "waiting" if glance.state == State.WAITING else "blocked" if glance.state in BLOCKED else "working"
        chance = (target.reads.get("working", 0) + _FEW) / (target.reads.get(doing, 0) + _FEW)
        chance = min(max(chance, _LEAST_CHANCE), 1)
        if random.random() >= chance:
            return []
        first = self._read(handle, interpreter, threads)
        sights, open_threads, read = {}, threads, first
        while open_threads:
            for thread in open_threads:
                thread.reads.append(read.get(thread.tid))
                if not self._wants_another(thread, interpreter):
                    sights[thread.tid] = self._sight(thread, interpreter)
            if open_threads := [thread for thread in open_threads if thread.tid not in sights]:
                read = self._read(handle, interpreter, open_threads)
        target.reads[doing], target.failures = target.reads.get(doing, 0) + 1, 0
        target.python_threads = {*first, *target.python_threads.intersection(handle.threads())}
        return [
            sight._replace(weight_ns=weight_ns / chance)
            for tid, sight in sights.items()
            if sight and tid in target.python_threads
        ]

    def _read(
        self, handle: ProcessHandle, interpreter: Interpreter, threads: list[_Watched]
    ) -> dict[int, PythonThread]:
        left = _LOOKS_PER_READ

        def watch() -> bool:
            nonlocal left
            for thread in threads:
                if not thread.looks:
                    thread.began_ns, thread.call = time.monotonic_ns(), self._call_of(thread)
                self._add_look(thread, thread.looks)
            return (left := left - 1) > 0

        found = self._reader.read_once(handle, interpreter, watch)
        for thread in threads:
            self._add_look(thread, thread.after)
            thread.first_read = thread.first_read or (len(thread.looks) - 1, time.monotonic_ns())
            is_waiting = not thread.is_lost and thread.looks[0].state == thread.after[-1].state == State.WAITING
            if not is_waiting or thread.call != self._call_of(thread):
                thread.call = None
        return found

    def _add_look(self, thread: _Watched, looks: list[RawLook]) -> None:
        if look := self._kernel.look_now(thread.watch, thread.looks[-1] if thread.looks else None):
            looks.append(look)
        elif looks is thread.after or not looks:
            thread.is_lost = True

    def _call_of(self, thread: _Watched) -> tuple[Api, int] | None:
        record = self._kernel.watches[thread.watch].thread
        return self._probed_call(record - 1) if record else None

    def _wants_another(self, thread: _Watched, interpreter: Interpreter) -> bool:
        if thread.is_lost or not (first := thread.reads[0]):
            return False
        if thread.is_certain:
            self._reader.calls.learn(first.frames)
            return False
        # A thread that makes short native calls may have been between two of them just when its frames were read.
        may_pair = all(look.registers[PC] not in interpreter.code for look in (thread.looks[0], *thread.after))
        is_unproven = may_pair and thread.reads_agree and len(thread.reads) < _READS_TO_PAIR
        return is_unproven or self._reader.calls.wants_another(thread.reads)

    def _sight(self, thread: _Watched, interpreter: Interpreter) -> Sight | None:
        if thread.is_lost or not thread.first_read:
            return None
        first, *during = thread.looks
        return Sight(
            thread.tid,
            thread.began_ns,
            time.monotonic_ns(),
            first,
            tuple(during),
            tuple(thread.after),
            self._reader.calls.checked(thread.reads, innermost=True),
            awaits_gil=_waits_on_futex(first) and interpreter.is_gil(first.registers[_FUTEX_ADDRESS]),
            probed=thread.call[0] if thread.call else None,
            is_paired=thread.is_certain or (thread.reads_agree and len(thread.reads) >= _READS_TO_PAIR),
            first_read=thread.first_read,
        )


def _waits_on_futex(look: RawLook) -> bool:
    """Given that its system call is on a futex. A thread that has been woken may still be waiting for a CPU."""
    return look.in_system_call and look.switches is not None and look.registers[_FUTEX_OPERATION] & 0x7F in _FUTEX_WAITS


def _chosen_threads(process: SampledProcess, target: _Target) -> list[_Watched]:
    """The lead thread first. Of the other Python threads, a few at random, preferring those that use the CPU."""
    lead, pid = process.lead, process.traced.handle.pid
    order = sorted(
        process.threads.values(),
        key=lambda each: (each is not lead, random.random() - bool(each.makes_calls or each.ticked_ns) / 2),
    )
    return [
        _Watched(thread.tid, thread.watch)
        for thread in order
        if thread.tid and thread.watch is not None and (thread.tid == pid or thread.tid in target.python_threads)
    ][:_THREADS]
