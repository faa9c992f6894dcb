"""Replays the aarch64 instructions that set up a call's arguments."""

from ebpf_trace.binaries.aarch64.instructions import Instruction
from ebpf_trace.binaries.aarch64.operations import (
    SP,
    Compare,
    Compute,
    Load,
    Locate,
    Move,
    Operand,
    Store,
    computed,
    written,
)
from ebpf_trace.linux.registers import AARCH64
from ebpf_trace.process.stacks.image import ProcessImage


def is_understood(instruction: Instruction) -> bool:
    leaves = instruction.is_call or instruction.is_return or instruction.is_system_call or instruction.is_trap
    return not leaves and SP not in map(written, instruction.operations)


class Replay:
    """Emulates integer instructions. None stands for an unknown value."""

    def __init__(self, image: ProcessImage, bias: int) -> None:
        self._space = image
        self._bias = bias
        self._registers: dict[str, int | None] = {}

    def run(self, instructions: list[Instruction], at_call: dict[str, int]) -> dict[str, int | None]:
        """Returns the registers after the instructions. `at_call` has the preserved registers as they were then."""
        operations = [operation for each in instructions for operation in each.operations]
        changed = set(map(written, operations))
        self._registers = {name: at_call.get(name) for name in (*AARCH64.preserved, SP) if name not in changed}
        loaded: list[range] = []
        for operation in operations:
            value = None
            match operation:
                case Compare():
                    continue
                case Store(_, base, offset, size):
                    # We read memory as it is now. If this store overwrote what an earlier load saw, that was wrong.
                    at = self._compute("add", base, offset, 8)
                    if any(at is None or each.start - size < at < each.stop for each in loaded):
                        return {}
                    continue
                case Locate(_, address):
                    value = address + self._bias
                case Move(_, source, size):
                    value = self._compute("add", source, 0, size)
                case Compute(_, operator, left, right, size):
                    value = self._compute(operator, left, right, size)
                case Load(_, base, offset, size, is_signed) if (
                    at := self._compute("add", base, offset, 8)
                ) is not None:
                    loaded.append(range(at, at + size))
                    value = self._space.number(at, size)
                    if is_signed and value is not None:
                        value = computed("sxt", value, size, 8)
            self._registers[operation.to] = value
        return self._registers

    def _compute(self, operator: str, left: Operand, right: Operand, size: int) -> int | None:
        one, other = (self._registers.get(each) if isinstance(each, str) else each for each in (left, right))
        return None if one is None or other is None else computed(operator, one, other, size)
