"""Whom and what an MPI call in flight waits for: its communicator, its peer or root, and its requests."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from ebpf_trace.kernel.constants import MAX_AWAITED, FrameFlag, RequestState
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.kernel.reader_records import Awaited, Waits
from ebpf_trace.kernel.records import Frame, ThreadRecord
from ebpf_trace.process.handle import Gone, Unreadable
from ebpf_trace.profile.model import InFlight, Request
from ebpf_trace.tracing.read.parties import Communicators
from ebpf_trace.tracing.read.request_looks import LastLooks, Library, RequestLook, incomplete_at_entry, waits_of
from ebpf_trace.tracing.traced_process import NumberedFunction, TracedProcess

_LOOK_AFTER_NS = 50_000_000
"""A younger call is likely to have returned before its process's memory has been read."""
_MOST_REQUESTS = 1024
_SEND, _RECEIVE = "MPI_Send", "MPI_Recv"


class AwaitedBy:
    """For one reading of one process."""

    def __init__(
        self,
        maps: Maps,
        functions: Sequence[NumberedFunction],
        traced: TracedProcess,
        communicators: Communicators,
        last_looks: LastLooks,
    ) -> None:
        self._maps = maps
        self._functions = functions
        self._traced = traced
        self._communicators = communicators
        self._slot = traced.slot
        self._library = Library(maps, traced)
        self._last_looks = last_looks

    def call(self, call: InFlight, frame: Frame, thread: ThreadRecord) -> InFlight:
        """`frame` is the one whose arguments were read. For a Fortran binding, that is the C function's."""
        if self._functions[frame.function].api.awaits_work:
            started = frame.flags & FrameFlag.PARTY and 0 < frame.kept[1] <= len(self._functions)
            tag = frame.tag if frame.flags & FrameFlag.TAG else -1
            work = self._request(Awaited(0, frame.party, tag, frame.kept[1] - 1), True) if started else None
            return self._with_requests(replace(call, peer=None, tag=None), [work])
        if frame.flags & FrameFlag.PARTY:
            return self._with_party(call, frame)
        if not self._functions[frame.function].api.ends_requests:
            return call
        waits = waits_of(thread)
        if waits.start_ns != frame.start_ns:
            return replace(call, unknown_requests=1)
        return self._with_requests(call, self._listed(waits, thread, self._may_look(call)))

    def polls(self, call: InFlight, thread: ThreadRecord) -> InFlight:
        """A run of polls waits for all that its latest polls asked about."""
        waits, look = waits_of(thread), self._may_look(call)
        recent = [poll for poll in waits.recent if poll.start_ns >= thread.poll_start_ns]
        distinct = {
            (poll.requests, poll.awaited.handle) if poll.requests else (0, poll.awaited.party, poll.awaited.tag): poll
            for poll in sorted(recent, key=lambda poll: poll.start_ns)
        }.values()
        found: list[Request | None] = []
        for poll in distinct:
            if not poll.requests:
                found.append(self._request(poll.awaited, None))
            elif poll.requests == 1:
                found += self._pending([poll.awaited], look)
            elif (poll.awaited.handle, poll.requests) == (waits.address, waits.count):
                found += self._listed(waits, thread, look)
            else:
                found += self._at(poll.awaited.handle, poll.requests, look)
        # A loop that has not come round within the polls that are kept may ask about more.
        if len(distinct) == len(waits.recent):
            found.append(None)
        match found:
            case [Request() as probe] if probe.name == call.name:
                return replace(
                    call, peer=probe.peer, tag=probe.tag, wildcard=probe.wildcard, communicator=probe.communicator
                )
        return self._with_requests(call, found)

    def _may_look(self, call: InFlight) -> bool:
        return (call.age_ns or 0) > _LOOK_AFTER_NS and self._traced.ended_ns is None

    def _with_party(self, call: InFlight, frame: Frame) -> InFlight:
        party = self._communicators.party(frame.party)
        root = frame.peer if frame.flags & FrameFlag.ROOT else None
        call = replace(call, communicator=party.communicator, wildcard=party.wildcard, root=root)
        if not frame.flags & FrameFlag.EXCHANGE:
            return call
        destination = None if frame.detail_id >> 31 else frame.detail_id
        send = Request(_SEND, destination, frame.send_tag, communicator=party.communicator)
        return replace(
            call, requests=(send, Request(_RECEIVE, call.peer, call.tag, party.wildcard, party.communicator))
        )

    def _with_requests(self, call: InFlight, found: Iterable[Request | None]) -> InFlight:
        """None stands for a request of which nothing is known."""
        found = list(found)
        requests = tuple(filter(None, found))
        unknown = len(found) - len(requests)
        shared = {request.communicator for request in requests}
        communicator = shared.pop() if len(shared) == 1 and not unknown else None
        return replace(call, requests=requests, unknown_requests=unknown, communicator=communicator)

    def _listed(self, waits: Waits, thread: ThreadRecord, look: bool) -> Iterator[Request | None]:
        yield from self._pending(incomplete_at_entry(waits), look, self._last_looks.of(waits, thread))
        if waits.count > MAX_AWAITED:
            rest = waits.address + MAX_AWAITED * self._library.objects.handle_bytes
            yield from self._at(rest, waits.count - MAX_AWAITED, look)

    def _at(self, address: int, count: int, look: bool) -> Iterator[Request | None]:
        """The requests in one of the program's arrays, which the probes have not listed."""
        size, handles = self._library.objects.handle_bytes, []
        with suppress(Gone, Unreadable):
            raw = self._traced.handle.read(address, size * min(count, _MOST_REQUESTS)) if look else b""
            handles = memoryview(raw).cast("I" if size == 4 else "Q").tolist()
        yield from self._pending(map(self._recorded, handles), look)
        yield from [None] * min(count - len(handles), _MOST_REQUESTS)

    def _recorded(self, handle: int) -> Awaited:
        """What the probes saw of a request's start. This is the test of is_current in probes/readers/mpi/requests.h."""
        record = self._maps.request(self._slot.serial, handle)
        cut_ns = self._maps.processes[self._slot.number].requests_cut_ns
        if record and (record.state == RequestState.PERSISTENT or (record.state and record.start_ns > cut_ns)):
            return Awaited(handle, record.party, record.tag, record.function)
        return Awaited(handle)

    def _pending(
        self, awaited: Iterable[Awaited], look: bool, earlier: Mapping[int, RequestLook] | None = None
    ) -> Iterator[Request | None]:
        """Leaves out those that the library holds as complete. If it cannot be asked, an `earlier` look is used."""
        for each in awaited:
            found = self._library.look(each) if look else RequestLook()
            if found.pending is None and earlier:
                found = earlier.get(each.handle, found)
            if found.pending is not False:
                yield self._request(each, found.pending) if each.party else found.described

    def _request(self, awaited: Awaited, pending: bool | None) -> Request:
        party, name = self._communicators.party(awaited.party), self._functions[awaited.function].api.name
        tag = awaited.tag if awaited.tag >= 0 else None
        return Request(name, party.rank, tag, party.wildcard, party.communicator, pending)
