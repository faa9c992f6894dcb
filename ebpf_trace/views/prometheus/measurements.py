"""Turns a job's processes into the current values of its metrics."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from ebpf_trace.analysis.efficiency import waiting
from ebpf_trace.profile import sums
from ebpf_trace.profile.histogram import LATENCY
from ebpf_trace.profile.merge import totals
from ebpf_trace.profile.model import FunctionRow, Process
from ebpf_trace.text import printable
from ebpf_trace.views.prometheus import metrics, quiet, split
from ebpf_trace.views.prometheus.limits import Limits
from ebpf_trace.views.prometheus.metrics import Labels, Values
from ebpf_trace.views.times import age_ns, identity

OTHER = "other"

_LABEL_CHARACTERS = 200
# A younger call is exported without its name, which would differ at each scrape and be a new series each time.
_NAMED_AGE_NS = 10**9


class Kind(Enum):
    """What a group of series is about. The value is the labels that name one."""

    RANK = ("rank",)
    FUNCTION = ("lib", "function", "category")
    KERNEL = ("kernel",)
    REGION = ("region",)
    REGION_FUNCTION = ("region", "lib", "function")

    def labels(self, *values: str) -> Labels:
        return tuple(zip(self.value, map(label_value, values), strict=True))

    @property
    def other(self) -> Labels:
        return tuple((name, OTHER) for name in self.value)

    def series(self, limits: Limits) -> int:
        """The most series that one group can have. All are reserved at once, so a later mark or estimate has room."""
        histogram = len(limits.bounds_ns) + 3
        return {"RANK": 4, "FUNCTION": histogram + 8, "KERNEL": 2, "REGION": 3, "REGION_FUNCTION": 1}[self.name]


@dataclass(frozen=True, slots=True)
class Measurement:
    kind: Kind
    labels: Labels
    source: Hashable
    """Identifies what was measured. Sources may share labels, such as processes that have the same rank in turn."""
    counters: Values
    gauges: Values = field(default_factory=dict)
    """If several measurements share labels, the largest gauge is exported."""
    gauge_labels: Labels = ()
    split: Values = field(default_factory=dict)
    """A rank's counters that split.py counts and finds room for."""


def label_value(text: str) -> str:
    return printable(text)[:_LABEL_CHARACTERS]


def measure(processes: Sequence[Process], limits: Limits) -> Iterator[Measurement]:
    """Yields the job's measurements, in the order in which they should be given series."""
    ranks_first = sorted((p for p in processes if not p.folded), key=lambda p: (p.rank is None, p.rank or 0))
    yield from (_rank(p) for p in ranks_first if p.rank is not None or p.functions or p.in_flight)
    edges = [LATENCY.index(bound) for bound in limits.bounds_ns]
    for row in totals(processes):
        yield _function(row, edges)
    for kernel in sorted(sums.kernels(processes), key=lambda kernel: -kernel.calls):
        counters: Values = {(metrics.KERNEL_LAUNCHES, 0): kernel.calls, (metrics.KERNEL_TIME, 0): kernel.total_ns}
        yield Measurement(Kind.KERNEL, Kind.KERNEL.labels(kernel.name), (kernel.lib, kernel.name), counters)
    yield from _regions(processes)


def job_gauges(processes: Sequence[Process]) -> Iterator[tuple[Labels, Values]]:
    running = Counter(p.timing for p in processes if not p.ended and not p.folded)
    for timing in ("return", "exits") if running["exits"] else ("return",):
        yield (("timing", timing),), {(metrics.PROCESSES, 0): running[timing]}
    if sizes := [p.world_size for p in processes if p.world_size is not None]:
        yield (), {(metrics.WORLD_SIZE, 0): max(sizes)}
    if overheads := [p.overhead for p in processes if p.overhead is not None and not p.ended]:
        yield (), {(metrics.OVERHEAD, 0): max(overheads)}
    if values := quiet.job_gauges(processes):
        yield (), values


JOB_GAUGES = 6


def _rank(process: Process) -> Measurement:
    labels = Kind.RANK.labels("" if process.rank is None else str(process.rank))
    if process.ended:
        return Measurement(Kind.RANK, labels, identity(process), _waiting(process), split=split.measure(process))
    waits = (call for call in process.in_flight if not call.runs_user_code)
    call = max(waits, key=lambda call: age_ns(call, process), default=None)
    oldest_ns = age_ns(call, process) if call else 0
    named: Labels = ()
    if call and oldest_ns >= _NAMED_AGE_NS:
        peer = "" if call.peer is None else str(call.peer)
        named = (*Kind.FUNCTION.labels(call.lib, call.name, call.category), ("peer", peer))
    gauges: Values = {(metrics.OLDEST_CALL, 0): oldest_ns}
    return Measurement(Kind.RANK, labels, identity(process), _waiting(process), gauges, named, split.measure(process))


def _waiting(process: Process) -> Values:
    best = waiting(process)
    if best is None:
        return {(metrics.RANK_OBSERVED, 0): process.observed_ns}
    measured_ns = best.waiting_ns
    if best.sampled:
        rows = tuple(replace(row, sampled=False) for row in process.functions)
        calls = tuple(call for call in process.in_flight if not call.sampled)
        measured = waiting(replace(process, functions=rows, in_flight=calls, active_ns=None))
        measured_ns = min(measured.waiting_ns, measured_ns) if measured else 0
    return {
        # The time before Init has been counted by then, and a counter cannot fall.
        (metrics.RANK_OBSERVED, 0): max(best.window_ns, (waiting(replace(process, active_ns=None)) or best).window_ns),
        (metrics.RANK_WAIT, 0): measured_ns,
        (metrics.RANK_MISSED_WAIT, 0): best.waiting_ns - measured_ns,
    }


def _function(row: FunctionRow, edges: Sequence[int]) -> Measurement:
    counters: Values = {(metrics.DURATION, metrics.SUM): row.total_ns or 0}
    for index, number in row.latency:
        part = (metrics.DURATION, bisect_left(edges, index))
        counters[part] = counters.get(part, 0) + number
    seen_ns = (row.total_ns or 0) + row.spin_ns
    known = {
        metrics.ERRORS: row.errors,
        metrics.BYTES: None if row.unsized_calls and not row.sized_bytes else row.sized_bytes,
        metrics.UNTIMED: row.untimed_calls or None,
        metrics.UNSIZED: row.unsized_calls or None,
        metrics.SPIN: row.spin_ns or None,
        metrics.MISSED_CALLS: max(sums.best_calls(row) - row.calls, 0) if row.sampled else None,
        metrics.MISSED_TIME: max(sums.best_ns(row) - seen_ns, 0) if row.sampled and row.total_ns is not None else None,
    }
    counters.update({(metric, 0): value for metric, value in known.items() if value is not None})
    gauges: Values = {} if row.exact and not row.sampled else {(metrics.INEXACT, 0): 1}
    labels = Kind.FUNCTION.labels(row.lib, row.name, row.category)
    reason: Labels = (("reason", "sampled" if row.sampled else "missed"),)
    if bounds := ["calls"] * sums.calls_are_bound(row) + ["time"] * sums.time_is_bound(row):
        reason += (("lower_bound", ",".join(bounds)),)
    return Measurement(Kind.FUNCTION, labels, (row.lib, row.name), counters, gauges, reason)


def _regions(processes: Sequence[Process]) -> Iterator[Measurement]:
    regions = sorted(sums.regions(processes), key=lambda region: -region.total_ns)
    for region in regions:
        path = (*region.parents, region.name)
        counters: Values = {(metrics.REGION_CALLS, 0): region.calls, (metrics.REGION_TIME, 0): region.total_ns}
        gauges: Values = {} if region.exact else {(metrics.REGION_INEXACT, 0): 1}
        yield Measurement(Kind.REGION, Kind.REGION.labels("/".join(path)), path, counters, gauges)
    pairs = [((*region.parents, region.name), call) for region in regions for call in region.functions]
    for path, call in sorted(pairs, key=lambda pair: -pair[1].total_ns):
        labels = Kind.REGION_FUNCTION.labels("/".join(path), call.lib, call.name)
        counters = {(metrics.REGION_FUNCTION_TIME, 0): call.total_ns}
        yield Measurement(Kind.REGION_FUNCTION, labels, (path, call.lib, call.name), counters)
