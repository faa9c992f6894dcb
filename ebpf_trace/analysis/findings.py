"""Every finding of a profile. docs/findings.md gives the rules."""

from dataclasses import replace

from ebpf_trace.analysis.efficiency import efficiency, waiting_ranks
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
        found = [stuck(job)]
        if pop := efficiency(job, waits):
            metrics.append(pop)
            if not any(found):
                found.append(straggler(waits, pop))
        prefix = f"In {job.name}: " if job.name else ""
        findings += [replace(finding, text=prefix + finding.text) for finding in found if finding]
    return replace(profile, findings=tuple(findings), efficiency=tuple(metrics))
