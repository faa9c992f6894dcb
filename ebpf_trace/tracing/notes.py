"""The sentences that tell a profile's reader what its numbers do not."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from ebpf_trace.errors import TraceError
from ebpf_trace.kernel.constants import MAX_DEPTH, REGIONS_OF_A_PROCESS
from ebpf_trace.kernel.maps import Limits
from ebpf_trace.profile.model import Process
from ebpf_trace.profile.names import UNNAMED_REGION, short_name
from ebpf_trace.text import printable
from ebpf_trace.tracing.jobs import JobLabels

K = TypeVar("K")
V = TypeVar("V")

_MOST_NOTES = 100
_MOST_JOBS = 1024
_MANY_CALLS = 100


class Notes:
    """Each sentence is kept once. In a long run the newest push the oldest out. Any thread may use it."""

    def __init__(self) -> None:
        self._all: dict[str, None] = {}
        self._for_all: dict[str, None] = {}
        self._by_job: dict[JobLabels, dict[str, None]] = {}
        self._lock = threading.Lock()

    def add(self, note: str, about: Process | None = None) -> None:
        """A note `about` a process may be shown to that process's owner."""
        note = printable(note)
        with self._lock:
            _put(self._all, note, None, _MOST_NOTES)
            if about:
                job = JobLabels.of(about)
                _put(_put(self._by_job, job, self._by_job.get(job, {}), _MOST_JOBS), note, None, _MOST_NOTES)

    def add_for_all(self, note: str) -> None:
        """For a note that concerns every job, and names none."""
        self.add(note)
        with self._lock:
            self._for_all[printable(note)] = None

    def about(self, job: JobLabels) -> list[str]:
        with self._lock:
            return [*self._for_all, *self._by_job.get(job, ())]

    def forget(self, job: JobLabels) -> None:
        with self._lock:
            self._by_job.pop(job, None)

    def __iter__(self) -> Iterator[str]:
        with self._lock:
            return iter(list(self._all))


def _put(table: dict[K, V], key: K, value: V, most: int) -> V:
    table[key] = value
    if len(table) > most:
        del table[next(iter(table))]
    return value


def of_failure(pid: int | None, failed_to: str, error: Exception) -> str:
    """For an error that nobody foresaw. It costs one process this note, and the other processes nothing."""
    cause = error.cause if isinstance(error, TraceError) else f"{type(error).__name__}: {error}"
    return f"PID {pid} could not be {failed_to} ({cause[:200].rstrip('.')})."


def listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def of_losses(lost: Mapping[str, int], limits: Limits, shared_node: bool = False) -> Iterator[str]:
    """For each kind of loss, the limit that was met and the option that raises it."""
    share = ", of which a job gets a share" * shared_node
    reasons = {
        "table_full": (
            f"were not recorded: the tables hold {limits.processes:,} processes and {limits.rows:,} rows{share}. "
            "Raise --max-processes or --max-rows."
        ),
        "threads_full": f"were not recorded: the table holds {limits.threads:,} threads{share}. Raise --max-threads.",
        "details_full": "are missing from call sites, peers, kernels or error codes. Raise --max-rows.",
        "too_deep": f"were not recorded: they were nested more than {MAX_DEPTH} deep.",
        "timeline_full": "are missing from the timeline, which could not keep up. Raise --slower-than.",
        "regions_full": f"went to an outer region: a process can have {REGIONS_OF_A_PROCESS} regions.",
    }
    return (f"Some calls {text}" for reason, text in reasons.items() if lost.get(reason))


def of_steps(processes: Sequence[Process]) -> Iterator[str]:
    """Names the functions whose calls are many, and no longer than the single step that was taken out of them."""
    rows = (row for process in processes for row in process.functions if row.calls >= _MANY_CALLS)
    steps_ns = {row.name: row.step_ns for row in rows if row.step_ns and (row.p50_ns or row.step_ns) < row.step_ns}
    if steps_ns:
        yield (
            f"The kernel single-steps the probe on {listed(sorted(steps_ns))}. That takes about "
            f"{max(steps_ns.values()) / 1000:.0f} us, which is taken out of each call, so shorter times are rough."
        )


def of_markers(processes: Sequence[Process]) -> Iterator[str]:
    if any(process.unpaired_markers for process in processes):
        yield (
            "Some region markers had no partner: a region was never ended, or was ended with no beginning since "
            "tracing started. The profile counts them as unpaired_markers."
        )
    if unread := sorted({short_name(name) for process in processes for name in process.unread_markers}):
        yield f"Some region markers could not be read, so their regions are missing: {listed(unread)}."
    if any(region.name.startswith(UNNAMED_REGION) for process in processes for region in process.regions):
        yield (
            "Some regions are named after the place where they begin, as their markers did not say which they are. "
            "That happens with a Score-P filter, and while GEOPM is not measuring. One place may stand for several."
        )
    if any(process.paused_ns for process in processes):
        yield "The program paused recording. Calls that began during a pause, and its time, are left out."
