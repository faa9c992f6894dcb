"""Finds the threads that are plainly at work: mostly in the program's own code, and at changing addresses.

It only saves looks. A thread that it passes over gets one, so it passes over whatever might be a wait.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from ebpf_trace.kernel.constants import State
from ebpf_trace.process.stacks.own_code import is_system
from ebpf_trace.tracing.sample.code import Module
from ebpf_trace.tracing.sample.sampled_process import SampledProcess

_WINDOW_NS = 900_000_000
_FEWEST_ADDRESSES = 5
"""A loop that spins on a flag has fewer."""
_INTERPRETER = re.compile(r"(lib)?python")
"""A script that polls spends its time there too."""


@dataclass(slots=True)
class _Tally:
    working_ns: int = 0
    other_ns: int = 0
    """Its other time on the CPU, and its waits."""
    addresses: set[int] = field(default_factory=set)


class Computing:
    def __init__(self) -> None:
        self._began_ns = 0
        self._tallies: dict[tuple[int, int], _Tally] = defaultdict(_Tally)

    def add(self, process: SampledProcess, task: int, address: int, state: int, time_ns: int) -> None:
        thread = process.threads.get(task)
        if not (thread and thread.tid) or state not in (State.USER, State.KERNEL, State.WAITING):
            return
        tally = self._tallies[process.traced.slot.serial, thread.tid]
        code = process.image.space.at(address) if state == State.USER else None
        module = process.image.modules.get(code.file) if code and code.file else None
        if module and _is_work(module):
            tally.working_ns += time_ns
            tally.addresses.add(address)
        else:
            tally.other_ns += time_ns

    def threads(self, now_ns: int) -> dict[int, list[int]] | None:
        """By serial, those at work since the last answer. None if that was too recent."""
        if now_ns - self._began_ns < _WINDOW_NS:
            return None
        found = defaultdict(list)
        for (serial, thread), tally in self._tallies.items():
            if len(tally.addresses) >= _FEWEST_ADDRESSES and tally.working_ns > tally.other_ns:
                found[serial].append(thread)
        self._began_ns = now_ns
        self._tallies.clear()
        return dict(found)


def _is_work(module: Module) -> bool:
    if module.apis or module.is_runtime or is_system(module.name) or _INTERPRETER.match(module.name):
        return False
    # Only looks reveal a library that MPI waits in, such as UCX.
    return module.is_executable or module.looks_outside > 2 * module.looks_inside
