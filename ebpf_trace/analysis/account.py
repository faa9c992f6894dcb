"""The account of a process's time: how it is split among states, and among the program's functions.

It comes from sampling, so every figure here is an estimate. Every view and finding reads it through this module.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ebpf_trace.profile.model import CallSite, Process, ThreadTime
from ebpf_trace.profile.names import short_name
from ebpf_trace.profile.stacks import STATES, Frame, StackTime, unpack
from ebpf_trace.profile.sums import counts


class Split(NamedTuple):
    """The time of one thread, or of several, by state."""

    times_ns: Mapping[str, int]
    """It has each of `STATES`, in that order."""
    page_faults: int
    samples: int

    @property
    def window_ns(self) -> int:
        return sum(self.times_ns.values())

    def share(self, *states: str) -> float:
        return sum(self.times_ns[state] for state in states) / (self.window_ns or 1)

    def since(self, before: "Split") -> "Split":
        """What was added to an earlier split. A time that was revised downwards adds nothing."""
        times_ns = {state: max(time_ns - before.times_ns[state], 0) for state, time_ns in self.times_ns.items()}
        return Split(times_ns, max(self.page_faults - before.page_faults, 0), max(self.samples - before.samples, 0))


class FunctionTime(NamedTuple):
    """The time outside waits that is charged to one function, in all threads."""

    frame: Frame
    """The function, at its line with the most time."""
    times_ns: Mapping[str, int]
    """By state."""
    places_ns: Mapping[str, int]
    """By source line, such as "neigh.c:212". It leaves out the time whose line is not known."""

    @property
    def time_ns(self) -> int:
        return sum(self.times_ns.values())


UNPLACED = Frame("(other)")
"""Stands for the time whose function is not known, or was too small to keep."""


def split_of(threads: Sequence[ThreadTime]) -> Split:
    times_ns = {state: sum(getattr(thread, f"{state}_ns") for thread in threads) for state in STATES}
    return Split(times_ns, sum(thread.page_faults for thread in threads), sum(thread.samples for thread in threads))


def split(process: Process) -> Split | None:
    """The split of the thread that stands for the process. None if the process was not sampled."""
    lead = split_of([thread for thread in process.thread_times if thread.role == "lead"])
    if not lead.window_ns:
        return None
    # The sampler takes a nap between two polls for sleep, and the probes know better.
    gaps_ns = sum(row.spin_ns for row in process.functions) if process.communicating_ns else 0
    if naps_ns := max(
        min(gaps_ns, (process.communicating_ns or 0) - lead.times_ns["waiting"], lead.times_ns["sleep"]), 0
    ):
        moved = {"waiting": lead.times_ns["waiting"] + naps_ns, "sleep": lead.times_ns["sleep"] - naps_ns}
        return lead._replace(times_ns={**lead.times_ns, **moved})
    return lead


def other_threads(process: Process) -> Split:
    """The sum over all threads but the lead. A service thread's sleep says nothing of the program, and is left out."""
    rest = split_of([thread for thread in process.thread_times if thread.role != "lead"])
    idle_ns = sum(thread.sleep_ns for thread in process.thread_times if thread.role == "other")
    return rest._replace(times_ns={**rest.times_ns, "sleep": rest.times_ns["sleep"] - idle_ns})


def preempted_by_own_job(process: Process) -> float:
    """The share of its time preempted for which a process of the same job had the CPU."""
    by_own_job_ns = sum(each.time_ns for each in process.neighbours if each.same_job)
    return by_own_job_ns / (sum(each.time_ns for each in process.neighbours) or 1)


def stacks_of(processes: Iterable[Process]) -> list[StackTime]:
    """Each stack and state once, with its time in all these processes."""
    return list(unpack(process.stacks for process in processes if process.stacks))


def has_whole_stacks(process: Process) -> bool:
    return process.stacks is not None and process.stacks.whole and bool(process.stacks.times)


def by_function(processes: Iterable[Process]) -> list[FunctionTime]:
    """Where the time outside waits went, the most first."""
    return functions_in(stacks_of(processes))


def functions_in(stacks: Iterable[StackTime]) -> list[FunctionTime]:
    states: dict[tuple[str, str], Counter[str]] = {}
    lines: dict[tuple[str, str], Counter[Frame]] = {}
    for row in stacks:
        if row.state != "waiting" and not row.is_background:
            frame = row.charged or UNPLACED
            states.setdefault(frame[:2], Counter())[row.state] += row.time_ns
            lines.setdefault(frame[:2], Counter())[frame] += row.time_ns
    rows = (FunctionTime(main_line(lines[key]), times_ns, _places(lines[key])) for key, times_ns in states.items())
    return sorted(rows, key=lambda row: -row.time_ns)


def _places(times_ns: Mapping[Frame, int]) -> dict[str, int]:
    return counts({frame.place: time_ns} for frame, time_ns in times_ns.items() if frame.place)


def main_line(times_ns: Mapping[Frame, float]) -> Frame:
    """Of one function's frames, the one with the most time. A frame with a line is preferred."""
    return max(times_ns, key=lambda frame: (bool(frame.line), times_ns[frame]))


class Callers:
    """Who called the functions that make traced calls, from the whole stacks that were taken during those calls."""

    def __init__(self, processes: Iterable[Process]) -> None:
        self._by_site: dict[tuple[str, int], Counter[tuple[Frame, ...]]] = {}
        self._called: dict[tuple[str, int, tuple[Frame, ...]], set[str]] = {}
        for row in stacks_of(filter(has_whole_stacks, processes)):
            own = [frame for frame in row.frames if frame.own]
            if row.state == "waiting" and own and row.time_ns:
                function = next((frame for frame in reversed(own) if not frame.inlined), own[0])
                key, callers = (short_name(function.function), own[-1].line), tuple(reversed(own[:-1]))
                self._by_site.setdefault(key, Counter())[callers] += row.time_ns
                self._called.setdefault((*key, callers), set()).add(row.frames[-1].function.lower())

    def of(self, site: CallSite) -> list[tuple[tuple[Frame, ...], float]]:
        """Each chain of callers that was seen, innermost first, with its share of the site's time. The most first."""
        key = short_name(site.site.function or ""), site.site.line or 0
        # Without a line, only the function that was called tells one site of a function from another.
        times_ns = {
            callers: time_ns
            for callers, time_ns in self._by_site.get(key, Counter()).most_common()
            if key[1] or any(site.name.lower() in name for name in self._called[(*key, callers)])
        }
        return [(callers, time_ns / sum(times_ns.values())) for callers, time_ns in times_ns.items() if callers]
