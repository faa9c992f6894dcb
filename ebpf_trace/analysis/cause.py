"""Why a rank is late: how its time differs from a typical rank's. Without a clear difference there is no cause.

Times here are shares of a rank's own window, because nodes are not traced for equally long.
dashboards/causes.py restates `judge` and `_extras` in PromQL, for shares that are not scaled. Those from
Prometheus never are, and rest on minutes of samples.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import sqrt
from statistics import median
from typing import NamedTuple

from ebpf_trace.analysis import account
from ebpf_trace.analysis.course import Span
from ebpf_trace.analysis.culprit import Culprit, culprit
from ebpf_trace.analysis.efficiency import Waiting
from ebpf_trace.analysis.interpreter import interpreter_cause
from ebpf_trace.analysis.loader import waits_for_loader
from ebpf_trace.analysis.shares import MOST_COMPARED, WHOLE_RUN, Shares, middle, shares_of
from ebpf_trace.profile.model import Neighbour, Process

DOMINANT = 0.6
"""The cause must be this share of all that the late rank spends more on."""
EXPLAINED = 0.5
"""It must also explain this share of the lateness."""
STANDARD_ERRORS = 2
A_REASON = 0.15
KERNEL_SHARE = 0.4
"""Extra work is called `kernel` above this share of it."""
KERNEL_PER_BLOCKED = {"io": 3, "sleep": 1}
"""Extra time in the kernel belongs to the blocking, up to so many times the extra time blocked."""
_FAULTS_PER_KERNEL_S = 4000
"""At this many page faults for each second in the kernel, the faults are worth naming."""
DELAYS = ("preempted", "throttled")
STATES_OF = {
    "compute": ("user", "kernel"),
    "kernel": ("user", "kernel"),
    "io": ("io",),
    "sleep": ("sleep",),
}
_OTHER_WORK = 2
_TELLING_RATIO = 1.15
_LEAST_SHOWN = 0.15
"""A function is named only if the stacks show this share of the extra time in it. A live view's are seconds old."""
_AFTER_BLUR = 0.5
LEAST_IN_STACKS = 0.02
"""Stacks sum the whole run, so they name a function only if the lateness is this share of it."""


class Cause(NamedTuple):
    name: str
    text: str
    """A clause whose subject is the late rank, as in "it sleeps in `load` (io.c:8)"."""
    cure: str
    typical_rank: int | None
    extra_share: float
    is_other_work: bool = False
    """The extra time is in a function where a typical rank spends far less."""
    most_cost: float = 1
    """The most that the job could gain if the late ranks alone were rid of the cause."""


def cause_of(late: Sequence[Waiting], others: Sequence[Waiting], lateness: float, span: Span | None) -> Cause | None:
    """`others` is in order, the most typical first. `lateness` is a share of the window, and `span` is when it was."""
    found = _cause_of(late, others, lateness, None)
    if not found and span:
        found = _cause_of(late, others, in_spans(late[0], lateness, [span]), [span])
    return found


def _cause_of(
    late_waits: Sequence[Waiting], other_waits: Sequence[Waiting], lateness: float, spans: Sequence[Span] | None
) -> Cause | None:
    shares = {id(wait.process): each for wait in (*late_waits, *other_waits) if (each := shares_of(wait, spans))}
    late, others = ([wait.process for wait in part if id(wait.process) in shares] for part in (late_waits, other_waits))
    if not (late and others):
        return None
    typical = middle([shares[id(process)] for process in others])
    verdicts = [judge(process, shares[id(process)], typical, lateness) for process in late]
    if not (name := agreed(verdicts)):
        return None
    late = [process for process, verdict in zip(late, verdicts, strict=True) if verdict[0] == name]
    extra = median(extra for each, extra in verdicts if each == name)
    late, others = _best_seen(late), _best_seen(others)
    own = middle([shares[id(process)] for process in late])
    is_in_stacks = name in STATES_OF and extra * own.part_of_run >= LEAST_IN_STACKS
    found = culprit(late, others, STATES_OF[name]) if is_in_stacks else None
    expected = sum(own.lead[state] - typical.lead[state] for state in STATES_OF.get(name, ())) * own.part_of_run
    if found and found.share - found.typical_share < _LEAST_SHOWN * expected:
        found = None
    text, cure = _describe(name, late, own, typical, found, plural=len(verdicts) > 1)
    most_cost = 1.0
    if is_in_stacks and (named := interpreter_cause(late, others, name, extra, own.part_of_run, len(verdicts) > 1)):
        text, cure = named
    elif is_in_stacks and name == "sleep":
        in_loader = waits_for_loader(late_waits, other_waits, found, extra * own.part_of_run, len(verdicts) > 1)
        text, cure, most_cost = in_loader or (text, cure, most_cost)
    is_other_work = bool(found and found.share >= _OTHER_WORK * found.typical_share)
    return Cause(name, text, cure, others[0].rank, extra, is_other_work, most_cost)


def in_spans(wait: Waiting, lateness: float, spans: Sequence[Span]) -> float:
    """The lateness that the samples in these spans should show. They are summed over some time, which blurs it."""
    return min(lateness * wait.window_ns / sum(span.length_ns for span in spans), 1) * _AFTER_BLUR


def agreed(verdicts: Sequence[tuple[str | None, float]]) -> str | None:
    name, count = Counter(name for name, _ in verdicts).most_common(1)[0] if verdicts else (None, 0)
    return name if count >= 0.8 * len(verdicts) else None


def _best_seen(processes: Sequence[Process]) -> list[Process]:
    """Those with whole stacks if there are any, since they had the most looks."""
    whole = [process for process in processes if process.stacks and process.stacks.whole]
    return (whole or list(processes))[:MOST_COMPARED]


def judge(process: Process, own: Shares, typical: Shares, lateness: float) -> tuple[str | None, float]:
    """One late rank's cause, and the share of its window that the cause takes beyond a typical rank's."""
    verdict = _judge(process, own, typical, lateness)
    if verdict[0] or not own.is_scaled:
        return verdict
    # With few samples, chance alone gives a rank more of something, which then seems to rival the cause.
    lead = {
        state: share if abs(share - typical.lead[state]) > _chance(own, typical, (state,)) else typical.lead[state]
        for state, share in own.lead.items()
    }
    return _judge(process, own._replace(lead=lead), typical, lateness)


def _chance(own: Shares, typical: Shares, states: Sequence[str]) -> float:
    return STANDARD_ERRORS * sqrt(own.variance(states) + typical.variance(states))


def _judge(process: Process, own: Shares, typical: Shares, lateness: float) -> tuple[str | None, float]:
    by_own_job_share = account.preempted_by_own_job(process)
    extras = _extras(own.lead, typical.lead, by_own_job_share)
    # A lead thread that sleeps, or waits in OpenMP, may be waiting for its other threads to finish their work.
    awake = sum(extra for name, extra in extras.items() if name != "sleep")
    helpers = _extras(own.rest, typical.rest, by_own_job_share)
    if is_helped := awake < DOMINANT * lateness and sum(helpers.values()) >= EXPLAINED * (lateness - awake):
        extras = {name: helpers[name] + extras[name] * (name != "sleep") for name in extras}
    name = max(extras, key=extras.__getitem__)
    extra = extras[name]
    chance = _chance(own, typical, STATES_OF.get(name, (name,)))
    is_clear = extra >= max(DOMINANT * sum(extras.values()), EXPLAINED * lateness, chance)
    if name in ("compute", "kernel") and own.is_scaled and not is_helped:
        # On a busy CPU, work takes much of the delay with it. The work itself must then be more than chance.
        # Half of that will do where the job's own ranks are the delay, as they cannot be the first cause of it.
        work = sum(own.lead[state] - typical.lead[state] for state in STATES_OF[name])
        by_others = max(own.lead["preempted"] - typical.lead["preempted"], 0) * (1 - by_own_job_share)
        is_clear &= work >= (chance if by_others > work else chance / 2)
    return (name if is_clear else None), extra


def _extras(own: Mapping[str, float], typical: Mapping[str, float], by_own_job: float) -> dict[str, float]:
    """What a rank spends more on than a typical one, by cause."""
    more = {state: max(own[state] - typical[state], 0) for state in own}
    on_cpu = own["user"] + own["kernel"]
    work = max(on_cpu - typical["user"] - typical["kernel"], 0)
    in_kernel = min(more["kernel"], work)
    extras = {"compute": 0.0, "kernel": 0.0, **{name: more[name] for name in (*DELAYS, "io", "sleep")}}
    # Writing a file takes the kernel's time as well as the disk's, and so do many short sleeps.
    blocked = max(("io", "sleep"), key=more.__getitem__)
    if more[blocked] >= in_kernel / KERNEL_PER_BLOCKED[blocked]:
        extras[blocked] += in_kernel
        work, in_kernel = work - in_kernel, 0
    busy = "kernel" if in_kernel > KERNEL_SHARE * work else "compute"
    extras[busy] = work
    # On a busy CPU or under a quota, more work brings more delay with it. That delay belongs to the work.
    for name in DELAYS:
        with_work = min(own[name] * work / on_cpu if on_cpu else 0, extras[name])
        extras[name] -= with_work
        extras[busy] += with_work
    # The job's other ranks spin while they wait. If this one is late for another reason, that is why they preempt it.
    reason = max((busy, blocked), key=extras.__getitem__)
    if extras[reason] >= A_REASON:
        extras[reason] += extras["preempted"] * by_own_job
        extras["preempted"] *= 1 - by_own_job
    return extras


def _describe(
    name: str, late: Sequence[Process], own: Shares, typical: Shares, found: Culprit | None, plural: bool
) -> tuple[str, str]:
    """The clause, and the cure if there is an obvious one."""
    it, its, them, s = ("they", "their", "them", "") if plural else ("it", "its", "it", "s")
    where = f" in {found}" if found else ""

    def share(state: str) -> str:
        lead = own.lead[state]
        is_leads = lead - typical.lead[state] >= own.rest[state] - typical.rest[state]
        return f"{lead if is_leads else min(own.rest[state], 1):.0%} of {its if is_leads else 'the'} time"

    def there(state: str) -> str:
        """A function's share is known only for the whole run."""
        if not found:
            return f" for {share(state)}"
        return f"{where}, for {min(found.share, 1):.0%} of {its} time" if own.part_of_run > WHOLE_RUN else where

    if name == "compute":
        if not found:
            return f"{it} compute{s} for longer than a typical rank", ""
        if found.share < _TELLING_RATIO * found.typical_share or not found.is_comparable:
            return f"{it} compute{s} for longer than a typical rank, most of all{where}", ""
        if found.typical_share < found.share / 20:
            spent = f"{min(found.share, 1):.0%} of {its} time{where}"
            return f"{it} spend{s} {spent}, where a typical rank spends almost none", ""
        return f"{it} spend{s} {found.share / found.typical_share:.1f} times as long{where}", ""
    if name == "kernel":
        more_s = own.lead["kernel"] + own.rest["kernel"] - typical.lead["kernel"] - typical.rest["kernel"]
        if own.faults_per_s - typical.faults_per_s >= _FAULTS_PER_KERNEL_S * more_s > 0:
            rate = f"{float(f'{own.faults_per_s:.2g}'):,.0f}"
            return (
                f"{it} take{s} {rate} page faults a second{where}",
                "Reusing memory, and not freeing it, avoids them.",
            )
        return f"{it} spend{s} {share('kernel')} in the kernel{', most of all' * bool(found)}{where}", ""
    if name == "io":
        return f"{it} wait{s} for I/O{there('io')}", ""
    if name == "sleep":
        return f"{it} sleep{s}{there('sleep')}", ""
    if name == "throttled":
        text = f"{its} CPU quota stops {them} {share('throttled').replace(its, 'the')}"
        return text, f"Raise the quota of {its} cgroup (cpu.max, or the container's CPU limit)."
    if neighbour := _main_neighbour(late):
        rows, taken = neighbour
        return _describe_neighbour(late[0], rows, taken if own.part_of_run > WHOLE_RUN else own.lead["preempted"])
    return f"{it} wait{s} for a CPU for {share('preempted')}", f"Give {them} CPUs that nothing else uses."


def _main_neighbour(late: Sequence[Process]) -> tuple[list[Neighbour], float] | None:
    """For one late rank, the rows of the program that did most of the preempting, and its share of the window."""
    process, split = late[0], account.split(late[0])
    if process.pid is None:
        return None  # It was read from Prometheus, which has no neighbour's name or CPU.
    by_name: dict[tuple[str | None, bool], list[Neighbour]] = {}
    for each in process.neighbours:
        by_name.setdefault((each.comm, each.same_job), []).append(each)
    rows = max(by_name.values(), key=lambda rows: sum(each.time_ns for each in rows), default=[])
    time_ns = sum(each.time_ns for each in rows)
    if len(late) > 1 or not split or 2 * time_ns <= account.split_of(process.thread_times).times_ns["preempted"]:
        return None
    threads = max(sum(thread.preempted_ns > split.window_ns / 20 for thread in process.thread_times), 1)
    return rows, min(time_ns / threads / split.window_ns, 1)


def _describe_neighbour(process: Process, rows: Sequence[Neighbour], share: float) -> tuple[str, str]:
    first, pids, cpus = rows[0], {each.pid for each in rows}, {each.cpu for each in rows}
    its_cpu = f"its CPU {first.cpu}" if len(cpus) == 1 else "its CPU time"
    if pids == {process.pid}:
        return f"its own threads take {share:.0%} of {its_cpu} from one another", "Give it more CPUs, or fewer threads."
    if first.same_job:
        return f"another rank of the job takes {share:.0%} of {its_cpu}", "Bind each rank to CPUs of its own."
    who = f"`{first.comm}`" if first.comm else "a process outside the job"
    who += f" (PID {first.pid})" if len(pids) == 1 and first.pid else ""
    return f"{who} takes {share:.0%} of {its_cpu}", "Move that process or the rank to another CPU."
