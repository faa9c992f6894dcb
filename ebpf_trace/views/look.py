"""The text report of profiles that `stuck` wrote. They say where each rank is, and have no counts for a table."""

from ebpf_trace.analysis import hangs, stack_tree, stuck
from ebpf_trace.profile.jobs import jobs_of
from ebpf_trace.profile.merge import coverage
from ebpf_trace.profile.model import Profile
from ebpf_trace.text import printable
from ebpf_trace.views import marks


def is_look(profile: Profile) -> bool:
    return bool(profile.processes) and all(process.state and not process.functions for process in profile.processes)


def look_text(profile: Profile) -> str:
    seen = " on ".join(filter(None, [coverage(profile) or marks.seen(profile), marks.where(profile)]))
    count = hangs.stuck_count(profile)
    lines = [f"ebpf-trace stuck: {profile.target}", f"{seen}, " + (f"{count:,} stuck" if count else "none stuck")]
    lines += [finding.text for finding in profile.findings if finding.kind != "stuck" or profile.only_ranks]
    for job in jobs_of(profile):
        places = map(str, stuck.groups(job.processes)) if profile.only_ranks else stuck.lines(job)
        lines += ["", *([f"{job.name}:"] if job.name else []), *places]
        if tree := stack_tree.lines(job.processes):
            lines += ["", *tree]
    if profile.notes:
        lines += ["", *profile.notes]
    return "".join(printable(line) + "\n" for line in lines)
