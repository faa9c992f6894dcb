"""Who a process is: its entry in a profile, before any number is added."""

import os
from collections.abc import Callable
from dataclasses import replace

from ebpf_trace.process.handle import ProcessHandle
from ebpf_trace.process.owner import owner_of
from ebpf_trace.process.ranks import rank_of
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
    """Adds its rank and launch, if it has them. `rank_of` explains `is_worker`."""
    rank = rank_of(handle, is_worker)
    if rank is None:
        return process
    ranked = replace(process, rank=rank.rank, world_size=rank.world_size, launch=rank.launch)
    return replace(ranked, labels=labels_of(ranked))
