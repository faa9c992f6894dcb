"""Ranks that are in different collectives on one communicator, or have skipped one."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ebpf_trace.analysis import calls, words
from ebpf_trace.analysis.blocked import Blocked, Party
from ebpf_trace.analysis.operations import Kind
from ebpf_trace.analysis.stuck import is_stuck
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.profile.communicators import size_of
from ebpf_trace.profile.jobs import Job
from ebpf_trace.profile.model import Finding, InFlight, Process

_SIDES_IN_A_SENTENCE = 4
_AWAITED = {"finalize_backward": "all_reduce"}
"""The waits that are always for one collective."""


class _Side(NamedTuple):
    processes: Sequence[Process]
    calls: Sequence[InFlight]
    """Empty if the processes have ended."""
    skipped: bool = False


def mismatch(job: Job, blocked: Blocked | None = None) -> Finding | None:
    """Names the ranks that differ from the most, or all if no collective has the most."""
    blocked = blocked or Blocked(job)
    by_communicator: dict[Hashable, list[Party]] = defaultdict(list)
    for party in blocked.parties:
        if party.first.is_blocking and not party.communicator.inter:
            by_communicator[party.communicator.identity].append(party)
    finishing = {each.rank: each.call for each in blocked.operations if each.kind is Kind.END}
    found = []
    for largest in blocked.affordable([parties[0] for parties in by_communicator.values()]):
        parties = by_communicator[largest.communicator.identity]
        sides = _sides(blocked, parties, finishing)
        if blocked.is_overdue(words.ranks_of(process for side in sides for process in side.processes)):
            found.append((parties[0].first.call.communicator, sides))
    if not found and (sides := _asynchronous_sides(blocked, job.world_size)):
        found.append((None, sides))
    if not found:
        return None

    communicator, sides = found[0]
    phrases = [_phrase(side, sides[-1]) for side in sides]
    if len(phrases) > _SIDES_IN_A_SENTENCE:
        phrases[2:-1] = [f"{len(phrases) - 3:,} more groups of ranks differ"]
    text = f"mismatch{f' on {calls.communicator_name(communicator)}' if communicator else ''}: "
    text += f"{', '.join(phrases[:-1])}, while {phrases[-1]}"
    if more := len(found) - 1:
        text += f"; {more:,} more {'communicator has' if more == 1 else 'communicators have'} a mismatch too"
    odd = [process for _, each in found for side in _odd(each) for process in side.processes]
    return words.finding("mismatch", text, odd, False, communicators=len(found), collectives=len(sides))


def _sides(blocked: Blocked, parties: Sequence[Party], finishing: dict[int, InFlight]) -> list[_Side]:
    """The groups of a communicator's members that certainly disagree, the largest last. Empty if there are none.

    Different calls alone prove nothing: a rank may leave a broadcast, and enter the next collective, before another
    has reached the broadcast.
    """
    communicator = parties[0].communicator
    members = blocked.members(communicator)
    inside = {rank for party in parties for rank in party.operations}
    left = [
        rank
        for rank in members
        if rank not in inside and (rank in finishing or (rank in blocked.gone and blocked.has_finalized(rank)))
    ]
    everyone_is_placed = len(inside) + len(left) == size_of(communicator.members)

    # By the count of collectives that each has begun.
    at_turn: dict[int, set[Party]] = defaultdict(set)
    for party in parties:
        for turn in filter(None, map(blocked.turn, party.operations.values())):
            at_turn[turn].add(party)
    proven = {party for together in at_turn.values() if len(together) > 1 for party in together}
    last_turn = max(at_turn, default=0)
    skipped = [rank for rank in left if (begun := blocked.begun(rank, communicator)) is not None and begun < last_turn]
    if skipped:
        proven |= at_turn[last_turn]
    # No rank gets past a collective that synchronises while another still waits in it.
    synchronising = [party for party in parties if party.synchronises]
    if len(synchronising) + bool(left) > 1 and blocked.all_respond(communicator, members):
        proven, skipped = proven.union(synchronising), left
    # Nobody is left who could complete any of them.
    if everyone_is_placed and (proven or not any(party.may_be_transfer for party in parties)):
        proven, skipped = set(parties), left

    sides = [_side(blocked, party, party.operations) for party in parties if party in proven]
    if skipped:
        ends = [finishing[rank] for rank in skipped if rank in finishing]
        sides.append(_Side([blocked.processes[rank] for rank in skipped], ends, skipped=True))
    if len(sides) < 2:
        return []
    return _by_skipping(blocked, parties) or sorted(sides, key=lambda side: (len(side.processes), not side.skipped))


def _asynchronous_sides(blocked: Blocked, world_size: int | None) -> list[_Side]:
    """The same for a library whose ranks begin a collective in one call, and wait for it in another.

    A rank may have begun more than it waits for. So every rank must be stuck in such a wait, with nobody left to act.
    """
    if len(blocked.calls) != world_size or any(map(blocked.may_still_send, blocked.calls)):
        return []
    by_name: dict[str, list[tuple[Process, InFlight]]] = defaultdict(list)
    groups = set()
    for rank, threads in blocked.calls.items():
        operation, process = threads[0][0], blocked.processes[rank]
        name = _AWAITED.get(operation.call.name) if operation.is_blocking else operation.part.name
        is_collective = operation.kind is Kind.COLLECTIVE or operation.call.name in _AWAITED
        if not (name and is_collective and operation.call.lib in with_role(Role.ASYNCHRONOUS) and is_stuck(process)):
            return []
        by_name[name].append((process, InFlight(operation.call.lib, name, None, site=operation.call.site)))
        groups |= {operation.communicator.identity} if operation.communicator else set()
    sides = [_Side([process for process, _ in each], [call for _, call in each]) for each in by_name.values()]
    return sorted(sides, key=lambda side: len(side.processes)) if len(sides) > 1 and len(groups) < 2 else []


def _by_skipping(blocked: Blocked, parties: Iterable[Party]) -> list[_Side]:
    """Ranks that reached the same call as most others by fewer collectives, and those others."""
    for party in parties:
        turns = {rank: blocked.turn(operation) or 0 for rank, operation in party.operations.items()}
        last = max(turns.values())
        short = [rank for rank, turn in turns.items() if turn < last]
        if party.synchronises and all(turns.values()) and 0 < 2 * len(short) <= len(turns):
            others = [rank for rank, turn in turns.items() if turn == last]
            return [_side(blocked, party, short)._replace(skipped=True), _side(blocked, party, others)]
    return []


def _side(blocked: Blocked, party: Party, ranks: Iterable[int]) -> _Side:
    inside = [party.operations[rank] for rank in ranks]
    return _Side([blocked.processes[each.rank] for each in inside], [each.call for each in inside])


def _odd(sides: Sequence[_Side]) -> Sequence[_Side]:
    tied = len(sides[-1].processes) == len(sides[-2].processes) and not sides[-2].skipped
    return sides if tied else sides[:-1]


def _phrase(side: _Side, most: _Side) -> str:
    is_, has = ("is", "has") if len(side.processes) == 1 else ("are", "have")
    place = f"{has} ended"
    if side.calls:
        call = calls.shared(side.calls)
        site = call.site if len({str(each.site) for each in side.calls}) == 1 else None
        place = f"{is_} in {calls.describe(replace(call, communicator=None, site=site))}"
    skipped = f"{has} skipped a collective and " if side.skipped and side is not most else ""
    return f"{words.who(side.processes)} {skipped}{place}"
