"""Finds the members of a communicator whose library tells only its identity and its size."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from ebpf_trace.profile.communicators import Communicator, Run, runs_of
from ebpf_trace.profile.model import CommunicatorTime, InFlight, Process, Request

T = TypeVar("T", CommunicatorTime, InFlight, Request)


def with_members(processes: Sequence[Process]) -> Sequence[Process]:
    """Once as many ranks of a launch have used such a communicator as it has members, those are its members."""
    users: dict[Hashable, dict[tuple[int | None, int | None], set[int]]] = defaultdict(lambda: defaultdict(set))
    for process in processes:
        for each in _unlisted(process):
            if process.rank is not None:
                users[_launch(process)][each.context, each.size].add(process.rank)
    if not users:
        return processes
    members = {
        launch: {key: runs_of(ranks) for key, ranks in groups.items() if len(ranks) == key[1]}
        for launch, groups in users.items()
    }
    return [
        _completed(process, found) if (found := members.get(_launch(process))) else process for process in processes
    ]


def _launch(process: Process) -> Hashable:
    return process.job, process.uid, process.launch, process.world_size


def _unlisted(process: Process) -> Iterator[Communicator]:
    used = [*(time.communicator for time in process.communicators), *(call.communicator for call in process.in_flight)]
    return (each for each in used if each and each.context is not None and not each.members)


def _completed(process: Process, members: Mapping[tuple[int | None, int | None], tuple[Run, ...]]) -> Process:
    def complete(user: T) -> T:
        each = user.communicator
        if each and not each.members and (found := members.get((each.context, each.size))):
            return replace(user, communicator=replace(each, members=found))
        return user

    calls = (replace(complete(call), requests=tuple(map(complete, call.requests))) for call in process.in_flight)
    return replace(process, communicators=tuple(map(complete, process.communicators)), in_flight=tuple(calls))
