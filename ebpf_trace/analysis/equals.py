"""Which ranks are compared with one another. A job's ranks need not all have the same task."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from statistics import median_high

from ebpf_trace.analysis.efficiency import START_AND_END, Waiting
from ebpf_trace.analysis.transfer import communication
from ebpf_trace.profile.communicators import Communicator, size_of
from ebpf_trace.profile.sums import best_calls

_IDLE = 0.03
"""A spare rank works for under this share of its time, and makes under `_FEW_CALLS` of a working rank's calls."""
_FEW_CALLS = 0.1
_SETUP_CALLS = 10
_FOR_ANYONE = 0.7
"""A master spends this share of its waiting on whoever is ready next."""
_WAITS_FOR_ANYONE = ("any", "some", "probe")
_IN_USE = 0.1
"""A communicator makes a group of its members if it has this share of their calls, and `_FEWEST_CALLS`."""
_FEWEST_CALLS = 5
_AHEAD = 1.1


def working(waits: Sequence[Waiting]) -> list[Waiting]:
    """Without the masters that hand out work, and the spare ranks. To wait is their task."""
    for_anyone = [_waits_for_anyone(wait) for wait in waits]
    if sum(for_anyone) <= max((len(waits) - 1) // 2, 1):
        waits = [wait for wait, is_so in zip(waits, for_anyone, strict=True) if not (is_so and wait.share > 0.5)]
    if not (busy := [wait for wait in waits if wait.share < 1 - _IDLE]) or len(busy) == len(waits):
        return list(waits)
    most_calls = _FEW_CALLS * median_high(map(_calls, busy))
    # Ranks that one root starves make few calls too, but they make some at every step.
    most_calls = most_calls if 2 * len(busy) >= len(waits) else min(most_calls, _SETUP_CALLS)
    return [wait for wait in waits if wait.share < 1 - _IDLE or max(_calls(wait), 1) > most_calls]


def _calls(wait: Waiting) -> int:
    rows = (row for row in communication(wait.process) if row.category not in ("poll", "other"))
    return sum(best_calls(row) for row in rows)


def _waits_for_anyone(wait: Waiting) -> bool:
    times_ns = {name: ns for name, ns in wait.by_function.items() if name not in START_AND_END}
    by_name_ns = sum(ns for name, ns in times_ns.items() if name.endswith(_WAITS_FOR_ANYONE))
    wildcard_ns = sum(each.total_ns for each in wait.process.peer_waits if each.wildcard)
    wildcard_ns += sum(call.age_ns or 0 for call in wait.process.in_flight if call.wildcard and not call.polling)
    # A service thread's wait is in these times, and is not the rank's.
    is_own = sum(times_ns.values()) <= 1.2 * (wait.process.communicating_ns or wait.process.observed_ns)
    return is_own and max(by_name_ns, wildcard_ns) > _FOR_ANYONE * sum(times_ns.values()) > 0


def groups(waits: Sequence[Waiting]) -> list[list[Waiting]]:
    """The parts of a coupled job: ranks that run another program, or that work on a communicator of their own.

    Communicators that overlap, such as rows and columns, make one part. So do those that only stand for nodes.
    """
    leaders: dict[Hashable, Hashable] = {}

    def leader(key: Hashable) -> Hashable:
        while (above := leaders.setdefault(key, key)) != key:
            leaders[key] = key = leaders[above]
        return key

    own = [[each.members for each in _in_use(wait, len(waits))] for wait in waits]
    for keys in own:
        for key in keys[1:]:
            leaders[leader(key)] = leader(keys[0])
    parts: dict[Hashable, list[Waiting]] = defaultdict(list)
    for wait, keys in zip(waits, own, strict=True):
        parts[_program(wait), leader(keys[0]) if keys else None].append(wait)
    found = list(parts.values())
    hosts = [{wait.process.host for wait in part} for part in found]
    are_nodes = sum(map(len, hosts)) == len(set().union(*hosts)) == len(found)
    return [list(waits)] if are_nodes and len(set(map(_program, waits))) == 1 else found


def _program(wait: Waiting) -> str:
    """A rank may put its number in its name."""
    return re.sub(r"\d+", "", wait.process.comm)


def _in_use(wait: Waiting, ranks: int) -> list[Communicator]:
    rows = wait.process.communicators
    least = max(_FEWEST_CALLS, _IN_USE * sum(row.calls for row in rows))
    used = (row.communicator for row in rows if row.calls >= least and not row.communicator.inter)
    return [each for each in used if 1 < size_of(each.members) < (wait.process.world_size or ranks)]


def waited_for_ns(waits: Sequence[Waiting], behind: Collection[int | None] = ()) -> list[float]:
    """For each rank, the most that another can have waited for it: as its peer, or on a communicator of both.

    A rank that receives from its peers in order waits only for the first of those that are `behind`. That wait counts
    for all of them.
    """
    on_anyone_ns = 0.0
    on_rank: Counter[int | None] = Counter()
    on_members: Counter[Hashable] = Counter()
    compared = {wait.process.rank for wait in waits}
    for wait in waits:
        # A master, or a rank that is out of view, may pass on the delay of any rank.
        peers = [each for each in wait.process.peer_waits if each.rank in compared]
        rows = [row for row in wait.process.communicators if row.communicator.members]
        placed_ns = sum(each.total_ns for each in peers) + sum(row.collective_ns for row in rows)
        on_anyone_ns = max(on_anyone_ns, (wait.run_ns or wait.waiting_ns) - placed_ns)
        first_ns = max((each.total_ns for each in peers if each.rank in behind), default=0)
        for each in peers:
            on_rank[each.rank] = max(on_rank[each.rank], first_ns if each.rank in behind else each.total_ns)
        for row in rows:
            on_members[row.communicator.members] = max(on_members[row.communicator.members], row.collective_ns)
    return [
        on_anyone_ns
        + on_rank[wait.process.rank]
        + sum(on_members[members] for members in {row.communicator.members for row in wait.process.communicators})
        for wait in waits
    ]


def involved(waits: Sequence[Waiting], limit_ns: float) -> list[Waiting]:
    """Without the stages of a pipeline that run ahead of a slow one. They neither wait nor are waited for."""
    awaited = [time_ns >= limit_ns for time_ns in waited_for_ns(waits)]
    apart = [not is_awaited and wait.waiting_ns < limit_ns for wait, is_awaited in zip(waits, awaited, strict=True)]
    sent = {wait.process.rank: sum(peer.calls for peer in wait.process.peers) for wait in waits}
    is_backed_up = any(
        is_apart and peer.calls > _AHEAD * sent.get(peer.rank, peer.calls) + 1
        for wait, is_apart in zip(waits, apart, strict=True)
        for peer in wait.process.peers
    )
    return [wait for wait, is_apart in zip(waits, apart, strict=True) if not (is_apart and is_backed_up)]
