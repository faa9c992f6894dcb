"""aarch64 instructions, as far as a probe at a function's entry needs them.

The kernel's side is in arch/arm64/kernel/probes/decode-insn.c. It steps `bti` and `paciasp` like any other instruction.
A return probe must not go after `paciasp`, which signs the return address that the probe would replace.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from ebpf_trace.binaries.effect import Effect

_NOP = 0xD503201F
# nop; paciaz, paciasp, pacibz, pacibsp; bti in its four forms
_HARMLESS_HINTS = frozenset(_NOP | hint << 5 for hint in (0, 24, 25, 26, 27, 32, 34, 36, 38))
_RET = 0xD65F03C0

# Mask and value, then the lowest bit and the width of the displacement: b, b.cond, cbz and cbnz, tbz and tbnz.
_BRANCHES = (
    (0xFC000000, 0x14000000, 0, 26),
    (0xFF000010, 0x54000000, 5, 19),
    (0x7E000000, 0x34000000, 5, 19),
    (0x7E000000, 0x36000000, 5, 14),
)


class Instruction(NamedTuple):
    address: int
    word: int

    @property
    def target(self) -> int | None:
        """Where a direct branch goes."""
        for mask, value, low_bit, width in _BRANCHES:
            if self._is(mask, value):
                return self.address + 4 * self._signed(low_bit, width)
        return None

    @property
    def emulated(self) -> bool:
        """The kernel emulates branches, `br`, `ret`, `adr` and `adrp`. It emulates calls too, but none is probed."""
        is_indirect = self._is(0xFFFFFC1F, 0xD61F0000) or self.word == _RET
        return self.target is not None or is_indirect or self._is(0x1F000000, 0x10000000)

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
        """None unless it is one of the instructions that compilers put at the start of a function."""
        if self.word in _HARMLESS_HINTS:
            return Effect()
        if self._is(0xFFE003E0, 0xA9A003E0):  # stp x, x, [sp, #-n]!
            return Effect(pushed_bytes=-8 * self._signed(15, 7))
        if self._is(0xFFF00FE0, 0xF8100FE0):  # str x, [sp, #-n]!
            return Effect(pushed_bytes=-self._signed(12, 9))
        if self._is(0xFF8003FF, 0xD10003FF):  # sub sp, sp, #n
            return Effect(pushed_bytes=(self.word >> 10 & 0xFFF) << (12 if self.word >> 22 & 1 else 0))
        destination = self.word & 31
        # adr and adrp; moves of an immediate; logic, and so moves and tests, between registers
        if self._is(0x1F000000, 0x10000000) or self._is(0x1F800000, 0x12800000) or self._is(0x1F000000, 0x0A000000):
            return None if destination == 30 else Effect(overwritten_argument=destination if destination < 8 else None)
        if self._is(0x7F80001F, 0x7100001F):  # cmp with an immediate
            return Effect()
        return None

    def _is(self, mask: int, value: int) -> bool:
        return self.word & mask == value

    def _signed(self, low_bit: int, width: int) -> int:
        sign = 1 << width - 1
        return (self.word >> low_bit & 2 * sign - 1 ^ sign) - sign


def disassemble(code: bytes, address: int) -> Iterator[Instruction]:
    if address % 4 == 0:
        for index, (word,) in enumerate(struct.iter_unpack("<I", code[: len(code) & ~3])):
            yield Instruction(address + 4 * index, word)
