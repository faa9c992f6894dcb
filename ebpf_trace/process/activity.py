"""Whether a process's threads run, from /proc alone."""

from collections.abc import Container
from contextlib import suppress

from ebpf_trace.linux import procfs

_WAITS_FOR_CHILD = (b"61 ", b"247 ")
"""How /proc shows an x86-64 thread that is in wait4 or waitid."""
_MOST_DESCENDANTS = 64


def clocks(pid: int, ignored: Container[int | None] = ()) -> dict[int, int]:
    """CPU time by thread. That of a thread which waits for a child process includes the child's."""
    acting = {thread: _acting_for(pid, thread) for thread in procfs.threads(pid) if thread not in ignored}
    return {thread: sum(procfs.ran_ns(each) or 0 for each in threads) for thread, threads in acting.items()}


def _acting_for(pid: int, thread: int) -> list[int]:
    threads = [thread]
    with suppress(OSError):
        if children(thread) and procfs.read(f"/proc/{pid}/task/{thread}/syscall").startswith(_WAITS_FOR_CHILD):
            for each in threads:
                for child in children(each):
                    threads += procfs.threads(child)[: max(_MOST_DESCENDANTS - len(threads), 0)]
    return threads


def children(thread: int) -> list[int]:
    """The processes that a thread has started. Raises OSError."""
    return list(map(int, procfs.read(f"/proc/{thread}/task/{thread}/children").split()))
