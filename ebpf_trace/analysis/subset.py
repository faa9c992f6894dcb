"""Cuts a profile down to the ranks that `report --rank` lists."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from ebpf_trace.analysis import words
from ebpf_trace.analysis.efficiency import waiting_ranks
from ebpf_trace.errors import UsageError
from ebpf_trace.profile.jobs import jobs_of
from ebpf_trace.profile.model import JudgedWaiting, Profile
from ebpf_trace.text import printable

_ITEM = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")
_NOTE = "The findings and the efficiency are those of the whole job. All else is only of "


def parse_ranks(text: str) -> list[range]:
    runs = []
    for item in text.split(","):
        found = _ITEM.fullmatch(item)
        if not found or not (run := range(int(found[1]), int(found[2] or found[1]) + 1)):
            raise UsageError(
                f"--rank: '{printable(item.strip()[:40])}' is not a rank or a rising range of ranks",
                "Write it as --rank 0,2-5.",
            )
        runs.append(run)
    return runs


def only_ranks(profile: Profile, runs: Sequence[range]) -> Profile:
    """Keeps the listed ranks of each job, and all findings. A range may reach past the ranks, but must hold one."""
    present = words.ranks_of(profile.processes)
    kept: set[int] = set()
    for run in runs:
        if not (inside := present[bisect_left(present, run.start) : bisect_left(present, run.stop)]):
            raise UsageError(
                f"--rank: the profile has no rank {'in ' * (len(run) > 1)}{words.stretches([run])}",
                f"It has {words.who([each for each in profile.processes if each.rank is not None])}."
                if present
                else "None of its processes has a rank.",
            )
        kept.update(inside)
    judged = {
        id(wait.process): JudgedWaiting(wait.window_ns, wait.waiting_ns, wait.transfer_ns, wait.last_arrivals)
        for job in (() if profile.only_ranks else jobs_of(profile))
        for wait in waiting_ranks(job)
    }
    processes = tuple(
        replace(process, judged=judged.get(id(process), process.judged))
        for process in profile.processes
        if process.rank in kept
    )
    notes = (*(note for note in profile.notes if not note.startswith(_NOTE)), f"{_NOTE}{words.who(processes)}.")
    return replace(profile, processes=processes, notes=notes, only_ranks=words.ranges(kept, limit=None))
