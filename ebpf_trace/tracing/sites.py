"""The kernel's table of probe sites: what each one stands for, and what a hit costs."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ebpf_trace.binaries.elf.file import BadElf
from ebpf_trace.catalog.model import Api
from ebpf_trace.catalog.value import SOURCES
from ebpf_trace.errors import TraceError
from ebpf_trace.kernel import calibration
from ebpf_trace.kernel.calibration import Costs
from ebpf_trace.kernel.links import Probe
from ebpf_trace.kernel.maps import MAX_SITES, Maps
from ebpf_trace.kernel.programs import Programs
from ebpf_trace.kernel.records import STRUCTURES, C
from ebpf_trace.tracing.files import File, Function
from ebpf_trace.tracing.notes import listed
from ebpf_trace.tracing.placing import place_for
from ebpf_trace.tracing.settings import Settings

BODY = Api("omp", "parallel region body", runs_user_code=True)
"""Stands for the body of every OpenMP region. It has no row."""


class TableFull(TraceError):
    def __init__(self, what: str) -> None:
        super().__init__(f"more than {what} would be probed. Trace fewer with --func or --lib.")


@dataclass(frozen=True, slots=True)
class Site:
    probe: Probe
    function: int
    api: Api
    stepped: int
    """How many single-stepped instructions a call meets."""
    offset: int
    """Of the function itself, in its file."""

    @property
    def index(self) -> int:
        return self.probe.site


class SiteTable:
    def __init__(self, settings: Settings, maps: Maps, programs: Programs, costs: Costs, slow_links: bool) -> None:
        self._settings = settings
        self._maps = maps
        self._programs = programs
        self._slow_links = slow_links
        self.costs = costs
        libraries = settings.catalog.specs.values()
        self._bits = {library.name: 1 << place for place, library in enumerate(libraries)}
        self._hides = {
            library.name: sum(self._bits.get(name, 0) for name in {library.name, *library.hides})
            for library in libraries
        }
        self.functions: list[Api] = []
        """By function number. The numbers last for the whole run."""
        self.partial: set[int] = set()
        """The functions of which an implementation, perhaps the one in use, could not be probed."""
        self._numbers: dict[tuple[str, str], int] = {}
        self._prices: dict[int, int] = {}
        self._gates: dict[int, int] = {}
        self.sites: dict[int, Site] = {}
        self._free: list[int] = []

    def add_file(self, file: File, timing: int, note: Callable[[str], None]) -> list[Site]:
        """Sites for the functions of a file that the settings ask for. Raises BadElf or TableFull."""
        wanted = [
            (function, shown)
            for function in file.functions
            if (shown := self._settings.shows(function.api, self._slow_links))
            or function.api.is_marker
            or (function.api.support and (function.api.essential or not self._slow_links))
        ]
        self._require_room([function.api for function, _ in wanted])
        sites, refused = [], []
        try:
            for function, shown in wanted:
                if site := self.add(file, function, timing, 0 if shown else C.SITE_SILENT):
                    sites.append(site)
                elif shown or function.api.is_marker:
                    refused.append(function.api.name)
                    if function.symbol.ifunc:
                        self.partial.add(self._number(function.api))
        except BadElf:
            self.remove(sites)
            raise
        if refused:
            names = listed(sorted(set(refused)))
            note(f"{names} in {file.name} cannot be traced: no instruction there is safe and runs once a call.")
        return sites

    def add(self, file: File, function: Function, timing: int, flags: int) -> Site | None:
        api, symbol, elf = function.api, function.symbol, file.elf
        self._require_room([api])
        place, at_exits = place_for(file, function, timing, self._settings.return_probes == "always")
        if not place:
            return None
        ways = file.chooser.ways_out(symbol.address, symbol.size) if at_exits and api.returns else None
        if ways and place.address in (*ways.returns, *ways.tail_calls):
            ways = None
        timed = bool(ways) if at_exits else api.returns
        returns, tail_calls = (ways.returns, ways.tail_calls) if ways else ((), ())
        offsets = elf.offset(place.address), tuple(map(elf.offset, returns)), tuple(map(elf.offset, tail_calls))
        text_start, text_end = elf.text_range

        number, index = self._number(api), self._allocate()
        self._maps.sites.clear(index)
        record = self._maps.sites[index]
        record.function = number
        record.gate = self._gates.get(number, C.GATE_OPEN)
        record.flags = flags | _flags(api, at_exits, timed)
        record.timing_mask, record.timing = file.concerns, timing
        record.errors, record.benign = getattr(C, f"ERRORS_{api.errors or 'none'}".upper()), api.benign
        record.lib, record.hides = self._bits[api.lib], self._hides[api.lib]
        record.sp_delta = place.sp_delta
        record.text_start, record.text_end = text_start - place.address, text_end - place.address
        self._set_readers(record, api)

        probe = Probe(index, offsets[0], timed and not at_exits, *offsets[1:])
        stepped = (not place.emulated) + bool(ways)
        self.sites[index] = site = Site(probe, number, api, stepped, elf.offset(symbol.address))
        self.price([site], links=1)
        return site

    def _set_readers(self, record: Any, api: Api) -> None:
        """The reader of a logged value runs first, and then hands over to the function's own."""
        reading, value = api.reader_config, api.value
        if reading:
            settings = bytes(STRUCTURES[f"{reading.reader}_settings"](**reading.settings))
            assert len(settings) <= 8 * C.VALUE_SETTINGS_WORD
            ctypes.memmove(record.settings, settings, len(settings))
            record.reader = self._programs.reader(reading.reader)
        if value:
            shape = SOURCES.index(value.source), value.argument, value.bytes, value.signed, value.steady
            settings = bytes(STRUCTURES["value_settings"](*shape, record.reader, bool(reading and reading.at_return)))
            record.settings[C.VALUE_SETTINGS_WORD] = int.from_bytes(settings, "little")
            record.reader = self._programs.reader("value")

    def _require_room(self, apis: Sequence[Api]) -> None:
        new = {(api.lib, api.name) for api in apis if (api.lib, api.name) not in self._numbers}
        if len(self.functions) + len(new) > C.MAX_FUNCTIONS:
            raise TableFull(f"{C.MAX_FUNCTIONS:,} functions")
        if calibration.SITES + len(self.sites) + len(apis) > MAX_SITES:
            raise TableFull(f"{MAX_SITES:,} places")

    def _number(self, api: Api) -> int:
        number = self._numbers.setdefault((api.lib, api.name), len(self.functions))
        if number == len(self.functions):
            self.functions.append(api)
        elif self.functions[number].binding and not api.binding:
            self.functions[number] = api
        return number

    def _allocate(self) -> int:
        return self._free.pop() if self._free else len(self.sites) + calibration.SITES

    def remove(self, sites: Iterable[Site]) -> None:
        for site in sites:
            del self.sites[site.index]
            self._free.append(site.index)

    def price(self, sites: Iterable[Site], links: int) -> None:
        for site in sites:
            self._maps.sites[site.index].cost_ns = self._prices[site.function] = self.costs.of_call(site.stepped, links)

    def cost_ns(self, function: int) -> int:
        return self._prices[function]

    def of_functions(self, functions: Iterable[int]) -> list[Site]:
        wanted = set(functions)
        return [site for site in self.sites.values() if site.function in wanted]

    def set_gate(self, functions: Iterable[int], gate: int) -> None:
        gates = dict.fromkeys(functions, gate)
        self._gates |= gates
        for site in self.of_functions(gates):
            self._maps.sites[site.index].gate = gate


def _flags(api: Api, at_exits: bool, timed: bool) -> int:
    conditions = {
        C.SITE_RUNS_USER_CODE: api.runs_user_code,
        C.SITE_INNER: api.inner,
        C.SITE_BINDING: api.binding,
        C.SITE_SIZED: api.sized,
        C.SITE_POLL: api.category == "poll",
        C.SITE_CHEAP: api.worth == 0,
        C.SITE_AT_EXITS: at_exits,
        C.SITE_UNTIMED: not timed,
        # A return probe learns the caller for nothing.
        C.SITE_CALLER: at_exits or not timed or api.inner,
        C.SITE_READ_RETURN: (api.reader_config and api.reader_config.at_return) or (api.value and api.value.steady),
        C.SITE_MAY_RECURSE: api.own,
        C.SITE_STATUS: api.errors == "nonzero",
    }
    return sum(flag for flag, holds in conditions.items() if holds)
