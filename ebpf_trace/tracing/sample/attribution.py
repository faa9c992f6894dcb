"""From a process's samples to its part of the profile.

Checks give each thread's time by state. Ticks say where its time on the CPU went. Looks are a random part of both, so
they tell how the time in a library divides among its callers, and how much of it is inside a wait that no probe saw.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

from ebpf_trace.kernel.constants import State
from ebpf_trace.profile import sums
from ebpf_trace.profile.model import Location, Neighbour, PythonCaller, ThreadTime
from ebpf_trace.profile.stacks import BACKGROUND, STATES, Frame, Stacks, StackTime, pack
from ebpf_trace.tracing.sample.code import NOWHERE, Module
from ebpf_trace.tracing.sample.python_times import Named, in_background, pool_of
from ebpf_trace.tracing.sample.sampled_process import Cell, SampledProcess, SampledThread, Seen

K = TypeVar("K", bound=Hashable)
Frames = tuple[Frame, ...]

_WAITING: Cell = (State.WAITING, NOWHERE)
_RUNNING: Cell = (State.RUNNING, NOWHERE)
_UNPLACED: Counter[Cell] = Counter({(State.USER, NOWHERE): 1})
_NO_CALLERS: Counter[Frames] = Counter({(): 1})
_THREAD_ROWS = 10
_MOST_CALLERS = 40
_READY = (State.USER, State.KERNEL, State.PREEMPTED, State.THROTTLED)


class Meaning(NamedTuple):
    """What the time in one cell is: a share of it is inside a wait, and the rest is in the state."""

    state: str
    waiting: float
    unprobed: float
    """The share that is in a call of MPI or SHMEM which the probes did not see. It is a part of `waiting`."""


def _shares(total: float, weights: Mapping[K, float]) -> Iterator[tuple[K, float]]:
    scale = total / (sum(weights.values()) or 1)
    return ((key, weight * scale) for key, weight in weights.items())


def _alike(cell: Cell) -> list[list[Cell]]:
    """The cells whose looks may speak for this one, the best first. A thread is preempted wherever it runs."""
    state, module = cell
    return [[cell], [(each, module) for each in _READY]] if state in (State.PREEMPTED, State.THROTTLED) else [[cell]]


def _meaning(process: SampledProcess, cell: Cell) -> Meaning:
    state, module = cell
    if state == State.WAITING:
        return Meaning(STATES[state], 1, 0)
    for cells in _alike(cell) if process.seen_ns else ():
        inside, outside = (sum(process.seen_ns[Seen(each, waits)] for each in cells) for waits in (True, False))
        if looked := inside + outside:
            return Meaning(
                STATES[state], inside / looked, sum(process.communicating_ns[each] for each in cells) / looked
            )
    waits = module.serves_runtime
    return Meaning(STATES[state], waits, waits and (module.makes_ranks or not module.is_runtime))


def _as_sampled(thread: SampledThread) -> dict[Cell, float]:
    times_ns: dict[Cell, float] = dict(thread.checked_ns)
    running_ns = times_ns.pop(_RUNNING, 0) if thread.checked_ns else thread.ticked_ns.total()
    times_ns.update(_shares(running_ns, thread.ticked_ns or _UNPLACED))
    return times_ns


def cells_of(process: SampledProcess, thread: SampledThread) -> dict[Cell, float]:
    """A thread's time, with all its waiting in one cell."""
    times_ns = _as_sampled(thread)
    waiting_ns = times_ns.pop(_WAITING, 0)
    outside = {cell: time_ns * (1 - _meaning(process, cell).waiting) for cell, time_ns in times_ns.items()}
    return outside | {_WAITING: waiting_ns + sum(times_ns.values()) - sum(outside.values())}


def lead_cells(process: SampledProcess) -> dict[Cell, float]:
    """The lead thread's time. Looks that are unwound later can still show a part of any cell to be waiting."""
    return _as_sampled(lead) if (lead := process.lead) else {}


def meanings(process: SampledProcess) -> dict[Hashable, Meaning]:
    """Of each cell that a thread has had."""
    cells = {cell for thread in _threads(process) for cell in (*thread.checked_ns, *thread.ticked_ns)} | {*_UNPLACED}
    return {cell: _meaning(process, cell) for cell in cells - {_RUNNING}}


def waited(process: SampledProcess) -> tuple[int, int]:
    """The lead thread's waiting and its window."""
    lead = process.lead
    return (round(cells_of(process, lead)[_WAITING]), lead.checked_ns.total()) if lead else (0, 0)


def _threads(process: SampledProcess) -> list[SampledThread]:
    threads = (*process.threads.values(), *process.ended_threads, process.unwatched)
    return [thread for thread in threads if thread.checked_ns or (thread is process.unwatched and thread.ticked_ns)]


def thread_times(process: SampledProcess) -> tuple[ThreadTime, ...]:
    """The lead thread comes first, and then the busiest. Those that do not fit are summed by role."""
    rows, lead = [], process.lead
    for thread in _threads(process):
        times_ns = dict.fromkeys(STATES, 0.0)
        for (state, _), time_ns in cells_of(process, thread).items():
            times_ns[STATES[state]] += time_ns
        role = "lead" if thread is lead else "worker" if process.matters_asleep(thread) else "other"
        times = {f"{state}_ns": max(round(time_ns), 0) for state, time_ns in times_ns.items()}
        rows.append(ThreadTime(role, thread.tid, thread.samples, **times, page_faults=thread.faults))
    rows.sort(key=lambda row: (row.role != "lead", -row.user_ns - row.kernel_ns - row.io_ns))
    return (*rows[:_THREAD_ROWS], *sums.combine(rows[_THREAD_ROWS:]))


def neighbours(process: SampledProcess) -> tuple[Neighbour, ...]:
    rows = process.neighbours.most_common(sums.MOST_NEIGHBOURS)
    return tuple(replace(neighbour, time_ns=time_ns) for neighbour, time_ns in rows)


def stacks(process: SampledProcess) -> Stacks:
    """Call it once the process's addresses have been named."""
    totals: dict[Cell, float] = defaultdict(float)
    rows: list[StackTime] = []
    for thread in _threads(process):
        for cell, time_ns in cells_of(process, thread).items():
            looks: Mapping[Named, float] = {} if cell[1].is_users else thread.python_ns.get(pool_of(*cell), {})
            if cell[0] == State.SLEEP and not process.matters_asleep(thread):
                rows += (StackTime(frames, "sleep", round(time_ns * share)) for frames, share in in_background(looks))
            elif thread.is_service and not cell[1].is_users:
                unseen = (Frame(cell[1].name, cell[1].name),) if cell[1].name else ()
                rows += [StackTime((BACKGROUND, *unseen), STATES[cell[0]], round(time_ns))] * (time_ns >= 1)
            elif looks and time_ns >= 1:
                rows += (StackTime(look.frames, STATES[cell[0]], round(ns)) for look, ns in _shares(time_ns, looks))
            else:
                totals[cell] += time_ns
    evidence = _Evidence(process)
    rows += (
        StackTime(frames, STATES[cell[0]], round(time_ns))
        for cell, total_ns in totals.items()
        if total_ns >= 1
        for frames, time_ns in evidence.divide(cell, total_ns)
    )
    return pack(rows, process.was_in_focus or any(thread.python_ns for thread in process.all_threads))


def python_callers(process: SampledProcess) -> tuple[PythonCaller, ...]:
    """The main lines of the user's Python that each traced function was seen to be called from."""
    times_ns: dict[tuple[str, str, Location], float] = defaultdict(float)
    counts: Counter[tuple[str, str, Location]] = Counter()
    for thread in process.all_threads:
        for cell, total_ns in cells_of(process, thread).items() if thread.call_looks else ():
            for look, time_ns in _shares(total_ns, thread.python_ns.get(pool_of(*cell), {})):
                for key in _calls_in(look):
                    times_ns[key] += time_ns
        for look, count in thread.call_looks.items():
            counts.update(dict.fromkeys(_calls_in(look), count))
    rows = (PythonCaller(*key, count, max(round(times_ns[key]), 0)) for key, count in counts.items())
    return tuple(sorted(rows, key=lambda row: -row.time_ns)[:_MOST_CALLERS])


def python_lines(process: SampledProcess) -> dict[int, tuple[int, Location | None]]:
    """By thread, when its last Python look began and the user's line in it."""
    seen = {thread.tid: thread.last_python for thread in process.all_threads if thread.tid and thread.last_python[0]}
    return {tid: (began_ns, _python_site(frames)) for tid, (began_ns, frames) in seen.items()}


def _calls_in(look: Named) -> list[tuple[str, str, Location]]:
    site = _python_site(look.frames)
    return [(*called, site) for called in look.calls if site]


def _python_site(frames: Frames) -> Location | None:
    """The innermost line of the user's Python."""
    frame = next((frame for frame in reversed(frames) if frame.own and frame.python), None)
    return frame and Location(function=frame.function, file=frame.file, line=frame.line or None)


class _Evidence:
    """A process's named samples and looks, arranged for dividing the time of each cell among stacks."""

    def __init__(self, process: SampledProcess) -> None:
        self._lines: dict[Cell, Counter[Frames]] = defaultdict(Counter)
        self._looks: dict[Cell, Counter[Frames]] = defaultdict(Counter)
        self._callers: dict[tuple[Module, str], Counter[Frames]] = defaultdict(Counter)
        for (cell, frames), time_ns in process.lines_ns.items():
            self._lines[cell][frames] += time_ns
        for ((cell, waiting), frames), time_ns in process.looks_ns.items():
            self._looks[_WAITING if waiting else cell][frames] += time_ns
            if not waiting:
                _add_callers(self._callers, cell[1], frames, time_ns)
        from_python: dict[tuple[Module, str], Counter[Frames]] = defaultdict(Counter)
        for (_, module), looks in (each for thread in process.all_threads for each in thread.python_ns.items()):
            for (frames, _), weight_ns in looks.items():
                if frames and frames[-1].module == module.name and any(frame.python for frame in frames):
                    _add_callers(from_python, module, frames, round(weight_ns))
        self._callers |= from_python

    def divide(self, cell: Cell, total_ns: float) -> Iterator[tuple[Frames, float]]:
        module = cell[1]
        if lines := self._lines.get(cell):
            for frames, time_ns in _shares(total_ns, lines):
                callers = self._callers.get((module, frames[0].function)) if frames else None
                for above, part_ns in _shares(time_ns, callers or _NO_CALLERS):
                    yield without_borrowed((*above, *frames)), part_ns
            return
        seen = (sum((self._looks.get(each, Counter()) for each in cells), Counter[Frames]()) for cells in _alike(cell))
        unseen: Frames = (Frame(module.name, module.name),) if module.name else ()
        for frames, time_ns in _shares(total_ns, next(filter(None, seen), {unseen: 1})):
            yield without_borrowed(frames), time_ns


def _add_callers(callers: dict[tuple[Module, str], Counter[Frames]], module: Module, frames: Frames, ns: int) -> None:
    starts = [index for index, frame in enumerate(frames) if not frame.inlined]
    if module.is_users and starts:
        callers[module, frames[starts[-1]].function][frames[: starts[-1]]] += ns


def without_borrowed(frames: Frames) -> Frames:
    """Keeps the program's own frames, and the one that the last of them called."""
    own = [index for index, frame in enumerate(frames) if frame.own]
    called = frames[own[-1] + 1 :][:1] if own else frames[-1:]
    return (*(frames[index] for index in own), *(frame._replace(file="", line=0, inlined=False) for frame in called))
