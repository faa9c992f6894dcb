"""What a fault cost, by the job's own clock: its steps are replayed with the fault and without."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.verdicts.board import Board
from benchmarks.verdicts.jobs import OUTER_CAUSES, Job

Times = Mapping[int, Sequence[float]]
"""For each rank, the length of each step's work."""


@dataclass(frozen=True, slots=True)
class Clock:
    run_s: float = 0
    cost: float = 0
    """The share of the run that would be saved without the fault."""
    unplanted: float = 0
    """The share that was lost to uneven work which is not the fault: planted noise, and the machine's."""


def replay(job: Job, times: Times) -> float:
    """How long the steps take if messages take no time."""
    ranks = sorted(times)
    if job.pattern == "pipeline":  # A stage works on a step while the one before it works on the next.
        times = {rank: [0] * rank + list(times[rank]) + [0] * (ranks[-1] - rank) for rank in ranks}
    elif job.pattern != "halo" and job.calls not in ("testall", "test"):
        return sum(map(max, zip(*times.values(), strict=True)))
    ready = [0.0] * len(ranks)
    for step in zip(*(times[rank] for rank in ranks), strict=True):
        done = [began + work for began, work in zip(ready, step, strict=True)]
        ends = (0, 0) if job.pattern == "pipeline" else (done[-1], done[0])
        padded = [ends[0], *done, ends[1]]
        ready = [max(padded[at : at + 3]) for at in range(len(ranks))]
    return max(ready)


def read_clock(job: Job, board: Board) -> Clock:
    """Counts the steps from the board's origin on."""
    shared_out = job.pattern in ("farm", "dynamic", "tasks")  # Only rank 0 counts whole steps.
    ranks = [0] if shared_out else job.workers
    end = min(board.rank[rank].steps for rank in ranks)
    steps = {rank: board.rank[rank].step[board.origin : end] for rank in ranks}
    tail_ns = max(board.rank[rank].tail_ns for rank in job.team)
    began_ns = min(own[0].ended_ns - own[0].work_ns for own in steps.values())
    run_ns = max(own[-1].ended_ns for own in steps.values()) + tail_ns - began_ns
    if shared_out:
        return Clock(run_ns / 1e9, tail_ns / run_ns)

    actual = {rank: [step.work_ns for step in own] for rank, own in steps.items()}
    cured = {rank: [step.work_ns - step.planted_ns for step in own] for rank, own in steps.items()}
    if job.cause in OUTER_CAUSES:
        typical = list(map(median, zip(*(actual[rank] for rank in ranks if rank not in job.late), strict=True)))
        cured |= {rank: actual[rank][: job.onset] + typical[job.onset :] for rank in job.late}
    mean = [sum(step) / len(ranks) for step in zip(*cured.values(), strict=True)]
    with_ns, without_ns, even_ns = (replay(job, times) for times in (actual, cured, dict.fromkeys(ranks, mean)))
    return Clock(run_ns / 1e9, max(0, with_ns - without_ns + tail_ns) / run_ns, max(0, without_ns - even_ns) / run_ns)
