"""From several looks at a process's threads to its state. Nothing here touches the process."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ebpf_trace.catalog.model import Api
from ebpf_trace.stuck.place import Call, Place
from ebpf_trace.stuck.polling import Loop, is_poll


@dataclass
class Evidence:
    """What was learnt of one thread."""

    thread: int
    states: list[str] = field(default_factory=list)
    """The kernel's, at each look."""
    places: list[Place] = field(default_factory=list)
    loop: Loop | None = None
    """The polling loop that the first look found it in."""
    moved: bool | None = None
    """Whether it has left that loop, or made another call from the frame of its first. None if it was not watched."""


class Verdict(NamedTuple):
    thread: int
    state: str
    place: Place | None = None
    api: Api | None = None
    return_address: int | None = None


def judge_thread(evidence: Evidence) -> Verdict:
    verdict = _judge_places(evidence)
    if set(evidence.states) == {"D"}:
        return verdict._replace(state="uninterruptible")
    if evidence.states and set(evidence.states) <= {"T", "t"}:
        return verdict._replace(state="stopped")
    return verdict


def _judge_places(evidence: Evidence) -> Verdict:
    clear = [place for place in evidence.places if place.is_clear]
    calls = [(place, place.call) for place in clear if place.call]
    if evidence.loop and _only_polls(evidence, clear, calls):
        return Verdict(evidence.thread, "hung", clear[-1], evidence.loop.poll, evidence.loop.return_address)
    if calls:
        place, call = calls[-1]
        hung = not evidence.loop and not evidence.moved and _stays(evidence, clear, calls)
        state = "unreadable" if len(clear) < 2 and not evidence.moved else "hung" if hung else "slow"
        return Verdict(evidence.thread, state, place, call.api, call.caller.pc)
    if evidence.loop:
        return Verdict(evidence.thread, "slow", None, evidence.loop.poll, evidence.loop.return_address)
    if evidence.moved:
        return Verdict(evidence.thread, "slow")
    seen = clear or [place for place in evidence.places if place.own]
    return Verdict(evidence.thread, "outside", seen[-1]) if seen else Verdict(evidence.thread, "unreadable")


def _only_polls(evidence: Evidence, clear: Sequence[Place], calls: Sequence[tuple[Place, Call]]) -> bool:
    # A loop that computes may poll too, to keep messages moving.
    computing = sum(bool(place.own) and place.own[0] == place.stack.frames[0] for place in clear)
    if evidence.moved or len(clear) < 2 or 2 * computing > len(clear):
        return False
    if evidence.moved is not None:
        return True
    frames = {place.own[0].sp for place in clear if place.own and not place.own[0].exact}
    return len(frames) == 1 and all(is_poll(call.api) or not call.api.worth for _, call in calls) and _unchanged(calls)


def _stays(evidence: Evidence, clear: Sequence[Place], calls: Sequence[tuple[Place, Call]]) -> bool:
    if len(calls) < 2:
        return False
    if all(is_poll(call.api) for _, call in calls):
        # Between polls the thread is in its own code, which a return probe may keep us from unwinding to.
        return 2 * len(calls) >= len(clear) and len({call.slot for _, call in calls}) <= 2 and _unchanged(calls)
    if len(calls) < len(clear) or len({call.identity for _, call in calls}) > 1:
        return False
    return evidence.moved is not None or _unchanged(calls)


def _unchanged(calls: Sequence[tuple[Place, Call]]) -> bool:
    """A loop that gets anywhere nearly always keeps a count, in a register or on the stack."""
    first: dict[tuple[str, int, int], Place] = {}
    return all(first.setdefault(call.identity, place).has_variables_of(place) for place, call in calls)


def judge_process(verdicts: Sequence[Verdict]) -> Verdict:
    """The verdict that speaks for the process, of those on its threads with the main one first.

    The main thread speaks, unless it only waits for the others. So a thread that always listens is no hang, and a
    heartbeat does not hide one.
    """
    main = verdicts[0]
    for verdict in verdicts:
        if verdict.state == "uninterruptible" and (verdict is main or main.state == "hung" or _rests(main)):
            return verdict
    if main.state == "stopped" or not (_rests(main) or _waits_for_team(main) or main.state == "unreadable"):
        return main
    for verdict in verdicts:
        if verdict.state == "hung" and not _waits_for_team(verdict):
            return verdict
    for verdict in verdicts:
        if verdict.state == "slow" or (verdict.state == "outside" and _runs_own_code(verdict)):
            return verdict
    # The team's barrier waits for whoever waits for a lock.
    hung = [verdict for verdict in verdicts if verdict.state == "hung"]
    return min(hung, key=lambda verdict: bool(verdict.api and verdict.api.runs_user_code), default=main)


def _rests(verdict: Verdict) -> bool:
    return verdict.state == "outside" and verdict.place is not None and verdict.place.snapshot.state != "R"


def _waits_for_team(verdict: Verdict) -> bool:
    return verdict.state == "hung" and verdict.api is not None and verdict.api.lib == "omp"


def _runs_own_code(verdict: Verdict) -> bool:
    return verdict.place is not None and bool(verdict.place.own) and not _rests(verdict)
