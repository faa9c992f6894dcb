"""Judges whether a process that may be in no call makes progress.

A thread that runs makes progress, unless it only naps or spins and its variables stay the same. A loop that gets
anywhere nearly always keeps a count.
"""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ebpf_trace.binaries.dwarf.unwind import PRESERVED
from ebpf_trace.catalog.roles import Role, with_role
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.look import Look
from ebpf_trace.stuck.polling import is_idle, is_poll
from ebpf_trace.stuck.verdict import Evidence, Verdict, judge_thread

Clocks = Mapping[int, int]
"""What `activity.clocks` gives."""

_SPIN_ADDRESSES = 3
_CALLER_BYTES = 256


class Judged(NamedTuple):
    quiet: bool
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


def judge(image: ProcessImage, evidence: Sequence[Evidence], before: Clocks, after: Clocks) -> Judged:
    threads = list(_that_matter(image, evidence))
    ran = (each for each in threads if before.get(each[0].thread) != after.get(each[0].thread) or "R" in each[0].states)
    quiet = not any(_moves(image, *each) for each in ran)
    free = {each.thread for each, verdict in threads if verdict.state != "hung"}
    mark = zlib.crc32(repr([_place(*each) for each in threads]).encode())
    return Judged(quiet, mark, tuple(after.keys() - free))


def _that_matter(image: ProcessImage, evidence: Sequence[Evidence]) -> Iterator[tuple[Evidence, Verdict]]:
    """While a thread waits for another rank, one that only wakes now and then is a heartbeat, and does not count."""
    judged = [(each, judge_thread(each)) for each in evidence]
    _, main = judged[0]
    is_blocked = main.state == "hung" and main.api is not None and main.api.lib not in with_role(Role.THREADS)
    yield judged[0]
    for each, verdict in judged[1:]:
        if verdict.api:
            matters = not (is_blocked and is_poll(verdict.api))
        else:
            matters = any(is_programs(image, look) for look in each.looks) and (_is_busy(each) or not is_blocked)
        if matters:
            yield each, verdict


def _is_busy(evidence: Evidence) -> bool:
    return 2 * sum(state in "RD" for state in evidence.states) > len(evidence.states)


def _moves(image: ProcessImage, evidence: Evidence, verdict: Verdict) -> bool:
    """For a thread that has run."""
    if verdict.state in ("hung", "stopped"):
        return False
    looks = [look for look in evidence.looks if look.own]
    if verdict.state != "outside" or len(looks) < 2:
        return True
    if _is_busy(evidence):
        registers = [look.snapshot.registers for look in looks]
        spins = len({each["rip"] for each in registers}) <= _SPIN_ADDRESSES and all(each.own[0].exact for each in looks)
        return not (spins and _all_agree(registers, ignored="rip") and _keeps_variables(looks))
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


def _place(evidence: Evidence, verdict: Verdict) -> object:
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
