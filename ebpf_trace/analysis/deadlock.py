"""Cycles of ranks that wait for each other."""

from collections.abc import Mapping

from ebpf_trace.analysis import words
from ebpf_trace.analysis.stuck import direction, is_stuck, place_of
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.profile.jobs import Job
from ebpf_trace.profile.model import Finding, InFlight

_STEPS_IN_A_SENTENCE = 4


def deadlock(job: Job) -> Finding | None:
    calls = _blocked(job)
    waits_for = {rank: call.peer for rank, call in calls.items() if call.peer is not None and _certain(rank, calls)}
    waits_for |= _collective_waits(job, calls, waits_for)
    processes = {process.rank: process for process in job.processes}
    cycles = [cycle for cycle in _cycles(waits_for) if any(is_stuck(processes[rank]) for rank in cycle)]
    if not cycles:
        return None

    cycle = cycles[0]
    steps = [
        f"rank {rank} waits for {'itself' if waits_for[rank] == rank else f'rank {waits_for[rank]}'} "
        f"in {calls[rank].name}" + (f" ({calls[rank].site})" if calls[rank].site else "")
        for rank in cycle
    ]
    if len(steps) > _STEPS_IN_A_SENTENCE:
        steps[2:-1] = [f"so on through {len(steps) - 3:,} more ranks"]
    text = "deadlock: " + (f"{', '.join(steps[:-1])}, and {steps[-1]}" if len(steps) > 1 else steps[0])
    if len(cycles) > 1:
        text += f"; {words.who([processes[rank] for other in cycles[1:] for rank in other])} are deadlocked too"
    deadlocked = [processes[rank] for cycle in cycles for rank in cycle]
    return words.finding("deadlock", text, deadlocked, False, cycles=len(cycles), cycle_length=len(cycle))


def _blocked(job: Job) -> dict[int, InFlight]:
    """The ranks that are blocked in one MPI call, with that call.

    A rank that polls is not blocked, because it may give up or be polling for other messages too.
    """
    calls = {}
    for process in job.processes:
        state, call = place_of(process)
        threads = {call.thread for call in process.in_flight if call.lib in with_role(Role.MESSAGES)}
        if process.rank is not None and state == "hung" and call and len(threads) == 1 and not call.polling:
            calls[process.rank] = call
    return calls


def _certain(rank: int, calls: Mapping[int, InFlight]) -> bool:
    """Whether the rank certainly cannot go on until its peer acts.

    A send and its matching receive are only a slow transfer, and a collective's peer is only its root.
    """
    call = calls[rank]
    if call.category == "collective" or direction(call) == "with":
        return False
    other = calls.get(call.peer) if call.peer is not None else None
    if other is None or other.peer != rank or {direction(call), direction(other)} != {"to", "from"}:
        return True
    return call.tag is not None and other.tag is not None and min(call.tag, other.tag) >= 0 and call.tag != other.tag


def _collective_waits(job: Job, calls: Mapping[int, InFlight], waits_for: Mapping[int, int]) -> dict[int, int]:
    """Finds whom the ranks in a collective wait for.

    The collective's communicator is not known. That does not matter if every other rank of the world waits for a known
    peer, because then none of them can join the collective.
    """
    inside = [rank for rank, call in calls.items() if call.category == "collective"]
    if len({calls[rank].name for rank in inside}) != 1 or len(inside) + len(waits_for) != job.world_size:
        return {}
    in_collective = set(inside)
    return {peer: rank for rank, peer in reversed(list(waits_for.items())) if peer in in_collective}


def _cycles(waits_for: Mapping[int, int]) -> list[list[int]]:
    cycles = []
    walk_of: dict[int, int] = {}
    for start in sorted(waits_for):
        path, rank = [], start
        while rank in waits_for and rank not in walk_of:
            walk_of[rank] = start
            path.append(rank)
            rank = waits_for[rank]
        if walk_of.get(rank) == start:
            cycles.append(path[path.index(rank) :])
    return cycles
