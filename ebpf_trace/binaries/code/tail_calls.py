"""Following a function's tail calls to the instructions at which its calls really return.

A tail call is a jump to another function, which then returns straight to the first one's caller. So the other
function's exits are exits of the first as well.
"""

from collections.abc import Callable
from enum import Enum, auto
from functools import cache

from ebpf_trace.binaries.code.flow import Flow, WaysOut
from ebpf_trace.binaries.code.processors import Instruction, decode, slot_of_stub
from ebpf_trace.binaries.elf.file import ElfFile

BRIEF_FUNCTIONS = ("free",)
"""A parallel library often ends a call by freeing a small record. libgomp does so after a region of one thread."""
_MOST_FUNCTIONS = 16
"""How many are followed from one function."""
_INSTRUCTION_BYTES = 15


class Callee(Enum):
    """What a tail call to a function means for the timing of the call that makes it."""

    UNKNOWN = auto()
    """The callee is followed if it is in the same file. Otherwise the call has no time."""
    BRIEF = auto()
    """The callee is quick and has no result, so the jump can stand for the return."""
    PROBED = auto()
    """The callee has probes of its own in another file, and its return ends both calls."""


class TailCalls:
    """Follows the tail calls of one file."""

    def __init__(self, elf: ElfFile, flow: Flow, can_probe: Callable[[WaysOut], bool]) -> None:
        self._elf = elf
        self._can_probe = can_probe
        self._ways_out = cache(lambda address: flow.ways_out(address, 0))
        self._linked_in: dict[int | None, str] = {
            symbol.address: name for name in BRIEF_FUNCTIONS if (symbol := elf.c_functions.get(name))
        }

    def follow(self, address: int, ways: WaysOut, kind_of: Callable[[str], Callee]) -> WaysOut:
        """The exits of the function at `address`, given its own. The tail calls that remain could not be followed."""
        returns, unfollowed = set(ways.returns), set()
        followed = {address}
        pending = list(ways.tail_calls)
        while pending:
            jump = pending.pop(0)
            target, name = self._destination(jump)
            kind = kind_of(name) if name else Callee.UNKNOWN
            if kind is Callee.BRIEF:
                returns.add(jump)
            elif target is None:
                if kind is not Callee.PROBED:
                    unfollowed.add(jump)
            elif target not in followed:
                further = self._ways_out(target) if len(followed) < _MOST_FUNCTIONS else None
                if further is None or not self._can_probe(WaysOut(further.returns, ())):
                    unfollowed.add(jump)
                else:
                    followed.add(target)
                    returns.update(further.returns)
                    pending += further.tail_calls
        return WaysOut(tuple(sorted(returns)), tuple(sorted(unfollowed)))

    def _destination(self, address: int) -> tuple[int | None, str | None]:
        """Where a jump leads, if that is in this file, and the callee's name if it is imported or brief."""
        jump = next(decode(self._elf, address, _INSTRUCTION_BYTES))
        if jump.target is not None and not self._elf.is_code(jump.target):
            return None, None
        slot = jump.memory_address if jump.target is None else slot_of_stub(self._elf, jump.target)
        name = self._elf.symbol_in_slot(slot) if slot else None
        if name is None:
            return jump.target, self._linked_in.get(jump.target)
        symbol = self._elf.exported_function(name) if name not in self._elf.imports else None
        return (symbol.address if symbol and not symbol.ifunc and self._elf.is_code(symbol.address) else None), name


def called_name(elf: ElfFile, call: Instruction) -> str | None:
    """The function that a call names, through the PLT or the GOT or directly."""
    slot = call.memory_address if call.target is None else slot_of_stub(elf, call.target)
    if slot:
        return elf.symbol_in_slot(slot)
    return None if call.target is None else elf.function_at(call.target)
