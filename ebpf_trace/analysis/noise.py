"""Lateness that a balanced job has too. A CPU's speed varies, with its clock, its caches and its sibling thread."""

from collections.abc import Sequence
from statistics import median

from ebpf_trace.analysis import account
from ebpf_trace.analysis.cause import Cause
from ebpf_trace.analysis.efficiency import Waiting
from ebpf_trace.analysis.transfer import communication
from ebpf_trace.analysis.when import When
from ebpf_trace.profile.histogram import LATENCY

LATE_SHARE = 0.08
"""A rank must be late by this share of the typical rank's window, and by at least `LATE_NS`."""
LATE_NS = 150_000_000
CPU_SPEED = 0.2
"""The same work can take this much longer on one CPU than on another."""
_BUSY = 0.6
_BUSY_NS = 500_000_000
"""Ranks that are on the CPU for `_BUSY` of their time lose this much to anything that starts, the tracer included."""
_LASTING_NS = 3_000_000_000
_SHARP = 0.6
"""A rank that loses this share of a step, every so many steps, is not just slow."""
_SERIAL_CALLS = ("MPI_Bcast", "MPI_Reduce")
_SERIAL_SHARE = 0.02
"""One such call that takes this share of the run waits for a serial section."""
_ALWAYS = 1 / 3


def is_noise(lateness: float, others: Sequence[Waiting], cause: Cause | None, timing: When) -> bool:
    """`lateness` is a share of the window, and `others` are the ranks that wait."""
    window_ns = median(wait.window_ns for wait in others)
    on_cpu = median(map(_on_cpu, others))
    if lateness >= _ALWAYS or CPU_SPEED * on_cpu < LATE_SHARE:
        return False
    if cause and cause.name != "compute":
        return on_cpu > _BUSY and lateness < CPU_SPEED and lateness * window_ns < _BUSY_NS
    lateness -= median(_serial_ns(wait) / (wait.process.active_ns or window_ns) for wait in others)
    if lateness < LATE_SHARE:
        return True
    is_lasting = timing.span and _LASTING_NS <= timing.span.length_ns <= lateness * window_ns / (1.5 * CPU_SPEED)
    is_sharp = lateness * timing.every_calls >= _SHARP
    return lateness < CPU_SPEED * on_cpu and not (is_lasting or is_sharp or (cause and cause.is_other_work))


def _on_cpu(wait: Waiting) -> float:
    """Its share of time in work on the CPU. Without samples, that may be all of its work."""
    split = account.split(wait.process)
    outside = 1 - split.share("waiting") if split else 0
    return (1 - wait.share) * (1 - split.share("sleep", "io") / outside if split and outside else 1)


def _serial_ns(wait: Waiting) -> int:
    """Its few long waits for a result that one rank works out for all."""
    first = LATENCY.index(round(_SERIAL_SHARE * (wait.process.active_ns or wait.window_ns)))
    rows = (row for row in communication(wait.process) if row.name in _SERIAL_CALLS)
    return sum(calls * LATENCY.lower(index + 1) for row in rows for index, calls in row.latency if index >= first)
