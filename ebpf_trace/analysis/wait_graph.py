"""Whom each waiting rank could be waiting for. What is not known could be anybody."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from ebpf_trace.analysis.operations import Kind, Operation, operations
from ebpf_trace.profile.communicators import Run, ranks_in, size_of
from ebpf_trace.profile.jobs import Job
from ebpf_trace.profile.model import InFlight

UNSEEN = -1
"""Stands for every rank that the profile does not hold."""

_ANYBODY: tuple[Run, ...] = ()


def upstream(job: Job, waits: Mapping[int, Sequence[InFlight]], sources: Iterable[int]) -> dict[int, int]:
    """The waiting ranks that could be waiting for one of `sources`, directly or through others, each with that source.

    `waits` has the calls that each waiting rank's threads are in. The nearest source is given, and the first of those.
    """
    seen = set(job.ranks)
    waiters: dict[Hashable, list[Hashable]] = defaultdict(list)
    for rank, calls in waits.items():
        for call in calls:
            for target in map(_target, operations(rank, call, job.world_size)):
                waiters[UNSEEN if isinstance(target, int) and target not in seen else target].append(rank)
    # One node stands for all the members of a communicator, so that the edges do not grow as the square of the ranks.
    for runs in [target for target in waiters if isinstance(target, tuple)]:
        members = list(seen) if runs == _ANYBODY else in_view(runs, seen)
        size = job.world_size or 0 if runs == _ANYBODY else size_of(runs)
        for member in members + [UNSEEN] * (len(members) < size):
            waiters[member].append(runs)

    source_of: dict[Hashable, int] = {source: source for source in sources}
    reached = list(source_of)
    for node in reached:
        for waiter in waiters.get(node, ()):
            if waiter not in source_of:
                source_of[waiter] = source_of[node]
                reached.append(waiter)
    return {rank: source_of[rank] for rank in waits if source_of.get(rank, rank) != rank}


def in_view(runs: Sequence[Run], seen: set[int]) -> list[int]:
    """The members that are among `seen`. A file may claim any size, so a run longer than `seen` is never walked."""
    found: list[int] = []
    for run in map(ranks_in, runs):
        found += filter(seen.__contains__, run) if len(run) <= len(seen) else sorted(filter(run.__contains__, seen))
    return found


def _target(operation: Operation) -> int | tuple[Run, ...]:
    if operation.kind in (Kind.SEND, Kind.RECEIVE) and operation.part.peer is not None:
        return operation.part.peer
    return operation.communicator.members if operation.communicator else _ANYBODY
