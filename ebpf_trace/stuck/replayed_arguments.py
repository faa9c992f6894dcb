"""Recovers the first arguments of a blocked MPI call from the caller's instructions that set them up.

The argument registers were overwritten long ago. But we can replay the straight run of instructions before the call,
because the call has preserved some registers and the caller's memory. A value that depends on anything else is unknown.
"""

import re
from contextlib import suppress
from typing import NamedTuple

from ebpf_trace.binaries.dwarf.unwind import PRESERVED
from ebpf_trace.binaries.elf.file import BadElf
from ebpf_trace.binaries.x86.instructions import Instruction
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.look import Call
from ebpf_trace.process.stacks.modules import Listing
from ebpf_trace.stuck.argument_copies import ARGUMENT_REGISTERS

_MPICH_WORLD = 0x44000000
_STANDARD_ABI_WORLD = 0x101
_OPEN_MPI_WORLD = "ompi_mpi_comm_world"
_OPEN_MPI_FORTRAN_WORLD = 0

_MAX_INSTRUCTIONS = 48
_NAMES = {
    **{f"{prefix}{name}": (f"r{name}", size) for name in ("ax", "bx", "cx", "dx", "si", "di", "bp", "sp")
       for prefix, size in (("r", 8), ("e", 4))},
    **{f"r{number}{suffix}": (f"r{number}", size) for number in range(8, 16) for suffix, size in (("", 8), ("d", 4))},
}  # fmt: skip
_MEMORY = re.compile(r"(?:([dq])word ptr )?\[(\w+)(?: ([+-]) (0x[0-9a-f]+|\d+))?\]")
_NUMBER = re.compile(r"-?(0x[0-9a-f]+|\d+)")
_HARMLESS = re.compile(r"nop|cmp|test|j[a-z]+")
_COMPUTES = ("mov", "lea", "add", "sub", "xor", "and")


class Replayed(NamedTuple):
    arguments: dict[int, int]
    """Those of the first six that are known, by their number from 0. For Fortran, the integers that they point to."""
    is_fortran: bool = False


def replayed_arguments(image: ProcessImage, call: Call) -> Replayed:
    return_address = call.caller.pc
    loaded = image.at(return_address - 1)
    if not loaded or image.api_called(return_address) != call.api:
        return Replayed({})
    listing = loaded.module.listing(return_address - 1 - loaded.bias)
    if not listing:
        return Replayed({})
    registers = _Replay(image, loaded.bias).run(_lead_up(listing, return_address - loaded.bias), call.caller.registers)
    values = [registers.get(name) for name in ARGUMENT_REGISTERS]
    if is_fortran := _is_fortran(image, call, return_address):
        values = [None if at is None else image.number(at, 4) for at in values]
    return Replayed({number: value for number, value in enumerate(values) if value is not None}, is_fortran)


def is_world(image: ProcessImage, handle: int | None, is_fortran: bool) -> bool:
    """Whether a handle is MPI_COMM_WORLD. This needs no knowledge of the library's objects."""
    if worlds := _open_mpi_worlds(image):
        return handle == _OPEN_MPI_FORTRAN_WORLD if is_fortran else handle in worlds
    return handle in (_MPICH_WORLD, _STANDARD_ABI_WORLD)


def _is_fortran(image: ProcessImage, call: Call, return_address: int) -> bool:
    """Whether it is a Fortran binding. A tool's wrapper counts as a binding too, but it takes the C arguments."""
    target = image.callee(return_address) or 0
    loaded = image.at(target)
    if not call.api.binding or not loaded:
        return False
    wrapper = loaded.module.elf.c_functions.get(call.api.name)
    return wrapper is None or wrapper.address != target - loaded.bias


def _open_mpi_worlds(image: ProcessImage) -> set[int]:
    """The addresses of Open MPI's MPI_COMM_WORLD: the library's object, and the executable's copy of it."""
    worlds = set()
    for module, bias in image.loaded:
        with suppress(BadElf):
            if module.may_define(_OPEN_MPI_WORLD) and (symbol := module.elf.objects.get(_OPEN_MPI_WORLD)):
                worlds.add(symbol.address + bias)
    return worlds


def _lead_up(listing: Listing, return_address: int) -> list[Instruction]:
    """The instructions that must have run just before the call, back to the first that we cannot replay."""
    by_end = {instruction.end: instruction for instruction in listing.instructions.values()}
    run: list[Instruction] = []
    first = by_end.get(return_address)
    while first and len(run) < _MAX_INSTRUCTIONS:
        first = (listing.only_from if first.address in listing.joins else by_end).get(first.address)
        if first is None or not _is_understood(first):
            break
        run.append(first)
    return run[::-1]


def _is_understood(instruction: Instruction) -> bool:
    destination, _, source = instruction.operands.partition(", ")
    if destination in ("rsp", "esp"):
        return instruction.mnemonic == "sub" and destination == "rsp" and bool(_NUMBER.fullmatch(source))
    if instruction.mnemonic in _COMPUTES:
        return destination in _NAMES or bool(_MEMORY.fullmatch(destination))
    return instruction.mnemonic == "push" or bool(_HARMLESS.fullmatch(instruction.mnemonic))


class _Replay:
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
