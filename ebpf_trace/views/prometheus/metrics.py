"""The metrics: their names and meanings."""

from collections.abc import Sequence
from dataclasses import dataclass

Labels = tuple[tuple[str, str], ...]

SUM = -1
"""The part of a histogram that is its sum. Its other parts are numbered like its buckets."""


@dataclass(frozen=True, slots=True, eq=False)
class Metric:
    name: str
    kind: str
    help: str
    per_unit: int = 1
    """The divisor that is applied on export. Times stay whole nanoseconds until then, so that sums are exact."""
    by_state: bool = False
    """Its parts are numbered like `STATES`, and each is a series with that `state` label."""


Values = dict[tuple[Metric, int], float]
"""The values of one set of labels, by metric and part. Most metrics have only part 0."""


def _metric(name: str, kind: str, text: str, by_state: bool = False) -> Metric:
    return Metric(f"ebpf_trace_{name}", kind, text, 10**9 if name.endswith("_seconds") else 1, by_state)


DURATION = _metric("call_duration_seconds", "histogram", "Time from entry to return of the calls that were timed.")
BYTES = _metric("bytes", "counter", "Payload of the calls whose size was known.")
ERRORS = _metric("errors", "counter", "Calls that reported a failure.")
UNTIMED = _metric("untimed_calls", "counter", "Calls whose return was not seen. They are not in the histogram.")
UNSIZED = _metric("unsized_calls", "counter", "Calls whose payload was of unknown size.")
SPIN = _metric("spin_seconds", "counter", "Time between back-to-back polls.")
MISSED_CALLS = _metric(
    "estimated_missed_calls", "counter", "Calls made while probes were off: estimate or lower bound."
)
MISSED_TIME = _metric(
    "estimated_missed_seconds", "counter", "Time in calls while probes were off: estimate or lower bound."
)
INEXACT = _metric("inexact", "gauge", "1 for a function that was sampled, or whose calls may have been missed.")

RANK_OBSERVED = _metric("rank_observed_seconds", "counter", "How long the rank was traced, less MPI start and end.")
RANK_WAIT = _metric("rank_wait_seconds", "counter", "Measured time in communication, calls in flight included.")
RANK_MISSED_WAIT = _metric(
    "rank_estimated_missed_wait_seconds", "counter", "Estimate of the time in communication while probes were off."
)
OLDEST_CALL = _metric("oldest_call_age_seconds", "gauge", "Age of the rank's oldest call in flight, or 0 with none.")
RANK_QUIET = _metric("rank_quiet_seconds", "gauge", "Time since a waiting or quiet rank last made progress.")

RANK_STATE = _metric("rank_state_seconds", "counter", "Time of the rank's lead thread by state, from samples.", True)
RANK_OTHER_THREADS = _metric(
    "rank_other_threads_seconds", "counter", "Time of the rank's other threads by state, from samples.", True
)
RANK_PREEMPTED_BY_JOB = _metric(
    "rank_preempted_by_job_seconds", "counter", "The part of the time preempted in which the same job had the CPU."
)
RANK_SAMPLES = _metric("rank_samples", "counter", "Samples of the state of the rank's lead thread.")
RANK_PAGE_FAULTS = _metric("rank_page_faults", "counter", "Page faults of all the rank's threads.")

PROCESSES = _metric("processes", "gauge", "The job's running processes that are traced here, by how calls are timed.")
WORLD_SIZE = _metric("world_size", "gauge", "The job's ranks on all nodes.")
QUIET = _metric("quiet_seconds", "gauge", "Time since any of the job's ranks on this node made progress.")
STUCK = _metric("stuck_seconds", "gauge", "How long the job has been stuck, if this node alone can tell, or 0.")
OVERHEAD = _metric("estimated_overhead_ratio", "gauge", "Estimated slowdown of the job's most affected thread.")

KERNEL_LAUNCHES = _metric("kernel_launches", "counter", "Launches of a GPU kernel.")
KERNEL_TIME = _metric("kernel_launch_seconds", "counter", "Time spent enqueueing a GPU kernel, not running it.")
REGION_CALLS = _metric("region_calls", "counter", "Finished passes through a marked region.")
REGION_TIME = _metric("region_seconds", "counter", "Time in a marked region, with the regions inside it.")
REGION_INEXACT = _metric("region_inexact", "gauge", "1 for a region whose markers were sampled or missed.")
REGION_FUNCTION_TIME = _metric("region_function_seconds", "counter", "Time in a function, by innermost region.")

GPU_INFO = _metric("gpu_info", "gauge", "1 for each GPU that the rank works on.")
GPU_USE = _metric("gpu_use_ratio", "gauge", "Share of the last seconds in which the GPU ran any process's kernel.")
GPU_OWN_USE = _metric("gpu_own_use_ratio", "gauge", "The rank's part of the GPU's use.")
GPU_FOREIGN_USE = _metric("gpu_foreign_use_ratio", "gauge", "The part of the GPU's use that is not the job's.")
GPU_MEMORY = _metric("gpu_memory_bytes", "gauge", "The most GPU memory that the rank held in the last seconds.")
GPU_TOTAL_MEMORY = _metric("gpu_total_memory_bytes", "gauge", "The memory of the GPU or MIG device.")
GPU_POWER = _metric("gpu_power_watts", "gauge", "The whole GPU's mean power in the last seconds.")
GPU_POWER_LIMIT = _metric("gpu_power_limit_watts", "gauge", "The power limit that the driver enforces.")
GPU_CLOCK = _metric("gpu_clock_hertz", "gauge", "The multiprocessors' mean clock while busy, in the last seconds.")
GPU_MAX_CLOCK = _metric("gpu_max_clock_hertz", "gauge", "The multiprocessors' highest clock.")
GPU_LOWERED = _metric("gpu_lowered_ratio", "gauge", "Share of the last seconds spent busy with a lowered clock.")
GPU_XID_TIME = _metric("gpu_xid_time_seconds", "gauge", "When the GPU last reported this Xid error, since the epoch.")
GPU_LOST = _metric("gpu_lost", "gauge", "1 for a GPU that the driver can no longer reach.")

LOST = _metric("lost", "counter", "What went unrecorded, by reason.")
NOTES = _metric("notes", "gauge", "Notes that the tracer has made on what it could not trace in full.")
BUDGET = _metric("max_overhead_ratio", "gauge", "The slowdown budget. Absent when every call is recorded.")
FOLDED = _metric("folded", "gauge", "Names that found no room for series of their own, and are counted as other.")
SNAPSHOT_TIME = _metric("snapshot_duration_seconds", "gauge", "Time taken to read the tracer for this scrape.")
START_TIME = _metric("start_time_seconds", "gauge", "When tracing began, since the epoch.")


def series_in(values: Values, bounds_ns: Sequence[int]) -> int:
    """How many series these values make."""
    return sum((len(bounds_ns) + 3) * (part == SUM) if metric.kind == "histogram" else 1 for metric, part in values)
