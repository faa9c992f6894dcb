"""Finding the implementations that an IFUNC symbol's resolver chooses among.

The resolver is disassembled and never run, because it is untrusted code and its answer depends on the process. All the
implementations are then probed. A process calls only the one that it chose, so each call is counted once.
"""

import re
from functools import cached_property

from ebpf_trace.binaries.effort import Effort
from ebpf_trace.binaries.elf.file import ElfFile, Symbol
from ebpf_trace.binaries.x86 import instructions as x86
from ebpf_trace.binaries.x86.frames import Frames

_MOST_RESOLVER_BYTES = 4096
_RELATIVE = re.compile(r"r\w+, (qword ptr )?\[rip ([-+]) (\w+)\]")
_ABSOLUTE = re.compile(r"\w+, (0x[0-9a-f]+)")


class Resolvers:
    def __init__(self, elf: ElfFile) -> None:
        self._elf = elf
        self._frames = Frames(elf, Effort())

    def implementations(self, resolver: Symbol) -> list[Symbol]:
        """Empty unless all of them can be found. They cannot if one is in the vDSO, or on aarch64."""
        if self._elf.machine != "x86_64" or not 0 < resolver.size <= _MOST_RESOLVER_BYTES:
            return []
        found = {}
        for instruction in x86.disassemble(self._elf.read(resolver.address, resolver.size), resolver.address):
            target = instruction.target
            if instruction.mnemonic in ("call", "jmp") and target is None:
                return []
            if instruction.is_jump and target is not None and not 0 <= target - resolver.address < resolver.size:
                return []
            if (address := self._taken(instruction)) and self._elf.is_code(address) and (size := self._size(address)):
                found[address] = Symbol(address, size, ifunc=True)
        return list(found.values())

    def _size(self, address: int) -> int | None:
        """The size of the function that starts at `address`, or None. Data amid the code must never get a probe."""
        if piece := self._frames.piece_at(address):
            return piece.end - address if piece.start == address else None
        return self._named_sizes.get(address)

    @cached_property
    def _named_sizes(self) -> dict[int, int]:
        """Functions' sizes from the symbol table, for a static program, whose unwind tables have no index."""
        return {each.address: each.size for name in self._elf.c_functions for each in self._elf.versions(name)}

    def _taken(self, instruction: x86.Instruction) -> int | None:
        """The address that an instruction puts in a register."""
        if not instruction.mnemonic.startswith(("lea", "mov", "cmov")):
            return None
        if relative := _RELATIVE.fullmatch(instruction.operands):
            address = instruction.end + int(relative[2] + relative[3], 0)
            return self._elf.pointer_at(address) if relative[1] else address
        absolute = _ABSOLUTE.fullmatch(instruction.operands)
        return int(absolute[1], 16) if absolute and self._elf.is_executable else None
