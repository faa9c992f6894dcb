"""What changed between two runs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from statistics import median

from ebpf_trace.analysis.breakdown import COMPUTE, START, Category, breakdown, is_communication
from ebpf_trace.analysis.efficiency import START_AND_END, waiting
from ebpf_trace.analysis.whole_run import Explanation, WholeRun, explain, whole_run, why_a_window
from ebpf_trace.profile import sums
from ebpf_trace.profile.merge import coverage
from ebpf_trace.profile.model import FunctionRow, Process, Profile, Region

NOISE_SHARE = 0.02
"""A change that costs less than this share of the earlier run's time is never a regression."""

_STEADY_CALLS = 5
"""A function that each process calls this often is taken to be part of the program's main loop."""
_AGREEMENT = 0.1

WHOLE, COMMUNICATION, OTHER_CALLS = "all", "communication", "other calls"
_NO_BOUNDS = (False, False)


@dataclass(frozen=True, slots=True)
class Run:
    """One side of a comparison. Times are means over the processes that made calls, without start and end."""

    profile: Profile
    """The profile's processes are left out, so that two large runs are never in memory at once."""
    coverage: str | None
    processes: int
    window_ns: float | None
    parts_ns: Mapping[str, float]
    functions: Mapping[tuple[str, str], FunctionRow]
    """Each function's row, summed over the processes."""
    hosts: Mapping[str, float | None]
    """The share of each host's time that is communication."""
    libraries: Mapping[str, frozenset[str]]
    waits_are_bound: bool = False
    """The time in communication is only a lower bound."""
    whole: WholeRun | None = None
    why_a_window: str | None = None
    """Why `whole` is None, as in "ends while the job is running"."""
    regions: Mapping[tuple[str, ...], Region] = field(default_factory=dict)
    """By path, summed over the processes."""

    def is_bound(self, key: tuple[str, str]) -> bool:
        return key in self.functions and sums.time_is_bound(self.functions[key])

    def share(self, time_ns: float) -> float | None:
        return time_ns / self.window_ns if self.window_ns else None

    def calls(self, key: tuple[str, str]) -> float:
        return sums.best_calls(self.functions[key]) / self.processes if key in self.functions else 0

    def time_ns(self, key: tuple[str, str]) -> float:
        return sums.best_ns(self.functions[key]) / self.processes if key in self.functions else 0


@dataclass(frozen=True, slots=True)
class Change:
    name: str
    before_ns: float
    after_ns: float
    scale: float
    """The factor that scales `after_ns` to the same work, or the same window, as `before_ns`."""
    before: FunctionRow | None = None
    after: FunctionRow | None = None
    bounds: tuple[bool, bool] = (False, False)
    """Whether `before_ns`, and `after_ns`, are only lower bounds."""

    @property
    def added_ns(self) -> float:
        return self.after_ns * self.scale - self.before_ns

    @property
    def growth(self) -> float | None:
        """The added time as a fraction of the earlier time. None if the earlier time was 0."""
        return self.added_ns / self.before_ns if self.before_ns else None

    @property
    def sampled(self) -> bool:
        return any(row.sampled for row in (self.before, self.after) if row)


@dataclass(frozen=True, slots=True)
class RegionChange:
    time: Change
    """Its name is the region's path."""
    calls: tuple[float, float]
    """The passes of a process, before and after."""
    exact: bool


@dataclass(frozen=True, slots=True)
class Comparison:
    before: Run
    after: Run
    work: float | None
    """The later run's work as a multiple of the earlier run's. None if the call counts do not show it."""
    parts: tuple[Change, ...]
    functions: tuple[Change, ...]
    """Sorted with the largest change first."""
    explanation: Explanation | None = None
    """For two whole runs, which are compared by their time and are not scaled."""
    regions: tuple[RegionChange, ...] = ()
    """Sorted likewise. They are only shown, and are never among the `regressions`."""

    def regressions(self, limit: float) -> list[Change]:
        """The changes that grew by more than the fraction `limit`.

        Compute is only what the calls leave over, so it is checked as part of the whole run and not by itself. Two
        whole runs are judged by their time alone: a call that takes longer may only be waiting.
        """
        if self.explanation:
            whole = (change for change in self.parts if change.name == WHOLE)
            return [change for change in whole if change.added_ns > limit * change.before_ns + 1]
        whole_ns = self.before.window_ns or sum(self.before.parts_ns.values())
        gated = [change for change in self.parts if change.name in (WHOLE, COMMUNICATION)] + list(self.functions)
        gated = [change for change in gated if not change.bounds[0]]  # Growth from a lower bound proves nothing.
        floor_ns = min(NOISE_SHARE, limit) * whole_ns
        # One nanosecond absorbs the rounding of the scale.
        return [change for change in gated if change.added_ns > max(floor_ns, limit * change.before_ns) + 1]


def compare(before: Run, after: Run) -> Comparison:
    work = _work(before, after)
    windows = before.window_ns / after.window_ns if before.window_ns and after.window_ns else None
    explanation = explain(before.whole, after.whole) if before.whole and after.whole else None
    scale = 1.0 if explanation else 1 / work if work else windows or 1.0
    names = (COMPUTE[1], COMMUNICATION, OTHER_CALLS) if windows else (COMMUNICATION, OTHER_CALLS)
    bounds = {COMMUNICATION: (before.waits_are_bound, after.waits_are_bound)}
    parts = [
        Change(
            name, before.parts_ns.get(name, 0), after.parts_ns.get(name, 0), scale, bounds=bounds.get(name, _NO_BOUNDS)
        )
        for name in names
    ]
    if explanation:
        parts.append(Change(WHOLE, explanation.before_ns, explanation.after_ns, scale))
    elif before.window_ns and after.window_ns and work:
        parts.append(Change(WHOLE, before.window_ns, after.window_ns, scale))
    functions = [
        Change(
            key[1],
            before.time_ns(key),
            after.time_ns(key),
            scale,
            before.functions.get(key),
            after.functions.get(key),
            (before.is_bound(key), after.is_bound(key)),
        )
        for key in {**before.functions, **after.functions}
        if all(run.functions[key].total_ns is not None for run in (before, after) if key in run.functions)
    ]
    functions.sort(key=lambda change: (-abs(change.added_ns), change.name))
    return Comparison(before, after, work, tuple(parts), tuple(functions), explanation, _regions(before, after, scale))


def _regions(before: Run, after: Run, scale: float) -> tuple[RegionChange, ...]:
    """There are none unless both runs have regions: the other may have been traced with --no-regions."""
    if not (before.regions and after.regions):
        return ()
    changes = []
    for path in {**before.regions, **after.regions}:
        old, new = (run.regions.get(path, Region("", 0, 0)) for run in (before, after))
        time = Change("/".join(path), old.total_ns / before.processes, new.total_ns / after.processes, scale)
        calls = (old.calls / before.processes, new.calls / after.processes)
        changes.append(RegionChange(time, calls, old.exact and new.exact))
    return tuple(sorted(changes, key=lambda change: (-abs(change.time.added_ns), change.time.name)))


def _part(category: Category) -> str:
    return COMPUTE[1] if category == COMPUTE else COMMUNICATION if is_communication(category) else OTHER_CALLS


def run_of(profile: Profile) -> Run:
    processes = [process for process in profile.processes if process.functions or process.in_flight]
    count = sum(process.folded or 1 for process in processes)
    timed = all(process.observed_ns for process in processes)
    by_host: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    parts_ns: dict[str, float] = defaultdict(float)
    for process in processes:
        for category, time_ns in breakdown(process).items():
            if category != START:
                parts_ns[_part(category)] += time_ns / count
                by_host[process.host or profile.host or ""][_part(category)] += time_ns
    if not timed and profile.start_time and profile.end_time > profile.start_time:
        in_calls_ns = parts_ns[COMMUNICATION] + parts_ns[OTHER_CALLS]
        parts_ns[COMPUTE[1]] = max((profile.end_time - profile.start_time) * 1e9 - in_calls_ns, 0)
    why = why_a_window(profile, processes)
    return Run(
        replace(profile, processes=()),
        coverage(profile),
        count,
        sum(parts_ns.values()) if timed or parts_ns[COMPUTE[1]] else None,
        parts_ns,
        {(row.lib, row.name): row for row in sums.functions(processes) if row.name not in START_AND_END},
        {
            host: parts[COMMUNICATION] / sum(parts.values()) if timed and any(parts.values()) else None
            for host, parts in by_host.items()
            if host
        },
        _libraries(processes),
        any(map(_waits_are_bound, processes)),
        None if why else whole_run(profile, processes),
        why,
        {(*region.parents, region.name): region for region in sums.regions(processes)},
    )


def _waits_are_bound(process: Process) -> bool:
    return any(row.sampled for row in process.functions) and (wait := waiting(process)) is not None and wait.is_bound


def _libraries(processes: Iterable[Process]) -> dict[str, frozenset[str]]:
    found = defaultdict(set)
    for library in {library for process in processes for library in process.libraries}:
        found[library.lib].add(f"{library.version} ({library.path})" if library.version else library.path)
    return {lib: frozenset(files) for lib, files in found.items()}


def _work(before: Run, after: Run) -> float | None:
    """Estimates the ratio of the two runs' work, if the main loop's functions agree on one ratio of call counts.

    Polls are left out, because their number measures waiting. A single function is believed only if its count is the
    same in both runs: twice the calls may be twice the work, or the same work done worse.
    """
    ratios = [
        after.calls(key) / before.calls(key)
        for key, row in before.functions.items()
        if row.category != "poll"
        and min(before.calls(key), after.calls(key)) >= _STEADY_CALLS
        and not any(sums.calls_are_bound(run.functions[key]) for run in (before, after))
    ]
    if not ratios:
        same = {key: before.calls(key) for key in before.functions} == {
            key: after.calls(key) for key in after.functions
        }
        return 1.0 if same and before.functions else None
    middle = median(ratios)
    agreeing = sum(abs(ratio / middle - 1) <= _AGREEMENT for ratio in ratios)
    return middle if 2 * agreeing > len(ratios) and (agreeing > 1 or middle == 1) else None
