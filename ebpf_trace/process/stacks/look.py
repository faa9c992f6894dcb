"""Interprets an unwound stack: which catalog function the thread is in, and which frames are the user's code."""

from typing import NamedTuple

from ebpf_trace.binaries.dwarf.unwind import Frame, Stack
from ebpf_trace.catalog.model import Api
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.linux.registers import PRESERVED
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.snapshots import Snapshot


class Call(NamedTuple):
    """A call to a catalog function that is in progress."""

    api: Api
    caller: Frame
    """The frame that made the call. Its `pc` is in the probe area if a return probe hides the return address."""

    @property
    def identity(self) -> tuple[str, int, int]:
        return self.api.name, self.caller.pc, self.caller.sp


class Look(NamedTuple):
    """One unwinding of one thread's stack."""

    snapshot: Snapshot
    stack: Stack
    call: Call | None = None
    own: tuple[Frame, ...] = ()
    """The frames in the user's code, innermost first. Frames inside the call are left out."""

    @property
    def is_clear(self) -> bool:
        """Whether we know if the thread is in a call. We do not if the stack ended early and showed none."""
        return self.call is not None or self.stack.complete

    def has_variables_of(self, other: "Look") -> bool:
        """For two looks at the same call, whether its callers' registers and stack are equal, as far as both show."""
        assert self.call and other.call
        ours, theirs = self.call.caller.registers, other.call.caller.registers
        size = min(len(self.above_call), len(other.above_call))
        return self.above_call[:size] == other.above_call[:size] and all(
            ours[name] == theirs[name] for name in PRESERVED if name in ours and name in theirs
        )

    @property
    def above_call(self) -> bytes:
        """The callers' part of the stack.

        It ends at the outermost frame. Beyond that lies thread-local storage, which the library changes as it waits.
        """
        assert self.call
        base = self.stack.frames[0].sp
        return self.snapshot.stack[self.call.caller.sp - base : self.stack.frames[-1].sp - base]


def interpret(image: ProcessImage, snapshot: Snapshot, stack: Stack) -> Look:
    """Finds the call that the thread is in, and the user's frames.

    Of nested calls, the outermost counts. But a call that has entered the user's code again, as a parallel region does,
    does not count.
    """
    call: Call | None = None
    own: list[Frame] = []
    caller: Frame | None = None
    for frame in reversed(stack.frames):
        api = _entered(image, caller, frame) if caller else None
        if api and caller and (call is None or (call.api.runs_user_code and api.lib != call.api.lib)):
            call = Call(api, caller)
            if not api.runs_user_code:
                break
        elif not api and (loaded := image.at(frame.inside)) and loaded.module.is_users:
            call = None
            own.append(frame)
        elif not api and call and caller and _runs_task(image, call, caller, frame):
            call = None
        caller = frame
    return Look(snapshot, stack, call, tuple(reversed(own)))


def _runs_task(image: ProcessImage, call: Call, caller: Frame, frame: Frame) -> bool:
    """Whether a threading runtime has called the user's code, which then left no frame, by a tail call to a library.

    The runtime calls a task through a pointer, and other libraries by name.
    """
    runtime = image.at(caller.inside)
    if caller.exact or not runtime or runtime == image.at(frame.inside) or not call.api.runs_user_code:
        return False
    return image.callee(caller.pc) is None and any(api.lib == call.api.lib for api, _ in runtime.module.apis.values())


def _entered(image: ProcessImage, caller: Frame, frame: Frame) -> Api | None:
    """The catalog function that `caller` called to make `frame`, if it called one.

    We try the call instruction first, because a function that ends in a tail call leaves no frame of its own.
    """
    loaded, calling = image.at(frame.inside), image.at(caller.inside)
    api = None if caller.exact else image.api_called(caller.pc)
    if api is None and loaded:
        api = loaded.module.api_around(frame.inside - loaded.bias)
    if api is None and loaded and loaded.module.apis and caller.pc in image.probe_area and not loaded.module.is_users:
        # The probe shows that a call was made, but hides which. In a threading runtime it may be a parallel region.
        lib = next(iter(loaded.module.apis.values()))[0].lib
        return Api(lib, f"a call to {loaded.module.file.name}", runs_user_code=lib in with_role(Role.THREADS))
    # A library's own threads call some of its functions too. Those are not the program's calls.
    return None if api and api.inner and calling and calling == loaded and not calling.module.is_users else api
