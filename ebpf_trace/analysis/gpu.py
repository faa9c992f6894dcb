"""What the host's calls to a GPU runtime say about a job."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ebpf_trace.analysis import words
from ebpf_trace.analysis.gpu_waits import gpu_layer
from ebpf_trace.analysis.starved import starved
from ebpf_trace.catalog.gpu import gpu_runtime
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.profile.histogram import SIZE, count
from ebpf_trace.profile.jobs import Job
from ebpf_trace.profile.model import Finding, FunctionRow, Process
from ebpf_trace.profile.sums import best_calls, best_ns

CHURN_PAIRS = 100
TINY_BYTES = 4096
TINY_COPIES = 500
OFTEN_PER_S = 50
COSTLY_SHARE = 0.05
"""Churn and tiny copies are findings if they reach `OFTEN_PER_S`, or take this share of the window."""


@dataclass(frozen=True, slots=True)
class _GpuProcess:
    """A process and its calls to one GPU platform."""

    process: Process
    rows: Sequence[FunctionRow]
    """The driver's rows if it was traced, else the runtime's. Using both would count each call twice."""
    all_rows: Sequence[FunctionRow]

    def frequent(self, calls: int, rows: Iterable[FunctionRow]) -> bool:
        window_ns = self.process.observed_ns
        costly = sum(map(best_ns, rows)) >= COSTLY_SHARE * window_ns
        return window_ns > 0 and (costly or calls * 1e9 >= OFTEN_PER_S * window_ns)


def gpu(job: Job) -> Iterator[Finding]:
    """The kinds of these findings start with `cuda_` whatever the platform, because scripts test for them."""
    platforms: dict[str, list[_GpuProcess]] = defaultdict(list)
    for process in job.processes:
        by_platform = defaultdict(list)
        for row in process.functions:
            if row.lib in with_role(Role.GPU_RUNTIME):
                by_platform[gpu_runtime(row.lib).platform].append(row)
        for platform, rows in by_platform.items():
            platforms[platform].append(_GpuProcess(process, gpu_layer(rows), rows))
    for platform, users in platforms.items():
        yield from _failing(platform, users)
        yield from starved(job, [(user.process, user.rows) for user in users])
        yield from _churn(users)
        yield from _tiny_copies(users)


def _failures(row: FunctionRow) -> dict[str, int]:
    runtime = gpu_runtime(row.lib)
    if not row.errors or row.name in runtime.expected_to_fail:
        return {}
    codes = {**row.error_codes, "": row.errors - sum(row.error_codes.values())}
    return {code: number for code, number in codes.items() if number > 0 and code not in runtime.harmless_errors}


def _failing(platform: str, users: Sequence[_GpuProcess]) -> Iterator[Finding]:
    failures: Counter[tuple[str, str]] = Counter()
    failed, sampled = [], False
    for user in users:
        # The runtime passes the driver's failures on, and its name for the call is the one in the source.
        for row in gpu_layer([row for row in user.all_rows if _failures(row)], above_driver=True):
            failures.update({(row.name, code): number for code, number in _failures(row).items()})
            failed.append(user.process)
            sampled |= row.sampled
    if failures:
        named = [
            f"{name} {'once' if number == 1 else f'{number:,} times'}" + (f" with {code}" if code else "")
            for (name, code), number in failures.most_common(3)
        ]
        if rest := failures.total() - sum(number for _, number in failures.most_common(3)):
            named.append(f"and {rest:,} more")
        text = f"{platform} calls fail in {words.who(failed)}: {', '.join(named)}"
        yield words.finding("cuda_errors", text, failed, sampled, errors=failures.total())


def _churn(users: Sequence[_GpuProcess]) -> Iterator[Finding]:
    churning, rows, all_pairs = [], [], 0
    for user in users:
        allocations = [row for row in user.rows if row.name in gpu_runtime(row.lib).allocations]
        releases = [row for row in user.rows if row.name in gpu_runtime(row.lib).releases]
        pairs = min(sum(map(best_calls, allocations)), sum(map(best_calls, releases)))
        if pairs >= CHURN_PAIRS and user.frequent(pairs, allocations + releases):
            churning.append(user.process)
            rows += allocations + releases
            all_pairs += pairs
    if churning:
        function = max((row for row in rows if row.name in gpu_runtime(row.lib).allocations), key=best_calls).name
        share = _share(rows, churning)
        text = (
            f"allocation churn in {words.who(churning)}: {all_pairs:,} buffers are allocated by "
            f"{function}{words.site(churning, function)} and freed again, in {words.percent(share)} of the time; "
            "reuse them, or take them from a pool"
        )
        sampled = any(row.sampled for row in rows)
        yield words.finding("cuda_churn", text, churning, sampled, pairs=all_pairs, time_share=share)


def _tiny(row: FunctionRow) -> int:
    seen = sum(number for index, number in row.sizes if index <= SIZE.index(TINY_BYTES))
    return seen * best_calls(row) // max(row.calls, count(row.sizes), 1)


def _tiny_copies(users: Sequence[_GpuProcess]) -> Iterator[Finding]:
    copying, rows = [], []
    for user in users:
        copies = [row for row in user.rows if row.name in gpu_runtime(row.lib).copies]
        tiny = sum(map(_tiny, copies))
        # If a function also makes large copies, its time cannot be blamed on the tiny ones.
        only_tiny = [row for row in copies if _tiny(row) == best_calls(row)]
        if tiny >= TINY_COPIES and 2 * tiny > sum(map(best_calls, copies)) and user.frequent(tiny, only_tiny):
            copying.append(user.process)
            rows += copies
    if copying:
        function = max(rows, key=_tiny).name
        tiny, total = sum(map(_tiny, rows)), sum(map(best_calls, rows))
        text = (
            f"many tiny copies in {words.who(copying)}: {tiny:,} of {total:,} carry {TINY_BYTES >> 10} KiB or less, "
            f"most of them in {function}{words.site(copying, function)}; batch them into fewer, larger ones"
        )
        sampled = any(row.sampled for row in rows)
        yield words.finding("cuda_tiny_copies", text, copying, sampled, tiny_copies=tiny, copies=total)


def _share(rows: Iterable[FunctionRow], processes: Iterable[Process]) -> float:
    return min(sum(map(best_ns, rows)) / sum(process.observed_ns for process in processes), 1.0)
