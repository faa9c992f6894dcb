"""What one mapped file tells about the frames in it. Addresses are the file's own."""

import re
from bisect import bisect
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from ebpf_trace.binaries.effort import Effort
from ebpf_trace.binaries.elf.file import BadElf, ElfFile
from ebpf_trace.binaries.x86 import instructions as x86
from ebpf_trace.binaries.x86.frames import Frames
from ebpf_trace.binaries.x86.jumps import Jumps
from ebpf_trace.catalog.load import Catalog
from ebpf_trace.catalog.model import Api

_MAX_FUNCTION_BYTES = 128 << 10
_SYSTEM = re.compile(
    r"\[vdso\]|(ld-linux|lib(c|m|mvec|dl|rt|pthread|gcc_s|gfortran|stdc\+\+|c\+\+|c\+\+abi|[atl]san))[-.](so|x86|\d).*"
)
_IDLE = (
    *("sleep", "usleep", "nanosleep", "clock_nanosleep", "thrd_sleep", "sched_yield", "thrd_yield", "pthread_yield"),
    *("clock", "clock_gettime", "gettimeofday", "time", "_gfortran_sleep_i4_sub", "_gfortran_sleep_i8_sub"),
)


class Listing(NamedTuple):
    """One function, disassembled."""

    instructions: dict[int, x86.Instruction]
    joins: frozenset[int]
    """Where a jump may land."""
    only_from: dict[int, x86.Instruction]
    """For the joins that nothing falls into and only one jump reaches: that jump."""


def _listing(instructions: dict[int, x86.Instruction], from_tables: set[int]) -> Listing:
    sources: dict[int, list[x86.Instruction]] = {}
    for each in instructions.values():
        if each.is_jump and each.target is not None:
            sources.setdefault(each.target, []).append(each)
    cut_off: set[int] = set()
    for _, each in sorted(instructions.items()):
        is_padding = each.mnemonic == "nop" and each.address in cut_off and each.address not in sources
        if each.mnemonic in ("jmp", "ret") or is_padding:
            cut_off.add(each.end)
    cut_off -= from_tables
    only_from = {at: jumps[0] for at, jumps in sources.items() if len(jumps) == 1 and at in cut_off}
    return Listing(instructions, frozenset(from_tables | sources.keys()), only_from)


class Module:
    """The ranks of a job map the same files, so they share these. A damaged table reads as an empty one."""

    def __init__(self, fd: int, path: str, catalog: Catalog) -> None:
        self.fd = fd
        self.path = path
        self.elf = ElfFile(fd)
        self.is_system = bool(_SYSTEM.fullmatch(path.rpartition("/")[2]))
        self._catalog = catalog
        self._effort = Effort()
        self._listings: dict[int, Listing] = {}

    @cached_property
    def apis(self) -> dict[int, tuple[Api, int]]:
        """The catalog's functions, with their sizes, by address."""
        found: dict[int, tuple[Api, int]] = {}
        with suppress(BadElf):
            functions = {} if self.is_system else self.elf.c_functions
            for name, api in self._catalog.recognise(functions, self.elf.imports, self.path).items():
                for symbol in self.elf.versions(name):
                    found.setdefault(symbol.address, (api, symbol.size))
        return found

    @property
    def is_users(self) -> bool:
        """Neither the language's runtime nor a library of the catalog. A program may have one linked in."""
        return not self.is_system and (self.elf.is_executable or not self.apis)

    @cached_property
    def idle(self) -> frozenset[int]:
        """The functions that only pass or tell the time."""
        with suppress(BadElf):
            if self.is_system:
                return frozenset(symbol.address for name in _IDLE for symbol in self.elf.versions(name))
        return frozenset()

    def api_around(self, address: int) -> Api | None:
        index = bisect(self._api_starts, address) - 1
        if index < 0:
            return None
        api, size = self.apis[self._api_starts[index]]
        return api if address < self._api_starts[index] + size else None

    def read(self, address: int, size: int) -> bytes:
        """From the file, as memory may hold a tracer's breakpoints."""
        try:
            return self.elf.read(address, size)
        except BadElf:
            return b""

    def listing(self, address: int) -> Listing | None:
        """The function around an address."""
        with suppress(BadElf):
            piece = self._frames.piece_at(address)
            if piece is None or piece.end - piece.start > _MAX_FUNCTION_BYTES:
                return None
            if piece.start not in self._listings:
                instructions: dict[int, x86.Instruction] = {}
                joins: set[int] = set()
                for part in filter(None, (piece, self._frames.cold_part(piece))):
                    code = self.elf.read(part.start, min(part.end - part.start, _MAX_FUNCTION_BYTES))
                    self._effort.spend(len(code))
                    instructions |= {each.address: each for each in x86.disassemble(code, part.start)}
                    joins |= set(Jumps(self.elf, self._effort).through_tables(code, part.start))
                self._listings[piece.start] = _listing(instructions, joins)
            return self._listings[piece.start]
        return None

    @cached_property
    def _api_starts(self) -> list[int]:
        return sorted(self.apis)

    @cached_property
    def _frames(self) -> Frames:
        return Frames(self.elf, self._effort)
