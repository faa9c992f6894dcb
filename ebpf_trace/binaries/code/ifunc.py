"""Finding the implementations that an IFUNC symbol's resolver chooses among.

The resolver is disassembled and never run, because it is untrusted code and its answer depends on the process. All the
implementations are then probed. A process calls only the one that it chose, so each call is counted once.
"""

from functools import cached_property

from ebpf_trace.binaries.code.frames import Frames
from ebpf_trace.binaries.code.processors import decode, processor
from ebpf_trace.binaries.effort import Effort
from ebpf_trace.binaries.elf.file import ElfFile, Symbol

_MOST_RESOLVER_BYTES = 4096


class Resolvers:
    def __init__(self, elf: ElfFile) -> None:
        self._elf = elf
        self._frames = Frames(elf, Effort())

    def implementations(self, resolver: Symbol) -> list[Symbol]:
        """Empty unless all of them can be found. They cannot if one is in the vDSO."""
        if not 0 < resolver.size <= _MOST_RESOLVER_BYTES:
            return []
        code = list(decode(self._elf, resolver.address, resolver.size))
        choices = processor(self._elf.machine).resolver_choices(self._elf, code) if code else None
        sizes = {address: self._size(address) for address in sorted(choices or ()) if self._elf.is_code(address)}
        return [Symbol(address, size, ifunc=True) for address, size in sizes.items() if size]

    def _size(self, address: int) -> int | None:
        """The size of the function that starts at `address`, or None. Data amid the code must never get a probe."""
        if piece := self._frames.piece_at(address):
            return piece.end - address if piece.start == address else None
        return self._named_sizes.get(address)

    @cached_property
    def _named_sizes(self) -> dict[int, int]:
        """Functions' sizes from the symbol table, for a static program, whose unwind tables have no index."""
        return {each.address: each.size for name in self._elf.c_functions for each in self._elf.versions(name)}
