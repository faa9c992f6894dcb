"""What a Python look saw of one thread, and how much of that can be trusted.

Python's frames are read while the thread runs on, over a millisecond or more. So its native stack is copied before,
during and after the read. The two stacks are joined only as far as the thread stayed in the same native calls.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ebpf_trace.binaries.dwarf.unwind import Frame as NativeFrame
from ebpf_trace.binaries.dwarf.unwind import is_trampoline
from ebpf_trace.catalog.model import Api
from ebpf_trace.kernel.constants import State
from ebpf_trace.kernel.sampling import RawLook
from ebpf_trace.linux.registers import NATIVE, SP
from ebpf_trace.process.python.merge import PythonThread

BLOCKED = (State.SLEEP, State.IO)
_MOSTLY = 0.8
_FAULT_NS = 1500


class Sight(NamedTuple):
    tid: int
    began_ns: int
    ended_ns: int
    first: RawLook
    """The one that is unwound."""
    during: tuple[RawLook, ...]
    after: tuple[RawLook, ...]
    """One for each read. Where the thread had not run, a look is the very object before it."""
    python: PythonThread | None
    awaits_gil: bool
    probed: Api | None
    """A wait that the probes know the thread to have been in throughout."""
    is_paired: bool
    """The Python frames are known to be those of the native call, if the thread stayed in one."""
    first_read: tuple[int, int]
    """How many of `during` belong to the first read, which the frames come from, and when it ended."""
    weight_ns: float = 0

    @property
    def briefly(self) -> "Sight":
        """As if there had been only the first read."""
        looks, ended_ns = self.first_read
        return self._replace(during=self.during[:looks], after=self.after[:1], ended_ns=ended_ns)

    @property
    def moved(self) -> list[RawLook]:
        return list({id(each): each for each in (*self.during, *self.after) if each is not self.first}.values())

    def holds(self, test: Callable[[RawLook], bool]) -> bool:
        """Whether something that is true of the first look was so after each read, and mostly in between."""
        return all(map(test, self.after)) and sum(map(test, self.during)) >= _MOSTLY * len(self.during)

    def steady_frames(self, frames: Sequence[NativeFrame]) -> int:
        """How many of the first look's frames, outermost first, stayed in the calls that they were making."""
        if not self.moved:
            return len(frames)
        return next(
            (depth for depth, frame in enumerate(frames) if not self.holds(partial(_returns_to, frame))), len(frames)
        )

    @property
    def in_kernel(self) -> float:
        """Roughly, the share of the time that the thread spent in system calls and page faults."""
        looks = self.first, *self.during, *self.after
        faulting = (looks[-1].faults - self.first.faults) * _FAULT_NS / max(self.ended_ns - self.began_ns, 1)
        return min(sum(look.in_system_call for look in looks) / len(looks) + max(faulting, 0), 1)


def _returns_to(frame: NativeFrame, look: RawLook) -> bool:
    def word(address: int) -> int:
        at = address - look.registers[SP]
        return int.from_bytes(look.stack[at : at + 8], "little") if at >= 0 else 0

    if not NATIVE.link:
        return word(frame.slot) == frame.pc
    # The next call need not overwrite the slot. So it counts only while the chain of frame records passes through it.
    record = look.registers["x29"]
    while record < frame.slot - 8 and word(record) > record:
        record = word(record)
    if frame.slot:
        address = word(frame.slot) if record == frame.slot - 8 else 0
    else:
        address = look.registers[NATIVE.link] if look.registers[SP] <= frame.sp and not frame.exact else 0
    address &= NATIVE.address_mask
    return address == frame.pc or (is_trampoline(address) and (frame.sp, frame.pc) in look.taken)
