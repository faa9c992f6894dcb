"""Every finding of a profile. docs/findings.md gives the rules."""

from dataclasses import replace

from ebpf_trace.analysis.deadlock import deadlock
from ebpf_trace.analysis.efficiency import efficiency, waiting_ranks
from ebpf_trace.analysis.gpu import gpu
from ebpf_trace.analysis.openmp import openmp
from ebpf_trace.analysis.straggler import straggler
from ebpf_trace.analysis.stuck import stuck
from ebpf_trace.profile.jobs import jobs_of
from ebpf_trace.profile.model import Finding, Profile


def with_findings(profile: Profile) -> Profile:
    """The profile with its findings and POP metrics made anew, each job judged on its own."""
    findings: list[Finding] = []
    metrics = []
    for job in jobs_of(profile):
        waits = waiting_ranks(job)
        pop = efficiency(job, waits)
        metrics += [pop] if pop else []
        # In a job that hangs, who waits most says only who got there first.
        hang = stuck(job)
        found = [deadlock(job), hang] if hang else [straggler(waits, pop) if pop else None]
        found += [*openmp(job), *gpu(job)]
        prefix = f"[{job.name}] " if job.name else ""
        findings += [replace(finding, text=prefix + finding.text) for finding in found if finding]
    return replace(profile, findings=tuple(findings), efficiency=tuple(metrics))


def with_stored_findings(profile: Profile) -> Profile:
    """For a profile from a file: also keeps its findings of other kinds, whose evidence the file may not hold."""
    judged = with_findings(profile)
    kinds = {finding.kind for finding in judged.findings}
    kept = [finding for finding in profile.findings if finding.kind not in kinds]
    return replace(judged, findings=(*judged.findings, *kept))
