"""Replays the x86-64 instructions that set up a call's arguments."""

import re

from ebpf_trace.binaries.x86.instructions import Instruction
from ebpf_trace.linux.registers import PRESERVED
from ebpf_trace.process.stacks.image import ProcessImage

_NAMES = {
    **{f"{prefix}{name}": (f"r{name}", size) for name in ("ax", "bx", "cx", "dx", "si", "di", "bp", "sp")
       for prefix, size in (("r", 8), ("e", 4))},
    **{f"r{number}{suffix}": (f"r{number}", size) for number in range(8, 16) for suffix, size in (("", 8), ("d", 4))},
}  # fmt: skip
_MEMORY = re.compile(r"(?:([dq])word ptr )?\[(\w+)(?: ([+-]) (0x[0-9a-f]+|\d+))?\]")
_NUMBER = re.compile(r"-?(0x[0-9a-f]+|\d+)")
_HARMLESS = re.compile(r"nop|cmp|test|j[a-z]+")
_COMPUTES = ("mov", "lea", "add", "sub", "xor", "and")


def is_understood(instruction: Instruction) -> bool:
    destination, _, source = instruction.operands.partition(", ")
    if destination in ("rsp", "esp"):
        return instruction.mnemonic == "sub" and destination == "rsp" and bool(_NUMBER.fullmatch(source))
    if instruction.mnemonic in _COMPUTES:
        return destination in _NAMES or bool(_MEMORY.fullmatch(destination))
    return instruction.mnemonic == "push" or bool(_HARMLESS.fullmatch(instruction.mnemonic))


class Replay:
    """Emulates a few integer instructions. None stands for an unknown value."""

    def __init__(self, image: ProcessImage, bias: int) -> None:
        self._space = image
        self._bias = bias
        self._registers: dict[str, int | None] = {}
        self._loaded: list[int] = []

    def run(self, instructions: list[Instruction], at_call: dict[str, int]) -> dict[str, int | None]:
        """Returns the registers after the instructions. `at_call` has the preserved registers as they were then."""
        steps = [(each, *each.operands.partition(", ")[::2]) for each in instructions]
        written = {_NAMES[to][0] for each, to, _ in steps if each.mnemonic in _COMPUTES and to in _NAMES}
        self._registers = {name: at_call.get(name) for name in PRESERVED if name not in written}
        sp = at_call["rsp"] + sum(map(_stack_growth, instructions))
        for instruction, destination, source in steps:
            self._registers |= {"rsp": sp, "rip": instruction.end + self._bias}
            sp -= _stack_growth(instruction)
            if instruction.mnemonic not in _COMPUTES or destination == "rsp":
                continue
            if destination in _NAMES:
                name, size = _NAMES[destination]
                value = self._compute(instruction.mnemonic, destination, source)
                self._registers[name] = None if value is None else value % (1 << 8 * size)
            else:
                # We read memory as it is now. If this store overwrote what an earlier load saw, that load was wrong.
                address = self._address(destination)
                if any(address is None or abs(address - loaded) < 8 for loaded in self._loaded):
                    return {}
        return self._registers

    def _compute(self, mnemonic: str, destination: str, source: str) -> int | None:
        if mnemonic == "lea":
            return self._address(source)
        if mnemonic == "xor" and destination == source:
            return 0
        right = self._value(source)
        if mnemonic == "mov":
            return right
        left = self._value(destination)
        if left is None or right is None:
            return None
        return {"add": left + right, "sub": left - right, "xor": left ^ right, "and": left & right}[mnemonic]

    def _value(self, operand: str) -> int | None:
        if operand in _NAMES:
            return self._registers.get(_NAMES[operand][0])
        if _NUMBER.fullmatch(operand):
            return int(operand, 0)
        address = self._address(operand)
        if address is None:
            return None
        self._loaded.append(address)
        return self._space.number(address, 4 if operand.startswith("d") else 8)

    def _address(self, operand: str) -> int | None:
        match = _MEMORY.fullmatch(operand)
        if match is None:
            return None
        _, base, sign, displacement = match.groups()
        start = int(base, 0) if _NUMBER.fullmatch(base) else self._registers.get(base)
        return None if start is None else start + int(sign + displacement if sign else "0", 0)


def _stack_growth(instruction: Instruction) -> int:
    if instruction.mnemonic == "sub" and instruction.operands.startswith("rsp, "):
        return int(instruction.operands[5:], 0)
    return 8 if instruction.mnemonic == "push" else 0
