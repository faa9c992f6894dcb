"""Whether a process's threads run, from /proc alone."""

from collections.abc import Container, Iterable
from contextlib import suppress
from itertools import islice

from ebpf_trace.linux import procfs
from ebpf_trace.linux.waiting_calls import NAMES

_SLEEPS = tuple(b"%d " % number for number, name in NAMES.items() if number and name.endswith("nanosleep"))
"""How /proc shows a thread that is in nanosleep or clock_nanosleep."""
_MOST_THREADS = 256
MOST_DESCENDANTS = 64


def clocks(pid: int, ignored: Container[int | None] = ()) -> dict[int, int]:
    """CPU time by thread. That of a thread which may be waiting for its child processes includes theirs."""
    acting = {thread: _acting_for(pid, thread) for thread in procfs.threads(pid) if thread not in ignored}
    return {thread: sum(procfs.ran_ns(each) or 0 for each in threads) for thread, threads in acting.items()}


def _acting_for(pid: int, thread: int) -> list[int]:
    with suppress(OSError):
        if children(thread) and not procfs.read(f"/proc/{pid}/task/{thread}/syscall").startswith(_SLEEPS):
            theirs = (each for child in descendants([thread]) for each in procfs.threads(child))
            return [thread, *islice(theirs, _MOST_THREADS)]
    return [thread]


def descendants(threads: Iterable[int]) -> list[int]:
    """The first of the processes that these threads have started, directly or not. Parents come first."""
    pending, found = list(threads), list[int]()
    for thread in pending:
        with suppress(OSError):
            new = children(thread)[: MOST_DESCENDANTS - len(found)]
            found += new
            pending += (each for child in new for each in procfs.threads(child)[:_MOST_THREADS])
    return found


def children(thread: int) -> list[int]:
    """The processes that a thread has started. Raises OSError."""
    return list(map(int, procfs.read(f"/proc/{thread}/task/{thread}/children").split()))
