"""Decides which processes get looks, and takes those at threads that are off the CPU."""

import random
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import partial

from ebpf_trace.kernel.constants import ALWAYS
from ebpf_trace.kernel.sampler_records import Odds
from ebpf_trace.kernel.sampling import KernelSampler, RawLook
from ebpf_trace.tracing.sample import attribution, pace
from ebpf_trace.tracing.sample.sampled_process import SampledProcess
from ebpf_trace.tracing.workers import Workers

_MEMORY_NS = 3_000_000_000
"""How far back the choice of the late rank looks."""
_REFOCUS_NS = 60_000_000_000
"""A process that comes into focus gets a young one's pace, but no more often than this."""
_THREADS_PER_LOOK = 3
_OFF_CPU_SHARE = 0.01
"""With less of its recent time off the CPU, a process is not worth waking for. Ticks take its looks."""
_LIBRARY_BOOST = 5
_ENOUGH_LIBRARY_LOOKS = 200


class Looks:
    """The late rank and a typical one get frequent looks. The others get a few, to find who called a library."""

    def __init__(self, kernel: KernelSampler) -> None:
        self._kernel = kernel
        self._intervals_ns: dict[SampledProcess, int] = {}
        self._workers = Workers()
        self._taken: deque[RawLook] = deque()
        self._busy: set[int] = set()
        """The serials of the processes that a worker is to look at. The workers write only this and `_taken`."""

    def plan(self, processes: Collection[SampledProcess], now_ns: int) -> None:
        """Call it when the samples have been collected, with the processes that are alive."""
        jobs: dict[Hashable, dict[SampledProcess, float]] = defaultdict(dict)
        for process in processes:
            share = _recent_waiting(process)
            if process.traced.identity.helper_of is None:
                jobs[process.job][process] = share
        for waiting in jobs.values():
            chosen = pace.in_focus(waiting, {process for process in waiting if process.in_focus})
            for process in waiting:
                if process in chosen and not process.in_focus and now_ns - process.focused_ns > _REFOCUS_NS:
                    process.focused_ns = now_ns
                process.in_focus = process in chosen
        focused = {process.traced.handle.pid for waiting in jobs.values() for process in waiting if process.in_focus}
        for process in processes:
            if (rank := process.traced.identity.helper_of) is not None:
                process.in_focus = rank in focused
        peers = Counter(process.in_focus for process in processes)
        self._intervals_ns = {}
        for process in processes:
            # The first choice is made before any sample, and so says nothing.
            process.was_in_focus |= process.in_focus and bool(process.judged[1])
            interval_ns = pace.look_ns(now_ns - process.focused_ns, peers[process.in_focus])
            if process.recent_off_cpu_ns >= _OFF_CPU_SHARE * process.recent[1]:
                self._intervals_ns[process] = interval_ns
            else:
                process.looked_ns = now_ns
            process.look_due_ns = min(process.look_due_ns, process.looked_ns + 2 * interval_ns)
            chance = ALWAYS * self._kernel.control.period_ns / interval_ns
            outside = min(round(chance * _boost(process)), ALWAYS)
            self._kernel.odds[process.traced.slot.number] = Odds(outside, min(round(chance), ALWAYS) * process.in_focus)

    @property
    def due_ns(self) -> int | None:
        return min((process.look_due_ns for process in self._intervals_ns), default=None)

    def take(self, now_ns: int) -> Iterator[RawLook]:
        """Yields the looks that have been taken, and has workers look at the processes whose turn has come."""
        yield from self._kernel.take_looks()
        while self._taken:
            yield self._taken.popleft()
        self._workers.unblock()
        # The same factor for all keeps their turns together, and its changing keeps them out of step with a loop.
        factor = random.uniform(0.7, 1.3)
        for process, interval_ns in self._intervals_ns.items():
            if now_ns < process.look_due_ns - min(interval_ns, pace.FIRST_NS * 10) // 2:
                continue
            weight_ns, process.looked_ns = now_ns - process.looked_ns, now_ns
            process.look_due_ns = now_ns + round(interval_ns * factor)
            threads = (each for each in process.threads.values() if process.matters_asleep(each))
            watches = [thread.watch for thread in threads if thread.watch is not None]
            if watches and (serial := process.traced.slot.serial) not in self._busy:
                self._busy.add(serial)
                task = partial(self._look_at, serial, watches, weight_ns, process.in_focus)
                self._workers.submit(process.traced.user.uid, task)

    def _look_at(self, serial: int, watches: Sequence[int], weight_ns: int, in_waits: bool) -> None:
        chosen = random.sample(watches, min(len(watches), _THREADS_PER_LOOK))
        try:
            looks = (self._kernel.look_at(watch, weight_ns * len(watches) // len(chosen), in_waits) for watch in chosen)
            self._taken.extend([look for look in looks if look and look.serial == serial])
        finally:
            self._busy.discard(serial)

    def forget(self, process: SampledProcess) -> None:
        self._intervals_ns.pop(process, None)


def _recent_waiting(process: SampledProcess) -> float:
    before, process.judged = process.judged, attribution.waited(process)
    waiting_ns, window_ns = (now - then for now, then in zip(process.judged, before, strict=True))
    kept = max(1 - max(window_ns, 0) / _MEMORY_NS, 0)
    process.recent = process.recent[0] * kept + waiting_ns, process.recent[1] * kept + window_ns
    process.recent_off_cpu_ns, process.new_off_cpu_ns = process.recent_off_cpu_ns * kept + process.new_off_cpu_ns, 0
    return process.recent[0] / process.recent[1] if process.recent[1] > 0 else 0.5


def _boost(process: SampledProcess) -> float:
    """Ticks place the time in the program's own code. Only looks can place the time in a library, so it needs more."""
    lead = process.lead
    if not (lead and lead.ticked_ns) or process.library_looks + len(process.pending) > _ENOUGH_LIBRARY_LOOKS:
        return 1
    in_libraries_ns = sum(ns for (_, module), ns in lead.ticked_ns.items() if not (module.is_own or module.is_runtime))
    return 1 + (_LIBRARY_BOOST - 1) * in_libraries_ns / lead.ticked_ns.total()
