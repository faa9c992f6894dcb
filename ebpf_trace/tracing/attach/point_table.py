"""The kernel's table of probe points: which function each stands for, how its arguments are read, and what a hit costs.

Function numbers and probe points are limited, so they are shared out fairly, and freed when nothing uses them.
"""

import ctypes
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ebpf_trace.catalog.gpu import waits_for_gpu
from ebpf_trace.catalog.model import Api
from ebpf_trace.catalog.roles import GPU, Role
from ebpf_trace.catalog.value import SOURCES
from ebpf_trace.errors import TraceError
from ebpf_trace.kernel import calibration
from ebpf_trace.kernel.c_types import field_bytes
from ebpf_trace.kernel.calibration import Costs
from ebpf_trace.kernel.constants import MAX_FUNCTIONS, VALUE_SETTINGS_WORD, Errors, PointFlag
from ebpf_trace.kernel.links import Probe
from ebpf_trace.kernel.maps import MAX_POINTS, Maps
from ebpf_trace.kernel.programs import Programs
from ebpf_trace.kernel.reader_records import SETTINGS, ValueSettings
from ebpf_trace.kernel.records import PointRecord
from ebpf_trace.tracing.parse.answers import Placement
from ebpf_trace.tracing.settings import Settings
from ebpf_trace.tracing.shares import WHOLE_FILES, Tenant
from ebpf_trace.tracing.traced_process import NumberedFunction

BODY_NAME = "parallel region body"
"""One function number stands for the body of every OpenMP region."""
_LONGEST_STEP_NS = 0xFFFF
_READER_SHARE, _COLD_SHARE = 0.15, 0.6
"""What reading the arguments adds to a call's calibrated cost, and what cold caches do."""


class TableFull(TraceError):
    def __init__(self, what: str, shared_node: bool) -> None:
        share = "a job's share of " * shared_node
        super().__init__(f"more than {share}{what} would be probed. Trace fewer with --func or --lib.")


class Wanted(NamedTuple):
    """A function that is to get a probe point."""

    api: Api
    placement: Placement
    flags: int
    """SILENT if it is to have no row, and BODY for an OpenMP region's body."""


class Point(NamedTuple):
    probe: Probe
    function: int
    api: Api
    stepped: int
    tenant: Tenant


@dataclass(eq=False, slots=True)
class PointSet:
    """The probe points of one file, for the processes that have one timing."""

    key: Hashable
    timing: int
    concerns: int
    points: dict[int, Point] = field(default_factory=dict)
    """By index in the kernel's table."""
    bodies: dict[int, int] = field(default_factory=dict)
    """The index of each OpenMP region body's point, by the body's offset in the file."""
    has_functions: bool = False
    users: int = 0
    """The link group, and the processes whose records in the kernel may still name these points and functions."""


class PointTable:
    def __init__(self, settings: Settings, maps: Maps, programs: Programs, costs: Costs) -> None:
        self._shared_node = settings.shared_node
        self._maps = maps
        self._programs = programs
        self._costs = costs
        maps.control.cold_ns = round(costs.emulated_ns * _COLD_SHARE)
        libraries = settings.catalog.specs.values()
        self._bits = {library.name: 1 << place for place, library in enumerate(libraries)}
        self._hides = {
            library.name: sum(self._bits.get(name, 0) for name in {library.name, *library.hides})
            for library in libraries
        }
        self.wait_libs = sum(self._bits.get(name, 0) for name in settings.catalog.runtimes)
        """The bits of the parallel libraries."""
        self._rank_libs = settings.catalog.with_role(Role.RANKS)
        self._around_gpu_waits = sum(self._bits.get(name, 0) for name in settings.catalog.with_role(Role.RANKS, *GPU))
        self.functions: list[NumberedFunction] = []
        """By number. The collector reads it: a number is used again only when no process's rows can name it."""
        self.points: dict[int, Point] = {}
        self._cost_ns: dict[int, int] = {}
        """What the kernel's record of each point says, which is slower to read."""
        self._sets: dict[Hashable, PointSet] = {}
        self._numbers: dict[tuple[str, str], int] = {}
        self._points_of: dict[int, tuple[Tenant, set[int]]] = {}
        """For each function number in use: whose share it counts against, and its points."""
        self._free_numbers: list[int] = []
        self._free_points: list[int] = []
        self._number_shares = settings.shares(MAX_FUNCTIONS, WHOLE_FILES)
        self._point_shares = settings.shares(MAX_POINTS - calibration.POINTS, WHOLE_FILES)
        self._sampling_jobs: Counter[int] = Counter()

    @property
    def function_count(self) -> int:
        return len(self._points_of)

    def all_libs_but(self, libs: Collection[str]) -> int:
        """As the probes' bit mask."""
        return sum(bit for name, bit in self._bits.items() if name not in libs)

    def acquire(self, key: Hashable, timing: int, concerns: int) -> PointSet:
        """The set with this key, which is empty if it is new. Each call needs a `release`."""
        found = self._sets.get(key) or self._sets.setdefault(key, PointSet(key, timing, concerns))
        found.users += 1
        return found

    def release(self, point_set: PointSet) -> None:
        point_set.users -= 1
        if not point_set.users:
            del self._sets[point_set.key]
            for index in point_set.points:
                self._remove(index)

    def add(self, point_set: PointSet, wanted: Sequence[Wanted], tenant: Tenant) -> list[int]:
        """Makes a probe point for each function, and returns their indices. With TableFull, it makes none."""
        new_names = {(each.api.lib, each.api.name) for each in wanted}.difference(self._numbers)
        if not self._number_shares.fits(tenant, len(new_names)):
            raise TableFull(f"{MAX_FUNCTIONS:,} functions", self._shared_node)
        if not self._point_shares.fits(tenant, len(wanted)):
            raise TableFull(f"{MAX_POINTS:,} places", self._shared_node)
        return [self._add(point_set, each, tenant) for each in wanted]

    def _add(self, point_set: PointSet, wanted: Wanted, tenant: Tenant) -> int:
        api, placement, flags = wanted
        record = PointRecord(
            flags=flags | _flags(api, placement, api.lib in self._rank_libs),
            timing_mask=point_set.concerns,
            timing=point_set.timing,
            errors=Errors[(api.errors or "none").upper()],
            benign=api.benign,
            outer_libs=self._around_gpu_waits * waits_for_gpu(api.lib, api.name, api.category),
            lib=self._bits[api.lib],
            hides=self._hides[api.lib],
            sp_delta=placement.sp_delta,
            exit_sp_delta=placement.exit_sp_delta,
            exit_result=placement.exit_result,
            step_ns=min(self._costs.step_ns, _LONGEST_STEP_NS) * placement.entry_stepped,
            text_start=placement.text[0],
            text_end=placement.text[1],
        )
        self._set_readers(record, api)
        # Nothing can fail from here on, so a bad function leaves nothing half made.
        index = self._free_points.pop() if self._free_points else len(self.points) + calibration.POINTS
        self._point_shares.take(tenant)
        record.function = number = self._number(api, tenant)
        known = self.functions[number]
        step_ns = max(known.step_ns, record.step_ns)
        self.functions[number] = known._replace(has_rows=not flags & PointFlag.SILENT, step_ns=step_ns)
        record.sampled = self._sampling_jobs[number] > 0
        self._maps.points[index] = record
        self._points_of[number][1].add(index)
        at_return = placement.timed and not placement.at_exits
        probe = Probe(index, placement.entry, at_return, placement.returns, placement.tail_calls, placement.shared)
        self.points[index] = point_set.points[index] = Point(probe, number, api, placement.stepped, tenant)
        self.price({index: 1})
        return index

    def _set_readers(self, record: PointRecord, api: Api) -> None:
        """The reader of a logged value runs first, and then hands over to the function's own."""
        config, value = api.reader_config, api.value
        if config:
            settings = bytes(SETTINGS[config.reader](**config.settings))
            assert len(settings) <= 8 * VALUE_SETTINGS_WORD
            ctypes.memmove(
                ctypes.addressof(record) + field_bytes(PointRecord, "settings").start, settings, len(settings)
            )
            record.reader = self._programs.reader(config.reader)
        if value:
            shape = SOURCES.index(value.source), value.argument, value.bytes, value.signed, value.steady
            settings = bytes(ValueSettings(*shape, record.reader, bool(config and config.at_return)))
            record.settings[VALUE_SETTINGS_WORD] = int.from_bytes(settings, "little")
            record.reader = self._programs.reader("value")

    def _number(self, api: Api, tenant: Tenant) -> int:
        number = self._numbers.get((api.lib, api.name))
        if number is None:
            if not self._free_numbers:
                self._free_numbers.append(len(self.functions))
                self.functions.append(NumberedFunction(api))
            self._numbers[api.lib, api.name] = number = self._free_numbers.pop()
            self._number_shares.take(tenant)
            self._points_of[number] = tenant, set()
            self.functions[number] = NumberedFunction(api)
        elif self.functions[number].api.binding and not api.binding:
            self.functions[number] = self.functions[number]._replace(api=api)
        return number

    def _remove(self, index: int) -> None:
        point = self.points.pop(index)
        del self._cost_ns[index]
        self._free_points.append(index)
        self._point_shares.give_back(point.tenant)
        tenant, points = self._points_of[point.function]
        points.remove(index)
        if not points:
            del self._points_of[point.function], self._numbers[point.api.lib, point.api.name]
            self._free_numbers.append(point.function)
            self._number_shares.give_back(tenant)

    def price(self, links: Mapping[int, int]) -> None:
        """Sets what the budget charges for a hit on some points, given how many links each has."""
        reader_ns = round(self._costs.emulated_ns * _READER_SHARE)
        for index, count in links.items():
            _, number, api, stepped, _ = self.points[index]
            cost_ns = self._costs.of_call(stepped, count) + reader_ns * bool(api.reader_config or api.value)
            if cost_ns != self._cost_ns.get(index):
                self._maps.points[index].cost_ns = self._cost_ns[index] = cost_ns
                dearest_ns = max(map(self._cost_ns.__getitem__, self._points_of[number][1]))
                self.functions[number] = self.functions[number]._replace(cost_ns=dearest_ns)

    def sharing_exits(self, index: int) -> list[Point]:
        """This point, and those of its file that have an exit in common with it, or with one of those."""
        points = next(each.points for each in self._sets.values() if index in each.points)
        others = {each: {*point.probe.exits, *point.probe.tail_calls} for each, point in points.items()}
        found, exits = [index], others.pop(index)
        while joined := [each for each, own in others.items() if not exits.isdisjoint(own)]:
            found += joined
            exits = exits.union(*map(others.pop, joined))
        return [points[each] for each in found]

    def points_of(self, functions: Iterable[int]) -> set[int]:
        return {index for each in functions if each in self._points_of for index in self._points_of[each][1]}

    def count_sampling(self, functions: Collection[int], jobs: int) -> None:
        """One more job samples these functions, or one fewer. While any does, each hit looks its own job up."""
        for function in functions:
            self._sampling_jobs[function] += jobs
            for index in self.points_of([function]):
                self._maps.points[index].sampled = self._sampling_jobs[function] > 0


def _flags(api: Api, placement: Placement, communicates: bool) -> int:
    config = api.reader_config
    conditions = {
        PointFlag.RUNS_USER_CODE: api.runs_user_code,
        PointFlag.CALLS_BACK: api.calls_back and not api.binding,
        PointFlag.INNER: api.inner,
        PointFlag.BINDING: api.binding,
        PointFlag.SIZED: api.sized,
        PointFlag.POLL: api.category == "poll",
        PointFlag.COMMUNICATES: communicates,
        PointFlag.CHEAP: api.worth == 0,
        PointFlag.AT_EXITS: placement.at_exits,
        PointFlag.UNTIMED: not placement.timed,
        # A return probe learns the caller for nothing.
        PointFlag.CALLER: placement.at_exits or not placement.timed or api.inner,
        PointFlag.READ_RETURN: (config and config.at_return) or (api.value and api.value.steady),
        PointFlag.MAY_RECURSE: api.own,
        PointFlag.STATUS: api.errors == "nonzero",
    }
    return sum(flag for flag, holds in conditions.items() if holds)
