"""Judges whether a process that may be in no call makes progress.

A thread that runs makes progress, unless it only naps or spins and its variables stay the same. A loop that gets
anywhere nearly always keeps a count. Python keeps its variables on the heap, so a Python thread that runs makes
progress unless its source shows a loop that only waits.
"""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.linux.registers import PC, PRESERVED
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.look import Look
from ebpf_trace.profile.waits import WaitsFor
from ebpf_trace.stuck.libraries import libraries_on_stack
from ebpf_trace.stuck.polling import is_idle, is_poll
from ebpf_trace.stuck.verdict import Evidence, Verdict, judge_thread
from ebpf_trace.stuck.waiting import is_deadlocked, thread_waits_for

_NAP_S = 60
_SPIN_ADDRESSES = 3
_CALLER_BYTES = 256


class Judged(NamedTuple):
    quiet: bool
    naps: bool
    """It is not quiet only because a Python thread is in a short sleep."""
    mark: int
    """A digest that stays the same from one inspection to the next, if the process is quiet."""
    idle_threads: tuple[int, ...]
    """Those that are hung or serve a library. That one of them runs is no sign of progress."""


def naps(image: ProcessImage, look: Look) -> bool:
    """Whether the user's code has called a function that only sleeps."""
    return look.call is None and bool(look.own) and not look.own[0].exact and is_idle(image, look.own[0].pc)


def is_programs(image: ProcessImage, look: Look) -> bool:
    """Whether a thread runs the program's code. A library's service threads are in no executable and in no team."""
    modules = [loaded.module for frame in look.stack.frames if (loaded := image.at(frame.inside))]
    teams = with_role(Role.THREADS)
    return bool(look.own) and any(
        module.elf.is_executable or any(api.lib in teams for api, _ in module.apis.values()) for module in modules
    )


def runs_own_code(image: ProcessImage, evidence: Evidence) -> bool:
    return bool(evidence.own_python) if evidence.python else any(is_programs(image, look) for look in evidence.looks)


def judge(image: ProcessImage, evidence: Sequence[Evidence], others: Sequence[Evidence], is_child: bool) -> Judged:
    """`others` are the threads that got only a first look. `is_child` says that it is looked at for its parent."""
    threads = list(_that_matter(image, evidence))
    mattering = {each.thread for each, _ in threads}
    rest = [each for each in (*evidence, *others) if each.thread not in mattering]
    working = [each for each in rest if _works_for(image, each, threads[0][1])]
    moves = bool(working) or any(_moves(image, *each) for each in threads if each[0].ran_ns or "R" in each[0].states)
    naps = not moves and any(_naps_in_python(*each) for each in threads)
    free = {each.thread for each, verdict in threads if verdict.state != "hung"} | {each.thread for each in working}
    mark = zlib.crc32(repr([_place(*each, is_child) for each in threads]).encode())
    idle = tuple(each.thread for each in (*evidence, *others) if each.thread not in free)
    return Judged(not moves and not naps, naps, mark, idle)


def _that_matter(image: ProcessImage, evidence: Sequence[Evidence]) -> Iterator[tuple[Evidence, Verdict]]:
    """While a thread waits for another rank, one that only wakes now and then is a heartbeat, and does not count."""
    judged = [(each, judge_thread(each)) for each in evidence]
    is_blocked = _waits_for_ranks(judged[0][1]) or is_deadlocked(image, evidence[0])
    yield judged[0]
    for each, verdict in judged[1:]:
        if verdict.api:
            matters = not (is_blocked and is_poll(verdict.api))
        elif runs_own_code(image, each):
            matters = _is_busy(each) or not is_blocked
        else:
            matters = bool(each.python) and _is_busy(each)
        if matters:
            yield each, verdict


def _waits_for_ranks(verdict: Verdict) -> bool:
    return verdict.state == "hung" and verdict.api is not None and verdict.api.lib not in with_role(Role.THREADS)


def _works_for(image: ProcessImage, thread: Evidence, main: Verdict) -> bool:
    """Whether a library's thread does work that the main thread may be waiting for.

    The threads of MPI, OpenMP and the GPU's libraries spin when they have none.
    """
    if not thread.has_worked or not thread.looks or thread.only_waits:
        return False
    on_stack = libraries_on_stack(image, thread.looks[0])
    return not with_role(Role.ASYNCHRONOUS).isdisjoint(on_stack) or not (on_stack or main.state == "hung")


def _naps_in_python(evidence: Evidence, verdict: Verdict) -> bool:
    """Whether it will soon go on by itself, in a loop that may be getting somewhere."""
    if not evidence.python or verdict.state != "outside" or thread_waits_for(evidence) is not WaitsFor.TIMER:
        return False
    return evidence.wait is not None and (evidence.wait.limit_s or 0) < _NAP_S and not evidence.awaits_gil


def _only_wakes(evidence: Evidence) -> bool:
    """Whether a Python thread runs only to wait again."""
    is_held = evidence.retries or (evidence.awaits_gil and evidence.stayed_in_python)
    return bool(evidence.only_waits) or (is_held and not evidence.has_worked)


def _is_busy(evidence: Evidence) -> bool:
    return 2 * sum(state in "RD" for state in evidence.states) > len(evidence.states)


def _moves(image: ProcessImage, evidence: Evidence, verdict: Verdict) -> bool:
    """For a thread that has run."""
    if verdict.state in ("hung", "stopped"):
        return False
    if evidence.python and verdict.state == "outside":
        return not _only_wakes(evidence)
    looks = [look for look in evidence.looks if look.own]
    if verdict.state != "outside" or len(looks) < 2:
        return True
    if _is_busy(evidence):
        registers = [look.snapshot.registers for look in looks]
        spins = len({each[PC] for each in registers}) <= _SPIN_ADDRESSES and all(each.own[0].exact for each in looks)
        return not (spins and _all_agree(registers, ignored=PC) and _keeps_variables(looks))
    napping = [look for look in looks if naps(image, look)]
    return 2 * len(napping) <= len(looks) or not _keeps_variables(napping)


def _keeps_variables(looks: Sequence[Look]) -> bool:
    registers = ({name: look.own[0].registers.get(name) for name in PRESERVED} for look in looks)
    stacks = [_above(look) for look in looks]
    size = min(map(len, stacks))
    same_frame = len({look.own[0].sp for look in looks}) == 1
    return same_frame and _all_agree(registers) and len({each[:size] for each in stacks}) == 1


def _all_agree(registers: Iterable[Mapping[str, int | None]], ignored: str = "") -> bool:
    first: dict[str, int] = {}
    pairs = (pair for each in registers for pair in each.items())
    return all(value is None or name == ignored or first.setdefault(name, value) == value for name, value in pairs)


def _above(look: Look) -> bytes:
    """The stack from the user's innermost frame to the outermost frame."""
    base = look.stack.frames[0].sp
    return look.snapshot.stack[look.own[0].sp - base : look.stack.frames[-1].sp - base]


def _place(evidence: Evidence, verdict: Verdict, is_child: bool) -> object:
    if evidence.python and evidence.only_waits:
        return verdict.thread, evidence.own_python[:-1], evidence.transfers
    if not verdict.api and (evidence.python or (is_child and not evidence.only_waits)):
        # Its variables are not on its stack, so to have run at all is a change.
        return verdict.thread, evidence.own_python, evidence.transfers if _only_wakes(evidence) else evidence.clock_ns
    if verdict.api:
        # A loop of polls may count them.
        look = None if is_poll(verdict.api) else verdict.look
        variables = look.above_call[:_CALLER_BYTES] if look and look.call else b""
        return verdict.thread, verdict.api.category, variables
    places = Counter(
        (look.own[0].sp, _above(look), *map(look.own[0].registers.get, PRESERVED))
        for look in evidence.looks
        if look.own
    )
    return verdict.thread, max(places, key=places.__getitem__, default=None)
