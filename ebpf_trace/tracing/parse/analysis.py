"""Reading one file's symbols and machine code. This runs in a parser process, never in the tracer's own."""

from collections.abc import Collection, Mapping
from functools import cache, cached_property, partial, reduce
from operator import or_

from ebpf_trace.abi.discover import discover
from ebpf_trace.binaries.code.flow import WaysOut
from ebpf_trace.binaries.code.ifunc import Resolvers
from ebpf_trace.binaries.code.tail_calls import BRIEF_FUNCTIONS, Callee
from ebpf_trace.binaries.elf.file import BadElf, ElfFile, Symbol
from ebpf_trace.binaries.elf.outlined import region_bodies
from ebpf_trace.binaries.elf.risk import asks_the_loader, is_wrapper, leaves_waits, risk, stack_switcher, unwinds
from ebpf_trace.binaries.elf.version import version
from ebpf_trace.binaries.probe_points import Chooser, EntryPoints, ProbePoint
from ebpf_trace.binaries.x86.epilogues import REGISTERS
from ebpf_trace.binaries.x86.system_calls import MMAP, MUNMAP, call_sites
from ebpf_trace.catalog.model import Api
from ebpf_trace.catalog.patterns import Patterns, alternatives
from ebpf_trace.catalog.roles import Role, library_by_prefix
from ebpf_trace.kernel.constants import MAX_FUNCTIONS, ProcessFlag
from ebpf_trace.profile.model import Library
from ebpf_trace.text import printable
from ebpf_trace.tracing.notes import listed
from ebpf_trace.tracing.parse.answers import FileFacts, Function, Placement, Plan, PointsInWords
from ebpf_trace.tracing.settings import Settings
from ebpf_trace.tracing.timing import concerns, is_thread_query

_LOADER_HOOK = "_dl_debug_state"
_OWN_MARKER = "ebpf_trace_marker"
_OWN_SECTION = ".ebpf_trace_marker"
"""Our header puts the marker function in this section, whose name survives stripping."""
_MOST_SEARCHES = 256
_ANY_BODY = Api("", "", runs_user_code=True)


class FileAnalysis:
    """Its public methods are the questions that a parser answers. A damaged file raises nothing, and has a problem."""

    def __init__(self, fd: int, path: str, settings: Settings) -> None:
        self._fd = fd
        self._path = path
        self._name = path.rpartition("/")[2]
        self._settings = settings

    def facts(self) -> FileFacts:
        return self._facts

    def plan(self, timing: int, slow_links: bool) -> Plan:
        wanted = {
            index: function
            for index, function in enumerate(self._facts.functions)
            if (self._settings.shows(function.api, slow_links) and not self._is_noise(function.api, timing))
            or function.api.is_marker
            or (function.api.support and (function.api.essential or not slow_links))
        }
        if len({function.api.name for function in wanted.values()}) > MAX_FUNCTIONS:
            cure = "Trace fewer with --func or --lib."
            return Plan(problem=f"more than {MAX_FUNCTIONS:,} functions would be probed. {cure}")
        try:
            placements = {index: self._place(function, timing, slow_links) for index, function in wanted.items()}
        except BadElf as error:
            return Plan(problem=error.cause)
        try:
            address = self._facts.functions[0].symbol.address
            return Plan(placements, discover(self._elf), self._elf.offset(address), address)
        except BadElf:
            return Plan(placements)

    def _is_noise(self, api: Api, timing: int) -> bool:
        is_asked_for = self._settings.include or any(
            api.name in each.functions for each in self._settings.catalog.requests
        )
        return bool(timing & ProcessFlag.HAS_FRAMEWORK) and is_thread_query(api) and not is_asked_for

    def place_bodies(self, offsets: tuple[int, ...], timing: int) -> list[Placement | None]:
        """Where to probe the OpenMP region bodies that start at these offsets."""
        return [self._place_body(offset, timing) for offset in offsets]

    def describe_points(self, slow_links: bool) -> PointsInWords:
        try:
            points = {
                index: self._describe_point(function)
                for index, function in enumerate(self._facts.functions)
                if self._settings.shows(function.api, slow_links) or function.api.is_marker
            }
        except BadElf as error:
            return PointsInWords(problem=error.cause)
        return PointsInWords(points)

    @property
    def sources(self) -> list[int] | None:
        """The file's chunks that the answers so far were made from. None if a second reading might give others."""
        return sorted(self._elf.chunks_read) if "_elf" in vars(self) and not self._elf.read_failed else None

    @cached_property
    def _elf(self) -> ElfFile:
        return ElfFile(self._fd)

    @cached_property
    def _chooser(self) -> Chooser:
        return Chooser(self._elf)

    @cached_property
    def _facts(self) -> FileFacts:
        try:
            return self._read_facts()
        except BadElf as error:
            return FileFacts(problems=(self._untraceable(f"it cannot be read as a library ({error.cause})"),))

    def _untraceable(self, reason: str) -> str:
        return f"{self._path} cannot be traced, because {reason}."

    def _read_facts(self) -> FileFacts:
        elf, catalog = self._elf, self._settings.catalog
        defined = elf.functions_with(catalog.cxx_parts)
        if _OWN_SECTION in elf.section_addresses and _OWN_MARKER not in defined:
            defined = {**defined, _OWN_MARKER: Symbol(elf.section_addresses[_OWN_SECTION], 0)}
        found = catalog.recognise(defined, elf.imports, self._path, cache(self._written_names))
        requests = catalog.requests_in(defined, elf.imports, self._path)
        functions, unresolved = self._by_address(found, defined)
        libs = dict.fromkeys(function.api.lib for function in functions)

        is_runtime = not (catalog.runtimes - catalog.embedded).isdisjoint(libs)
        reason = risk(elf, is_runtime)
        hazards = {}
        if leaves := leaves_waits(elf):
            hazards[int(ProcessFlag.CANCELS)] = f"{self._name} {leaves}"
        if catalog.requests and unwinds(elf):
            hazards[int(ProcessFlag.THROWS)] = f"{self._name} may unwind the stack"
        problems = []
        if elf.is_executable and not elf.needed and not elf.has_symtab and not elf.c_functions:
            problems.append(self._untraceable("it is statically linked and stripped, so its functions have no names"))
        if unresolved:
            problems.append(
                f"{listed(sorted(unresolved))} in {self._name} cannot be traced: "
                "the code that it chooses at load time was not found."
            )
        queries = ProcessFlag.HAS_FRAMEWORK * any(is_thread_query(function.api) for function in functions)
        hook = elf.c_functions.get(_LOADER_HOOK)
        # A static program's loader, and musl's, share these calls with all of the program's other code.
        is_only_loader = hook and not elf.is_executable and "pthread_create" not in elf.c_functions
        bodies = tuple(region_bodies(elf))
        return FileFacts(
            functions=functions,
            libraries=tuple(Library(lib, self._path, version(elf, self._path)) for lib in libs),
            bodies=bodies,
            concerns=reduce(or_, (concerns(function.api) for function in functions), ProcessFlag.AT_EXITS | queries),
            risk=reason and f"{self._name} {reason}",
            hazards=hazards,
            switches_stacks=bool(reason and stack_switcher(elf, is_runtime)),
            loader_offset=elf.offset(hook.address) if hook else None,
            loader_maps=call_sites(elf, MMAP) if is_only_loader else (),
            loader_unmaps=call_sites(elf, MUNMAP) if is_only_loader else (),
            is_dull=not (functions or bodies or reason or hazards or problems or self._may_have_sites()),
            is_executable=elf.is_executable,
            has_symtab=elf.has_symtab,
            is_program_code=self._is_program_code(libs),
            problems=tuple(problems),
            requests=tuple(map(catalog.requests.index, requests)),
            names=tuple({api.name for api in found.values()}) if requests else (),
        )

    def _may_have_sites(self) -> bool:
        """Whether a call that is counted may come from this file. A library's plugin calls only from inside it."""
        elf, catalog = self._elf, self._settings.catalog
        if catalog.requests or elf.is_executable or self._asks_the_loader:
            return True
        called = set(map(library_by_prefix, elf.imports)).intersection(catalog.specs)
        return not called.issubset(catalog.with_plugin(self._name))

    def _is_program_code(self, libs: Collection[str]) -> bool:
        """A library's own parts, and tools' helpers, call it by its profiling names. Open MPI's plugins use both."""
        elf, catalog = self._elf, self._settings.catalog
        names = catalog.with_role(Role.RANKS)
        if not names.isdisjoint(libs) or (catalog.with_plugin(self._name) and not elf.is_executable):
            return False
        if elf.is_executable:
            return True
        called = list(filter(library_by_prefix, elf.imports))
        return any(catalog.specs[name].is_called_by(called) for name in names)

    def _written_names(self, wanted: Patterns) -> Mapping[str, str]:
        """Demangling all of a framework would take many seconds, so only symbols with a pattern's words are."""
        # The tracer's own process must not load libstdc++.
        from ebpf_trace.binaries.demangle import mangled_words, written_names

        elf = self._elf
        words = [mangled_words(each) for pattern in wanted.patterns for each in alternatives(pattern) or ["*"]]
        if not all(words) or len(words) > _MOST_SEARCHES:
            return written_names(elf.functions)
        likely = elf.cxx_functions_with({max(each, key=len) for each in words})
        symbols = [symbol for symbol in likely if any(all(map(symbol.__contains__, each)) for each in words)]
        return written_names([*symbols, *(name for name in elf.c_functions if "_MOD_" in name or "." in name)])

    def _by_address(
        self, found: Mapping[str, Api], defined: Mapping[str, Symbol]
    ) -> tuple[tuple[Function, ...], set[str]]:
        """One function for each address, and the names of the IFUNCs whose implementations cannot be found."""
        resolvers = cache(lambda: Resolvers(self._elf))
        functions: dict[int, Function] = {}
        unresolved = set()
        for name, api in found.items():
            for symbol in self._elf.versions(name) or [defined[name]]:
                implementations = resolvers().implementations(symbol) if symbol.ifunc else [symbol]
                if not implementations:
                    unresolved.add(api.name)
                for each in implementations:
                    # An alias that the user asked for comes before one that is there only for its reader.
                    if each.address not in functions or api.listed > functions[each.address].api.listed:
                        functions[each.address] = Function(api, each)
        return tuple(functions.values()), unresolved

    def _entry_points(self, function: Function) -> EntryPoints | None:
        api, symbol = function.api, function.symbol
        # An uncontended lock, a clock or a query is over in less time than a probe takes, so little goes untimed.
        late = (api.category == "lock" or not api.worth) and not (api.own or api.reader_config or api.value)
        points = self._chooser.choose(symbol.address, symbol.size, api.arguments, late)
        return points if points and points.countable else None

    def _place(self, function: Function, timing: int, slow_links: bool = False) -> Placement | None:
        api, symbol, elf = function.api, function.symbol, self._elf
        point, at_exits = self._choose_point(function, timing, slow_links)
        if not point:
            return None
        kind_of = partial(self._kind_of_callee, api, slow_links)
        ways = self._chooser.ways_out(symbol.address, symbol.size, kind_of) if at_exits and api.returns else None
        exits = (*ways.returns, *ways.tail_calls) if ways else ()
        if point.address in exits:
            ways, exits = None, ()
        early = self._chooser.early_exit(symbol.address, symbol.size, ways) if ways and not api.is_marker else None
        if ways and early and early.address != point.address:
            others = (at for at in ways.returns if not 0 <= at - symbol.address < symbol.size)
            ways = WaysOut((early.address, *others), ways.tail_calls)
        else:
            early = None
        text_start, text_end = elf.text_range
        return Placement(
            entry=elf.offset(point.address),
            sp_delta=point.sp_delta,
            text=(text_start - point.address, text_end - point.address),
            at_exits=at_exits,
            timed=bool(ways) if at_exits else api.returns,
            returns=tuple(map(elf.offset, ways.returns)) if ways else (),
            tail_calls=tuple(map(elf.offset, ways.tail_calls)) if ways else (),
            shared=tuple(elf.offset(at) for at in exits if not 0 <= at - symbol.address < symbol.size),
            stepped=(not point.emulated) + bool(ways and not early and self._chooser.steps_returns),
            entry_stepped=not point.emulated,
            exit_sp_delta=early.sp_delta if early else 0,
            exit_result=8 * REGISTERS.index(early.result) + early.result_is_32_bits if early else 0,
        )

    def _kind_of_callee(self, caller: Api, slow_links: bool, symbol: str) -> Callee:
        if symbol in BRIEF_FUNCTIONS and not caller.own:  # A user's function may well spend its time there.
            return Callee.BRIEF
        library = self._settings.catalog.specs.get(library_by_prefix(symbol) or "")
        api = library.describe_symbol(symbol) if library in self._settings.catalog.libraries and library else None
        return Callee.PROBED if api and api.returns and self._settings.shows(api, slow_links) else Callee.UNKNOWN

    def _choose_point(self, function: Function, timing: int, slow_links: bool) -> tuple[ProbePoint | None, bool]:
        """The function's probe point, and whether it is timed at its exits.

        A return probe on an instruction replaces the return address of every process that traps there. So a process
        that must keep its return addresses is probed at the function's spare point.
        """
        api, symbol = function.api, function.symbol
        points = self._entry_points(function)
        if not points:
            return None, False
        if not api.returns:
            return points.fast, bool(timing & concerns(api))
        if api.throws:
            return points.fast, True
        if api.own and self._chooser.is_leaf(symbol.address, symbol.size):
            timing &= ProcessFlag.AT_EXITS  # Nothing can unwind through it.
        elif self._settings.return_probes != "always":
            # These keep their return addresses in every process, which leaves the best point free for that.
            if (api.own or api.category == "marker") and not points.spare:
                return points.fast, True
            if api.own and self._asks_the_loader and self._chooser.exits(symbol.address, symbol.size) is None:
                return points.fast, True
            # A tool's wrapper may find its caller by its own return address, and no symbol shows that.
            if api.binding and self._is_wrapper and self._all_exits_known(function, slow_links):
                return points.fast, True
        if timing & concerns(api) or self._is_cheaper_at_exits(function, points):
            return points.spare, True
        return points.fast, False

    def _is_cheaper_at_exits(self, function: Function, points: EntryPoints) -> bool:
        """A return probe needs a point at which the stack pointer has not moved, and that may be single-stepped."""
        api, symbol = function.api, function.symbol
        if points.fast.emulated or not (points.spare and points.spare.emulated and api.returns) or api.is_marker:
            return False
        ways = self._chooser.ways_out(symbol.address, symbol.size)
        if not ways or ways.tail_calls or len(ways.returns) > 1:
            return False
        early = self._chooser.early_exit(symbol.address, symbol.size, ways)
        return early is not None and early.address != points.spare.address

    def _all_exits_known(self, function: Function, slow_links: bool) -> bool:
        kind_of = partial(self._kind_of_callee, function.api, slow_links)
        ways = self._chooser.ways_out(function.symbol.address, function.symbol.size, kind_of)
        return ways is not None and not ways.tail_calls

    @cached_property
    def _is_wrapper(self) -> bool:
        return is_wrapper(self._elf)

    @cached_property
    def _asks_the_loader(self) -> bool:
        return asks_the_loader(self._elf)

    def _place_body(self, offset: int, timing: int) -> Placement | None:
        try:
            address = self._elf.address(offset)
            name = self._elf.function_at(address)
            size = self._elf.functions[name].size if name else 0
            return self._place(Function(_ANY_BODY, Symbol(address, size)), timing)
        except BadElf:
            return None

    def _describe_point(self, function: Function) -> str:
        points, address = self._entry_points(function), function.symbol.address
        if not points:
            return f"{address:#x}: cannot be traced"
        symbol = printable(self._elf.function_at(address) or f"{address:#x}")
        point = points.spare if points.spare and self._is_cheaper_at_exits(function, points) else points.fast
        return f"{symbol}+{point.address - address:#x}" + ("" if point.emulated else ", single-stepped")
