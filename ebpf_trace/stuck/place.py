"""Reading a stack: which call of the catalog a thread is in, and from where."""

from typing import NamedTuple

from ebpf_trace.binaries.dwarf.unwind import PRESERVED, Frame, Stack
from ebpf_trace.catalog.model import Api
from ebpf_trace.stuck.look import Snapshot
from ebpf_trace.stuck.space import Space


class Call(NamedTuple):
    api: Api
    caller: Frame
    """Its `pc` is in the probe area if a return probe hides the return address."""

    @property
    def slot(self) -> int:
        """Where the return address is kept. The next call from the same frame writes there."""
        return self.caller.sp - 8

    @property
    def identity(self) -> tuple[str, int, int]:
        return self.api.name, self.caller.pc, self.caller.sp


class Place(NamedTuple):
    """What one look showed of one thread."""

    snapshot: Snapshot
    stack: Stack
    call: Call | None = None
    own: tuple[Frame, ...] = ()
    """The frames in the user's code, innermost first, but for any inside the call."""

    @property
    def is_clear(self) -> bool:
        """False where the frames that could not be unwound may be those of a call."""
        return self.call is not None or self.stack.complete

    def has_variables_of(self, other: "Place") -> bool:
        """Whether the same call's callers have the same registers and stack, as far as both looks show them."""
        assert self.call and other.call
        ours, theirs = self.call.caller.registers, other.call.caller.registers
        size = min(len(self.above_call), len(other.above_call))
        return self.above_call[:size] == other.above_call[:size] and all(
            ours[name] == theirs[name] for name in PRESERVED if name in ours and name in theirs
        )

    @property
    def above_call(self) -> bytes:
        """The callers' part of the stack. Past the last frame come the thread's own variables, the library's too."""
        assert self.call
        base = self.stack.frames[0].sp
        return self.snapshot.stack[self.call.caller.sp - base : self.stack.frames[-1].sp - base]


def place_of(space: Space, snapshot: Snapshot, stack: Stack) -> Place:
    """The outermost call counts, unless the thread is back in the user's code inside it, as in a parallel region."""
    call: Call | None = None
    own: list[Frame] = []
    caller: Frame | None = None
    for frame in reversed(stack.frames):
        api = _entered(space, caller, frame) if caller else None
        if api and caller and (call is None or (call.api.runs_user_code and api.lib != call.api.lib)):
            call = Call(api, caller)
            if not api.runs_user_code:
                break
        elif not api and (loaded := space.at(frame.inside)) and loaded.module.is_users:
            call = None
            own.append(frame)
        caller = frame
    return Place(snapshot, stack, call, tuple(reversed(own)))


def _entered(space: Space, caller: Frame, frame: Frame) -> Api | None:
    """The call instruction is asked first: a function that ends in a jump to another leaves no frame."""
    loaded, calling = space.at(frame.inside), space.at(caller.inside)
    api = None if caller.exact else space.api_called(caller.pc)
    if api is None and loaded:
        api = loaded.module.api_around(frame.inside - loaded.bias)
    if api is None and loaded and loaded.module.apis and caller.pc in space.probe_area and not loaded.module.is_users:
        # The probe shows that a call was made, and hides which. An OpenMP one may be a parallel region.
        lib = next(iter(loaded.module.apis.values()))[0].lib
        return Api(lib, f"a call to {loaded.module.path.rpartition('/')[2]}", runs_user_code=lib == "omp")
    # A library's own threads call its functions too.
    return None if api and api.inner and calling and calling == loaded and not calling.module.is_users else api
