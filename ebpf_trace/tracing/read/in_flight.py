"""The calls that a process's threads are in."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ebpf_trace.binaries.dwarf.unwind import is_trampoline
from ebpf_trace.catalog.model import Api
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.kernel.constants import MAX_DEPTH, FrameFlag, PointFlag
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.kernel.records import Frame, ThreadRecord
from ebpf_trace.linux import procfs
from ebpf_trace.linux.maps import special_range
from ebpf_trace.linux.registers import NATIVE
from ebpf_trace.process.handle import Gone, ProcessHandle, Unreadable
from ebpf_trace.profile.model import InFlight
from ebpf_trace.tracing.read.awaited import AwaitedBy
from ebpf_trace.tracing.read.parties import Communicators
from ebpf_trace.tracing.read.request_looks import LastLooks
from ebpf_trace.tracing.traced_process import NumberedFunction, TracedProcess

_CHECK_AFTER_NS = 50_000_000
_SHORTEST_RUN_NS = 1_000_000
_PAGE_BYTES, _LARGEST_FRAME_BYTES = 4096, 64 << 10
_POLL_LAPSE_NS = 100_000_000
_SAMPLED_POLL_LAPSE_NS = 1_500_000_000
"""A run of sampled polls lapses only after several windows, as the thread may not be running during one."""
_left_ns: WeakKeyDictionary[ProcessHandle, dict[int, int]] = WeakKeyDictionary()
"""When `was_left` first held for each process's latest such call, by the call's start. It outlasts the process."""
_trampolines: WeakKeyDictionary[ProcessHandle, int] = WeakKeyDictionary()

CallInFlight = tuple[InFlight, int]
"""With the return address that is to become its site, or 0."""


class OpenCall(NamedTuple):
    """Identifies a call that has not returned, and the link that saw it begin."""

    generation: int
    point: int
    start_ns: int


def frames_of(thread: ThreadRecord) -> list[Frame]:
    """Copies of the thread's frames, since it may move on while they are read."""
    return [Frame.from_buffer_copy(frame) for frame in thread.frames[: min(thread.depth, MAX_DEPTH)]]


def uncounted_calls(thread: ThreadRecord) -> list[int]:
    """The function of each call that the thread is in, and that its return would have counted."""
    return [frame.function for frame in frames_of(thread) if frame.row and not frame.flags & FrameFlag.PAUSED]


def open_calls(maps: Maps, threads: Iterable[int]) -> set[OpenCall]:
    frames = (frame for index in threads for frame in frames_of(maps.threads[index]))
    return {OpenCall(frame.generation, frame.point, frame.start_ns) for frame in frames}


class CallsInFlight:
    def __init__(
        self, maps: Maps, functions: Sequence[NumberedFunction], find_caller: Callable[[int, int], None]
    ) -> None:
        self._maps = maps
        self._functions = functions
        self._find_caller = find_caller
        self.last_looks = LastLooks(maps)

    def note_callers(self) -> None:
        """Records where each call in flight was made from. Once its thread is killed, the kernel no longer knows."""
        for index in self._maps.threads_in_calls():
            for level in range(min(self._maps.threads[index].depth, MAX_DEPTH)):
                self._find_caller(index, level)

    def calls(
        self,
        traced: TracedProcess,
        threads: Iterable[int],
        now_ns: int,
        sampled: Container[int],
        communicators: Communicators | None = None,
    ) -> Iterator[CallInFlight]:
        """Given the process's `communicators`, each MPI call has its communicator and its requests too."""
        awaited = (
            AwaitedBy(self._maps, self._functions, traced, communicators, self.last_looks) if communicators else None
        )
        for index in threads:
            thread = self._maps.threads[index]
            if thread.depth or thread.poll_start_ns:
                yield from self._of_thread(traced, thread, now_ns, sampled, awaited)

    def _of_thread(
        self,
        traced: TracedProcess,
        thread: ThreadRecord,
        now_ns: int,
        sampled: Container[int],
        awaited: AwaitedBy | None,
    ) -> list[CallInFlight]:
        running = not thread.ended_ns and traced.ended_ns is None
        until_ns = thread.ended_ns or now_ns
        found: list[CallInFlight] = []
        frames = frames_of(thread)
        for level, frame in enumerate(frames):
            if not frame.row:
                continue
            age_ns = max(until_ns - frame.start_ns, 0)
            api = self._functions[frame.function].api
            if running and was_left(traced, frame, api, until_ns):
                break
            # With its probes off, a function's return goes unseen, and a thread that has ended cannot be checked.
            if not running and frame.function in sampled:
                continue
            if not running and (left_ns := _left_ns.get(traced.handle, {}).get(frame.start_ns)):
                age_ns = left_ns - frame.start_ns  # It never returned, but the thread has been elsewhere since.
            call = InFlight(api.lib, api.name, age_ns, api.category, thread.tid or None, len(found))
            call = replace(call, sampled=frame.function in sampled, runs_user_code=_is_work(api))
            # A binding has the arguments of the function that it calls.
            *_, inner = frame, *takewhile(lambda each: each.flags & FrameFlag.DELEGATE, frames[level + 1 :])
            peer = inner.peer if inner.flags & FrameFlag.PEER else None
            call = replace(call, peer=peer, tag=inner.tag if inner.flags & FrameFlag.TAG else None)
            found.append((awaited.call(call, inner, thread) if awaited else call, _caller(frame)))
        if running and (run := self._run_of_polls(thread, now_ns, sampled)):
            found = [each for each in found if each[0].category != "poll"]
            run = replace(run, depth=len(found))
            found.append((awaited.polls(run, thread) if awaited else run, thread.poll_caller))
        return found

    def _run_of_polls(self, thread: ThreadRecord, now_ns: int, sampled: Container[int]) -> InFlight | None:
        start_ns, end_ns = thread.poll_start_ns, thread.poll_end_ns
        function = self._maps.points[thread.poll_point].function
        lapse_ns = _SAMPLED_POLL_LAPSE_NS if function in sampled else _POLL_LAPSE_NS
        lapse_ns += 3 * thread.nap_ns
        if not start_ns or end_ns - start_ns < _SHORTEST_RUN_NS or now_ns - end_ns > lapse_ns:
            return None
        api = self._functions[function].api
        call = InFlight(api.lib, api.name, end_ns - start_ns, api.category, thread.tid or None)
        return replace(call, polling=True, sampled=function in sampled)


def _is_work(api: Api) -> bool:
    """Whether a long call is work rather than a wait. A barrier can run tasks too, but a long one is a wait."""
    return api.runs_user_code and api.category != "barrier"


def _caller(frame: Frame) -> int:
    address: int = frame.found_caller if frame.found_for_ns == frame.start_ns else frame.caller
    return 0 if is_trampoline(address) else address


def was_left(traced: TracedProcess, frame: Frame, api: Api, now_ns: int) -> bool:
    """Whether an exception or a longjmp has left a call that is old enough to be worth the check."""
    start_ns = frame.start_ns
    if now_ns - start_ns <= _CHECK_AFTER_NS or _is_live(traced, frame, api):
        return False
    _left_ns[traced.handle] = {start_ns: _left_ns.get(traced.handle, {}).get(start_ns, now_ns)}
    return True


def _is_live(traced: TracedProcess, frame: Frame, api: Api) -> bool:
    """Whether a frame's call is still running. After a longjmp, its frame stays until the thread's next traced call.

    This is the test of is_live in probes/stack.h.
    """
    try:
        if NATIVE.link:
            # Any other function may wait without a frame of its own, with its return address in the link register.
            return not (api.throws or api.lib in with_role(Role.MESSAGES)) or _is_saved_below(traced, frame)
        address = int.from_bytes(traced.handle.read(frame.sp, 8), "little")
    except (Gone, OSError):
        return True
    except Unreadable:
        return False
    return address == frame.caller if frame.point_flags & PointFlag.AT_EXITS else is_trampoline(address)


def _is_saved_below(traced: TracedProcess, frame: Frame) -> bool:
    """A function may save the link register anywhere in its frame. A return probe has put the trampoline there."""
    if frame.point_flags & PointFlag.AT_EXITS:
        wanted = frame.caller
    elif not (wanted := _trampolines.get(traced.handle, 0)):
        mappings = procfs.read(f"/proc/{traced.handle.pid}/maps")
        wanted = _trampolines[traced.handle] = special_range(mappings, "[uprobes]").start
    pattern, end = wanted.to_bytes(8, "little")[: NATIVE.address_mask.bit_length() // 8], frame.sp
    while end > frame.sp - _LARGEST_FRAME_BYTES:
        start = end - 1 & -_PAGE_BYTES
        if pattern in traced.handle.read(start, end - start):
            return True
        end = start
    return False
