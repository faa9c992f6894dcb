"""The calls that a process's threads are in."""

import platform
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ebpf_trace.catalog.model import Api
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.kernel.records import C
from ebpf_trace.process.handle import Gone, Unreadable
from ebpf_trace.profile.model import InFlight
from ebpf_trace.tracing.member import Member

_CHECK_AFTER_NS = 50_000_000
_SHORTEST_RUN_NS = 1_000_000
_POLL_LAPSE_NS = 100_000_000
_SAMPLED_POLL_LAPSE_NS = 1_500_000_000
"""Several sampling windows, as a thread may not be running during one."""
_RETURNS_THROUGH_STACK = platform.machine() == "x86_64"

Sighting = tuple[InFlight, int]
"""With the return address that is to become its site, or 0."""


def frames_of(thread: Any) -> list[Any]:
    """Copies, as the thread may move on."""
    return [type(frame).from_buffer_copy(frame) for frame in thread.frames[: min(thread.depth, C.MAX_DEPTH)]]


class Stacks:
    def __init__(self, maps: Maps, functions: Sequence[Api], find_caller: Callable[[int, int], None]) -> None:
        self._maps = maps
        self._functions = functions
        self._find_caller = find_caller

    def note_callers(self) -> None:
        """Where each call in flight was made from. Once its thread has been killed, the kernel no longer knows."""
        for index in self._maps.threads_in_calls():
            for level in range(min(self._maps.threads[index].depth, C.MAX_DEPTH)):
                self._find_caller(index, level)

    def calls(self, member: Member, threads: Iterable[int], now_ns: int, sampled: Container[int]) -> Iterator[Sighting]:
        for index in threads:
            thread = self._maps.threads[index]
            if thread.depth or thread.poll_start_ns:
                yield from self._of_thread(member, thread, now_ns, sampled)

    def _of_thread(self, member: Member, thread: Any, now_ns: int, sampled: Container[int]) -> list[Sighting]:
        running = not thread.ended_ns and member.ended_ns is None
        until_ns = thread.ended_ns or now_ns
        found: list[Sighting] = []
        for frame in frames_of(thread):
            peer = frame.peer if frame.flags & C.FRAME_PEER else None
            tag = frame.tag if frame.flags & C.FRAME_TAG else None
            if frame.flags & C.FRAME_DELEGATE and found:
                found[-1] = replace(found[-1][0], peer=peer, tag=tag), found[-1][1]
            if not frame.row:
                continue
            age_ns = max(until_ns - frame.start_ns, 0)
            if running and age_ns > _CHECK_AFTER_NS and not _is_live(member, frame):
                break
            # With its probes off, a function's return goes unseen, and a thread that has ended cannot be checked.
            if not running and frame.function in sampled:
                break
            api = self._functions[frame.function]
            call = InFlight(api.lib, api.name, age_ns, api.category, thread.tid or None, len(found), peer, tag)
            call = replace(call, sampled=frame.function in sampled, runs_user_code=_is_work(api))
            found.append((call, _caller(frame)))
        if running and (run := self._run_of_polls(thread, now_ns, sampled)):
            found = [each for each in found if each[0].category != "poll"]
            found.append((replace(run, depth=len(found)), thread.poll_caller))
        return found

    def _run_of_polls(self, thread: Any, now_ns: int, sampled: Container[int]) -> InFlight | None:
        start_ns, end_ns = thread.poll_start_ns, thread.poll_end_ns
        function = self._maps.sites[thread.poll_site].function
        lapse_ns = _SAMPLED_POLL_LAPSE_NS if function in sampled else _POLL_LAPSE_NS
        if not start_ns or end_ns - start_ns < _SHORTEST_RUN_NS or now_ns - end_ns > lapse_ns:
            return None
        api = self._functions[function]
        call = InFlight(api.lib, api.name, end_ns - start_ns, api.category, thread.tid or None)
        return replace(call, polling=True, sampled=function in sampled)


def _is_work(api: Api) -> bool:
    """A barrier runs tasks too, but a long one is a wait."""
    return api.runs_user_code and api.category != "barrier"


def _caller(frame: Any) -> int:
    address: int = frame.found_caller if frame.found_for_ns == frame.start_ns else frame.caller
    return 0 if _is_trampoline(address) else address


def _is_trampoline(address: int) -> bool:
    return address != 0 and not address & 0xFFF


def _is_live(member: Member, frame: Any) -> bool:
    """The test of is_live in probes/stack.h, for a thread that has made no traced call since."""
    if not _RETURNS_THROUGH_STACK:
        return True
    try:
        address = int.from_bytes(member.target.read(frame.sp, 8), "little")
    except Gone:
        return True
    except Unreadable:
        return False
    return address == frame.caller if frame.site_flags & C.SITE_AT_EXITS else _is_trampoline(address)
