"""The AND/OR graph of what each blocked rank certainly needs. Whatever is not known needs nothing.

A rank goes on if any of its threads does. A thread needs all of its call's operations, or any of them. An operation
needs its peer, or members of its communicator. Ranks in one collective share a node, as do wildcards on one
communicator, so the graph is linear in the ranks.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import product

from ebpf_trace.analysis.and_or import IMPOSSIBLE, NOTHING, Needs, Node
from ebpf_trace.analysis.blocked import Blocked, Party
from ebpf_trace.analysis.calls import tag_of
from ebpf_trace.analysis.operations import Kind, Operation, moves_no_data, needs_all
from ebpf_trace.analysis.wait_graph import in_view
from ebpf_trace.profile.communicators import Run, size_of
from ebpf_trace.profile.model import Request

_EVERY = "every"


class CertainWaits:
    def __init__(self, blocked: Blocked, world_size: int | None) -> None:
        self._blocked = blocked
        self._world: tuple[Run, ...] = ((0, world_size, 1),) if world_size else ()
        self._posted = _Posted(blocked.operations)
        self.graph: dict[Node, Needs] = dict.fromkeys(blocked.gone, IMPOSSIBLE)
        """A rank's node is its number."""
        self.operations: dict[Node, Operation] = {}
        """What each node of an operation stands for."""

        self._by_name: dict[str, set[int]] = defaultdict(set)
        self._unplaced: dict[str, set[int]] = defaultdict(set)
        self._turns: dict[tuple[int, Hashable], int | None] = {}
        for each in blocked.operations:
            if each.kind in (Kind.COLLECTIVE, Kind.END):
                self._by_name[each.party_name].add(each.rank)
                if not _identity(each):
                    self._unplaced[each.party_name].add(each.rank)
                elif each.is_blocking:
                    self._turns[each.rank, _identity(each)] = blocked.turn(each)
        self._party_of: dict[Hashable, Party] = {}
        for party in blocked.affordable(blocked.parties):
            self.graph[party] = self._needs_of_party(party)
            self._party_of |= {(rank, party.communicator.identity, party.name): party for rank in party.operations}
        for rank, threads in blocked.calls.items():
            # A rank that polls may give up, or be polling for other messages too.
            if not blocked.may_still_send(rank) and not any(each[0].call.polling for each in threads):
                self.graph[rank] = Needs(False, [self._thread((rank, *each)) for each in enumerate(threads)])

    def _thread(self, thread: tuple[int, int, Sequence[Operation]]) -> Node:
        rank, number, waiting = thread
        # A request that is not known to be pending may be complete. Then we know only that one of them is not.
        pending = [each for each in waiting if isinstance(each.part, Request) and each.part.pending]
        all_of_them = bool(pending) and needs_all(waiting[0].call)
        nodes = []
        for index, operation in enumerate(pending if all_of_them else waiting):
            nodes.append((rank, number, index))
            self.operations[nodes[-1]] = operation
            target = self._target(operation)
            self.graph[nodes[-1]] = NOTHING if target is None else Needs(True, [target])
        self.graph[rank, number] = Needs(all_of_them, nodes)
        return rank, number

    def _target(self, operation: Operation) -> Node | None:
        kind, part = operation.kind, operation.part
        if kind in (Kind.SEND, Kind.RECEIVE):
            if self._posted.may_match(operation):
                return None
            if part.peer is None and part.wildcard and operation.communicator:
                return self._any_of(operation.communicator.members)
            return part.peer
        if kind is Kind.MEMORY:
            return self._any_of(self._world)
        if kind is Kind.COLLECTIVE and _identity(operation):
            return self._party_of.get((operation.rank, _identity(operation), operation.party_name))
        if kind in (Kind.COLLECTIVE, Kind.END):
            if (kind, operation.party_name) not in self.graph:
                needs = self._needs_of_end if kind is Kind.END else self._needs_of_unplaced
                self.graph[kind, operation.party_name] = needs(operation.party_name)
            return kind, operation.party_name
        return None

    def _any_of(self, runs: tuple[Run, ...]) -> Node:
        if (Kind.RECEIVE, runs) not in self.graph:
            members = in_view(runs, self._blocked.seen)
            self.graph[Kind.RECEIVE, runs] = Needs(False, members) if 0 < len(members) == size_of(runs) else NOTHING
        return Kind.RECEIVE, runs

    def _needs_of_end(self, name: str) -> Needs:
        """Whether or not the library holds a rank there, it does nothing more for the ranks that have not come."""
        return Needs(True, sorted(self._blocked.calls.keys() - self._by_name[name]))

    def _needs_of_unplaced(self, name: str) -> Needs:
        """A collective on an unknown communicator needs some rank that is not in it, unless it is just slow."""
        inside, world = self._by_name[name], in_view(self._world, self._blocked.seen)
        if len(world) < size_of(self._world) or inside.issuperset(world):
            return NOTHING
        if len(inside) > 1 and not moves_no_data(name):
            return NOTHING
        return Needs(False, [rank for rank in world if rank not in self._unplaced[name]])

    def _needs_of_party(self, party: Party) -> Needs:
        blocked, communicator = self._blocked, party.communicator
        members = blocked.members(communicator)
        behind, late = self._not_arrived(party, members)
        elsewhere = [rank for rank in late if rank not in self._unplaced[party.name]]
        if party.synchronises and (missing := elsewhere if blocked.all_respond(communicator, members) else behind):
            return Needs(True, missing)
        # The members that are not here may have left already, so we know only that one of them is needed.
        if len(members) < size_of(communicator.members) or not elsewhere or (party.may_be_transfer and not behind):
            return NOTHING
        return Needs(False, late)

    def _not_arrived(self, party: Party, members: Iterable[int]) -> tuple[list[int], list[int]]:
        """The members that have certainly not begun the party's collective, and all that may not have."""
        blocked, communicator = self._blocked, party.communicator
        absent = [rank for rank in members if rank not in party.operations]
        counts = [
            blocked.turn(each) if each.is_blocking else blocked.begun(rank, communicator)
            for rank, each in party.operations.items()
        ]
        known = [count for count in counts if count is not None]
        if len(known) < len(counts):
            return [], absent
        behind, late, first, last = [], [], min(known), max(known)
        for rank in absent:
            begun = blocked.begun(rank, communicator)
            if begun is not None and self._turns.get((rank, communicator.identity)) is not None:
                begun -= 1  # Its latest is another collective, which it is still in.
            if begun is None or begun < last:
                late.append(rank)
            # A request may belong to any of the collectives that its rank has begun.
            if begun is not None and begun < first and party.first.is_blocking:
                behind.append(rank)
        return behind, late


class _Posted:
    """The sends and receives that the blocked ranks wait for. A pair that matches is only a slow transfer."""

    def __init__(self, operations: Iterable[Operation]) -> None:
        self._communicators: dict[Hashable, set[Hashable]] = defaultdict(set)
        for each in operations:
            kinds = (Kind.SEND, Kind.RECEIVE) if each.kind is Kind.UNKNOWN else (each.kind,)
            peer, tag = (None, None) if each.kind is Kind.UNKNOWN else (each.part.peer, tag_of(each.part))
            for kind, rank, under in product(kinds, (each.rank, _EVERY), (tag, _EVERY)):
                self._communicators[kind, rank, peer, under].add(_identity(each))

    def may_match(self, operation: Operation) -> bool:
        wanted = Kind.SEND if operation.kind is Kind.RECEIVE else Kind.RECEIVE
        peer, tag, identity = operation.part.peer, tag_of(operation.part), _identity(operation)
        tags = (_EVERY,) if tag is None else (tag, None)
        keys = product([wanted], [_EVERY if peer is None else peer], (operation.rank, None), tags)
        found = filter(None, map(self._communicators.get, keys))
        return any(identity is None or identity in each or None in each for each in found)


def _identity(operation: Operation) -> Hashable | None:
    return operation.communicator.identity if operation.communicator else None
