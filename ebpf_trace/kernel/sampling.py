"""The sampler's side of the kernel: its programs, its timers and its maps. probes/sampler.c says what they do."""

import ctypes
import os
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import takewhile
from typing import NamedTuple

from ebpf_trace.binaries.dwarf.unwind import Taken
from ebpf_trace.kernel import bpf, bytecode
from ebpf_trace.kernel.arrays import SharedArray
from ebpf_trace.kernel.bpf import AttachType, MapType, ProgramType
from ebpf_trace.kernel.compiled import Compiled
from ebpf_trace.kernel.constants import LOOK_PAGES, MapId, State
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.kernel.ring import Ring
from ebpf_trace.kernel.sampler_records import (
    PAGE_BYTES,
    LookRecord,
    Odds,
    Sample,
    SampleKey,
    SamplerCpu,
    Sampling,
    Watch,
)
from ebpf_trace.linux import perf
from ebpf_trace.linux.registers import NATIVE, PC, SP
from ebpf_trace.linux.syscall import read_memory

_GENERAL = [(name, NATIVE.kernel.index(name)) for name in NATIVE.dwarf]
_SYSTEM_CALL, _SP = NATIVE.kernel.index("system_call"), NATIVE.kernel.index(SP)
_KEY, _SAMPLE = struct.Struct("=QQIHH"), struct.Struct("=QIIQ16s")
assert (_KEY.size, _SAMPLE.size) == (ctypes.sizeof(SampleKey), ctypes.sizeof(Sample))
_SAMPLES_PER_CPU = 256
_SAMPLES_PER_THREAD = 2
_RING_BYTES = 512 << 10
_TICK_ENDS_S = 0.0005
_TRIES = 3


class RawLook(NamedTuple):
    """A copy of a thread's registers and stack. Return probes' changes to the stack are undone, or are in `taken`."""

    serial: int
    state: int
    weight_ns: int
    registers: dict[str, int]
    stack: bytes
    switches: int | None = None
    """How often the thread had left a CPU. None if it was running."""
    faults: int = 0
    in_system_call: bool = False
    taken: Taken = ()
    """Only where calls use a link register. It takes unwinding to find where a function has saved that."""


class KernelSampler:
    """One thread at a time may use it, apart from the looks. It raises OSError if the kernel lacks something."""

    def __init__(self, compiled: Compiled, maps: Maps, wait_libs: int) -> None:
        self._cpus = perf.online_cpus()
        self._timers: list[int] = []
        self._looking = threading.Lock()
        self._is_closed = False
        self._open, self._ticking = ExitStack(), ExitStack()
        self._shared = SharedArray("sampling", Sampling, 1)
        self.control = self._shared[0]
        self.control.wait_libs = wait_libs
        self.watches = SharedArray("watches", Watch, maps.limits.threads)
        self.odds = SharedArray("odds", Odds, maps.processes.entries)
        self._looks = Ring("looks", LookRecord, _RING_BYTES)
        entries = len(self._cpus) * _SAMPLES_PER_CPU + maps.limits.threads * _SAMPLES_PER_THREAD
        self._halves = [bpf.create_map("samples", MapType.HASH, _KEY.size, _SAMPLE.size, entries) for _ in range(2)]
        fds: dict[int, int] = {
            MapId.SAMPLING: self._shared.fd,
            MapId.WATCHES: self.watches.fd,
            MapId.ODDS: self.odds.fd,
            MapId.SAMPLES_0: self._halves[0],
            MapId.SAMPLES_1: self._halves[1],
            MapId.SAMPLER_CPU: bpf.create_map("sampler_cpu", MapType.PERCPU_ARRAY, 4, ctypes.sizeof(SamplerCpu), 1),
            MapId.LOOKS: self._looks.fd,
        }
        for fd in fds.values():
            self._open.callback(os.close, fd)

        def load(name: str, kind: ProgramType, attach: AttachType = AttachType.NONE, target: int = 0) -> int:
            code = bytecode.link(bytes.fromhex(compiled.programs[name]), maps.fds | fds)
            return _until(self._open, bpf.load_program(name, code, kind, attach, target)[0])

        self._tick = load("tick", ProgramType.PERF_EVENT)
        self._look_at = load("look_at", ProgramType.RAW_TRACEPOINT)
        self._look_here = load("look_here", ProgramType.RAW_TRACEPOINT)
        finder = load("find_threads", ProgramType.TRACING, AttachType.ITERATOR, compiled.iterator)
        self._finder = _until(self._open, bpf.attach_iterator(finder))

    def tick_every(self, period_ns: int) -> None:
        """Starts the timers, or changes their period."""
        self.control.period_ns = period_ns
        for timer in self._timers:
            perf.set_period(timer, period_ns)
        if not self._timers:
            self.control.cpus = len(self._cpus)
            attributes = perf.Attributes(
                type=perf.TYPE_SOFTWARE, config=perf.COUNT_SW_CPU_CLOCK, sample_period=period_ns
            )
            for number, cpu in enumerate(self._cpus):
                self._timers.append(_until(self._ticking, perf.open_event(attributes, cpu=cpu)))
                _until(self._ticking, bpf.attach_event(self._tick, os.dup(self._timers[-1]), number))

    def stop_ticks(self) -> None:
        self._timers.clear()
        self._ticking.close()

    def find_threads(self) -> list[Watch]:
        """Every thread of the traced processes."""
        found = bpf.iterate(self._finder)
        return [Watch.from_buffer_copy(found, at) for at in range(0, len(found), ctypes.sizeof(Watch))]

    def take_samples(self) -> Iterator[tuple[tuple[int, ...], tuple[int, int, int, int, bytes]]]:
        """Empties the kernel's sums. Yields the fields of each `SampleKey` with those of its `Sample`."""
        full = self._halves[self.control.half]
        self.control.half ^= 1
        time.sleep(_TICK_ENDS_S)
        for keys, values in bpf.items(full, _KEY.size, _SAMPLE.size, take=True):
            yield from zip(_KEY.iter_unpack(keys), _SAMPLE.iter_unpack(values), strict=True)

    def take_looks(self) -> Iterator[RawLook]:
        """The looks that ticks have taken at running threads."""
        for record in self._looks.read_bytes():
            look = LookRecord.from_buffer_copy(record)
            yield _restored(look, record[ctypes.sizeof(look) + look.registers[_SP] % PAGE_BYTES :], look.weight_ns)

    def look_at(self, index: int, weight_ns: int, in_waits: bool) -> RawLook | None:
        """Looks at a watched thread, if it is off the CPU.

        A wait for a fast disk is over before the stack is read. Then a later copy will do, if it is of the same call.
        Any thread may call it. It can block for as long as the process likes, since reading a stack may page it in.
        """
        first = self._off_cpu(index)
        if not first or (first.state == State.WAITING and not in_waits):
            return None
        look = self._with_stack(index, first) or self.look_now(index)
        if not look or any(look.registers[name] != first.registers[NATIVE.kernel.index(name)] for name in (PC, SP)):
            return None
        return look._replace(state=first.state, weight_ns=weight_ns)

    def _with_stack(self, index: int, look: LookRecord) -> RawLook | None:
        """None if the thread has run since the look."""
        stack = read_memory(self.watches[index].tid, look.registers[_SP], LOOK_PAGES * PAGE_BYTES)
        after = self._off_cpu(index)
        has_not_run = after and (after.serial, after.switches) == (look.serial, look.switches)
        return _restored(look, stack, 0)._replace(switches=look.switches) if has_not_run else None

    def look_now(self, index: int, earlier: RawLook | None = None) -> RawLook | None:
        """As `look_at`, but at a running thread too. It returns `earlier` itself if the thread has not run since."""
        for _ in range(_TRIES):
            with self._looking:
                if self._is_closed:
                    return None
                look = self.control.look
                bpf.run_program(self._look_at, index)
                if look.state == State.RUNNING:
                    bpf.run_program(self._look_here, index, cpu=look.cpu)
                    if look.state != State.GONE:
                        return _restored(look, bytes(self.control.stack)[look.registers[_SP] % PAGE_BYTES :], 0)
                    continue
                if earlier and look.state != State.GONE and look.switches == earlier.switches:
                    return earlier
                look = LookRecord.from_buffer_copy(look)
            if look.state < State.RUNNING and (found := self._with_stack(index, look)):
                return found
        return None

    def registers_of(self, index: int) -> dict[str, int] | None:
        """The registers of a watched thread, if it is off the CPU. This never blocks."""
        look = self._off_cpu(index)
        return _restored(look, b"", 0).registers if look else None

    def _off_cpu(self, index: int) -> LookRecord | None:
        with self._looking:
            if self._is_closed:
                return None
            bpf.run_program(self._look_at, index)
            look = LookRecord.from_buffer_copy(self.control.look)
        return look if look.state < State.RUNNING else None

    def close(self) -> None:
        self.stop_ticks()
        with self._looking:
            self._is_closed = True
        self._open.close()


def _until(closing: ExitStack, fd: int) -> int:
    closing.callback(os.close, fd)
    return fd


def _restored(look: LookRecord, stack: bytes, weight_ns: int) -> RawLook:
    values = look.registers[:]
    taken = tuple(zip(takewhile(bool, look.slots), look.returns, strict=False))
    if taken and not NATIVE.link:
        copy = bytearray(stack)
        for slot, address in taken:
            at = slot - values[_SP]
            # The trampoline starts a page. After a longjmp, the kernel may list a slot that holds something else.
            if 0 <= at <= len(copy) - 8 and int.from_bytes(copy[at : at + 8], "little") % PAGE_BYTES == 0:
                copy[at : at + 8] = address.to_bytes(8, "little")
        stack, taken = bytes(copy), ()
    registers = {name: values[index] for name, index in _GENERAL}
    in_system_call = not values[_SYSTEM_CALL] & 1 << 31  # An interrupt or a fault leaves -1 there.
    return RawLook(look.serial, look.state, weight_ns, registers, stack, None, look.faults, in_system_call, taken)
