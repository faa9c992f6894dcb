"""`ebpf-trace stuck`: where each rank of a hung job is."""

import os
import resource
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

import click

from ebpf_trace.analysis import hangs, stack_tree, stuck, words
from ebpf_trace.cli import options
from ebpf_trace.errors import UsageError
from ebpf_trace.launch.output import Output
from ebpf_trace.profile.file import to_json
from ebpf_trace.profile.jobs import jobs_of
from ebpf_trace.profile.model import Profile
from ebpf_trace.stuck.survey import survey
from ebpf_trace.text import printable

_MAX_WAIT_S = 3600


@click.command("stuck")
@options.targets
@click.option("--wait", metavar="SECONDS", default=1.5, show_default=True, help="A call that lasts this long is hung.")
@click.option("-o", "--output", metavar="FILE", help="Save the answer for `report`. %h is the host, %j the job.")
def command(pids: Sequence[str], job: str | None, cgroup: str | None, wait: float, output: str | None) -> None:
    """Show where each rank of a hung job is.

    It reads the threads' stacks, so the job may have hung long ago. It needs no BPF, and root only where a debugger
    would.
    """
    if not 0.1 <= wait <= _MAX_WAIT_S:
        raise UsageError(f"--wait cannot be {wait:g}.", f"Give from 0.1 to {_MAX_WAIT_S} seconds.")
    _make_room()
    selection = options.selection_from(pids, job, cgroup)
    destination = Output(output, job) if output else None  # Without --job, %j is known only afterwards.
    profile = survey(selection, wait)
    try:
        if destination:
            destination.for_job(job or profile.job).write(to_json(profile))
    finally:
        click.echo("\n".join(map(printable, _answer(profile, wait))))


def _make_room() -> None:
    """Raises our priority, as hung ranks may spin on every CPU, and our limit on descriptors, as each takes some."""
    with suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, -20)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _answer(profile: Profile, wait_s: float) -> Iterator[str]:
    waited = words.seconds(wait_s * 1e9)
    count = hangs.stuck_count(profile)
    total = len(profile.processes)
    one, many = (
        ("rank", "ranks") if all(each.rank is not None for each in profile.processes) else ("process", "processes")
    )
    moving = [process for process in profile.processes if process.quiet_ns == 0]
    if count:
        yield f"Stuck: {count:,} of {total:,} {one if total == 1 else many} here did not move in {waited}."
    elif long_waits := [finding.text for finding in profile.findings if finding.kind == "long_wait"]:
        yield from long_waits
    elif all(process.waits_for for process in profile.processes):
        yield f"Idle: no progress was seen in {waited}, but a healthy program may wait in this way."
    elif moving and not any(process.libraries or process.in_flight for process in profile.processes):
        yield f"Not stuck: {words.who(moving)} {'makes' if len(moving) == 1 else 'make'} progress."
    else:
        yield f"No call waited for all of {waited}."
    yield from (finding.text for finding in profile.findings if finding.kind in ("singletons", "mismatch", "deadlock"))
    for job in jobs_of(profile):
        yield ""
        if job.name:
            yield f"{job.name}:"
        yield from (f"{words.who(group.processes, None)}: {group.place}" for group in stuck.groups(job.processes))
        if missing := _missing(job.ranks, job.world_size or 0):
            yield f"{missing}: not seen (dead, on another node, or not selected)"
        if tree := stack_tree.lines(job.processes):
            yield from ("", *tree)
    if profile.notes:
        yield ""
        yield from profile.notes


def _missing(ranks: Sequence[int], world_size: int) -> str | None:
    """Such as "ranks 2, 64-8191". The job could claim any world size, so we never loop up to it."""
    gaps = [(low + 1, high - 1) for low, high in pairwise([-1, *ranks, world_size]) if high - low > 1]
    if not gaps:
        return None
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in gaps)
    return f"rank {text}" if text.isdigit() else f"ranks {text}"
