"""Splits a profile into jobs. A rank's number means something only within its own job."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ebpf_trace.profile.model import Process, Profile


@dataclass(frozen=True, slots=True)
class Job:
    """The ranks of one launch, or the processes of one owner that have no rank."""

    name: str | None
    """The job's name for people. None if the profile holds only one job."""
    world_size: int | None
    processes: tuple[Process, ...]
    helpers: Mapping[tuple[str | None, int | None], Sequence[Process]] = field(default_factory=dict)
    """By a rank's host and PID, the processes that it started, such as a data loader's workers."""

    def helpers_of(self, rank: Process) -> Sequence[Process]:
        return self.helpers.get((rank.host, rank.pid), ())

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(process.rank for process in self.processes if process.rank is not None)


def jobs_of(profile: Profile) -> tuple[Job, ...]:
    """Every process is in exactly one job, and no job holds a rank twice. Ranks are in order."""
    worlds: dict[Hashable, dict[str | None, list[Process]]] = defaultdict(lambda: defaultdict(list))
    helpers: dict[tuple[str | None, int | None], list[Process]] = defaultdict(list)
    for process in profile.processes:
        if process.helper_of:
            helpers[process.host, process.helper_of].append(process)
        owner = process.job, process.uid, process.labels.get("namespace")
        if process.rank is None:
            worlds[owner][None].append(process)
        else:
            worlds[owner, process.world_size][process.launch].append(process)
    launches = [launch for world in worlds.values() for group in _rejoined(world) for launch in _launches(group)]
    ranked = sum(launch[0].rank is not None for launch in launches)
    several = ranked > 1 or len({(launch[0].job, launch[0].uid) for launch in launches if _active(launch)}) > 1
    names = _names(launches) if several else [None] * len(launches)
    return tuple(
        Job(name, _world_size(launch[0], profile.world_size if ranked == 1 else None), tuple(launch), helpers)
        for name, launch in zip(names, launches, strict=True)
    )


def _rejoined(by_launch: dict[str | None, list[Process]]) -> Iterable[list[Process]]:
    """Ranks that overwrote their environment name no launch. They belong to the only one that lacks them, if any."""
    if nameless := by_launch.get(None):
        ranks = {process.rank for process in nameless}
        match [launch for launch, named in by_launch.items() if ranks.isdisjoint(each.rank for each in named)]:
            case [launch] if len(ranks) == len(nameless) and nameless[0].world_size:
                by_launch[launch] += by_launch.pop(None)
    return by_launch.values()


def _active(processes: Iterable[Process]) -> bool:
    return any(process.rank is not None or process.functions or process.in_flight for process in processes)


def _world_size(process: Process, of_profile: int | None) -> int | None:
    return None if process.rank is None else process.world_size or of_profile


def _launches(processes: list[Process]) -> list[list[Process]]:
    """Splits processes that look like one launch.

    If a rank appears twice, it goes by program name, and then by start time.
    """
    if processes[0].rank is None:
        return [processes]
    launches: dict[Hashable, list[Process]] = defaultdict(list)
    repeats = len({process.rank for process in processes}) < len(processes)
    seen: Counter[Hashable] = Counter()
    for process in sorted(processes, key=lambda process: (process.start_time or 0, process.pid or 0)):
        program = process.comm if repeats else None
        launches[program, seen[program, process.rank]].append(process)
        seen[program, process.rank] += 1
    return [sorted(launch, key=lambda process: process.rank or 0) for launch in launches.values()]


def _names(launches: Sequence[Sequence[Process]]) -> list[str | None]:
    firsts = [launch[0] for launch in launches]
    uses = Counter(first.job for first in firsts if first.rank is not None)

    def name(first: Process) -> str:
        if first.job and (first.rank is None or uses[first.job] == 1):
            return f"job {first.job}"
        program = first.comm if first.pid is None else f"{first.comm} (PID {first.pid})"
        return f"job {first.job}, {program}" if first.job else program

    return [name(first) for first in firsts]
