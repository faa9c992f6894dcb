"""Judges the state of each thread, and of its process, from the evidence. Nothing here touches the process."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from ebpf_trace.catalog.model import Api
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.process.python.merge import PythonThread
from ebpf_trace.process.stacks.look import Call, Look
from ebpf_trace.profile.stacks import Frame
from ebpf_trace.profile.waits import WaitsFor
from ebpf_trace.stuck.polling import Loop, is_poll
from ebpf_trace.stuck.system_calls import Wait


@dataclass
class Evidence:
    """What was learnt of one thread."""

    thread: int
    states: list[str] = field(default_factory=list)
    """The scheduler's state at each look."""
    looks: list[Look] = field(default_factory=list)
    loop: Loop | None = None
    """The polling loop that the first look found it in."""
    moved: bool | None = None
    """Whether it has left that loop, or made another call from the frame of its first. None if it was not watched."""
    holds_up_team: bool = False
    """It is in a parallel region, while other threads of the runtime have nothing left to run."""
    clock_ns: int = 0
    ran_ns: int = 0
    """Its CPU time at the end of the watch, and during it."""
    has_worked: bool = False
    """It took more CPU time than waking for time limits and heartbeats does."""
    transfers: int = 0
    """For a Python thread, how many reads and writes it had made by the end."""
    wait: Wait | None = None
    """The system call that it slept in at the end."""
    only_waits: WaitsFor | None = None
    """`FLAG` if it stayed in a loop that only tests something, and `SLEEP` if the loop only sleeps."""
    python: list[PythonThread] = field(default_factory=list)
    """Its Python frames at the start and at the end."""
    python_path: str | None = None
    retries: bool = False
    """A framework waits on it for another process of the family, with a time limit after which it only waits again."""
    awaits_gil: bool = False

    @property
    def own_python(self) -> list[Frame]:
        """Outermost first."""
        return [frame for read in self.python[-1:] for frame in read.frames if frame.own]

    @property
    def below_own_python(self) -> list[Frame]:
        """The frames that the user's innermost one has called, outermost first."""
        frames = self.python[-1].frames if self.python else ()
        return list(takewhile(lambda frame: not frame.own, reversed(frames)))[::-1]

    @property
    def stayed_in_python(self) -> bool:
        return len(self.python) == 2 and self.python[0].frames == self.python[1].frames and self.python[0].is_whole


class Verdict(NamedTuple):
    thread: int
    state: str
    """One of hung, slow, outside, uninterruptible, stopped and unreadable."""
    look: Look | None = None
    api: Api | None = None
    return_address: int | None = None


def judge_thread(evidence: Evidence) -> Verdict:
    verdict = _judge_looks(evidence)
    if set(evidence.states) == {"D"}:
        return verdict._replace(state="uninterruptible")
    if evidence.states and set(evidence.states) <= {"T", "t"}:
        return verdict._replace(state="stopped")
    return verdict


def _judge_looks(evidence: Evidence) -> Verdict:
    clear = [look for look in evidence.looks if look.is_clear]
    calls = [(look, look.call) for look in clear if look.call]
    if evidence.python and evidence.only_waits and calls:
        look, call = calls[-1]
        return Verdict(evidence.thread, "hung", look, call.api, call.caller.pc)
    if evidence.loop and _only_polls(evidence, clear, calls):
        return Verdict(evidence.thread, "hung", clear[-1], evidence.loop.poll, evidence.loop.return_address)
    if calls:
        look, call = calls[-1]
        hung = not evidence.loop and not evidence.moved and _stays(evidence, clear, calls)
        state = "unreadable" if len(clear) < 2 and not evidence.moved else "hung" if hung else "slow"
        return Verdict(evidence.thread, state, look, call.api, call.caller.pc)
    if evidence.loop:
        return Verdict(evidence.thread, "slow", None, evidence.loop.poll, evidence.loop.return_address)
    if evidence.moved:
        return Verdict(evidence.thread, "slow")
    seen = clear or [look for look in evidence.looks if look.own]
    if not seen and evidence.python:
        return Verdict(evidence.thread, "outside", next(reversed(evidence.looks), None))
    return Verdict(evidence.thread, "outside", seen[-1]) if seen else Verdict(evidence.thread, "unreadable")


def _only_polls(evidence: Evidence, clear: Sequence[Look], calls: Sequence[tuple[Look, Call]]) -> bool:
    """Whether the thread stayed in its polling loop, and did no work there."""
    # A loop that computes may poll too, to keep messages moving.
    computing = sum(bool(look.own) and look.own[0] == look.stack.frames[0] for look in clear)
    if evidence.moved or len(clear) < 2 or 2 * computing > len(clear):
        return False
    if evidence.moved is not None:
        return True
    frames = {look.own[0].sp for look in clear if look.own and not look.own[0].exact}
    return len(frames) == 1 and all(is_poll(call.api) or not call.api.worth for _, call in calls) and _unchanged(calls)


def _stays(evidence: Evidence, clear: Sequence[Look], calls: Sequence[tuple[Look, Call]]) -> bool:
    """Whether the looks found the thread in one and the same call, or always polling from the same frame."""
    if len(calls) < 2:
        return False
    if all(is_poll(call.api) for _, call in calls):
        # A return probe may have hidden the loop from us. The looks that fall between two polls show no call.
        return 2 * len(calls) >= len(clear) and len({call.caller.sp for _, call in calls}) <= 2 and _unchanged(calls)
    if len(calls) < len(clear) or len({call.identity for _, call in calls}) > 1:
        return False
    return evidence.moved is not None or _unchanged(calls)


def _unchanged(calls: Sequence[tuple[Look, Call]]) -> bool:
    """Whether the callers' variables never changed. A loop that makes progress nearly always keeps a count in one."""
    first: dict[tuple[str, int, int], Look] = {}
    return all(first.setdefault(call.identity, look).has_variables_of(look) for look, call in calls)


def judge_process(verdicts: Sequence[Verdict]) -> Verdict:
    """Chooses the thread whose verdict is the process's. The main thread's verdict comes first in `verdicts`.

    It is the main thread, unless that only waits for the others. So a listener thread that always blocks is not taken
    for a hang, and a heartbeat thread does not hide one.
    """
    main = verdicts[0]
    for verdict in verdicts:
        if verdict.state == "uninterruptible" and (verdict is main or main.state == "hung" or _sleeps_outside(main)):
            return verdict
    if main.state == "stopped" or not (_sleeps_outside(main) or _waits_for_team(main) or main.state == "unreadable"):
        return main
    for verdict in verdicts:
        if verdict.state == "hung" and not _waits_for_team(verdict):
            return verdict
    for verdict in verdicts:
        if verdict.state == "slow" or (verdict.state == "outside" and _runs_own_code(verdict)):
            return verdict
    # Prefer a thread that waits for a lock to those at the team's barrier, which only wait for that thread.
    hung = [verdict for verdict in verdicts if verdict.state == "hung"]
    return min(hung, key=lambda verdict: bool(verdict.api and verdict.api.runs_user_code), default=main)


def _sleeps_outside(verdict: Verdict) -> bool:
    return verdict.state == "outside" and verdict.look is not None and verdict.look.snapshot.state != "R"


def _waits_for_team(verdict: Verdict) -> bool:
    return verdict.state == "hung" and verdict.api is not None and verdict.api.lib in with_role(Role.THREADS)


def _runs_own_code(verdict: Verdict) -> bool:
    return verdict.look is not None and bool(verdict.look.own) and not _sleeps_outside(verdict)
