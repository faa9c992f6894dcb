"""Turns a process's rows in the kernel into the profile's function rows, with estimates for the sampled ones."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

from ebpf_trace.abi.cuda import DIRECTIONS
from ebpf_trace.catalog.load import Catalog
from ebpf_trace.catalog.model import Api
from ebpf_trace.catalog.roles import Role
from ebpf_trace.kernel.c_types import field_bytes
from ebpf_trace.kernel.constants import SIZE_BUCKETS, WINDOW_UNIT_BITS, DetailKind
from ebpf_trace.kernel.maps import Maps
from ebpf_trace.kernel.records import Row
from ebpf_trace.profile.histogram import LATENCY, Buckets
from ebpf_trace.profile.model import FunctionRow
from ebpf_trace.tracing.budget.estimates import Sample, Tally, busy_threads
from ebpf_trace.tracing.budget.policy import Gaps
from ebpf_trace.tracing.read.kernel_records import KernelRecords
from ebpf_trace.tracing.traced_process import NumberedFunction

ALL_ONES = 2**64 - 1
_SPINNING = 0.05
"""Polls run back to back if the short gaps between them add up to this share of their probes' cost."""
_SIZES, _LATENCY = field_bytes(Row, "sizes"), field_bytes(Row, "latency")
_FASTEST = field_bytes(Row, "inverted_fastest_ns")


def error_name(catalog: Catalog, api: Api, code: int) -> str:
    """The kernel keeps a result's low 32 bits, without their sign."""
    return catalog.specs[api.lib].error_name(code - (code >> 31 << 32) if code > 0 else code)


class RowBuilder:
    def __init__(self, catalog: Catalog, maps: Maps, functions: Sequence[NumberedFunction]) -> None:
        self._catalog = catalog
        self._maps = maps
        self._functions = functions
        self._threading_libs = catalog.with_role(Role.THREADS)
        self._rank_libs = catalog.with_role(Role.RANKS)

    def rows(self, records: KernelRecords, missed: bool, paused_ns: int, brief: bool) -> Iterator[FunctionRow]:
        """`missed` says that some of the process's calls found no record. A `brief` row has no sizes."""
        process, functions, details = records.process, self._functions, records.details
        traced = process.traced
        codes: dict[int, dict[str, int]] = defaultdict(dict)
        for function, code, (calls, *_) in details[DetailKind.ERROR]:
            codes[function][error_name(self._catalog, functions[function].api, code)] = calls
        directions: dict[int, dict[str, int]] = defaultdict(dict)
        for function, direction, (_, _, size, _) in details[DetailKind.DIRECTION]:
            if size:  # Copies of unknown size would read as 0 bytes.
                directions[function][DIRECTIONS[direction]] = size
        doubtful = {
            function
            for function, address, _ in details[DetailKind.CALLER]
            if (libs := process.sites.known[address, False].libs)
            and self._is_librarys_own(functions[function].api, libs)
        }
        values: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for function, bucket, (calls, *_) in details[DetailKind.VALUE]:
            values[function].append((bucket, calls))
        inexact_libs = traced.inexact | traced.late

        copies = [self._maps.rows.copy(index) for index in records.rows]
        sampled = {
            function: gaps
            for function in records.gaps
            if (gaps := records.gaps_of(functions[function].api.lib, function))
        }
        # A process may have made all of its calls of a function between the sampling windows.
        copies += (
            Row(function=function)
            for function in sorted(sampled.keys() - {record.function for record in copies})
            if functions[function].api.lib in traced.libraries and functions[function].has_rows
        )
        # Ranks run the same code, so what the probes cost one between its calls does not make it wait for the others.
        rank_cost_ns = sum(
            record.window_calls * functions[record.function].cost_ns
            for record in (copies if sampled else ())
            if functions[record.function].api.lib in self._rank_libs
        )
        for record in copies:
            function = record.function
            api = functions[function].api
            raw = bytes(record)
            min_ns, max_ns = min(record.inverted_min_ns ^ ALL_ONES, record.max_ns), record.max_ns
            timed, latency = _histogram(raw[_LATENCY], LATENCY.index(min_ns), LATENCY.index(max_ns) + 1)
            abandoned = process.abandoned.get(function, 0) + records.cut_short.get(function, 0)
            untimed = record.untimed + abandoned
            if not (timed or untimed or record.missed or function in sampled):
                continue
            if record.first_error_calls:
                name = error_name(self._catalog, api, record.first_error & 0xFFFFFFFF)
                codes[function][name] = record.first_error_calls
            in_doubt = api.lib in inexact_libs or function in doubtful or (api.lib, api.name) in traced.partial
            start = traced.libraries.get(api.lib)
            sizes = _histogram(raw[_SIZES])[1] if api.sized and not brief else ()
            row = FunctionRow(
                api.lib,
                api.name,
                api.category,
                calls=timed + untimed,
                exact=not (missed or record.missed or in_doubt),
                errors=record.errors + record.first_error_calls if api.errors and timed else None,
                error_codes=codes.get(function, {}),
                total_ns=record.total_ns if timed else None,
                self_ns=max(min(record.total_ns - record.child_ns, record.total_ns), 0) if timed else None,
                min_ns=min_ns if timed else None,
                max_ns=max_ns if timed else None,
                latency=latency,
                untimed_calls=untimed,
                spin_ns=record.spin_ns,
                sized_bytes=record.bytes if api.sized else None,
                unsized_calls=record.unsized + abandoned if api.sized else 0,
                sizes=sizes,
                fastest=_fastest(raw, sizes) if sizes and api.lib in self._rank_libs else (),
                bytes_by_direction=directions.get(function, {}),
                values=tuple(sorted(values[function])) if function in values else (),
                observed_ns=max(records.until_ns - start.time_ns - paused_ns, 0) if start else 0,
                group=api.group,
                probe_ns=functions[function].cost_ns,
                step_ns=functions[function].step_ns,
            )
            if function in sampled:
                row = self._with_estimates(row, record, sampled[function], records, rank_cost_ns)
            yield row

    def _with_estimates(
        self, row: FunctionRow, record: Row, gaps: Gaps, records: KernelRecords, rank_cost_ns: int
    ) -> FunctionRow:
        """Marks a sampled row, and adds what its samples say of the whole run.

        `rank_cost_ns` is what the probes on all MPI and SHMEM functions cost the process in the windows.
        """
        # The time that the program paused recording for is in the gaps, and not in the observed time.
        gaps = gaps._replace(unprobed_ns=max(min(gaps.unprobed_ns, row.observed_ns), 1))
        last_calls = (record.window_calls - record.calls_before) & 0xFFFFFFFF
        last_ns = (record.window_ns - record.ns_before) & 0xFFFFFFFF
        busy_ns = Tally(record.window_ns, (record.units_squared << 2 * WINDOW_UNIT_BITS) + last_ns**2)
        threads = fewest = max(len(records.threads), records.process.threads, 1)
        # Most of a rank's threads never call MPI, and one thread starts a parallel region for its whole team.
        if row.category == "parallel" or row.lib in self._rank_libs:
            threads = min(busy_threads(busy_ns), threads)
            # If the probes came off late, one long call can look like several threads.
            fewest = min(busy_threads(busy_ns, record.max_ns), threads)
        api, cost_ns, _, step_ns = self._functions[record.function]
        calls_seen = Tally(record.window_calls, record.calls_squared + last_calls**2)
        outside_ns = rank_cost_ns - record.window_calls * cost_ns if row.lib in self._rank_libs else 0
        own_ns = cost_ns - step_ns
        sample = Sample(gaps, calls_seen, busy_ns, record.windows, row.untimed_calls, own_ns, threads, outside_ns)

        calls = unseen.plus(row.calls) if (unseen := sample.unseen_calls()) else None
        time = None
        if row.total_ns is not None or not row.calls:
            counted_ns = (row.total_ns or 0) + row.spin_ns
            spins = row.spin_ns > row.calls * cost_ns * _SPINNING
            limit_ns = max(threads * row.observed_ns, counted_ns)
            time = sample.unseen_ns(blocks=_may_block(api), spins=spins).plus(counted_ns).at_most(limit_ns)
            time = time._replace(least=min(time.least, max(fewest * row.observed_ns, counted_ns)))
        return replace(
            row,
            exact=False,
            sampled=True,
            observed_ns=max(row.observed_ns - gaps.unprobed_ns, 0),
            windows=gaps.windows,
            estimated_calls=calls.estimate if calls else None,
            estimated_ns=time.estimate if time else None,
            least_calls=round(calls.least) if calls else row.calls,
            least_ns=round(time.least) if time else None,
            most_ns=round(time.most) if time else None,
        )

    def _is_librarys_own(self, api: Api, callers: frozenset[str]) -> bool:
        """Whether a call from a file of these libraries was the library's own, and not the program's.

        Such a call is seen only when the call around it was not: filtered out, sampled, or older than the probes.
        """
        specs = self._catalog.specs
        # An OpenMP body that ends in a tail call returns into the runtime.
        if api.lib in self._threading_libs or api.own or specs[api.lib].system or specs[api.lib].embedded:
            return False
        return any(lib == api.lib or api.lib in specs[lib].hides for lib in callers)


def _may_block(api: Api) -> bool:
    """False for polls, clocks and queries, and for the point-to-point calls that only start a transfer."""
    return api.worth > (1 if api.category == "point-to-point" else 0)


def _fastest(raw: bytes, sizes: Buckets) -> Buckets:
    inverted_ns = memoryview(raw[_FASTEST]).cast("I")
    return tuple((bucket, max(inverted_ns[bucket] ^ 0xFFFFFFFF, 1)) for bucket, _ in sizes)


def _histogram(raw: bytes, first: int = 0, end: int = SIZE_BUCKETS) -> tuple[int, Buckets]:
    """Returns the sum of an array of 64-bit counts, and its buckets that are not 0.

    It unpacks only the buckets from `first` to `end` if all others are 0.
    """
    if not (raw.startswith(bytes(8 * first)) and raw.endswith(bytes(len(raw) - 8 * end))):
        first, end = 0, len(raw) // 8
    counts = memoryview(raw).cast("Q")[first:end].tolist()
    return sum(counts), tuple(compress(enumerate(counts, first), counts))
