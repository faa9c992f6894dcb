"""Which of the selected processes are a job's workers, and what is known of them before any look."""

import os
import threading
import time
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import NamedTuple

from ebpf_trace.errors import TraceError
from ebpf_trace.linux import procfs
from ebpf_trace.process.handle import Gone, ProcessHandle, Unreadable
from ebpf_trace.process.owner import owner_of
from ebpf_trace.process.ranks import rank_of, started_here
from ebpf_trace.profile.model import Process
from ebpf_trace.stuck.space import Modules, Space
from ebpf_trace.text import decode

_LOCKED_S = 0.3


class Member(NamedTuple):
    process: Process
    space: Space | None = None
    """None for one that cannot be looked at, whose state is then set."""


def find_members(pids: Sequence[int], modules: Modules, resources: ExitStack) -> list[Member]:
    """Those that map a library of the catalog or have a rank, and those that might but cannot be read."""
    locked = _locked(pids)
    spaces: dict[int, Space] = {}
    closed = dict.fromkeys(locked, "uninterruptible")
    refusal: TraceError | None = None
    for pid in pids:
        if pid in locked:
            continue
        try:
            spaces[pid] = Space(resources.enter_context(ProcessHandle(pid)), modules, resources)
        except (Gone, FileNotFoundError, ProcessLookupError):
            closed[pid] = "dead"
        except (Unreadable, PermissionError):
            closed[pid] = "unreadable"
            refusal = Unreadable(f"PID {pid} may not be inspected by this user.", "Run as its owner, or with sudo.")

    workers = {pid for pid, space in spaces.items() if _is_worker(space)}
    members = _described([spaces[pid] for pid in spaces if pid in workers], workers)
    # A rank may hang in its wrapper script, or before it has loaded MPI.
    taken = {(member.process.launch, member.process.rank) for member in members}
    for member in _described([spaces[pid] for pid in spaces if pid not in workers], spaces):
        if member.process.rank is not None and (member.process.launch, member.process.rank) not in taken:
            members.append(member)
    if refusal and not members:
        raise refusal

    names = {member.process.comm for member in members}
    for pid, state in closed.items():
        # A shell leaves zombies, and Slurm's own processes are root's.
        if (stat := procfs.stat(pid)) and (decode(stat.comm) in names or pid in locked):
            members.append(Member(Process(pid, decode(stat.comm), host=os.uname().nodename, state=state)))
    return members


def lost_ranks(members: Sequence[Member], pids: Collection[int]) -> int:
    """How many ranks a selected launcher started on this node that are not there now."""
    launches: Counter[tuple[int, int]] = Counter()
    for process, space in members:
        if space and process.rank is not None:
            with suppress(Gone, Unreadable):
                if (started := started_here(space.target)) and started.launcher_pid in pids:
                    launches[started] += 1
    hidden = sum(member.process.state in ("uninterruptible", "unreadable") for member in members)
    return max(0, sum(size - seen for (_, size), seen in launches.items()) - hidden)


def _is_worker(space: Space) -> bool:
    """Libraries before programs, and likely names first: a worker's other files then need not be read."""
    likely = ("mpi", "omp", "shmem", "cuda", "nccl")
    modules = sorted((module for module, _ in space.loaded), key=lambda each: not any(map(each.path.count, likely)))
    return any(module.apis for module in modules)


def _described(spaces: Sequence[Space], workers: Collection[int]) -> list[Member]:
    members = []
    for space in spaces:
        target = space.target
        with suppress(Gone, Unreadable):
            owner = owner_of(target)
            process = Process(
                target.pid,
                target.comm(),
                host=os.uname().nodename,
                job=owner.job,
                uid=owner.uid,
                labels=owner.labels,
                start_time=target.start_time,
                affinity=target.affinity(),
                threads=len(target.threads()),
            )
            if rank := rank_of(target, workers.__contains__):
                process = replace(process, rank=rank.rank, world_size=rank.world_size, launch=rank.launch)
            members.append(Member(process, space))
    return members


def _locked(pids: Sequence[int]) -> set[int]:
    """Those whose memory map is locked by a thread in uninterruptible I/O. Any look at one would hang with it."""

    def try_reading(pid: int) -> None:
        with suppress(OSError):
            procfs.read(f"/proc/{pid}/cmdline")
            procfs.read(f"/proc/{pid}/maps")

    readers = {}
    for pid in pids:
        if any((stat := procfs.stat(pid, thread)) and stat.state == "D" for thread in procfs.threads(pid)):
            readers[pid] = threading.Thread(target=try_reading, args=[pid], daemon=True)
            readers[pid].start()
    deadline = time.monotonic() + _LOCKED_S
    for reader in readers.values():
        reader.join(max(0, deadline - time.monotonic()))
    return {pid for pid, reader in readers.items() if reader.is_alive()}
