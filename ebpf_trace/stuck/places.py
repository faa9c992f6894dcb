"""Names where threads are: the frames of the program's own code, in Python or in machine code."""

from collections.abc import Iterable
from dataclasses import replace

from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.process.python.own_code import comes_with_python
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.own_code import is_support
from ebpf_trace.process.symbolize import Address, Symbolizer
from ebpf_trace.profile.model import InFlight, Location, Request, ThreadStack
from ebpf_trace.stuck.libraries import mapped_apis
from ebpf_trace.stuck.verdict import Evidence, Verdict
from ebpf_trace.stuck.waiting import thread_waits_for

_NAMING_S = 1.5
_MOST_FRAMES = 32
_DECORATORS = frozenset({"wrapper", "wrapped", "inner", "decorate_context", "_wrapped_call_impl"})

Placed = tuple[ProcessImage, Evidence, Verdict]


class Places:
    """The constructor finds the source lines of all the threads at once, as that takes a child for each file."""

    def __init__(self, threads: Iterable[Placed]) -> None:
        wanted = {
            (image, address): Address(image.handle, image.handle.uid, image.handle.gid, code, address, exact=False)
            for image, evidence, verdict in threads
            for address in _addresses(image, evidence, verdict)
            if (code := image.address_space.at(address - 1)) and code.file
        }
        self._lines = dict(zip(wanted, Symbolizer(_NAMING_S).locate(list(wanted.values())), strict=True))

    def frames(self, thread: Placed) -> tuple[Location, ...]:
        """Outermost first."""
        image, evidence, _ = thread
        native = [line for address in _addresses(*thread) if (line := self._lines.get((image, address)))]
        python = [Location(each.module, None, each.function, each.file, each.line) for each in evidence.own_python]
        # Under Python, machine code without lines is more likely a library's than the user's.
        return (*python, *(each for each in native if each.line or not python))[-_MOST_FRAMES:]

    def site(self, thread: Placed) -> Location | None:
        image, evidence, verdict = thread
        if verdict.api and not evidence.own_python:
            return self._lines.get((image, verdict.return_address or 0))
        return None if _has_moved_on(thread) else next(reversed(self.frames(thread)), None)

    def stack(self, thread: Placed, role: str, is_quiet: bool) -> ThreadStack:
        _, evidence, verdict = thread
        inside = [frame.function for frame in evidence.below_own_python if frame.function not in _DECORATORS]
        inside += [verdict.api.name] if verdict.api and not _has_moved_on(thread) else []
        waits_for = thread_waits_for(evidence) if is_quiet and not verdict.api else None
        return ThreadStack(role, self.frames(thread), (*inside[:1], *inside[1:][-1:]), waits_for)


def _has_moved_on(thread: Placed) -> bool:
    """Whether the call that it was seen in may be another line's. Its Python frames were read at another moment."""
    _, evidence, verdict = thread
    return bool(verdict.api and evidence.own_python) and verdict.state == "slow"


def _addresses(image: ProcessImage, evidence: Evidence, verdict: Verdict) -> list[int]:
    """Those of the user's machine code, outermost first. Each is just past an instruction, as a return address is."""
    look = verdict.look
    frames = list(look.own) if look else []
    if look and frames and look.stack.complete and frames[-1] == look.stack.frames[-1] and len(frames) > 1:
        frames.pop()  # The executable's entry point.
    addresses = [frame.inside + 1 for frame in reversed(frames)]
    if verdict.api and verdict.return_address and (evidence.loop or verdict.return_address not in addresses[-1:]):
        addresses[len(addresses) - bool(evidence.loop and addresses) :] = [verdict.return_address]
    files = [(address, loaded.module.file) for address in addresses if (loaded := image.at(address - 1))]
    if evidence.own_python:
        python = evidence.python_path
        return [address for address, file in files if not comes_with_python(file.path, python)][-_MOST_FRAMES:]
    kept = [address for address, file in files if address == verdict.return_address or not is_support(file.name)]
    return (kept or addresses)[-_MOST_FRAMES:]


def with_operation(call: InFlight, image: ProcessImage, evidence: Evidence) -> InFlight:
    """A wait for an asynchronous operation is made by the Python function that began it, and has that one's name."""
    if call.lib not in with_role(Role.ASYNCHRONOUS) or call.category != "wait":
        return call
    names = {api.name for _, api in mapped_apis(image, [call.lib])}
    caller = [frame.function for frame in evidence.below_own_python[-1:] if frame.function in names]
    return replace(call, requests=tuple(Request(name, pending=True) for name in caller))
