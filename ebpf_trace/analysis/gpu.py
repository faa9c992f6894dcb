"""What the host's calls to a GPU runtime say about a job. The GPU itself is not seen."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ebpf_trace.analysis import words
from ebpf_trace.analysis.efficiency import waiting
from ebpf_trace.catalog.gpu import gpu_runtime
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.profile.histogram import SIZE, count
from ebpf_trace.profile.jobs import Job
from ebpf_trace.profile.model import Finding, FunctionRow, Process
from ebpf_trace.profile.sums import best_calls, best_ns, unknown_ns

STARVED_SHARE = 0.8
STARVED_NS = 1_000_000_000
STARVED_LAUNCHES = 5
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
            platforms[platform].append(_GpuProcess(process, _layer(rows, above_driver=False), rows))
    for platform, users in platforms.items():
        yield from _failing(platform, users)
        yield from _starved(users)
        yield from _churn(users)
        yield from _tiny_copies(users)


def _layer(rows: Sequence[FunctionRow], above_driver: bool) -> Sequence[FunctionRow]:
    """The rows of the driver, or of the runtime above it. If that layer has none, those of the other."""
    return [row for row in rows if gpu_runtime(row.lib).above_driver == above_driver] or rows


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
        for row in _layer([row for row in user.all_rows if _failures(row)], above_driver=True):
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


def _starved(users: Sequence[_GpuProcess]) -> Iterator[Finding]:
    """Finds hosts that hardly ever wait for their GPU.

    A host that keeps its GPU busy has to wait for it: in a sync, in a blocking copy, or in a launch into a full queue.
    """
    starved, sampled = [], False
    all_launches = all_outside_ns = all_window_ns = 0
    for user in users:
        process = user.process
        launches = sum(best_calls(row) for row in user.rows if row.category == "launch")
        polls = sum(best_calls(row) for row in user.rows if row.name in gpu_runtime(row.lib).queries)
        timed = all(row.total_ns is not None for row in user.rows if row.category in ("launch", "sync", "copy"))
        if launches < STARVED_LAUNCHES or polls > 10 * launches or not timed:
            continue
        # The GPU may well work while its host is in MPI.
        wait = waiting(process)
        window_ns = wait.useful_ns if wait else process.observed_ns
        window_ns -= sum(best_ns(row) for row in user.rows if row.name in gpu_runtime(row.lib).start_up)
        inside_ns = sum(best_ns(row) for row in user.rows if row.name not in gpu_runtime(row.lib).start_up)
        inside_ns += sum(map(unknown_ns, user.rows)) + (round(wait.unknown_ns) if wait else 0)
        running = (call for call in process.in_flight if call.lib in with_role(Role.GPU_RUNTIME))
        inside_ns += max((call.age_ns or 0 for call in running), default=0)
        if window_ns - inside_ns >= max(STARVED_NS, STARVED_SHARE * window_ns):
            starved.append(process)
            sampled |= any(row.sampled for row in user.rows)
            all_launches += launches
            all_outside_ns += window_ns - inside_ns
            all_window_ns += window_ns
    if starved:
        share, rate = all_outside_ns / all_window_ns, all_launches * 1e9 / all_window_ns
        text = (
            f"the GPU of {words.who(starved)} looks starved: for {share:.0%} of the time the host neither submits "
            f"work nor waits for it ({rate:,.{1 if rate < 10 else 0}f} launches a second)"
        )
        yield words.finding("gpu_starved", text, starved, sampled, outside_share=share, launches_per_s=rate)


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
