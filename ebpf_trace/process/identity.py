"""Who a process is: its entry in a profile, before any number is added."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from ebpf_trace.process.handle import ProcessHandle
from ebpf_trace.process.owner import owner_of
from ebpf_trace.process.ranks import Rank, rank_above, rank_of
from ebpf_trace.profile.labels import labels_of
from ebpf_trace.profile.model import Process


def describe(handle: ProcessHandle) -> Process:
    """Its name, owner, threads and CPUs, but not its rank. Raises Gone or Unreadable."""
    owner = owner_of(handle)
    return Process(
        handle.pid,
        handle.comm(),
        host=os.uname().nodename,
        job=owner.job,
        uid=owner.uid,
        labels=owner.labels,
        start_time=handle.start_time,
        affinity=handle.affinity(),
        threads=len(handle.threads()),
    )


def with_rank(process: Process, handle: ProcessHandle, is_worker: Callable[[int], bool]) -> Process:
    """Adds its rank and launch, or else the rank that it helps. `rank_of` explains `is_worker`."""
    is_worker = cache(is_worker)
    rank = rank_of(handle, is_worker)
    if rank is None:
        return replace(process, helper_of=rank_above(handle, is_worker))
    ranked = replace(process, rank=rank.rank, world_size=rank.world_size, launch=rank.launch, helper_of=None)
    return replace(ranked, labels=labels_of(ranked))


def claimed_rank(process: Process, handle: ProcessHandle) -> Rank | None:
    """What the variables say of a process that `with_rank` has seen, even if it only inherited them from a rank."""
    if process.rank is None:
        return rank_of(handle, lambda _: False)
    return Rank(process.rank, process.world_size, process.launch)


def with_world(process: Process, world: Rank | None, claimed: Rank | None) -> Process:
    """Gives it the rank that its MPI library holds, and keeps the claimed one if that differs.

    Its labels stay, because they may have been exported. A world of 1 that no launcher started makes no rank.
    """
    if world is None or (process.rank is None and world.world_size == 1):
        return process
    launch = claimed.launch if claimed else None
    process = replace(process, rank=world.rank, world_size=world.world_size, launch=launch, helper_of=None)
    if claimed is None or (claimed.rank == world.rank and claimed.world_size in (None, world.world_size)):
        return process
    return replace(process, launcher_rank=claimed.rank, launcher_world_size=claimed.world_size)
