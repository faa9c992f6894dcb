"""What we know of a mapped ELF file for reading stacks: its catalog functions, and its functions' instructions.

Addresses here are the file's own, before the loader's bias is added.
"""

import weakref
from bisect import bisect
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from types import GenericAlias
from typing import Any, NamedTuple, TypeVar

from ebpf_trace.binaries import unprivileged
from ebpf_trace.binaries.code.frames import Frames, Piece
from ebpf_trace.binaries.code.processors import Instruction, processor, slot_of_stub
from ebpf_trace.binaries.effort import Effort
from ebpf_trace.binaries.elf.file import BadElf, ElfFile
from ebpf_trace.catalog.load import Catalog
from ebpf_trace.catalog.model import Api
from ebpf_trace.process.files import MappedFile, OpenFiles
from ebpf_trace.process.stacks.own_code import is_system

T = TypeVar("T")

_MAX_FUNCTION_BYTES = 128 << 10
_IDLE = (
    *("sleep", "usleep", "nanosleep", "clock_nanosleep", "thrd_sleep", "sched_yield", "thrd_yield", "pthread_yield"),
    *("clock", "clock_gettime", "gettimeofday", "time", "_gfortran_sleep_i4_sub", "_gfortran_sleep_i8_sub"),
)


class Listing(NamedTuple):
    """One function, disassembled."""

    instructions: dict[int, Instruction]
    joins: frozenset[int]
    """The addresses that a jump may land on."""
    only_from: dict[int, Instruction]
    """For each join that can be reached only by one jump, and not from the instruction before it, that jump."""
    from_tables: frozenset[int]
    """The addresses that a switch's jump may land on."""


def _listing(instructions: dict[int, Instruction], from_tables: set[int]) -> Listing:
    sources: dict[int, list[Instruction]] = {}
    for each in instructions.values():
        if each.is_jump and each.target is not None:
            sources.setdefault(each.target, []).append(each)
    cut_off: set[int] = set()
    for _, each in sorted(instructions.items()):
        is_padding = each.is_padding and each.address in cut_off and each.address not in sources
        if each.always_jumps or each.is_return or is_padding:
            cut_off.add(each.end)
    cut_off -= from_tables
    only_from = {at: jumps[0] for at, jumps in sources.items() if len(jumps) == 1 and at in cut_off}
    return Listing(instructions, frozenset(from_tables | sources.keys()), only_from, frozenset(from_tables))


class Module:
    """One ELF file. Only the constructor raises BadElf: a damaged table in the file is treated as an empty one."""

    def __init__(self, file: MappedFile, catalog: Catalog) -> None:
        self.file = file
        self.elf = ElfFile(file.fd)
        self.is_system = is_system(file.name)
        """Whether it is the loader, the C library or a language's runtime."""
        self._catalog = catalog
        self._effort = Effort()
        self._listings: dict[int, Listing] = {}

    @cached_property
    def apis(self) -> dict[int, tuple[Api, int]]:
        """The catalog's functions in this file, with their sizes, by address."""
        found: dict[int, tuple[Api, int]] = {}
        with suppress(BadElf):
            functions = {} if self.is_system else self.elf.functions_with(self._catalog.cxx_parts)
            for name, api in self._catalog.recognise(functions, self.elf.imports, self.file.path).items():
                for symbol in self.elf.versions(name):
                    found.setdefault(symbol.address, (api, symbol.size))
        return found

    @property
    def is_users(self) -> bool:
        """Whether this is the user's own code. An executable always is, even with a catalog library linked into it."""
        return not self.is_system and (self.elf.is_executable or not self.apis)

    @cached_property
    def idle(self) -> frozenset[int]:
        """The addresses of the functions that only sleep, yield or read a clock."""
        with suppress(BadElf):
            if self.is_system:
                return frozenset(symbol.address for name in _IDLE for symbol in self.elf.versions(name))
        return frozenset()

    def may_define(self, name: str) -> bool:
        """A test that is much cheaper than reading the file's symbols. Raises BadElf."""
        return self.elf.is_executable or self.elf.has_dynamic_name(name)

    def api_around(self, address: int) -> Api | None:
        index = bisect(self._api_starts, address) - 1
        if index < 0:
            return None
        api, size = self.apis[self._api_starts[index]]
        return api if address < self._api_starts[index] + size else None

    def read(self, address: int, size: int) -> bytes:
        """Reads code from the file, because the process's memory may hold a tracer's breakpoints."""
        try:
            return self.elf.read(address, size)
        except BadElf:
            return b""

    def listing(self, address: int) -> Listing | None:
        """Disassembles the function that contains an address. None if its extent is unknown, or it is too large."""
        with suppress(BadElf):
            piece = self._frames.piece_at(address)
            if piece is None or piece.end - piece.start > _MAX_FUNCTION_BYTES:
                return None
            if piece.start not in self._listings:
                kind = GenericAlias(tuple, (GenericAlias(list, processor(self.elf.machine).instruction), set[int]))
                instructions, from_tables = self.decoded(partial(self._disassemble, piece), kind)
                self._listings[piece.start] = _listing({each.address: each for each in instructions}, from_tables)
            return self._listings[piece.start]
        return None

    def decoded(self, work: Callable[[], T], kind: Any) -> T:
        """Does some work that disassembles the file. `kind` is the type of its result. Raises BadElf."""
        return unprivileged.decode(work, kind, self.file.fd)

    def slot_of_stub(self, address: int) -> int | None:
        """If a PLT stub starts at `address`, the GOT slot that it jumps through. Raises BadElf."""
        return slot_of_stub(self.elf, address)

    def _disassemble(self, piece: Piece) -> tuple[list[Instruction], set[int]]:
        """With the addresses that its switches may lead to."""
        instructions: list[Instruction] = []
        from_tables: set[int] = set()
        for part in filter(None, (piece, self._frames.cold_part(piece))):
            code = self.elf.read(part.start, min(part.end - part.start, _MAX_FUNCTION_BYTES))
            self._effort.spend(len(code))
            instructions += processor(self.elf.machine).disassemble(code, part.start)
            from_tables.update(processor(self.elf.machine).switch_targets(self.elf, self._effort, code, part.start))
        return instructions, from_tables

    @cached_property
    def _api_starts(self) -> list[int]:
        return sorted(self.apis)

    @cached_property
    def _frames(self) -> Frames:
        return Frames(self.elf, self._effort)


class Modules:
    """Makes one Module for each file, which all the processes that map the file share.

    A Module is dropped, and its file closed, when no ProcessImage uses it any more.
    """

    def __init__(self, catalog: Catalog, files: OpenFiles) -> None:
        self.catalog = catalog
        self.files = files
        self._known: weakref.WeakValueDictionary[MappedFile, Module] = weakref.WeakValueDictionary()

    def of(self, file: MappedFile) -> Module | None:
        """Returns None if the file is not a valid ELF file."""
        with suppress(BadElf):
            return self._known.get(file) or self._known.setdefault(file, Module(file, self.catalog))
        return None
