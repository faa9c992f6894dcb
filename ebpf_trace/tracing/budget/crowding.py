"""What the tracer's own CPU time costs the jobs. It is free only while they leave a core idle."""

import os
import resource
import threading
import time
from collections import defaultdict, deque
from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ebpf_trace.linux import procfs
from ebpf_trace.linux.clocks import cpu_ns
from ebpf_trace.profile.model import Process

_SHORTEST_SPAN_NS = 200_000_000
_MEMORY_NS = 3_000_000_000
_LASTING_NS = 20_000_000_000
"""The tracer's work on a young job is over by then. A function that lost its probes to it would never get them back."""


class Crowding(NamedTuple):
    """How things have stood lately. Any thread may read it."""

    fullness: float = 0
    """From 0, if the traced processes leave the tracer a core, to 1 if they fill every one."""
    tracer_load: float = 0
    """The share of one CPU that the tracer has kept on taking from them."""


@dataclass(eq=False, slots=True)
class CpuUse:
    """One traced process's use of the CPUs."""

    pid: int
    job: Hashable
    used_ns: int | None = None
    taken_ns: float = 0
    """What its job has lost to the tracer in this process's life. Ranks wait for each other, so each loses it all."""

    def added_to(self, entry: Process) -> Process:
        slowdown = round(self.taken_ns / max(entry.observed_ns + entry.paused_ns - self.taken_ns, self.taken_ns, 1), 6)
        return replace(entry, overhead=round((entry.overhead or 0) + slowdown, 6), tracer_overhead=slowdown)


def fullness(busy_cores: float, cpus: int) -> float:
    return min(max(busy_cores - (cpus - 1), 0), 1)


class Meter:
    def __init__(self) -> None:
        self.crowding = Crowding()
        self._own_cpus = os.sched_getaffinity(0)
        self._read_ns, self._spent_ns = time.monotonic_ns(), _tracer_cpu_ns(())
        self._loads = deque([(self._read_ns, 0.0)])

    def is_due(self, now_ns: int) -> bool:
        return now_ns - self._read_ns >= _SHORTEST_SPAN_NS

    def read(self, uses: Collection[CpuUse], cpus: Collection[int]) -> None:
        """`cpus` are those that the processes may run on."""
        now_ns, spent_ns = time.monotonic_ns(), max(_tracer_cpu_ns({use.pid for use in uses}), self._spent_ns)
        span_ns, new_ns = max(now_ns - self._read_ns, 1), spent_ns - self._spent_ns
        self._read_ns, self._spent_ns = now_ns, spent_ns
        by_job: dict[Hashable, float] = defaultdict(float)
        for use in uses:
            before_ns, use.used_ns = use.used_ns, cpu_ns(use.pid)
            by_job[use.job] += max(use.used_ns - before_ns, 0) / span_ns if before_ns is not None and use.used_ns else 0
        busy = sum(by_job.values())
        full = fullness(busy + new_ns / span_ns, len(self._own_cpus.union(cpus))) if busy else 0
        for use in uses if full else ():
            use.taken_ns += new_ns * full * by_job[use.job] / busy
        weight = min(span_ns / _MEMORY_NS, 1)
        _, load = self._loads[-1]
        self._loads.append((now_ns, load + (full * new_ns / span_ns - load) * weight))
        while now_ns - self._loads[1][0] >= _LASTING_NS:
            self._loads.popleft()
        self.crowding = Crowding(full, min(load for _, load in self._loads))


def _tracer_cpu_ns(traced: Collection[int]) -> int:
    """With its children, which parse files, unwind stacks and compile. In this order, none is counted twice."""
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    # There can be hundreds of threads that only close links.
    parents = (each.native_id for each in threading.enumerate() if not each.name.startswith("close"))
    children = (pid for thread in parents if thread for pid in procfs.own_children(thread))
    running_ns = sum(cpu_ns(pid) or 0 for pid in children if pid not in traced)
    return time.process_time_ns() + round((ended.ru_utime + ended.ru_stime) * 1e9) + running_ns
