"""Joins profiles and processes, so that nothing is lost and nothing is counted twice."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from ebpf_trace.errors import TraceError
from ebpf_trace.profile import sums
from ebpf_trace.profile.groups import with_members
from ebpf_trace.profile.jobs import jobs_of
from ebpf_trace.profile.model import FunctionRow, Process, Profile

Sighting = tuple[Profile, Process]

_OVERLAP = "Some processes were traced by two runs at once. Only the longer run of each is counted."
_START_TIME_SLACK_S = 2.0
"""Start times are computed from the boot time, on which two tracers may disagree by a second."""


def totals(processes: Iterable[Process]) -> tuple[FunctionRow, ...]:
    """One row for each function, summed over the processes, the most time first."""
    return tuple(sorted(sums.functions(processes), key=lambda row: (-sums.best_ns(row), -row.calls, row.name)))


def fold(processes: Iterable[Process]) -> Process:
    """Sums ended processes into one entry, without their calls in flight. An input may itself be such a sum."""
    ended = list(processes)
    total = sums.add(ended, ended=True, folded=sum(process.folded or 1 for process in ended))
    return total if all(process.comm == total.comm for process in ended) else replace(total, comm="(ended)")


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
    """Joins the profiles into one. If there are several runs, their findings are dropped and must be computed again."""
    profiles = list(profiles)
    if len(profiles) > 1 and any(profile.only_ranks for profile in profiles):
        raise TraceError(
            "a profile that `report --rank` wrote holds only some ranks of its run, so it cannot be merged",
            "Give the original files.",
        )
    runs = sorted(_distinct(profiles), key=lambda run: (run.start_time, _parts(run)))
    if not runs:
        raise TraceError("there is no profile to merge")
    if len(runs) == 1:
        return runs[0]
    reconciled = list(map(_reconcile, _sightings(runs)))
    processes = [process for process, _ in reconciled]
    processes.sort(key=lambda process: (process.job or "", process.rank is None, process.rank or 0, process.host or ""))
    targets = list(dict.fromkeys(run.target for run in runs))
    merged = sums.add(
        runs,
        run_id=f"{runs[0].run_id}+{len(runs) - 1}",
        target=targets[0] if len(targets) == 1 else f"{targets[0]} and {len(targets) - 1:,} more",
        processes=tuple(with_members(processes)),
        parts=tuple(part for run in runs for part in _parts(run)),
    )
    if any(overlapped for _, overlapped in reconciled) and _OVERLAP not in merged.notes:
        return replace(merged, notes=(*merged.notes, _OVERLAP))
    return merged


def _parts(profile: Profile) -> tuple[str, ...]:
    return profile.parts or (f"{profile.run_id}/{profile.host or ''}/{profile.job or ''}",)


def _distinct(profiles: Iterable[Profile]) -> Iterator[Profile]:
    """Yields each run once. A merged profile that holds the run is preferred, and then the run's latest snapshot."""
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
    """Groups the entries that are the same process, each with the run that saw it."""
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
    """Copies the run's host, job and world size into the process, because a merged profile may have several of each."""
    world_size = process.world_size or (None if process.rank is None else run.world_size)
    return replace(process, host=process.host or run.host, job=process.job or run.job, world_size=world_size)


def _reconcile(sightings: list[Sighting]) -> tuple[Process, bool]:
    """Adds runs that follow each other, and keeps the longer of two that overlap. Also says whether any overlapped."""
    if len(sightings) == 1:
        return sightings[0][1], False
    traced = [(run, process) for run, process in sightings if process.functions]
    kept: list[Sighting] = []
    for run, process in sorted(traced, key=lambda sighting: -sighting[1].observed_ns):
        if all(run.end_time <= other.start_time or other.end_time <= run.start_time for other, _ in kept):
            kept.append((run, process))
    latest = max(sightings, key=lambda sighting: sighting[0].end_time)[1]
    if len(kept) > 1:  # The last run's history does not describe the sum.
        latest = replace(latest, history=None, recent=None)
    return sums.onto(latest, [process for _, process in kept] or [latest]), len(kept) < len(traced)
