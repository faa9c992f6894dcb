"""Every finding of a profile. docs/findings.md gives the rules."""

from collections.abc import Sequence
from dataclasses import replace

from ebpf_trace.analysis.behind import behind
from ebpf_trace.analysis.efficiency import Waiting, efficiency, waiting_ranks
from ebpf_trace.analysis.gpu_late import late_with_gpus, without_settled_doubts
from ebpf_trace.analysis.gpu_waits import GPU_WAIT, gpu_collectives
from ebpf_trace.analysis.hangs import hangs
from ebpf_trace.analysis.late import late_ranks
from ebpf_trace.analysis.openmp import openmp
from ebpf_trace.analysis.ranks import singletons
from ebpf_trace.analysis.slow_gpu import slow_gpus
from ebpf_trace.analysis.xid import gpu_errors
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.profile.jobs import Job, jobs_of
from ebpf_trace.profile.model import Efficiency, Finding, Profile


def with_findings(profile: Profile, recent: bool = False) -> Profile:
    """Computes the findings and POP metrics again, for each job on its own. With `recent`, lateness is that of now."""
    findings = list(singletons(profile.processes))
    metrics = []
    for job in jobs_of(profile):
        waits = waiting_ranks(job, recent)
        pop = efficiency(job, waits)
        metrics += [pop] if pop else []
        # In a job that hangs, who waits most says only who got there first.
        hang = hangs(job)
        found = [*(hang.findings or (_late(waits, pop) if pop else ())), *filter(None, [behind(job), hang.long_wait])]
        devices = _gpu_devices(job, [each for each in found if each.kind != GPU_WAIT], recent)
        found = without_settled_doubts([*found, *openmp(job), *_gpu(job), *devices])
        prefix = f"[{job.name}] " if job.name else ""
        findings += [replace(finding, text=prefix + finding.text) for finding in found]
    return replace(profile, findings=tuple(findings), efficiency=tuple(metrics))


def _late(waits: Sequence[Waiting], metrics: Efficiency) -> list[Finding]:
    with_gpus = any(gpu_collectives(wait.process.functions) for wait in waits)
    return (late_with_gpus if with_gpus else late_ranks)(waits, metrics)


def _gpu(job: Job) -> list[Finding]:
    runtimes = with_role(Role.GPU_RUNTIME)
    if not any(row.lib in runtimes for process in job.processes for row in process.functions):
        return []
    from ebpf_trace.analysis.gpu import gpu  # Only now, so that a job with no GPU does not pay for the import.

    return list(gpu(job))


def _gpu_devices(job: Job, found: list[Finding], recent: bool) -> list[Finding]:
    if not any(process.gpus for process in job.processes):
        return []
    return [*gpu_errors(job), *slow_gpus(job, found, recent)]


def with_stored_findings(profile: Profile) -> Profile:
    """Like `with_findings`, but keeps stored findings of other kinds, because a file may lack their evidence."""
    if profile.only_ranks:
        return profile  # Its findings were made from ranks that it no longer holds.
    judged = with_findings(profile)
    kinds = {finding.kind for finding in judged.findings}
    kinds |= {"stuck", "long_wait"} if kinds & {"stuck", "long_wait"} else set()  # Each contradicts the other.
    kept = [finding for finding in profile.findings if finding.kind not in kinds]
    return replace(judged, findings=(*judged.findings, *kept))
