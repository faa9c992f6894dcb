"""Reading an ELF file that cannot be trusted.

Every read is a pread of limited size. The file is not mapped, because it may shrink meanwhile, which would raise
SIGBUS. The constructor reads only the headers, and the rest is read when first asked for. So any attribute may raise
BadElf, and the descriptor must stay open for as long as the object is used.
"""

import os
import re
import stat
import struct
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property, partial
from itertools import chain, compress, repeat
from operator import add, ne, sub
from typing import NamedTuple

from ebpf_trace.errors import TraceError
from ebpf_trace.text import decode

MAX_SEGMENTS = 256
MAX_LOADED_SEGMENTS = 32
MAX_SECTIONS = 16_384
MAX_DYNAMIC_ENTRIES = 8_192
MAX_SYMBOLS = 2_000_000  # in one table
MAX_STRING_BYTES = 256 << 20  # in one table
MAX_KEPT_BYTES = 192 << 20  # for one kind of symbol; names can overlap, so the table's size is no limit on this
MAX_NAME_BYTES = 4_096  # a symbol with a longer name is left out
MAX_READ_BYTES = 32 << 20
CHUNK_BYTES = 64 << 10

_BYTES_PER_KEPT_SYMBOL = 256  # in addition to its name
_STRING_WINDOW_BYTES = 16 << 20
_SEARCH_BYTES = 1 << 20
_SYMBOLS_PER_READ = 8_192

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQ8xQ8xQ")
_SECTION = struct.Struct("<II8xQQQI20x")
_SYMBOL = struct.Struct("<IBxHQQ")
_DYNAMIC = struct.Struct("<qQ")
_RELOCATION = struct.Struct("<QIIq")

_MACHINES = {62: "x86_64", 183: "aarch64"}
_ET_EXEC, _ET_DYN = 2, 3
_PT_LOAD, _PT_DYNAMIC, _PT_INTERP, _PT_NOTE, _PT_GNU_EH_FRAME = 1, 2, 3, 4, 0x6474E550
_PF_X = 1
_SHT_SYMTAB, _SHT_DYNSYM = 2, 11
_SHN_UNDEF, _SHN_ABS = 0, 0xFFF1
_STT_OBJECT, _STT_FUNC, _STT_GNU_IFUNC = 1, 2, 10
_DT_NEEDED, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SONAME = 1, 4, 5, 6, 10, 14
_DT_PLTRELSZ, _DT_RELA, _DT_RELASZ, _DT_JMPREL = 2, 7, 8, 23
_DT_GNU_HASH, _DT_VERSYM, _DT_FLAGS_1 = 0x6FFFFEF5, 0x6FFFFFF0, 0x6FFFFFFB
_DF_1_PIE = 0x08000000
_VERSYM_HIDDEN = 0x8000
_NT_GNU_BUILD_ID = 3
_FILLS_A_SLOT = {"x86_64": (6, 7), "aarch64": (1025, 1026)}  # GLOB_DAT and JUMP_SLOT


def _of_type(*types: int) -> frozenset[int]:
    """Every st_info byte with one of these types, so that the loop over a table needs no arithmetic."""
    return frozenset(info for info in range(256) if info & 15 in types)


_FUNCTIONS = _of_type(_STT_FUNC, _STT_GNU_IFUNC)
_OBJECTS = _of_type(_STT_OBJECT)
_ANY = _of_type(*range(16))

# When a name has several definitions, the one with the lowest of these is its default.
_DEFAULT, _OLD_VERSION, _LOCAL = range(3)


class BadElf(TraceError):
    """The file is damaged, is not a 64-bit program or library for a machine that we know, or is past a limit."""


class Symbol(NamedTuple):
    address: int
    size: int
    ifunc: bool = False  # the address is that of a resolver, or of one implementation of several


class Segment(NamedTuple):
    type: int
    flags: int
    offset: int
    address: int
    size: int  # in the file
    alignment: int


class _Section(NamedTuple):
    name: int
    type: int
    address: int
    offset: int
    size: int
    link: int


class _Table(NamedTuple):
    offset: int
    length: int
    strings_offset: int
    strings_size: int
    versions_offset: int | None = None


class _Definitions(NamedTuple):
    default: dict[str, Symbol]
    others: dict[str, dict[int, Symbol]]  # by address; only for the few names that have any


_Test = Callable[[Iterable[int]], Iterable[object]]
_Sieve = Callable[[bytes], _Test | None]
"""Given a part of a string table, it tells of each offset there whether the name that starts at it is wanted.

It returns None if no name there is. A framework has half a million symbols, so a sieve must do little for each.
"""


def _mangled(strings: bytes) -> _Test:
    return partial(map, strings.startswith, repeat(b"_Z"))


def _plain(strings: bytes) -> _Test:
    """Names that do not start with _Z."""
    size = len(strings)
    return lambda offsets: [0 <= at < size - 1 and (strings[at + 1] != 0x5A or strings[at] != 0x5F) for at in offsets]


def _any_name(strings: bytes) -> _Test:
    return lambda _: repeat(True)


def _containing(parts: Collection[bytes], strings: bytes) -> _Test | None:
    """Only mangled names. A linker may store a name as the end of a longer one."""
    starts = set()
    for part in parts:
        end = 0
        while (at := strings.find(part, end)) >= 0:
            start, end = strings.rfind(b"\0", end, at) + 1 or end, strings.find(b"\0", at) + 1 or len(strings)
            limit = strings.rfind(part, at, end) + 2
            start = max(start, at - MAX_NAME_BYTES) - 1
            while (start := strings.find(b"_Z", start + 1, min(limit, at + MAX_NAME_BYTES))) >= 0:
                starts.add(start)
    return partial(map, starts.__contains__) if starts else None


class ElfFile:
    """A program or shared library. Addresses are the file's own, before it is loaded anywhere."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self.read_failed = False
        self.chunks_read: set[int] = set()
        """The parts of the file, of CHUNK_BYTES each, on which all that has been learnt of it depends."""
        self._known_spans: dict[_Table, dict[int, range]] = {}
        self._searched: dict[frozenset[str], _Definitions] = {}
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            raise BadElf("not a regular file")
        self._size = status.st_size
        if self._size < _HEADER.size:
            raise BadElf("not an ELF file")
        header = _HEADER.unpack(self._pread(0, _HEADER.size))
        identity, self._type, machine, _, _, segments_offset, self._sections_offset = header[:7]
        segment_size, segment_count, self._section_size, self._section_count, self._names_section = header[9:]
        if identity[:4] != b"\x7fELF":
            raise BadElf("not an ELF file")
        if identity[4:6] != b"\x02\x01" or machine not in _MACHINES:
            raise BadElf("not an ELF file for x86_64 or aarch64")
        if self._type not in (_ET_EXEC, _ET_DYN):
            raise BadElf("neither a program nor a shared library")
        if segment_size != _SEGMENT.size or not 0 < segment_count <= MAX_SEGMENTS:
            raise BadElf("its program headers are damaged")
        self.machine = _MACHINES[machine]
        headers = self._pread(segments_offset, segment_count * _SEGMENT.size)
        self._segments = [Segment(*fields) for fields in _SEGMENT.iter_unpack(headers)]
        self._loads = [segment for segment in self._segments if segment.type == _PT_LOAD]
        if any(load.offset + load.size > self._size for load in self._loads):
            raise BadElf("the file is cut short")
        if any(load.address + load.size >= 1 << 63 for load in self._loads):
            raise BadElf("its program headers are damaged")
        if len(self._loads) > MAX_LOADED_SEGMENTS:
            raise BadElf(f"it has more than {MAX_LOADED_SEGMENTS} loaded segments")
        self.code_segments = tuple(load for load in self._loads if load.flags & _PF_X and load.size)

    def offset(self, address: int) -> int:
        load = self._load_at(address)
        return load.offset + address - load.address

    def address(self, offset: int) -> int:
        for load in chain(self.code_segments, self._loads):
            if 0 <= offset - load.offset < load.size:
                return load.address + offset - load.offset
        raise BadElf(f"offset {offset:#x} is not loaded")

    def read(self, address: int, size: int) -> bytes:
        """The bytes at an address: fewer than `size` where their segment ends."""
        load = self._load_at(address)
        return self._pread(load.offset + address - load.address, min(size, load.address + load.size - address))

    def is_loaded(self, address: int) -> bool:
        return any(0 <= address - load.address < load.size for load in self._loads)

    def is_code(self, address: int) -> bool:
        return any(0 <= address - segment.address < segment.size for segment in self.code_segments)

    @property
    def text_range(self) -> tuple[int, int]:
        """From the first executable address to just past the last."""
        return (
            min((segment.address for segment in self.code_segments), default=0),
            max((segment.address + segment.size for segment in self.code_segments), default=0),
        )

    @property
    def loaded_segments(self) -> tuple[Segment, ...]:
        return tuple(self._loads)

    @property
    def frame_index(self) -> Segment | None:
        """Where .eh_frame_hdr is."""
        return self._segment(_PT_GNU_EH_FRAME)

    @cached_property
    def soname(self) -> str | None:
        return next(self._dynamic_strings(_DT_SONAME), None)

    @cached_property
    def needed(self) -> tuple[str, ...]:
        return tuple(self._dynamic_strings(_DT_NEEDED))

    @property
    def is_executable(self) -> bool:
        """Whether it is a program. libc also names an interpreter and can be run, but its soname marks a library."""
        if self._type == _ET_EXEC or self._tags.get(_DT_FLAGS_1, 0) & _DF_1_PIE:
            return True
        return self._segment(_PT_INTERP) is not None and self.soname is None

    @property
    def has_symtab(self) -> bool:
        return self._static_table is not None

    @cached_property
    def build_id(self) -> str | None:
        """In hexadecimal."""
        for segment in self._segments:
            if segment.type != _PT_NOTE:
                continue
            notes = self._pread(segment.offset, min(segment.size, 4096))
            padding = 7 if segment.alignment == 8 else 3
            at = 0
            while at + 12 <= len(notes):
                name_size, value_size, kind = struct.unpack_from("<III", notes, at)
                value = (at + 12 + name_size + padding) & ~padding
                if kind == _NT_GNU_BUILD_ID and notes[at + 12 : at + 12 + name_size] == b"GNU\0":
                    return notes[value : value + value_size].hex() or None
                at = (value + value_size + padding) & ~padding
        return None

    @cached_property
    def section_addresses(self) -> Mapping[str, int]:
        """The address of each section, by its name."""
        if not 0 < self._names_section < len(self._sections):
            return {}
        table = self._sections[self._names_section]
        names = self._pread(table.offset, table.size)
        found = ((names[each.name : each.name + 256].partition(b"\0")[0], each.address) for each in self._sections)
        return {decode(name): address for name, address in found if name}

    @property
    def section_names(self) -> frozenset[str]:
        return frozenset(self.section_addresses)

    def pointer_at(self, address: int) -> int | None:
        """The address in this file that a relocation stores at `address`. Another file may override the symbol."""
        if self._dynamic_table is None:
            return None
        relocation = _relocation_of(address, self._relocations)
        if relocation is None:
            return None
        _, symbol, addend = relocation
        entry = self._pread(self._dynamic_table.offset + symbol * _SYMBOL.size, _SYMBOL.size)
        return int(_SYMBOL.unpack(entry)[3] + addend) or None

    def symbol_in_slot(self, address: int) -> str | None:
        """The name of the symbol whose address the loader stores in a slot of the GOT."""
        table = self._dynamic_table
        found = _relocation_of(address, self._plt_relocations) or _relocation_of(address, self._relocations)
        if table is None or found is None or found[0] not in _FILLS_A_SLOT[self.machine]:
            return None
        name = _SYMBOL.unpack(self._pread(table.offset + found[1] * _SYMBOL.size, _SYMBOL.size))[0]
        return self._string(table.strings_offset, table.strings_size, name)

    def import_slots(self) -> dict[int, str]:
        """The addresses at which the loader stores a pointer to an imported symbol, with that symbol's name."""
        table, slots = self._dynamic_table, {}
        if table is None:
            return {}
        for relocations in (self._relocations, self._plt_relocations):
            for address, _, symbol, _ in _RELOCATION.iter_unpack(relocations):
                if symbol:
                    entry = self._pread(table.offset + symbol * _SYMBOL.size, _SYMBOL.size)
                    name, _, section, _, _ = _SYMBOL.unpack(entry)
                    if section == _SHN_UNDEF:
                        slots[address] = self._string(table.strings_offset, table.strings_size, name)
        return slots

    @property
    def functions(self) -> Mapping[str, Symbol]:
        """Defined functions, exported or not. To iterate over them reads the C++ names too: see `c_functions`."""
        return _Functions(self)

    @property
    def c_functions(self) -> Mapping[str, Symbol]:
        """Those `functions` whose names are not mangled: a small part of a large C++ library."""
        return self._c_functions.default

    @property
    def cxx_functions(self) -> Mapping[str, Symbol]:
        return self._cxx_functions.default

    def cxx_functions_with(self, parts: Collection[str]) -> Mapping[str, Symbol]:
        """Those `cxx_functions` whose symbols contain one of these. In a large library this is far quicker."""
        key = frozenset(parts)
        if key not in self._searched:
            self._searched[key] = self._definitions(_FUNCTIONS, partial(_containing, [each.encode() for each in key]))
        return self._searched[key].default

    def functions_with(self, parts: Collection[str]) -> Mapping[str, Symbol]:
        """The `c_functions`, and the `cxx_functions_with` these."""
        found = self.cxx_functions_with(parts) if parts else {}
        return {**self.c_functions, **found} if found else self.c_functions

    def exported_function(self, name: str) -> Symbol | None:
        if not name.startswith("_Z"):
            return self.c_functions.get(name)
        return self._exported_cxx_functions.default.get(name)

    def versions(self, name: str) -> tuple[Symbol, ...]:
        """Every function of that name, the default first.

        They are the versions of an exported symbol or, if none is exported, the static functions of that name.
        """
        found = self._c_functions
        if name.startswith("_Z"):
            found = (
                next((each for each in self._searched.values() if name in each.default), None) or self._cxx_functions
            )
        if name not in found.default:
            return ()
        return (found.default[name], *found.others.get(name, {}).values())

    def function_at(self, address: int) -> str | None:
        """The name of a function that starts at `address`. Each call scans the tables, and nothing is kept."""
        needle = (address % (1 << 64)).to_bytes(8, "little")
        for table in self._tables:
            for first in range(0, table.length, _SYMBOLS_PER_READ):
                block = self._block(table, first)
                if needle not in block:
                    continue
                for name, info, section, value, _ in _SYMBOL.iter_unpack(block):
                    if value == address and info in _FUNCTIONS and section != _SHN_UNDEF:
                        return self._string(table.strings_offset, table.strings_size, name)
        return None

    @property
    def most_symbols(self) -> int:
        """How many .symtab has or, in a stripped file, .dynsym."""
        table = self._static_table or self._dynamic_table
        return table.length if table else 0

    def functions_around(self, addresses: Iterable[int]) -> dict[int, tuple[str, int]]:
        """The name and start of the function that holds each address. One scan serves all of them.

        The nearest start wins, and then an exported name.
        """
        wanted, table = sorted(set(addresses)), self._static_table or self._dynamic_table
        if table is None:
            return {}
        best: dict[int, tuple[int, bool, int]] = {}
        place = partial(bisect_left, wanted)
        for first in range(0, table.length, _SYMBOLS_PER_READ):
            block = self._block(table, first)
            words = memoryview(block).cast("Q")
            starts, sizes = words[1::3].tolist(), words[2::3].tolist()
            for index in compress(range(len(starts)), map(ne, map(place, starts), map(place, map(add, starts, sizes)))):
                name, info, section, start, size = _SYMBOL.unpack_from(block, index * _SYMBOL.size)
                if info in _FUNCTIONS and section != _SHN_UNDEF:
                    for address in wanted[place(start) : place(start + size)]:
                        if (start, info >= 16) > best.get(address, (0, False))[:2]:
                            best[address] = start, info >= 16, name
        return {
            address: (self._string(table.strings_offset, table.strings_size, name).partition("@")[0], start)
            for address, (start, _, name) in best.items()
        }

    @cached_property
    def objects(self) -> Mapping[str, Symbol]:
        """The data objects that the file defines, except those with mangled C++ names."""
        return self._definitions(_OBJECTS, _plain).default

    def has_dynamic_name(self, name: str) -> bool:
        """Whether any dynamic symbol's name, imported or defined, ends with `name`. Each call searches the file."""
        if self._dynamic_table is None:
            return False
        table, needle = self._dynamic_table, name.encode() + b"\0"
        return any(
            needle
            in self._pread(table.strings_offset + low, min(_SEARCH_BYTES + len(needle), table.strings_size - low))
            for low in range(0, table.strings_size, _SEARCH_BYTES)
        )

    def count_static_names(self, ending: re.Pattern[bytes], most: int) -> int:
        """How many of .symtab's names have a short ending, with its zero byte. The count stops once it has `most`."""
        table, count = self._static_table, 0
        for low in range(0, table.strings_size, _SEARCH_BYTES) if table else ():
            assert table
            strings = self._pread(table.strings_offset + low, min(_SEARCH_BYTES + 64, table.strings_size - low))
            count += sum(found.start() < _SEARCH_BYTES for found in ending.finditer(strings))
            if count >= most:
                return most
        return count

    @cached_property
    def imports(self) -> frozenset[str]:
        if self._dynamic_table is None:
            return frozenset()
        return frozenset(name for name, _, _ in self._symbols(self._dynamic_table, _ANY, defined=False))

    @cached_property
    def _c_functions(self) -> _Definitions:
        return self._definitions(_FUNCTIONS, _plain)

    @cached_property
    def _cxx_functions(self) -> _Definitions:
        return self._definitions(_FUNCTIONS, _mangled)

    @cached_property
    def _exported_cxx_functions(self) -> _Definitions:
        return self._definitions(_FUNCTIONS, _mangled, only_exported=True)

    def _definitions(self, kinds: frozenset[int], sieve: _Sieve, only_exported: bool = False) -> _Definitions:
        found = _Definitions({}, {})
        ranks: dict[str, int] = {}
        for table in filter(None, [self._dynamic_table]) if only_exported else self._tables:
            for name, rank, symbol in self._symbols(table, kinds, sieve=sieve):
                best = ranks.get(name)
                if best is None:
                    found.default[name], ranks[name] = symbol, rank
                    continue
                if rank < best:
                    found.default[name], ranks[name], symbol = symbol, rank, found.default[name]
                if (rank == _LOCAL) == (best == _LOCAL):
                    others = found.others.setdefault(name, {})
                    others[symbol.address] = symbol
                    others.pop(found.default[name].address, None)
                    if not others:
                        del found.others[name]
                elif rank < best:  # a static function is not a version of an exported one
                    found.others.pop(name, None)
        return found

    def _symbols(
        self, table: _Table, kinds: frozenset[int], defined: bool = True, sieve: _Sieve = _any_name
    ) -> Iterator[tuple[str, int, Symbol]]:
        """The name, precedence and value of each matching symbol. A large string table is read a window at a time."""
        kept_bytes = 0
        blocks = self._spans(table)
        for low in range(0, table.strings_size, _STRING_WINDOW_BYTES):
            high = min(low + _STRING_WINDOW_BYTES, table.strings_size)
            strings = self._pread(table.strings_offset + low, min(high + MAX_NAME_BYTES, table.strings_size) - low)
            wanted = sieve(strings)
            for first in (first for first, span in blocks.items() if wanted and span.start < high and low < span.stop):
                assert wanted
                block, versions = self._block(table, first), self._versym(table, first)
                offsets = _name_offsets(block)
                for index in compress(range(len(offsets)), wanted(map(sub, offsets, repeat(low)))):
                    at, info, section, address, size = _SYMBOL.unpack_from(block, index * _SYMBOL.size)
                    if info not in kinds or not low <= at < high or (section != _SHN_UNDEF) is not defined:
                        continue
                    at -= low
                    if section == _SHN_ABS:
                        continue
                    end = strings.find(b"\0", at, at + MAX_NAME_BYTES + 1)
                    if end <= at:
                        continue
                    # .symtab spells versions out: name@@DEFAULT, name@OLD.
                    name, versioned, suffix = decode(strings[at:end]).partition("@")
                    kept_bytes += len(name) + len(suffix) + _BYTES_PER_KEPT_SYMBOL
                    if kept_bytes > MAX_KEPT_BYTES:
                        raise BadElf(f"its symbols would take more than {MAX_KEPT_BYTES >> 20} MiB")
                    old = (versions and versions[index] & _VERSYM_HIDDEN) or (versioned and not suffix.startswith("@"))
                    rank = _LOCAL if info < 16 else _OLD_VERSION if old else _DEFAULT
                    yield name, rank, Symbol(address, size, info & 15 == _STT_GNU_IFUNC)
            del strings, wanted  # before the next window is read

    def _spans(self, table: _Table) -> dict[int, range]:
        """Where each block's names are. Linkers write them roughly in order, so most blocks need few windows."""
        if table not in self._known_spans:
            blocks = {first: range(table.strings_size) for first in range(0, table.length, _SYMBOLS_PER_READ)}
            for first in blocks if table.strings_size > _STRING_WINDOW_BYTES else ():
                names = _name_offsets(self._block(table, first))
                blocks[first] = range(min(names), max(names) + 1)
            self._known_spans[table] = blocks
        return self._known_spans[table]

    def _block(self, table: _Table, first: int) -> bytes:
        count = min(_SYMBOLS_PER_READ, table.length - first)
        return self._pread(table.offset + first * _SYMBOL.size, count * _SYMBOL.size)

    def _versym(self, table: _Table, first: int) -> memoryview | None:
        if table.versions_offset is None:
            return None
        count = min(_SYMBOLS_PER_READ, table.length - first)
        return memoryview(self._pread(table.versions_offset + 2 * first, 2 * count)).cast("H")

    @property
    def _tables(self) -> list[_Table]:
        return [table for table in (self._dynamic_table, self._static_table) if table is not None]

    @cached_property
    def _relocations(self) -> bytes:
        return self._dynamic_bytes(_DT_RELA, _DT_RELASZ)

    @cached_property
    def _plt_relocations(self) -> bytes:
        return self._dynamic_bytes(_DT_JMPREL, _DT_PLTRELSZ)

    def _dynamic_bytes(self, start_tag: int, size_tag: int) -> bytes:
        size = self._tags.get(size_tag, 0) // _RELOCATION.size * _RELOCATION.size
        return self._pread(self.offset(self._tags[start_tag]), size) if size and start_tag in self._tags else b""

    @cached_property
    def _static_table(self) -> _Table | None:
        section = self._section(_SHT_SYMTAB)
        if section is None:
            return None
        if section.link >= len(self._sections):
            raise BadElf("its symbol table has no names")
        strings = self._sections[section.link]
        return _within_limits(_Table(section.offset, section.size // _SYMBOL.size, strings.offset, strings.size))

    @cached_property
    def _dynamic_table(self) -> _Table | None:
        """The dynamic symbol table. It is found as the loader finds it, so section headers are not needed."""
        tags = self._tags
        if _DT_SYMTAB not in tags:
            return None
        versions = self.offset(tags[_DT_VERSYM]) if _DT_VERSYM in tags else None
        table = _Table(self.offset(tags[_DT_SYMTAB]), self._dynamic_length(), *self._dynamic_names(), versions)
        return _within_limits(table)

    def _dynamic_length(self) -> int:
        if section := self._section(_SHT_DYNSYM):
            return section.size // _SYMBOL.size
        if _DT_HASH in self._tags:
            return self._words(self._tags[_DT_HASH], 2)[1]
        if _DT_GNU_HASH not in self._tags:
            raise BadElf("its dynamic symbols have no hash table")
        # The table ends with the last chain, whose final word is odd.
        bucket_count, first_hashed, bloom_words, _ = self._words(self._tags[_DT_GNU_HASH], 4)
        buckets = self._tags[_DT_GNU_HASH] + 16 + 8 * bloom_words
        last = max(self._words(buckets, min(bucket_count, MAX_SYMBOLS)), default=0)
        if last == 0:
            # With nothing to hash, GNU ld writes 1 for the first hashed symbol. It puts the names next.
            gap = self._tags.get(_DT_STRTAB, 0) - self._tags[_DT_SYMTAB]
            return gap // _SYMBOL.size if first_hashed == 1 and gap > 0 else first_hashed
        hashes = self.read(buckets + 4 * (bucket_count + last - first_hashed), 1 << 16)
        for length, low_byte in enumerate(hashes[::4], start=last + 1):
            if low_byte & 1:
                return length
        raise BadElf("its hash table is damaged")

    def _dynamic_names(self) -> tuple[int, int]:
        if _DT_STRTAB not in self._tags or _DT_STRSZ not in self._tags:
            raise BadElf("its dynamic section has no names")
        return self.offset(self._tags[_DT_STRTAB]), self._tags[_DT_STRSZ]

    def _dynamic_strings(self, wanted: int) -> Iterator[str]:
        return (self._string(*self._dynamic_names(), value) for tag, value in self._dynamic if tag == wanted)

    @cached_property
    def _dynamic(self) -> list[tuple[int, int]]:
        segment = self._segment(_PT_DYNAMIC)
        if segment is None:
            return []
        count = min(segment.size // _DYNAMIC.size, MAX_DYNAMIC_ENTRIES)
        entries = []
        for tag, value in _DYNAMIC.iter_unpack(self._pread(segment.offset, count * _DYNAMIC.size)):
            if tag == 0:
                break
            entries.append((tag, value))
        return entries

    @cached_property
    def _tags(self) -> dict[int, int]:
        return dict(self._dynamic)

    @cached_property
    def _sections(self) -> list[_Section]:
        """Empty if the section headers were stripped. The loader never reads them, so such a file still runs."""
        size = self._section_count * _SECTION.size
        if self._section_size != _SECTION.size or not 0 < self._sections_offset <= self._size - size:
            return []
        if self._section_count > MAX_SECTIONS:
            raise BadElf(f"it has more than {MAX_SECTIONS:,} sections")
        return [_Section(*fields) for fields in _SECTION.iter_unpack(self._pread(self._sections_offset, size))]

    def _section(self, kind: int) -> _Section | None:
        return next((section for section in self._sections if section.type == kind), None)

    def _segment(self, kind: int) -> Segment | None:
        return next((segment for segment in self._segments if segment.type == kind), None)

    def _load_at(self, address: int) -> Segment:
        for load in self._loads:
            if 0 <= address - load.address < load.size:
                return load
        raise BadElf(f"address {address:#x} is not in the file")

    def _string(self, table_offset: int, table_size: int, at: int) -> str:
        return decode(self._pread(table_offset + at, min(table_size - at, MAX_NAME_BYTES)).partition(b"\0")[0])

    def _words(self, address: int, count: int) -> memoryview:
        return memoryview(self._pread(self.offset(address), 4 * count)).cast("I")

    def _pread(self, offset: int, size: int) -> bytes:
        if size > MAX_READ_BYTES:
            raise BadElf(f"one of its tables is larger than {MAX_READ_BYTES >> 20} MiB")
        if size < 0 or offset + size > self._size:
            raise BadElf("the file is damaged or cut short")
        self.chunks_read.update(range(offset // CHUNK_BYTES, (offset + size - 1) // CHUNK_BYTES + 1))
        try:
            data = os.pread(self._fd, size, offset)
        except OSError as error:
            self.read_failed = True
            raise BadElf(f"it cannot be read: {error.strerror}") from error
        if len(data) < size:
            raise BadElf("the file was cut short while it was read")
        return data


class _Functions(Mapping[str, Symbol]):
    """C and C++ functions as one mapping. A look-up reads only the symbols of the kind that it asks for."""

    def __init__(self, elf: ElfFile) -> None:
        self._elf = elf

    def __getitem__(self, name: str) -> Symbol:
        return (self._elf.cxx_functions if name.startswith("_Z") else self._elf.c_functions)[name]

    def __iter__(self) -> Iterator[str]:
        return chain(self._elf.c_functions, self._elf.cxx_functions)

    def __len__(self) -> int:
        return len(self._elf.c_functions) + len(self._elf.cxx_functions)


def _name_offsets(block: bytes) -> list[int]:
    return memoryview(block).cast("I")[:: _SYMBOL.size // 4].tolist()


def _relocation_of(address: int, table: bytes) -> tuple[int, int, int] | None:
    """The type, symbol index and addend of the table's relocation for an address."""
    at = table.find((address % (1 << 64)).to_bytes(8, "little"))
    while at > 0 and at % _RELOCATION.size:
        at = table.find(table[at : at + 8], at + 1)
    return _RELOCATION.unpack_from(table, at)[1:] if at >= 0 else None


def _within_limits(table: _Table) -> _Table:
    if table.length > MAX_SYMBOLS:
        raise BadElf(f"it has more than {MAX_SYMBOLS:,} symbols")
    if table.strings_size > MAX_STRING_BYTES:
        raise BadElf(f"its string table is larger than {MAX_STRING_BYTES >> 20} MiB")
    return table
