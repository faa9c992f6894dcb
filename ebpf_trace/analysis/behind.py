"""Names the ranks that have issued fewer GPU collectives than the peers that wait for them."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ebpf_trace.analysis import stuck, words
from ebpf_trace.analysis.efficiency import in_flight
from ebpf_trace.analysis.gpu_waits import GPU_WAIT
from ebpf_trace.catalog.gpu import waits_for_gpu
from ebpf_trace.catalog.roles import title_of
from ebpf_trace.profile.jobs import Job
from ebpf_trace.profile.model import CommunicatorTime, Finding, InFlight, Process

_COUNTS = ("begun", "launched")
"""The probes' count and the library's own. They count different things, so each is compared only with its kind."""


class _Member(NamedTuple):
    process: Process
    row: CommunicatorTime


class _Gap(NamedTuple):
    """The counts on one communicator differ."""

    place: str
    behind: list[tuple[Process, int]]
    ahead: list[tuple[Process, int]]


def behind(job: Job) -> Finding | None:
    """If the ranks wait in their GPUs' syncs and the counts show nobody to be behind, the finding says that."""
    if not any(row.lib for process in job.processes for row in process.communicators):
        return None
    halted = {id(process) for process in job.processes if _is_halted(process)}
    if not halted:
        return None
    communicators = list(_communicators(job))
    gaps = [gap for place, members in communicators if (gap := _gap(place, members, halted))]
    if not gaps:
        return _cannot_tell(job, halted, [members for _, members in communicators])
    # A rank that waits on one communicator falls behind on its others. The cause is a rank that is ahead nowhere.
    ahead = {id(process) for gap in gaps for process, _ in gap.ahead}
    gaps.sort(key=lambda gap: sum(id(process) in ahead for process, _ in gap.behind) / len(gap.behind))
    first = gaps[0]
    late = [process for process, _ in first.behind]
    has, its = ("has", "its") if len(late) == 1 else ("have", "their")
    fewest, next_fewest, most = first.behind[0][1], first.ahead[0][1], first.ahead[-1][1]
    text = (
        f"{words.who(late)} {has} issued {fewest:,} collective{'s' * (fewest != 1)} on {first.place}, "
        f"and {its} peer{'s' * (len(first.ahead) > 1)} {next_fewest:,}{f' to {most:,}' * (most > next_fewest)}"
    )
    if more := len(gaps) - 1:
        text += f"; the counts differ on {more:,} more communicator{'s' * (more > 1)}"
    return words.finding("behind", text, late, False, issued=fewest, peers_issued=most, communicators=len(gaps))


def _is_halted(process: Process) -> bool:
    """Counts differ all the time in a job that runs. They mean something once its ranks have stood still."""
    limit_ns = stuck.quiet_limit_ns(process)
    return (process.quiet_ns or 0) >= limit_ns or any((call.age_ns or 0) >= limit_ns for call in _syncs(process))


def _syncs(process: Process) -> list[InFlight]:
    return [call for call in in_flight(process) if waits_for_gpu(call.lib, call.name, call.category)]


def _communicators(job: Job) -> Iterator[tuple[str, list[_Member]]]:
    """Each with its name. Its members are those that agree on its hash and size, and have different ranks in it."""
    by_hash: dict[Hashable, list[_Member]] = defaultdict(list)
    for process in job.processes:
        for row in process.communicators:
            if row.lib and row.rank is not None and (row.communicator.size or 0) > 1:
                by_hash[row.lib, row.communicator.context, row.communicator.size].append(_Member(process, row))
    rest: dict[int, list[_Member]] = defaultdict(list)
    for members in by_hash.values():
        row = members[0].row
        if row.communicator.context and 1 < len(members) == len({each.row.rank for each in members}):
            yield f"the {_title(row)} communicator of {_whose(members)}", members
        elif row.communicator.size == job.world_size:
            for each in members:
                rest[id(each.process)].append(each)
    # Without a hash, all ranks still share the communicators that are as large as the job.
    summed = list(map(_summed, rest.values()))
    if len(summed) == job.world_size and len({len(each) for each in rest.values()}) == 1:
        yield f"the {_title(summed[0].row)} communicators of all {len(summed):,} ranks", summed


def _summed(parts: Sequence[_Member]) -> _Member:
    counts = [each.row.begun for each in parts]
    begun = None if None in counts else sum(count or 0 for count in counts)
    return _Member(parts[0].process, replace(parts[0].row, begun=begun, launched=None))


def _title(row: CommunicatorTime) -> str:
    return title_of(row.lib or "")


def _whose(members: Sequence[_Member]) -> str:
    unseen = (members[0].row.communicator.size or 0) - len(members)
    return words.who([each.process for each in members]) + (f" and {unseen:,} more" if unseen > 0 else "")


def _counts(members: Sequence[_Member]) -> list[tuple[Process, int]]:
    """The kind of count that the most members have."""
    kinds = ([(each.process, getattr(each.row, kind)) for each in members] for kind in _COUNTS)
    return max(([pair for pair in pairs if pair[1] is not None] for pairs in kinds), key=len)


def _gap(place: str, members: Sequence[_Member], halted: set[int]) -> _Gap | None:
    counts = _counts(members)
    # A host may run ahead of its GPU by some collectives. What all wait for is the rank with the fewest.
    fewest = min((count for _, count in counts), default=0)
    late = [pair for pair in counts if pair[1] == fewest]
    ahead = sorted((pair for pair in counts if pair[1] > fewest), key=lambda pair: pair[1])
    hosts = {process.host for process, _ in ahead if id(process) in halted}
    # Nodes are read at different moments, so a count from another node holds only if that rank stands still too.
    if hosts and all(process.host in hosts or id(process) in halted for process, _ in late):
        return _Gap(place, late, ahead)
    return None


def _cannot_tell(job: Job, halted: set[int], communicators: Sequence[Sequence[_Member]]) -> Finding | None:
    waiting = [
        process
        for process in job.processes
        if id(process) in halted and any(row.lib for row in process.communicators) and _syncs(process)
    ]
    if not waiting or len(job.processes) < 2:
        return None
    counts = list(map(_counts, communicators))
    if not counts:
        reason = "the members of their communicators are not known"
    elif any(len(known) < len(members) for known, members in zip(counts, communicators, strict=True)):
        reason = "not every rank's collectives were counted from the start"
    elif all(len({count for _, count in known}) == 1 for known in counts):
        reason = "the ranks whose counts are known have issued the same number of collectives"
    else:
        reason = "the ranks' counts of collectives may still be changing"
    verb = "waits for its GPU" if len(waiting) == 1 else "wait for their GPUs"
    return words.finding(
        GPU_WAIT, f"{words.who(waiting)} {verb}. The host's calls cannot tell who is late: {reason}", (), False
    )
