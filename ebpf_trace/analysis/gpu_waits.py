"""A GPU collective is only enqueued. Its rank waits for the others when it next waits for its GPU."""

from collections.abc import Sequence

from ebpf_trace.catalog.gpu import gpu_runtime, waits_for_gpu
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.profile.model import FunctionRow, Process
from ebpf_trace.profile.sums import best_ns

GPU_WAIT = "gpu_wait"
"""The kind of the finding that ranks wait for their GPUs, and that their calls cannot tell who is late."""
_TRANSFERS = ("collective", "point-to-point")


def gpu_collectives(rows: Sequence[FunctionRow]) -> list[FunctionRow]:
    """The rows of the functions that enqueue communication between GPUs, if they were called."""
    libs = with_role(Role.GPU_COLLECTIVES)
    return [row for row in rows if row.lib in libs and row.category in _TRANSFERS and row.calls]


def gpu_layer(rows: Sequence[FunctionRow], above_driver: bool = False) -> Sequence[FunctionRow]:
    """Of rows of GPU runtimes, the driver's, or those of the runtime above it. If that layer has none, the other's."""
    return [row for row in rows if gpu_runtime(row.lib).above_driver == above_driver] or rows


def sync_rows(process: Process) -> Sequence[FunctionRow]:
    """Its waits for the GPU, each in one row."""
    return gpu_layer([row for row in process.functions if waits_for_gpu(row.lib, row.name, row.category)])


def outside_ranks_calls(process: Process, rows: Sequence[FunctionRow]) -> dict[str, int]:
    """The time of these rows by name, without what lies inside a call that is waiting already, such as a barrier."""
    ranks = [row for row in process.functions if row.lib in with_role(Role.RANKS) and row.self_ns is not None]
    inside_ns = sum((row.total_ns or 0) - (row.self_ns or 0) for row in ranks)
    inside_ns -= sum(map(best_ns, gpu_collectives(process.functions))) if inside_ns else 0
    scale = max(1 - max(inside_ns, 0) / (sum(map(best_ns, rows)) or 1), 0)
    return {row.name: round(best_ns(row) * scale) for row in rows if row.total_ns is not None}
