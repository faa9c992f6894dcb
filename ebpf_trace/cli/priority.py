"""A job keeps every CPU busy. The tracer must still run at once when a probe costs more than the budget allows."""

import os
from contextlib import suppress

from ebpf_trace.linux.scheduling import set_slice

_PRIORITY = -10
_SLICE_NS = 100_000
"""A thread that asks for short slices need not wait for the next tick when it wakes or starts."""


def raise_priority() -> None:
    """It applies to the calling thread, and to those that it starts from now on."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, _PRIORITY)
        set_slice(_SLICE_NS, _PRIORITY)
