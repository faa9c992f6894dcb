"""Choosing the instructions that stand for a function's entry and exits.

The kernel emulates a few instructions and single-steps the rest, which costs several times as much. So a probe goes a
little way into the prologue when that cannot be told from the entry.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from ebpf_trace.binaries import x86
from ebpf_trace.binaries.elf import ElfFile

_PROLOGUE_BYTES = 96


@dataclass(frozen=True, slots=True)
class Site:
    """An instruction that runs once in each call, while the arguments are still in place."""

    address: int
    sp_delta: int  # bytes that the stack pointer has gone down since the entry
    emulated: bool


@dataclass(frozen=True, slots=True)
class Sites:
    fast: Site  # its sp_delta is 0, as a return probe needs
    spare: Site | None  # for processes that must not trap where return addresses are replaced
    countable: bool  # False when the function jumps back to its own entry


class Chooser:
    def __init__(self, elf: ElfFile) -> None:
        self._elf = elf

    def choose(self, address: int, size: int, arguments: frozenset[int]) -> Sites | None:
        """The sites of the function at `address`, where `arguments` (from 0) can be read; None if it has none."""
        if not self._elf.is_code(address):
            return None
        sites = list(self._prologue(address, size, arguments))
        level = [site for site in sites if site.sp_delta == 0]
        if not level:
            return None
        fast = next((site for site in level if site.emulated), level[0])
        others = [site for site in sites if site != fast]
        return Sites(fast, min(others, key=lambda site: not site.emulated, default=None), True)

    def exits(self, address: int, size: int) -> tuple[int, ...] | None:
        return None

    def _prologue(self, address: int, size: int, arguments: frozenset[int]) -> Iterator[Site]:
        sp_delta = 0
        code = self._elf.read(address, min(size or x86.MAX_INSTRUCTION_BYTES, _PROLOGUE_BYTES))
        for instruction in x86.disassemble(code, address):
            if instruction.can_be_probed:
                yield Site(instruction.address, sp_delta, instruction.emulated)
            effect = instruction.effect
            if effect is None or effect.overwritten_argument in arguments:
                return
            sp_delta += effect.pushed_bytes
