"""Joining profiles and processes, so that nothing is lost and nothing is counted twice."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from ebpf_trace.errors import TraceError
from ebpf_trace.profile import sums
from ebpf_trace.profile.jobs import jobs_of
from ebpf_trace.profile.model import FunctionRow, Process, Profile

Value = TypeVar("Value")
Sighting = tuple[Profile, Process]

_START_TIME_SLACK_S = 2.0
"""Start times are computed from the boot time, on which two tracers may disagree by a second."""


def totals(processes: Iterable[Process]) -> tuple[FunctionRow, ...]:
    """One row for each function, summed over the processes, the most time first."""
    return tuple(sorted(sums.functions(processes), key=lambda row: (-sums.best_ns(row), -row.calls, row.name)))


def fold(processes: Iterable[Process]) -> Process:
    """One entry that stands for ended processes, any of which may be such an entry. Calls in flight are dropped."""
    ended = list(processes)
    base = Process(
        pid=None,
        comm=_common(process.comm for process in ended) or "(ended)",
        host=_common(process.host for process in ended),
        job=_common(process.job for process in ended),
        uid=_common(process.uid for process in ended),
        labels=_common(process.labels for process in ended) or {},
        ended=True,
        folded=sum(process.folded or 1 for process in ended),
        timing=_common(process.timing for process in ended) or "return",
    )
    return sums.onto(base, ended)


def coverage(profile: Profile) -> str | None:
    """Such as "128 of 8,192 ranks". None when no rank is known to be missing."""
    partial = [
        f"{len(job.ranks):,} of {job.world_size:,} ranks" + (f" of {job.name}" if job.name else "")
        for job in jobs_of(profile)
        if job.world_size and len(job.ranks) < job.world_size
    ]
    more = [f"and parts of {len(partial) - 3:,} more jobs"] if len(partial) > 4 else partial[3:]
    return "; ".join(partial[:3] + more) or None


def merge(profiles: Iterable[Profile]) -> Profile:
    """One profile of them all. Findings are kept only for a single run: those of several must be made anew."""
    runs = sorted(_distinct(profiles), key=lambda run: (run.start_time, _parts(run)))
    if not runs:
        raise TraceError("there is no profile to merge")
    if len(runs) == 1:
        return runs[0]
    notes = [note for run in runs for note in run.notes]
    processes = []
    for sightings in _sightings(runs):
        process, overlapped = _reconcile(sightings)
        processes.append(process)
        if overlapped:
            notes.append("Some processes were traced by two runs at once. Only the longer run of each is counted.")
    processes.sort(key=lambda process: (process.job or "", process.rank is None, process.rank or 0, process.host or ""))
    targets = list(dict.fromkeys(run.target for run in runs))
    return Profile(
        run_id=f"{runs[0].run_id}+{len(runs) - 1}",
        host=_common(run.host for run in runs),
        target=targets[0] if len(targets) == 1 else f"{targets[0]} and {len(targets) - 1:,} more",
        start_time=min((run.start_time for run in runs if run.start_time), default=0.0),
        end_time=max(run.end_time for run in runs),
        job=_common(run.job for run in runs),
        world_size=_common(run.world_size for run in runs if run.world_size),
        max_overhead=max((run.max_overhead for run in runs if run.max_overhead is not None), default=None),
        processes=tuple(processes),
        lost=sums.counts(run.lost for run in runs),
        notes=tuple(dict.fromkeys(notes)),
        parts=tuple(part for run in runs for part in _parts(run)),
    )


def _common(values: Iterable[Value]) -> Value | None:
    """The value that all share, if they do."""
    rest = iter(values)
    first = next(rest, None)
    return first if all(value == first for value in rest) else None


def _parts(profile: Profile) -> tuple[str, ...]:
    return profile.parts or (f"{profile.run_id}/{profile.host or ''}/{profile.job or ''}",)


def _distinct(profiles: Iterable[Profile]) -> Iterator[Profile]:
    """Each run once: from the merged profile that holds it, or else its latest snapshot."""
    taken: set[str] = set()
    for profile in sorted(profiles, key=lambda profile: (-len(_parts(profile)), -profile.end_time)):
        parts = set(_parts(profile))
        if parts.isdisjoint(taken):
            taken |= parts
            yield profile
        elif not parts <= taken:
            raise TraceError(
                f"two merged profiles both hold run {min(parts & taken)}, which would be counted twice",
                "Give the files that they were merged from.",
            )


def _sightings(runs: Sequence[Profile]) -> list[list[Sighting]]:
    """For each process, the runs that saw it."""
    by_pid: dict[Hashable, list[list[Sighting]]] = defaultdict(list)
    alone = []
    for run in runs:
        for process in run.processes:
            process = _placed(process, run)
            if process.pid is None or process.start_time is None:
                alone.append([(run, process)])
                continue
            candidates = by_pid[process.host, process.pid, process.rank]
            for known in candidates[-4:]:
                last_run, last = known[-1]
                if last_run is not run and abs((last.start_time or 0) - process.start_time) < _START_TIME_SLACK_S:
                    known.append((run, process))
                    break
            else:
                candidates.append([(run, process)])
    return [known for candidates in by_pid.values() for known in candidates] + alone


def _placed(process: Process, run: Profile) -> Process:
    """What the run said for all its processes must now be said by each."""
    world_size = process.world_size or (None if process.rank is None else run.world_size)
    return replace(process, host=process.host or run.host, job=process.job or run.job, world_size=world_size)


def _reconcile(sightings: list[Sighting]) -> tuple[Process, bool]:
    """Add windows that follow each other, and keep the longer of two that overlap. Says whether any did."""
    if len(sightings) == 1:
        return sightings[0][1], False
    traced = [(run, process) for run, process in sightings if process.functions]
    kept: list[Sighting] = []
    for run, process in sorted(traced, key=lambda sighting: -sighting[1].observed_ns):
        if all(run.end_time <= other.start_time or other.end_time <= run.start_time for other, _ in kept):
            kept.append((run, process))
    latest = max(sightings, key=lambda sighting: sighting[0].end_time)[1]
    return sums.onto(latest, [process for _, process in kept] or [latest]), len(kept) < len(traced)
