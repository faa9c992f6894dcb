"""Which processes count as one job: for metrics and saved profiles, for the tables' shares, and for the budget."""

from collections.abc import Hashable
from typing import NamedTuple

from ebpf_trace.profile.model import Process
from ebpf_trace.tracing.shares import Tenant


class JobLabels(NamedTuple):
    """A job as the metrics name it. The uid is a part of it, because a job's ID may be forged."""

    uid: int
    labels: frozenset[tuple[str, str]]

    @classmethod
    def of(cls, process: Process) -> "JobLabels":
        return cls(process.uid or 0, frozenset(process.labels.items()))


def budget_key(process: Process) -> Hashable:
    """Equal for the ranks of one launch, which run the same code and are sampled alike.

    Any other process has a budget of its own, so a hot program in a script does not affect the next one.
    """
    if process.rank is None:
        return object()
    return JobLabels.of(process), process.launch, process.world_size


def tenant_of(process: Process) -> Tenant:
    """All processes of a Slurm job, a pod or a launch have one share. Any other process has its own."""
    in_job = process.rank is not None or process.labels.keys() - {"user"}
    return Tenant(process.uid or 0, JobLabels.of(process) if in_job else process.pid)
