"""A GPU that is slower than its peers', or than it could be. Only the driver's figures show that."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean, median_high, median_low
from typing import NamedTuple

from ebpf_trace.analysis import words
from ebpf_trace.analysis.cause import EXPLAINED, Cause
from ebpf_trace.analysis.efficiency import Waiting
from ebpf_trace.analysis.gpu_waits import gpu_collectives
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.profile.gpus import Gpu, in_use
from ebpf_trace.profile.jobs import Job
from ebpf_trace.profile.model import Finding, Process
from ebpf_trace.profile.sums import best_ns

LEAST_NS = 1_000_000_000
"""A GPU is not judged on less time than this."""
SLOWER = 0.1
"""Healthy GPUs of one model differ by a few percent."""
LOWERED_SHARE = 0.2
SATURATED = 0.7
_LOWER_LIMIT = 0.95
_WHY = {
    "heat": ("lowered for heat", "Check its cooling."),
    "power_brake": ("lowered by the power brake", "Check the node's power supply."),
    "hardware": ("lowered by a hardware slowdown", "Check its cooling and its power supply."),
    "power_cap": ("held down by a lower power limit", "Compare the limits with nvidia-smi -q -d POWER."),
    "setting": ("set lower", "Compare the settings with nvidia-smi -q -d CLOCK."),
}
FAULTS = ("heat", "power_brake", "hardware")
"""A busy GPU is meant to reach its power cap, and a setting is somebody's choice."""


class _Slow(NamedTuple):
    process: Process
    gpu: Gpu
    loss: float
    """The share of its time that it would save at its peers' speed."""
    why: str
    """A key of `_WHY`, "foreign" or "shared"."""
    usual_mhz: float = 0


def gpus_of(process: Process, recent: bool = False) -> list[Gpu]:
    """The GPUs that it works on. With `recent`, their last seconds, if it still runs."""
    used = {gpu.uuid for gpu in in_use(process.gpus)}
    rows = process.recent_gpus if recent and not process.ended else process.gpus
    return [gpu for gpu in rows if gpu.uuid in used and gpu.observed_ns >= LEAST_NS]


def gpu_names(gpus: Sequence[tuple[Process, Gpu]], job: Sequence[Process] = ()) -> str:
    """Such as "GPU 3" or "GPUs 0, 1", with the host if `job` has several."""
    many_hosts = len({process.host for process in job}) > 1
    names = list(dict.fromkeys(gpu.number + f" of {process.host}" * many_hosts for process, gpu in gpus))
    more = f" and {len(names) - 4:,} more" * (len(names) > 4)
    return f"GPU{'s' * (len(names) > 1)} {', '.join(names[:4])}{more}"


class _Peers:
    """What is usual among some ranks' GPUs."""

    def __init__(self, peers: Sequence[Process], job: Sequence[Process], recent: bool) -> None:
        self._recent = recent
        gpus = [gpu for process in peers for gpu in gpus_of(process, recent)]
        by_model = defaultdict(list)
        for gpu in gpus:
            by_model[gpu.model].append(gpu)
        self._mhz = {model: _high([gpu.clock_mhz for gpu in rows]) for model, rows in by_model.items()}
        self._limit_w = {model: _high([gpu.power_limit_w for gpu in rows]) for model, rows in by_model.items()}
        self._foreign = median_low([gpu.foreign_use or 0 for gpu in gpus] or [1])
        self._ranks_on = Counter(gpu.uuid for process in job for gpu in gpus_of(process, recent) if gpu.own_use)
        self._usual_ranks = median_low([self._ranks_on[gpu.uuid] or len(job) for gpu in gpus] or [len(job)])

    def slowness(self, process: Process) -> _Slow | None:
        found = (slow for gpu in gpus_of(process, self._recent) for slow in self._ways(process, gpu))
        return max(found, key=lambda slow: slow.loss, default=None)

    def _ways(self, process: Process, gpu: Gpu) -> Iterator[_Slow]:
        busy = 1 if gpu.use is None else gpu.use
        usual_mhz = self._mhz.get(gpu.model, 0)
        if gpu.clock_mhz and gpu.clock_mhz < usual_mhz and (why := self._why_lowered(gpu)):
            yield _Slow(process, gpu, busy * (1 - gpu.clock_mhz / usual_mhz), why, usual_mhz)
        if (gpu.foreign_use or 0) > self._foreign and busy >= SATURATED:
            yield _Slow(process, gpu, (gpu.foreign_use or 0) - self._foreign, "foreign")
        if (ranks := self._ranks_on[gpu.uuid]) > self._usual_ranks and busy >= SATURATED:
            yield _Slow(process, gpu, busy * (1 - self._usual_ranks / ranks), "shared")

    def _why_lowered(self, gpu: Gpu) -> str | None:
        """At equal power limits, the GPU with the most work has the lowest clock. That is an effect, and no cause."""
        has_lower_limit = 0 < (gpu.power_limit_w or 0) < _LOWER_LIMIT * self._limit_w.get(gpu.model, 0)
        reasons = (*FAULTS, *["power_cap"] * has_lower_limit, "setting")
        return next((reason for reason in reasons if gpu.lowered(reason) >= SLOWER / 2), None)


def _high(values: Sequence[float | None]) -> float:
    return median_high([value for value in values if value] or [0])


def _describe(slow: Sequence[_Slow], job: Sequence[Process] = ()) -> tuple[str, str]:
    """The clause and the cure, for GPUs that are slow in one way."""
    gpus, why = gpu_names([(each.process, each.gpu) for each in slow], job), slow[0].why
    many = len({each.gpu.uuid for each in slow}) > 1
    if why == "foreign":
        share = fmean(each.gpu.foreign_use or 0 for each in slow)
        return f"other processes take {share:.0%} of {gpus}", "nvidia-smi lists them."
    if why == "shared":
        return f"{gpus} ha{'ve' if many else 's'} more of the job's ranks than the others", "Spread the ranks evenly."
    own, usual = fmean(each.gpu.clock_mhz or 0 for each in slow), fmean(each.usual_mhz for each in slow)
    phrase, cure = _WHY[why]
    against = f"{own:,.0f} MHz on average, against {usual:,.0f} in the other ranks"
    return f"{_clock_of(gpus, many)} {phrase} ({against})", cure.replace("its", "their") if many else cure


def _clock_of(gpus: str, many: bool) -> str:
    return (
        f"the clocks of {gpus} are" if many else f"the clock of {gpus} is" if " of " in gpus else f"{gpus}'s clock is"
    )


def _agreeing(slow: Sequence[_Slow]) -> list[_Slow]:
    why = Counter(each.why for each in slow).most_common(1)[0][0] if slow else None
    return [each for each in slow if each.why == why]


def gpu_cause(
    late: Sequence[Waiting], others: Sequence[Waiting], lateness: float, on_host: Cause | None
) -> Cause | None:
    """The cause `gpu` if the late ranks' GPUs explain their lateness, and otherwise the cause found on the host."""
    if not late[0].process.gpus:
        return on_host
    # A host that naps between polls of its GPU seems to sleep. Any other cause on the host stands.
    if on_host and _in_gpu_calls(late) - _in_gpu_calls(others) < EXPLAINED * lateness:
        return on_host
    everyone = [wait.process for wait in (*late, *others)]
    peers = _Peers(everyone[len(late) :], everyone, late[0].is_recent)
    found = (peers.slowness(wait.process) for wait in late)
    slow = _agreeing([each for each in found if each and each.loss >= EXPLAINED * lateness])
    if len(slow) < 0.8 * len(late):
        return on_host
    hosts = {wait.process.host for wait in late}
    text, cure = _describe(slow, everyone if len(hosts) > 1 else ())
    return Cause("gpu", text, cure, others[0].process.rank, median_low(each.loss for each in slow), True)


def _in_gpu_calls(waits: Sequence[Waiting]) -> float:
    """The median share of time in the GPU library that has the most, as a runtime's calls hold its driver's."""

    def share(process: Process) -> float:
        libs = with_role(Role.GPU_RUNTIME)
        time_ns = max(sum(best_ns(row) for row in process.functions if row.lib == lib) for lib in libs)
        return time_ns / (process.observed_ns or 1)

    return median_low(share(wait.process) for wait in waits)


def leaves_gpu_idle(late: Waiting, typical: Waiting) -> bool:
    """Whether a host that waits less than another also leaves its GPU idle for that time, so that the other's spins."""
    own, usual = ([gpu.use for gpu in gpus_of(wait.process, wait.is_recent)] for wait in (late, typical))
    if not (own and usual) or None in own + usual:
        return False
    idle = max(filter(None, usual), default=0) - max(filter(None, own), default=0)
    return idle >= max(SLOWER, EXPLAINED * (typical.share - late.share))


def slow_gpus(job: Job, found: Sequence[Finding], recent: bool) -> Iterator[Finding]:
    """The findings that rest on the driver's figures alone. `found` are the job's findings on hangs and lateness."""
    named_ranks = {rank for finding in found if finding.cause == "gpu" for rank in finding.ranks}
    if not found and (late := _late_in_collectives(job, recent)):
        named_ranks.update(late.ranks)
        yield late
    yield from _lowered(job, [process for process in job.processes if process.rank not in named_ranks], recent)


def _late_in_collectives(job: Job, recent: bool) -> Finding | None:
    """Where the GPUs wait for one another, all are busy and all hosts wait alike, whichever is late."""
    ranks = [process for process in job.processes if process.rank is not None and gpus_of(process, recent)]
    if sum(bool(gpu_collectives(process.functions)) for process in ranks) < 2:
        return None
    peers = _Peers(ranks, ranks, recent)
    slow = [each for each in map(peers.slowness, ranks) if each and (each.gpu.use or 0) >= SATURATED]
    least = max(SLOWER, max((each.loss for each in slow), default=0) / 2)
    if not (slow := _agreeing([each for each in slow if each.loss >= least])):
        return None
    late, (clause, cure) = [each.process for each in slow], _describe(slow, ranks)
    text = (
        f"{words.who(late)} arrive{'s' * (len(late) == 1)} last if the ranks have equal work: {clause}. "
        "The GPUs wait for one another, so the hosts' calls do not show it"
    )
    finding = words.finding("straggler", text, late, False, extra_share=max(each.loss for each in slow))
    return replace(finding, text=f"{finding.text} {cure}", cause="gpu")


def _lowered(job: Job, processes: Sequence[Process], recent: bool) -> Iterator[Finding]:
    by_reason = defaultdict(list)
    for process in processes:
        for gpu in gpus_of(process, recent):
            reason = max(FAULTS, key=gpu.lowered)
            is_slower = 0 < (gpu.clock_mhz or 0) <= (1 - SLOWER) * (gpu.max_clock_mhz or 0)
            if is_slower and gpu.lowered(reason) >= LOWERED_SHARE:
                by_reason[reason].append((process, gpu))
    for reason, pairs in by_reason.items():
        gpus, users = [gpu for _, gpu in pairs], [process for process, _ in pairs]
        many = len({gpu.uuid for gpu in gpus}) > 1
        share, mhz = fmean(gpu.lowered(reason) for gpu in gpus), fmean(gpu.clock_mhz or 0 for gpu in gpus)
        most_mhz = fmean(gpu.max_clock_mhz or 0 for gpu in gpus)
        text = (
            f"{_clock_of(gpu_names(pairs, job.processes), many)} {_WHY[reason][0]} {share:.0%} of the time, "
            f"which slows {words.who(users)}: {mhz:,.0f} MHz on average, of {most_mhz:,.0f}"
        )
        yield words.finding("gpu_slowed", text, users, False, lowered_share=share, clock_mhz=mhz)
