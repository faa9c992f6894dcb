"""The series that tell a hang from a long wait: two for each job, and one for each rank that waits or is quiet."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ebpf_trace.analysis import stuck
from ebpf_trace.analysis.hangs import hangs
from ebpf_trace.profile import whereabouts
from ebpf_trace.profile.jobs import jobs_of
from ebpf_trace.profile.model import Process, Profile
from ebpf_trace.views.prometheus import metrics
from ebpf_trace.views.prometheus.metrics import Labels, Values

_NAMED_AGE_NS = 2 * 10**9
"""A rank that has been where it is for less long has no series, as it would need a new one at each scrape."""


def job_gauges(processes: Sequence[Process]) -> Values:
    running = [process for process in processes if not process.ended and process.quiet_ns is not None]
    if not running:
        return {}
    values: Values = {(metrics.STUCK, 0): _stuck_ns(processes) if any(map(stuck.is_stuck, running)) else 0}
    if ranks := [process.quiet_ns or 0 for process in running if process.rank is not None]:
        values[metrics.QUIET, 0] = min(ranks)
    return values


def _stuck_ns(processes: Sequence[Process]) -> int:
    """A hang began when the last of the processes in it went quiet, however long some had waited before."""
    times_ns = [0]
    for job in jobs_of(Profile("", None, "", 0, 0, processes=tuple(processes))):
        found = hangs(job).stuck
        for together in [job.processes] * bool(found) if job.ranks else ([process] for process in found):
            quiet = (each for each in together if not each.ended and (each.quiet_ns or 0) >= stuck.quiet_limit_ns(each))
            times_ns.append(min((process.quiet_ns or 0 for process in quiet), default=0))
    return max(times_ns)


def rank_gauges(processes: Sequence[Process]) -> Iterator[tuple[Labels, Values]]:
    """The processes that have no rank are stood for by the one that has been quiet for longest in a call."""
    known = (process for process in processes if not process.ended and process.quiet_ns is not None)
    done = set()
    for process in sorted(known, key=lambda process: (not stuck.is_stuck(process), -(process.quiet_ns or 0))):
        is_quiet = (process.quiet_ns or 0) >= _NAMED_AGE_NS
        waits = [call for call in stuck.waits_of(process) if is_quiet or (call.age_ns or 0) >= _NAMED_AGE_NS]
        if process.rank not in done and (waits or (is_quiet and process.rank is not None)):
            done.add(process.rank)
            # The counts of a rank that still makes calls would be a new series at each scrape.
            place = whereabouts.to_label(process if is_quiet else replace(process, communicators=()), waits)
            labels = ("rank", "" if process.rank is None else str(process.rank)), ("whereabouts", place)
            yield labels, {(metrics.RANK_QUIET, 0): process.quiet_ns or 0}
