"""The files that processes map, each opened and understood once."""

import os
import time
import weakref
from collections import deque
from collections.abc import Iterator
from collections.abc import Mapping as Table
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from operator import or_
from typing import NamedTuple

from ebpf_trace.abi.layout import Layout, discover
from ebpf_trace.binaries.elf.file import BadElf, ElfFile, Symbol
from ebpf_trace.binaries.elf.outlined import region_bodies
from ebpf_trace.binaries.elf.risk import asks_the_loader, leaves_waits, risk, stack_switcher, unwinds
from ebpf_trace.binaries.elf.version import version
from ebpf_trace.binaries.probe_points import Chooser, EntryPoints
from ebpf_trace.binaries.x86.ifunc import Resolvers
from ebpf_trace.catalog.coverage import Coverage
from ebpf_trace.catalog.load import Catalog
from ebpf_trace.catalog.model import Api
from ebpf_trace.kernel.records import C
from ebpf_trace.linux.maps import FileId, Mapping
from ebpf_trace.process.handle import ProcessHandle
from ebpf_trace.profile.model import Library, Location
from ebpf_trace.tracing.timing import concerns

LOADER_HOOK = "_dl_debug_state"
_OWN_MARKER = "ebpf_trace_marker"
_OWN_SECTION = ".ebpf_trace_marker"
"""Our header puts it there, which stripping leaves alone."""
_KEEP_S = 5.0


@dataclass(frozen=True, slots=True)
class Function:
    """One address that the catalog knows, under the best of its names."""

    api: Api
    symbol: Symbol


class File:
    """Open for as long as anything refers to it. One that cannot be parsed has a `problem`, and no functions."""

    def __init__(self, fd: int, mapping: Mapping, catalog: Catalog, coverage: Coverage | None = None) -> None:
        self.fd = fd
        weakref.finalize(self, os.close, fd)
        self.id = mapping.file
        self.path = mapping.path
        self.name = mapping.path.rpartition("/")[2]
        self.locations: dict[tuple[int, int, bool], Location] = {}
        """What is known of its offsets, by (user, offset, exact)."""
        self.functions: tuple[Function, ...] = ()
        self.libraries: tuple[Library, ...] = ()
        self.unresolved: tuple[Api, ...] = ()
        """Those whose IFUNC symbols lead to no implementation that we can find."""
        self.bodies: list[int] = []
        self.concerns: int = C.PROCESS_AT_EXITS
        """The flags of a process's timing that matter to any of its functions."""
        self.hazards: dict[int, str] = {}
        """Those that it gives to a process that maps it, and why."""
        self.asks_the_loader = False
        """Looked for only in a file that has functions of the user's own."""
        self.risk: str | None = None
        self.switches_stacks = False
        self.problem: str | None = None
        self.loader_offset: int | None = None
        self.is_executable = False
        try:
            self._understand(catalog, coverage or Coverage(catalog))
        except BadElf as error:
            self.functions, self.libraries = (), ()
            self.problem = f"it cannot be read as a library ({error.cause})"

    def _understand(self, catalog: Catalog, coverage: Coverage) -> None:
        elf = ElfFile(self.fd)
        self.is_executable = elf.is_executable
        self._find_functions(elf, catalog, coverage)
        libs = dict.fromkeys(function.api.lib for function in self.functions)
        self.libraries = tuple(Library(lib, self.path, version(elf, self.path)) for lib in libs)
        self.bodies = region_bodies(elf)
        self.concerns = reduce(or_, (concerns(function.api) for function in self.functions), self.concerns)
        is_runtime = not catalog.runtimes.isdisjoint(libs)
        if reason := risk(elf, is_runtime):
            self.risk = f"{self.name} {reason}"
            self.switches_stacks = bool(stack_switcher(elf, is_runtime))
        if reason := leaves_waits(elf):
            self.hazards[C.PROCESS_CANCELS] = f"{self.name} {reason}"
        if catalog.requests and unwinds(elf):
            self.hazards[C.PROCESS_THROWS] = f"{self.name} may unwind the stack"
        self.asks_the_loader = any(each.api.own for each in self.functions) and asks_the_loader(elf)
        if hook := elf.c_functions.get(LOADER_HOOK):
            self.loader_offset = elf.offset(hook.address)
        if elf.is_executable and not elf.needed and not elf.has_symtab and not elf.c_functions:
            self.problem = "it is statically linked and stripped, so its functions have no names"

    def _find_functions(self, elf: ElfFile, catalog: Catalog, coverage: Coverage) -> None:
        @cache
        def written() -> Table[str, str]:
            from ebpf_trace.binaries.demangle import written_names  # it loads libstdc++

            return written_names(elf.functions)

        defined = elf.c_functions
        if _OWN_SECTION in elf.section_addresses and _OWN_MARKER not in defined:
            defined = {**defined, _OWN_MARKER: Symbol(elf.section_addresses[_OWN_SECTION], 0)}
        found = catalog.recognise(defined, elf.imports, self.path, written)
        coverage.add(catalog.requests_in(defined, elf.imports, self.path), {api.name for api in found.values()})
        resolvers = cache(lambda: Resolvers(elf))
        by_address: dict[int, Function] = {}
        for name, api in found.items():
            for symbol in elf.versions(name) or [defined[name]]:
                implementations = resolvers().implementations(symbol) if symbol.ifunc else [symbol]
                if not implementations:
                    self.unresolved += (api,)
                for each in implementations:
                    # An alias that the user asked for comes before one that is there only for its reader.
                    if each.address not in by_address or api.listed > by_address[each.address].api.listed:
                        by_address[each.address] = Function(api, each)
        self.functions = tuple(by_address.values())

    @cached_property
    def elf(self) -> ElfFile:
        """Parsed anew, so that the symbols of the many files that are only looked at once are not kept."""
        return ElfFile(self.fd)

    @cached_property
    def chooser(self) -> Chooser:
        return Chooser(self.elf)

    @cached_property
    def layout(self) -> Layout | None:
        return discover(self.elf)

    def sites(self, function: Function) -> EntryPoints | None:
        return self.chooser.choose(function.symbol.address, function.symbol.size, function.api.arguments)


class Mapped(NamedTuple):
    mapping: Mapping
    file: File


def _version(fd: int) -> tuple[int, int, int, int]:
    found = os.fstat(fd)
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns


class Files:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.coverage = Coverage(catalog)
        self._open: weakref.WeakValueDictionary[tuple[int, ...], File] = weakref.WeakValueDictionary()
        self._by_inode: weakref.WeakValueDictionary[FileId, File] = weakref.WeakValueDictionary()
        self._recent: deque[tuple[float, File]] = deque(maxlen=1024)

    def open(self, target: ProcessHandle, mapping: Mapping) -> File:
        """Raises what ProcessHandle.open does."""
        # While we hold a file open, its device and inode number can be no other file's.
        known = self._by_inode.get(mapping.file)
        if known and self._open.get(_version(known.fd)) is known:
            return known
        fd = target.open(mapping)
        key = _version(fd)
        if file := self._open.get(key):
            os.close(fd)
        else:
            self._open[key] = self._by_inode[FileId(*key[:2])] = file = File(fd, mapping, self._catalog, self.coverage)
            self._recent.append((time.monotonic(), file))
        return file

    def expire(self) -> bool:
        """New files are kept a little, as short processes come in crowds, but an open file pins its mount.

        Returns whether any are still kept.
        """
        while self._recent and self._recent[0][0] < time.monotonic() - _KEEP_S:
            self._recent.popleft()
        return bool(self._recent)

    def __iter__(self) -> Iterator[File]:
        return iter(list(self._open.values()))
