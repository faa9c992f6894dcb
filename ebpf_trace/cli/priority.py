"""A job keeps every CPU busy. The tracer must still run at once when a probe costs more than the budget allows."""

import ctypes
import os
from contextlib import suppress

from ebpf_trace.linux.syscall import I32, SCHED_SETATTR, U32, U64, structure, syscall

_PRIORITY = -10
_SLICE_NS = 100_000
"""From Linux 6.12, a thread that asks for short slices need not wait for the next tick when it wakes or starts."""
_KEEP_POLICY = 0x08


@structure
class _Scheduling(ctypes.Structure):
    """struct sched_attr."""

    size: U32
    policy: U32 = 0
    flags: U64
    nice: I32
    priority: U32 = 0
    slice_ns: U64
    deadline_ns: U64 = 0
    period_ns: U64 = 0


def raise_priority() -> None:
    """It applies to the calling thread, and to those that it starts from now on."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, _PRIORITY)
        wanted = _Scheduling(size=ctypes.sizeof(_Scheduling), flags=_KEEP_POLICY, nice=_PRIORITY, slice_ns=_SLICE_NS)
        syscall(SCHED_SETATTR, 0, ctypes.addressof(wanted), 0)
