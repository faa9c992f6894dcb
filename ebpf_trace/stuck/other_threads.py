"""Counts the threads that could still communicate for a process, while another of its threads waits in MPI."""

from collections.abc import Sequence
from contextlib import suppress

from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.linux import procfs
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.stuck.mpi_library import mpi_libraries
from ebpf_trace.stuck.progress import is_programs
from ebpf_trace.stuck.verdict import Evidence, judge_thread

_FUTEX, _NO_TIMEOUT = b"202", b"0x0"


def free_threads(image: ProcessImage, evidence: Sequence[Evidence]) -> int:
    """A thread that sleeps counts too: a deadlock is claimed only if nothing can end it."""
    ranks, teams = with_role(Role.RANKS), with_role(Role.THREADS)
    waiting = communicating = elsewhere = 0
    for each in evidence:
        verdict = judge_thread(each)
        if verdict.api and verdict.api.lib in ranks:
            waiting += verdict.state == "hung"
            communicating += verdict.state == "slow"
        elif verdict.api:
            elsewhere += verdict.state != "hung" or verdict.api.lib not in teams
        elif any(is_programs(image, look) for look in each.looks):
            elsewhere += set(each.states) != {"S"} or not _waits_for_a_thread(image.handle.pid, each.thread)
    if not waiting:
        return 0
    if elsewhere and any(library.has_one_caller_at_a_time() for library in mpi_libraries(image)):
        elsewhere = 0
    return communicating + elsewhere


def _waits_for_a_thread(pid: int, thread: int) -> bool:
    """Whether it is in a join, a lock or a condition with no time limit, which only another thread can end."""
    with suppress(OSError):
        words = procfs.read(f"/proc/{pid}/task/{thread}/syscall").split()
        return words[:1] == [_FUTEX] and words[4:5] == [_NO_TIMEOUT]
    return False
