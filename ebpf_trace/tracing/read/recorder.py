"""Reads, again and again, how long a rank has been in MPI and SHMEM, and adds the difference to its history."""

import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from ebpf_trace.catalog.gpu import waits_for_gpu
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.kernel.constants import MAX_DEPTH, FrameFlag, PointFlag
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.kernel.records import ThreadRecord
from ebpf_trace.profile.history import ENDS, SHORTEST_SLICE_MS, STARTS
from ebpf_trace.profile.model import Process
from ebpf_trace.tracing.read.in_flight import was_left
from ebpf_trace.tracing.read.rank_history import RankHistory
from ebpf_trace.tracing.sample.attribution import Meaning
from ebpf_trace.tracing.sample.sampled_process import Cell
from ebpf_trace.tracing.traced_process import NumberedFunction, TracedProcess

_SECOND_NS = 1_000_000_000
_EVERY_NS_EACH = 10_000_000
_SETUP_CALLS = 10
"""A thread with fewer calls than this may only have set the job up."""
_YOUNG_S = 60
_IDLE = 0.9
"""Beside a main thread that communicates, a thread that is in MPI for this share of its time is a service thread."""


def interval_ns(age_ns: int, ranks: int) -> int:
    """The time between two readings, given the age of the youngest rank. Each rank adds to what one costs."""
    wanted_ns = min(max(age_ns // 32, SHORTEST_SLICE_MS * 1_000_000), _SECOND_NS)
    return max(wanted_ns, min(ranks * _EVERY_NS_EACH, 3 * _SECOND_NS))


@dataclass(eq=False, slots=True)
class _Thread:
    total_ns: int = 0
    """Its time in MPI and SHMEM, with the call that it is in."""
    credited_ns: int = 0
    """How much of that has been given to earlier readings."""
    seen_ns: int = 0
    """How long it has been read for, from its first such call on."""
    calls: int = 0
    is_main: bool = False
    has_ended: bool = False
    is_service: bool | None = None
    """Whether a library runs it for itself. None until its name has been read."""
    lost_ns: int = 0
    """Its time in calls that an exception left. They never return, so the kernel's sum lacks it."""
    was_short: bool = False

    def take(self, elapsed_ns: int) -> int:
        """A nap between polls is counted when it ends, so a reading can find more than has elapsed. The rest waits."""
        # One reading may fall between a call's return and its sum. Two in a row cannot.
        short_ns = max(self.credited_ns - self.total_ns - self.lost_ns, 0)
        self.lost_ns += short_ns if self.was_short else 0
        self.was_short = short_ns > 0 and not self.was_short
        new_ns = min(max(self.total_ns + self.lost_ns - self.credited_ns, 0), elapsed_ns)
        self.credited_ns += new_ns
        self.seen_ns += elapsed_ns if self.seen_ns else new_ns
        return new_ns


class Recorder:
    def __init__(self, maps: Maps, functions: Sequence[NumberedFunction], began_ns: int) -> None:
        self.began_ns = self._read_ns = self._sampled_ns = self._looked_ns = began_ns
        self._maps = maps
        self._functions = functions
        self._history = RankHistory()
        self._threads: dict[tuple[int, int], _Thread] = {}
        """By the record's index and the thread's ID."""
        self._gone = _Thread()
        """Sums the threads that have ended."""
        self._rows: set[int] = set()
        self._phase_rows: list[int] = []
        self._started_by: str | None = None
        self._end_ns: int | None = None
        self._paused_ns = self._unprobed_ns = 0
        self._blind = self._main_stands = True
        self._is_starting = self._has_called = False
        self._missed_gpu_waits = False
        """The budget has sampled a wait for the GPU that counts as waiting. The sampler does not fill in for those."""
        self._sampled: Mapping[Cell, float] = {}

    def read(
        self,
        traced: TracedProcess,
        rows: Sequence[int],
        threads: Sequence[int],
        now_ns: int,
        looked_ns: int | None = None,
    ) -> None:
        """`looked_ns` is since when the rank has been in a call that a look found, and the probes did not see."""
        now_ns = min(traced.ended_ns or now_ns, now_ns)
        if self._end_ns or now_ns <= self._read_ns:
            return
        # In this order, a thread that ends meanwhile is not counted twice.
        record = self._maps.processes[traced.slot.number]
        self._gone.total_ns = record.ended_communicated_ns
        if record.gpu_collectives and not self._missed_gpu_waits:
            apis = (self._functions[function].api for function, gaps in traced.gaps(now_ns).items() if gaps.unprobed_ns)
            self._missed_gpu_waits = any(waits_for_gpu(api.lib, api.name, api.category) for api in apis)
        self._read_threads(traced, threads, now_ns)
        self._follow_phases(rows)
        if not self._has_called and any(thread.calls for thread in self._threads.values()):
            self._has_called = True
            if self._was_starting(traced):
                self._begin_anew(now_ns)
                for thread in self._threads.values():
                    thread.credited_ns = thread.total_ns
        now_ns = min(self._end_ns or now_ns, now_ns)
        paused_ns, unprobed_ns = record.paused_ns(now_ns), self._unprobed(traced, now_ns)
        active_ns = max(now_ns - self._read_ns - max(paused_ns - self._paused_ns, 0), 0)
        new_ns = self._take(active_ns, bool(record.gpu_collectives))
        # A call that began while the probes were off stays unseen after they are back.
        self._blind = unprobed_ns > self._unprobed_ns or (self._blind and not new_ns)
        if looked_ns is not None:
            begin_ns = max(looked_ns, self._looked_ns, self.began_ns)
            self._history.add_probed(begin_ns, self._read_ns, 0, self._read_ns - begin_ns, blind=False)
            new_ns, self._looked_ns = active_ns, now_ns
        self._history.add_probed(self._read_ns, now_ns, active_ns, new_ns, self._blind and looked_ns is None)
        self._read_ns, self._paused_ns, self._unprobed_ns = max(now_ns, self._read_ns), paused_ns, unprobed_ns

    def add_samples(self, time_ns: int, totals_ns: Mapping[Cell, float]) -> None:
        """Takes the lead thread's time by cell, from when the sampler began up to `time_ns`."""
        if time_ns > self._sampled_ns:
            begin_ns, end_ns = max(self._sampled_ns, self.began_ns), min(time_ns, self._end_ns or time_ns)
            new = [(cell, max(total_ns - self._sampled.get(cell, 0), 0)) for cell, total_ns in totals_ns.items()]
            self._history.add_sampled(begin_ns, end_ns, new)
            self._sampled_ns, self._sampled = time_ns, totals_ns

    def added_to(self, entry: Process, meanings: Mapping[Hashable, Meaning], brief: bool) -> Process:
        if self._is_starting or self._missed_gpu_waits:
            return entry
        return self._history.added_to(entry, meanings if self._main_stands else {}, brief)

    def _read_threads(self, traced: TracedProcess, indices: Sequence[int], now_ns: int) -> None:
        before, self._threads, self._is_starting = self._threads, {}, False
        for index in indices:
            record = self._maps.threads[index]
            total_ns, tid = record.communicated_ns, record.tid
            total_ns += self._in_call_ns(traced, record, now_ns) if record.depth else 0
            if record.serial == traced.slot.serial:
                thread = self._threads[index, tid] = before.pop((index, tid), _Thread())
                thread.total_ns, thread.calls = total_ns, record.communications
                thread.is_main, thread.has_ended = tid == traced.handle.pid, bool(record.ended_ns)
                if thread.is_service is None and total_ns:
                    thread.is_service = traced.is_service_thread(tid)
        # A thread that ended inside a call kept its record, and the kernel's sum lacks it.
        self._gone.credited_ns += sum(each.credited_ns - each.lost_ns for each in before.values() if not each.has_ended)

    def _in_call_ns(self, traced: TracedProcess, thread: ThreadRecord, now_ns: int) -> int:
        for frame in thread.frames[: min(thread.depth, MAX_DEPTH)]:
            if frame.point_flags & PointFlag.COMMUNICATES and frame.row:
                self._is_starting |= self._functions[frame.function].api.name in STARTS and not self._started_by
                # Such a frame can outlive its call.
                is_doubtful = frame.point_flags & PointFlag.UNTIMED or self._maps.points[frame.point].sampled
                if (api := self._functions[frame.function].api).throws:
                    is_doubtful |= was_left(traced, frame, api, now_ns)
                if is_doubtful or frame.flags & FrameFlag.PAUSED:
                    return 0
                return max((thread.ended_ns or now_ns) - frame.start_ns, 0)
        return 0

    def _follow_phases(self, rows: Sequence[int]) -> None:
        """The history begins anew when Init returns, and ends when Finalize does."""
        for index in set(rows) - self._rows if len(rows) != len(self._rows) else ():
            api = self._functions[self._maps.rows[index].function].api
            self._rows.add(index)
            self._phase_rows += [index] * (api.name in STARTS or api.name in ENDS)
        returned = {index: row for index in self._phase_rows if (row := self._maps.rows[index]).last_end_ns}
        for index, row in sorted(returned.items(), key=lambda each: each[1].last_end_ns):
            self._phase_rows.remove(index)
            api = self._functions[row.function].api
            if api.name in STARTS and not self._started_by:
                self._started_by = api.lib
                self._begin_anew(row.last_end_ns)
                max((self._gone, *self._threads.values()), key=lambda each: each.total_ns).credited_ns = row.total_ns
            elif api.name in ENDS and self._started_by in (None, api.lib):
                self._end_ns = row.last_end_ns

    def _was_starting(self, traced: TracedProcess) -> bool:
        """A library with no Init is loaded long before it is used. A young rank's first call ends its start-up."""
        has_init = any(each.api.name in STARTS and each.api.lib in traced.libraries for each in self._functions)
        age_s = time.time() - traced.handle.start_time - (time.monotonic_ns() - self.began_ns) / _SECOND_NS
        return not has_init and age_s < _YOUNG_S

    def _begin_anew(self, time_ns: int) -> None:
        self._history, self._blind, self._is_starting = RankHistory(), False, False
        self.began_ns = self._read_ns = time_ns

    def _unprobed(self, traced: TracedProcess, now_ns: int) -> int:
        """A sum that grows while the budget has the probes off a function in which a rank can spend time."""
        apis = ((self._functions[function].api, gaps) for function, gaps in traced.gaps(now_ns).items())
        ranks = with_role(Role.RANKS)
        return sum(gaps.unprobed_ns for api, gaps in apis if api.lib in ranks and (api.worth or api.category == "poll"))

    def _take(self, elapsed_ns: int, with_gpu: bool) -> float:
        """The mean, over the threads that stand for the rank, of the time that is new."""
        new_ns = {thread: thread.take(elapsed_ns) for thread in self._threads.values() if thread.total_ns}
        standing = _standing([thread for thread in new_ns if not thread.is_service], with_gpu)
        self._main_stands = any(thread.is_main for thread in standing) if standing else self._main_stands
        taken = [new_ns[thread] for thread in standing]
        return min(fmean(taken or [0]) + self._gone.take(elapsed_ns), elapsed_ns)


def _standing(threads: Sequence[_Thread], with_gpu: bool) -> Sequence[_Thread]:
    """Of the threads that have called MPI or SHMEM, those whose waiting is the rank's."""
    if len(threads) < 2:
        return threads
    most = max(thread.calls for thread in threads)
    if any(thread.is_main and thread.calls >= min(_SETUP_CALLS, most) for thread in threads):
        threads = [thread for thread in threads if thread.is_main or thread.credited_ns < _IDLE * thread.seen_ns]
        most = max(thread.calls for thread in threads)
    if with_gpu:  # One thread may enqueue the many collectives, while another waits for them in a few syncs.
        return [max(threads, key=lambda thread: thread.total_ns)]
    return [thread for thread in threads if thread.calls >= most // 4]
