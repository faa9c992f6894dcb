"""sched_setattr, which Python lacks."""

import ctypes

from ebpf_trace.linux.syscall import I32, SCHED_SETATTR, U32, U64, structure, syscall

_KEEP_POLICY = 0x08


@structure
class _Attributes(ctypes.Structure):
    """struct sched_attr."""

    size: U32
    policy: U32 = 0
    flags: U64
    nice: I32
    priority: U32 = 0
    slice_ns: U64
    deadline_ns: U64 = 0
    period_ns: U64 = 0


def set_slice(slice_ns: int, nice: int) -> None:
    """For the calling thread. Before Linux 6.12 the slice is ignored. Raises OSError."""
    wanted = _Attributes(size=ctypes.sizeof(_Attributes), flags=_KEEP_POLICY, nice=nice, slice_ns=slice_ns)
    syscall(SCHED_SETATTR, 0, ctypes.addressof(wanted), 0)
