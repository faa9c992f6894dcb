"""Other processes' CPU clocks."""

import time

_CPUCLOCK_SCHED = 2


def cpu_ns(pid: int) -> int | None:
    """The CPU time of all of a process's threads. None once it has gone."""
    try:
        return time.clock_gettime_ns(~pid << 3 | _CPUCLOCK_SCHED)  # as clock_getcpuclockid makes it
    except OSError:
        return None
