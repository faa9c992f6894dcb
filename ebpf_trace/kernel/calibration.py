"""What a probe costs on this machine, measured on two tiny functions in a private file of our own."""

import ctypes
import json
import mmap
import os
import platform
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass

from ebpf_trace.cache import Shelf, stamp
from ebpf_trace.kernel.compiled import key_of
from ebpf_trace.kernel.constants import PointFlag
from ebpf_trace.kernel.links import Linker, Probe
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.linux import procfs
from ebpf_trace.linux.syscall import memfd_create, pidfd_open

POINTS = 2
"""Calibration uses the first probe points."""

_CODE = {
    # push rbp; pop rbp; ret            mov rax, rdi; ret
    "x86_64": (bytes.fromhex("555dc3"), bytes.fromhex("4889f8c3")),
    # nop; ret                          mov x1, x0; ret
    "aarch64": (bytes.fromhex("1f2003d5c0035fd6"), bytes.fromhex("e10300aac0035fd6")),
}
_SHELF = Shelf("costs", 128 << 10)
_FRESH_S = 3600
"""A measurement on a busy machine comes out high, and a virtual machine can move to another host."""
_SPACING = 64
_CALLS, _ROUNDS = 100, 5
_RECORDING_FACTOR = 1.25
"""The calibration's calls have no row, reader or call site to fill in, so a real call costs more."""
_OTHER_LINK_FACTOR = 0.07
"""Each other process's link on the same instruction is looked at on every hit."""


@dataclass(frozen=True, slots=True)
class Costs:
    """What a traced call costs. The defaults are a slow machine's, and are used where calibration is not allowed."""

    emulated_ns: int = 2000
    """An entry and a return, on an instruction that the kernel emulates."""
    step_ns: int = 9000
    """What is added for each instruction that the kernel has to single-step."""

    def of_call(self, stepped_instructions: int, links: int) -> int:
        crowding = 1 + _OTHER_LINK_FACTOR * max(links - 1, 0)
        return round(self.emulated_ns * crowding + stepped_instructions * self.step_ns)


def recent_costs(maps: Maps, linker: Linker) -> Costs:
    """What an earlier run has measured since boot, unless that is old. Otherwise it calibrates."""
    boot = procfs.read("/proc/sys/kernel/random/boot_id")
    key, now_s = boot + key_of([linker.kind, ascii(stamp(__file__))]), time.time()
    if entry := _SHELF.find(key):
        measured_s, fields = json.loads(entry)
        if 0 <= now_s - measured_s < _FRESH_S:
            return Costs(*fields)
    if (costs := calibrate(maps, linker)) != Costs():
        _SHELF.store(key, json.dumps([now_s, astuple(costs)]).encode())
    return costs


def calibrate(maps: Maps, linker: Linker) -> Costs:
    """Call it with the probes running. Our own process borrows the first overflow slot."""
    try:
        with open(memfd_create("ebpf-trace-calibration"), "wb", buffering=0) as file:
            file.write(b"".join(code.ljust(_SPACING, b"\0") for code in _CODE[platform.machine()]))
            with ThreadPoolExecutor(1) as brief:  # A thread keeps its record in the kernel until it ends.
                return brief.submit(_measure, maps, linker, file.fileno()).result()
    except OSError:  # Executable memory files can be forbidden.
        return Costs()


def _measure(maps: Maps, linker: Linker, file: int) -> Costs:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_long
    start = libc.mmap(None, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC, mmap.MAP_PRIVATE, file, ctypes.c_long(0))
    if start == -1:
        raise OSError(ctypes.get_errno(), "mmap")

    def best_ns(point: int) -> float:
        function = ctypes.PYFUNCTYPE(None)(start + point * _SPACING)
        rounds = []
        for _ in range(_ROUNDS):
            began = time.perf_counter_ns()
            for _ in range(_CALLS):
                function()
            rounds.append(time.perf_counter_ns() - began)
        return min(rounds) / _CALLS

    bare_ns = best_ns(0)
    for point in range(POINTS):
        maps.points[point].flags = PointFlag.SILENT
    ourselves = pidfd_open(os.getpid())
    links = []
    try:
        maps.enrol(ourselves, 0)
        links = linker.attach(file, os.getpid(), [Probe(point, point * _SPACING, True) for point in range(POINTS)])
        emulated_ns, stepped_ns = (best_ns(point) - bare_ns for point in range(POINTS))
    finally:
        linker.close(links)
        maps.withdraw(ourselves)
        os.close(ourselves)
    return Costs(max(round(emulated_ns * _RECORDING_FACTOR), 1), max(round(stepped_ns - emulated_ns), 0))
