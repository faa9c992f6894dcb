"""What the ranks of a job have been waiting for, with the ranks in one collective gathered into a party."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from ebpf_trace.analysis.operations import Kind, Operation, moves_no_data, operations, synchronises
from ebpf_trace.analysis.stuck import is_stuck, place_of, waits_of
from ebpf_trace.analysis.wait_graph import in_view
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.profile.communicators import Communicator, size_of
from ebpf_trace.profile.history import ENDS
from ebpf_trace.profile.jobs import Job
from ebpf_trace.profile.model import InFlight, Process

_SETTLED_NS = 1_000_000_000
_FROZEN = frozenset({"stopped", "uninterruptible", "unreadable", "dead"})
_MEMBERS_PER_RANK = 64


@dataclass(eq=False)
class Party:
    """The ranks that wait in the same collective, with the same root, on one communicator."""

    communicator: Communicator
    root: int | None
    operations: dict[int, Operation]

    @cached_property
    def first(self) -> Operation:
        return next(iter(self.operations.values()))

    @property
    def name(self) -> str:
        return self.first.party_name

    @property
    def synchronises(self) -> bool:
        return self.first.is_blocking and synchronises(self.name) and not self.communicator.inter

    @property
    def may_be_transfer(self) -> bool:
        """Whether the other members may have done their part and left, while these still exchange data."""
        if len(self.operations) < 2 or self.synchronises or moves_no_data(self.name) or not self.first.is_blocking:
            return False
        return self.root is None or self.root in self.operations


class Blocked:
    def __init__(self, job: Job) -> None:
        self.processes = {process.rank: process for process in job.processes if process.rank is not None}
        self.seen = set(self.processes)
        self.states = {rank: place_of(process)[0] for rank, process in self.processes.items()}
        self.calls = {
            rank: [operations(rank, call, job.world_size) for call in calls]
            for rank, process in self.processes.items()
            if self.states[rank] == "hung" and (calls := _communicating(process))
        }
        """For each rank that has waited a while, and each of its threads that is in MPI or SHMEM, what it waits for."""
        self.operations = [operation for threads in self.calls.values() for each in threads for operation in each]
        self.parties = _parties(self.operations)
        """The largest come first."""
        self._begun: dict[int, dict[Hashable, int | None]] = {}

    @cached_property
    def gone(self) -> set[int]:
        """The ranks that ended while others went on waiting. Those that were killed with the whole job are left out."""
        outlived = any(not self.processes[rank].ended for rank in self.calls)
        ended = (rank for rank, state in self.states.items() if state in ("ended", "dead"))
        return {rank for rank in ended if outlived or self.has_finalized(rank)}

    def has_finalized(self, rank: int) -> bool:
        return any(row.name in ENDS and row.calls for row in self.processes[rank].functions)

    def members(self, communicator: Communicator) -> list[int]:
        """Those that are in view."""
        return in_view(communicator.members, self.seen)

    def affordable(self, parties: Sequence[Party]) -> list[Party]:
        """The first of the parties, as many as can have their members walked in time linear in the ranks."""
        ranks = len(self.seen)
        walked = accumulate(min(size_of(party.communicator.members), ranks) for party in parties)
        return [party for party, total in zip(parties, walked, strict=True) if total <= _MEMBERS_PER_RANK * ranks]

    def all_respond(self, communicator: Communicator, members: Sequence[int]) -> bool:
        """Whether no member can have frozen halfway through a collective, letting some ranks out and not others."""
        return len(members) == size_of(communicator.members) and not any(
            self.states[rank] in _FROZEN or (self.states[rank] == "ended" and not self.has_finalized(rank))
            for rank in members
        )

    def may_still_send(self, rank: int) -> bool:
        """Whether a thread other than those in `calls` may act for the rank."""
        process = self.processes[rank]
        return process.free_threads > 0 or (process.quiet_ns is not None and _moved_lately(process))

    def is_overdue(self, ranks: Iterable[int]) -> bool:
        return any(is_stuck(self.processes[rank]) for rank in ranks if rank in self.calls)

    def begun(self, rank: int, communicator: Communicator) -> int | None:
        """How many collectives the rank has begun on a communicator, if every one was seen."""
        if rank not in self._begun:
            self._begun[rank] = {each.communicator.identity: each.begun for each in self.processes[rank].communicators}
        return self._begun[rank].get(communicator.identity)

    def turn(self, operation: Operation) -> int | None:
        """Which of its communicator's collectives a blocking call is, counted from 1."""
        if operation.call.category != "collective" or not operation.is_blocking or not operation.communicator:
            return None
        return self.begun(operation.rank, operation.communicator)


def _moved_lately(process: Process) -> bool:
    return (process.quiet_ns or 0) < min(_SETTLED_NS, process.observed_ns)


def _communicating(process: Process) -> list[InFlight]:
    """Empty if one of the threads has only just made its call, as the rank is then still at work."""
    calls = [call for call in waits_of(process) if call.lib in with_role(Role.RANKS)]
    return calls if process.state or all((call.age_ns or 0) >= _SETTLED_NS for call in calls) else []


def _parties(waiting: Iterable[Operation]) -> list[Party]:
    alike: dict[Hashable, list[Operation]] = defaultdict(list)
    for each in waiting:
        if each.kind is Kind.COLLECTIVE and each.communicator and (identity := each.communicator.identity):
            alike[identity, each.party_name].append(each)
    parties = []
    for found in alike.values():
        communicator = found[0].communicator
        assert communicator
        roots = [each.call.root if each.is_blocking and not communicator.inter else None for each in found]
        by_root: dict[int | None, dict[int, Operation]] = defaultdict(dict)
        for root, each in zip([None] * len(found) if None in roots else roots, found, strict=True):
            by_root[root][each.rank] = each
        parties += [Party(communicator, root, inside) for root, inside in by_root.items()]
    return sorted(parties, key=lambda party: -len(party.operations))
