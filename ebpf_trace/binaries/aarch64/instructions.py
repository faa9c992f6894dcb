"""aarch64 instructions: where they pass control, what they do in a prologue, and what a uprobe on one does.

The kernel's side is in arch/arm64/kernel/probes/decode-insn.c. It steps `bti` and `paciasp` like any other instruction.
A return probe must not go after `paciasp`, which signs the return address that the probe would replace.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from ebpf_trace.binaries.aarch64.operations import (
    CONDITIONS,
    FLAGS,
    SCRATCH,
    SP,
    Compare,
    Compute,
    Forget,
    Operation,
    Store,
    Word,
    operations,
)
from ebpf_trace.binaries.effect import Effect

LINK = "x30"
"""A call leaves its return address here."""

_NOP = 0xD503201F
# nop; paciaz, paciasp, pacibz, pacibsp; bti in its four forms
_HARMLESS_HINTS = frozenset(_NOP | hint << 5 for hint in (0, 24, 25, 26, 27, 32, 34, 36, 38))
_RET = 0xD65F03C0
_ARGUMENT_OF = {f"x{index}": index for index in range(8)}

_B, _BL = (0xFC000000, 0x14000000), (0xFC000000, 0x94000000)
_B_COND, _CBZ, _TBZ = (0xFF000000, 0x54000000), (0x7E000000, 0x34000000), (0x7E000000, 0x36000000)
# Each direct branch's mask and value, then the lowest bit and the width of its displacement.
_BRANCHES = ((*_B, 0, 26), (*_BL, 0, 26), (*_B_COND, 5, 19), (*_CBZ, 5, 19), (*_TBZ, 5, 14))
# These three include the forms that authenticate their target.
_BR, _BLR, _RETURNS = (0xFEFFF000, 0xD61F0000), (0xFEFFF000, 0xD63F0000), (0xFFFFF000, 0xD65F0000)


class Test(NamedTuple):
    """When a conditional branch is taken."""

    condition: str
    flags: tuple[Operation, ...] = ()
    """What gives the flags that it looks at, if those are not the real ones."""


class Instruction(NamedTuple):
    address: int
    word: int

    @property
    def end(self) -> int:
        return self.address + 4

    @property
    def operations(self) -> Iterator[Operation]:
        return operations(Word(self.word), self.address)

    @property
    def target(self) -> int | None:
        """Where a direct jump or call goes."""
        if self._is(0x1C000000, 0x14000000):
            for mask, value, low_bit, width in _BRANCHES:
                if self._is(mask, value):
                    return self.address + 4 * Word(self.word).signed(low_bit, width)
        return None

    @property
    def target_register(self) -> str:
        """Of a jump or call that has no `target`."""
        return Word(self.word).register(5)

    @property
    def test(self) -> Test | None:
        word = Word(self.word)
        if self._is(*_B_COND):
            return Test(CONDITIONS[word.bits(0, 4)])
        if self._is(*_CBZ):
            return Test(CONDITIONS[word.bits(24)], (Compare(word.source(0), 0, word.size),))
        if self._is(*_TBZ):
            bit = Compute(SCRATCH, "and", word.source(0), 1 << (word.bits(31) << 5 | word.bits(19, 5)), 8)
            return Test(CONDITIONS[word.bits(24)], (bit, Compare(SCRATCH, 0, 8)))
        return None

    @property
    def memory_address(self) -> None:
        """No jump or call reads its target from memory."""

    @property
    def is_jump(self) -> bool:
        return self.always_jumps or self._is(*_B_COND) or self._is(*_CBZ) or self._is(*_TBZ)

    @property
    def always_jumps(self) -> bool:
        return self._is(*_B) or self._is(*_BR)

    @property
    def is_call(self) -> bool:
        return self._is(*_BL) or self._is(*_BLR)

    @property
    def is_return(self) -> bool:
        return self._is(*_RETURNS)

    @property
    def is_plain_return(self) -> bool:
        """`retaa` is not. The kernel refuses a probe on it."""
        return self.word == _RET

    @property
    def is_system_call(self) -> bool:
        return self._is(0xFFE0001F, 0xD4000001)

    @property
    def is_trap(self) -> bool:
        return self.word < 1 << 16 or self._is(0xFFE0001F, 0xD4200000) or self._is(0xFFE0001F, 0xD4400000)

    @property
    def is_padding(self) -> bool:
        return self.word == _NOP

    @property
    def is_repeatable(self) -> bool:
        """Whether it leaves the same state when it is run again."""
        found = list(self.operations)
        counts = any(isinstance(each, Compute) and each.to in (each.left, each.right) for each in found)
        masks = len(found) == 1 and isinstance(found[0], Compute) and found[0].operator in ("and", "sxt", "uxt")
        computes = self._is(0x0E000000, 0x0E000000) and found != [Forget(FLAGS)]  # with vectors, or floating point
        is_unknown = any(isinstance(each, Store | Forget) and each != Forget(FLAGS) for each in found)
        return (masks or not counts) and not computes and not is_unknown

    @property
    def emulated(self) -> bool:
        """The kernel emulates branches, `br`, `ret`, `adr` and `adrp`. It emulates calls too, but none is probed."""
        is_indirect = self._is(0xFFFFFC1F, 0xD61F0000) or self.word == _RET
        is_direct = self.target is not None and not self.is_call and not self._is(0xFF000010, 0x54000010)  # bc.cond
        return is_direct or is_indirect or self._is(0x1F000000, 0x10000000)

    @property
    def can_be_probed(self) -> bool:
        if self.emulated or self.word in _HARMLESS_HINTS or self._is(0xFFFFFFE0, 0xD53BD040):  # mrs from tpidr_el0
            return True
        is_branch_or_system = self._is(0x1C000000, 0x14000000)
        is_literal_load = self._is(0x3B000000, 0x18000000)
        is_exclusive = self._is(0x3F800000, 0x08000000)
        is_memory_copy = self._is(0x3B200C00, 0x19000400)
        is_undefined = self._is(0x1E000000, 0)
        return not (is_branch_or_system or is_literal_load or is_exclusive or is_memory_copy or is_undefined)

    @property
    def effect(self) -> Effect | None:
        """None unless it only pushes registers, makes room on the stack, loads, or computes in registers."""
        if self.word in _HARMLESS_HINTS:
            return Effect()
        # An exclusive load cannot be probed, and a trap between it and its store would make the store always fail.
        if not self.can_be_probed or self.is_jump or self.is_return:
            return None
        pushed_bytes, arguments = 0, set()
        for each in self.operations:
            match each:
                case Compute("sp", "add" | "sub" as operator, "sp", int(amount)):
                    pushed_bytes = amount if operator == "sub" else -amount
                case Store(_, base, offset):
                    if base != SP or offset >= 0:
                        return None
                case Compare():
                    pass
                case _ if each.to in (SP, LINK):
                    return None
                case _ if each.to in _ARGUMENT_OF:
                    arguments.add(_ARGUMENT_OF[each.to])
        return Effect(pushed_bytes, min(arguments, default=None)) if pushed_bytes >= 0 and len(arguments) < 2 else None

    def _is(self, mask: int, value: int) -> bool:
        return self.word & mask == value


def disassemble(code: bytes, address: int) -> Iterator[Instruction]:
    if address % 4 == 0:
        for index, (word,) in enumerate(struct.iter_unpack("<I", code[: len(code) & ~3])):
            yield Instruction(address + 4 * index, word)
