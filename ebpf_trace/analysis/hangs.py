"""Tells a hang from a long wait. A rank is stuck if nothing that it could be waiting for makes progress."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ebpf_trace.analysis import own_code, stuck, words
from ebpf_trace.analysis.blocked import Blocked
from ebpf_trace.analysis.deadlock import deadlock
from ebpf_trace.analysis.efficiency import START_AND_END
from ebpf_trace.analysis.mismatch import mismatch
from ebpf_trace.analysis.wait_graph import UNSEEN, upstream
from ebpf_trace.catalog.roles import GPU, Role, with_role
from ebpf_trace.profile.jobs import Job, jobs_of
from ebpf_trace.profile.model import Finding, InFlight, Process, Profile
from ebpf_trace.profile.waits import FOR_USERS, IDLE

_GROUPS_IN_A_SENTENCE = 5
_LATELY_NS = 2_000_000_000


class Hangs(NamedTuple):
    """What is wrong with one job, if anything."""

    findings: tuple[Finding, ...] = ()
    """Empty unless the job hangs: `mismatch`, `deadlock` and `stuck`, in that order."""
    stuck: tuple[Process, ...] = ()
    long_wait: Finding | None = None


def hangs(job: Job) -> Hangs:
    overdue = [process for process in job.processes if stuck.is_stuck(process) or stuck.overdue_waits(process)]
    if not overdue:
        return Hangs()
    blocked = [process for process in overdue if stuck.is_stuck(process)]
    if any(map(stuck.needs_others, blocked)) and _may_be_helped(job):
        blocked = [process for process in blocked if not stuck.needs_others(process)]
    certain = _certain(job) if blocked else []
    excused = _excused(job, {rank for finding in certain for rank in finding.ranks})
    hung = tuple(process for process in blocked if process.rank not in excused)
    if hung or certain:
        return Hangs((*certain, *([_stuck(job, hung, excused)] if hung else [])), hung)
    return Hangs(long_wait=_long_wait(job, overdue, excused))


def _certain(job: Job) -> list[Finding]:
    blocked = Blocked(job)
    return [finding for finding in (mismatch(job, blocked), deadlock(job, blocked)) if finding]


def _may_be_helped(job: Job) -> bool:
    """Whether something may yet end a wait that is in no known call. Whom such a wait is for is not known."""
    running = [process for process in job.processes if not process.ended] or job.processes
    if not job.ranks:  # Such processes need not belong together, so one that is idle excuses no other.
        return any(_may_move(each, each.quiet_ns) for each in running if each.waits_for not in IDLE)
    if any(_may_move(each, each.quiet_ns) or each.waits_for in IDLE for each in running):
        return True
    # The ranks of an idle server all wait at one line. Somebody who runs `stuck` does not take the job for that.
    may_be_pool = not running[0].state and len(stuck.groups(running)) == 1
    return may_be_pool or (bool(stuck.unseen(job)) and _trusts_unseen(job.processes))


def stuck_count(profile: Profile) -> int:
    return sum(len(hangs(job).stuck) for job in jobs_of(profile))


def _excused(job: Job, condemned: Collection[int]) -> dict[int, int]:
    """The waiting ranks that may yet be released, each with a rank that could do it, or with `UNSEEN`."""
    ranks = {process.rank: process for process in job.processes if process.rank is not None}
    watched_ns: dict[str | None, int] = {}
    for process in ranks.values():
        watched_ns[process.host] = max(watched_ns.get(process.host, 0), process.observed_ns)
    # A rank that has ended made no progress in the time that the others were watched for after that.
    quiet_ns = {
        rank: process.quiet_ns + (watched_ns[process.host] - process.observed_ns) * process.ended
        for rank, process in ranks.items()
        if process.quiet_ns is not None
    }
    moving = [rank for rank in ranks if rank not in condemned and _may_move(ranks[rank], quiet_ns.get(rank))]
    moving.sort(key=lambda rank: quiet_ns.get(rank, 0))
    idle = ranks.keys() - moving
    waits = {rank: calls for rank in idle.difference(condemned) if (calls := _waits_for_ranks(ranks[rank]))}
    excused = upstream(job, waits, moving)
    if _trusts_unseen(list(ranks.values())):
        halted = upstream(job, waits, idle - waits.keys())
        excused = {rank: UNSEEN for rank in upstream(job, waits, [UNSEEN]) if rank not in halted} | excused
    return excused


def _may_move(process: Process, quiet_ns: int | None) -> bool:
    """Whether it makes progress, is idle until a user comes, or has not been quiet for long enough to tell."""
    if process.waits_for in FOR_USERS:
        return True
    if process.state:
        return process.state == "slow" or quiet_ns == 0
    if quiet_ns is None:
        return False
    if quiet_ns < stuck.quiet_limit_ns(process):
        return True
    # Its wait may be usual for that function, or be for a GPU. But no wait at the start or the end helps another rank.
    waits = [call for call in stuck.waits_of(process)[:1] if call.name not in START_AND_END]
    return bool(waits) and not (process.ended or process.quiet_state == "stopped" or stuck.is_stuck(process))


def _waits_for_ranks(process: Process) -> list[InFlight]:
    """Empty if it waits only for its own threads, or cannot go on whatever comes."""
    if stuck.place_of(process)[0] != "hung":
        return []
    return [call for call in stuck.waits_of(process) if call.lib in with_role(Role.RANKS, *GPU)]


def _trusts_unseen(ranks: Sequence[Process]) -> bool:
    """Whether the ranks that are not in view may be taken to make progress.

    Not if one is known to have died. Nor in a profile that tells of no rank's progress, or that `stuck` wrote, because
    all that those say is how long a rank has waited.
    """
    lost = {process.host: process.lost_ranks for process in ranks if process.lost_ranks}
    if sum(lost.values()) > sum(process.ended for process in ranks):
        return False
    return any(process.quiet_ns is not None and not process.state for process in ranks)


def _stuck(job: Job, hung: Sequence[Process], excused: Collection[int]) -> Finding:
    # Processes without ranks need not belong together, so those that are not stuck say nothing.
    found = stuck.groups(job.processes if job.ranks else hung)
    blocked = [group for group in found if group.is_blocked]
    waiting = [process for group in blocked for process in group.processes if process.rank not in excused]
    calls = [call for process in waiting if (call := stuck.place_of(process)[1])]
    places = [*_places(found), *filter(None, [stuck.missing(job)])]
    oldest_ns = max((call.age_ns or 0 for call in calls), default=0) or min(each.quiet_ns or 0 for each in hung)
    text = "stuck" + (f" for {_duration(oldest_ns, hung)}" if oldest_ns else "")
    if all(process.ended for process in hung):
        text += ", until the end"
    evidence = {"processes": len(waiting)} | ({"oldest_ns": oldest_ns} if oldest_ns else {})
    sampled = any(call.sampled for call in calls)
    return words.finding("stuck", f"{text}: {'; '.join(places)}", waiting, sampled, **evidence)


def _long_wait(job: Job, overdue: Sequence[Process], excused: Mapping[int, int]) -> Finding | None:
    calls = ((process, next(filter(_is_surely_idle, stuck.overdue_waits(process)), None)) for process in overdue)
    waits = [(process, "hung", call) for process, call in calls if call]
    if not waits:
        return None
    waiting = [process for process, _, _ in waits]
    sources = {excused[rank] for rank in words.ranks_of(waiting) if rank in excused}
    reasons = []
    awaited = [process for process in job.processes if process.rank in sources]
    for kind in sorted(FOR_USERS):
        if idle := [process for process in awaited if process.waits_for == kind]:
            reasons.append(f"{words.who(idle)} {'is' if len(idle) == 1 else 'are'} {own_code.WAITING[kind]}")
    if moving := [process for process in awaited if process.waits_for not in FOR_USERS]:
        quiet_ns = min(process.quiet_ns or 0 for process in moving)
        verb = "makes progress" if len(moving) == 1 else "make progress"
        reasons.append(
            f"{words.who(moving)} "
            + (verb if quiet_ns < _LATELY_NS else f"last made progress {words.seconds(quiet_ns)} ago")
        )
    if threaded := [process for process in waiting if process.rank not in excused]:
        reasons.append(f"other threads of {words.who(threaded)} make progress")
    oldest_ns = max(call.age_ns or 0 for _, _, call in waits)
    text = f"long wait of {_duration(oldest_ns, waiting)}: {'; '.join(_places(stuck.grouped(waits)))}"
    if reasons:
        text += f". Meanwhile {', and '.join(reasons)}"
    if UNSEEN in sources:
        text += f". Whether this is a hang depends on {stuck.unseen(job) or 'ranks'}, not seen here"
    sampled = any(call.sampled for _, _, call in waits)
    return words.finding("long_wait", text, waiting, sampled, processes=len(waiting), oldest_ns=oldest_ns)


def _is_surely_idle(call: InFlight) -> bool:
    """A thread that waits for its team runs tasks meanwhile."""
    return call.lib not in with_role(Role.THREADS) or call.category == "lock"


def _places(groups: Sequence[stuck.Group]) -> list[str]:
    """The largest group, and the smallest ones."""
    places = list(map(str, groups))
    if len(places) > _GROUPS_IN_A_SENTENCE:
        left_out = len(places) - _GROUPS_IN_A_SENTENCE + 1
        places[1 : 1 + left_out] = [f"{left_out:,} other groups"]
    return places


def _duration(age_ns: int, processes: Sequence[Process]) -> str:
    calls = (call for process in processes for call in process.in_flight)
    is_bound = any(process.state or process.waits_for for process in processes)
    is_bound |= any(call.looked or call.age_ns is None for call in calls)
    return "at least " * is_bound + words.seconds(age_ns)
