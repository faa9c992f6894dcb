"""The addresses that x86-64 code refers to: PLT stubs' slots, and the functions that it takes."""

import re
from collections.abc import Iterator, Sequence

from ebpf_trace.binaries.code.processors import Processor, Read
from ebpf_trace.binaries.effort import Effort
from ebpf_trace.binaries.elf.file import ElfFile
from ebpf_trace.binaries.x86.instructions import Instruction, disassemble
from ebpf_trace.binaries.x86.jumps import Jumps

# Perhaps endbr64, mold's index and a bnd prefix, then a jump through the GOT.
_STUB = re.compile(rb"(?:\xf3\x0f\x1e\xfa)?(?:\x41\xbb....)?\xf2?\xff\x25(....)", re.DOTALL)
_STUB_BYTES = 20
_RELATIVE = re.compile(r"r\w+, (qword ptr )?\[rip ([-+]) (\w+)\]")
_ABSOLUTE = re.compile(r"\w+, (0x[0-9a-f]+)")
_IMMEDIATE = re.compile(r"(?:^|, )(0x[0-9a-f]+)$")


def slot_of_stub(read: Read, address: int) -> int | None:
    stub = _STUB.match(read(address, _STUB_BYTES))
    return address + stub.end() + int.from_bytes(stub[1], "little", signed=True) if stub else None


def call_before(read: Read, return_address: int) -> tuple[int | None, int | None] | None:
    code = read(return_address - 6, 6)
    address = return_address + int.from_bytes(code[2:], "little", signed=True)
    if code[1:2] == b"\xe8":
        return address, None
    if code[:2] == b"\xff\x15":
        return None, address
    return (None, None) if code[4:5] == b"\xff" else None


def switch_targets(elf: ElfFile, effort: Effort, code: bytes, address: int) -> Iterator[int]:
    return Jumps(elf, effort).through_tables(code, address)


def may_be_switch(elf: ElfFile, effort: Effort, code: bytes, address: int, jump: Instruction) -> bool:
    return "*8" in jump.operands or any(switch_targets(elf, effort, code, address))


def resolver_choices(elf: ElfFile, code: Sequence[Instruction]) -> set[int] | None:
    """Every address that an IFUNC's resolver puts in a register. None if it may get one from elsewhere."""
    for each in code:
        if each.target is None and (each.is_call or each.always_jumps):
            return None
        if each.is_jump and each.target is not None and not code[0].address <= each.target < code[-1].end:
            return None
    return {address for each in code if (address := _taken(elf, each))}


def _taken(elf: ElfFile, instruction: Instruction) -> int | None:
    if not instruction.mnemonic.startswith(("lea", "mov", "cmov")):
        return None
    if relative := _RELATIVE.fullmatch(instruction.operands):
        address = instruction.end + int(relative[2] + relative[3], 0)
        return elf.pointer_at(address) if relative[1] else address
    absolute = _ABSOLUTE.fullmatch(instruction.operands)
    return int(absolute[1], 16) if absolute and elf.is_executable else None


def named(code: Sequence[Instruction]) -> set[int]:
    """The addresses that these instructions name, relative to themselves or as constants."""
    found = set()
    for each in code:
        if (address := each.memory_address) is not None:
            found.add(address)
        elif immediate := _IMMEDIATE.search(each.operands):
            found.add(int(immediate[1], 16))
    return found


PROCESSOR = Processor(
    Instruction, disassemble, slot_of_stub, call_before, switch_targets, may_be_switch, resolver_choices, named
)
