"""The plot of time by rank and category."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import ceil
from statistics import median

from ebpf_trace.analysis.breakdown import BY_STATE, COMPUTE, Category, breakdown_by_state
from ebpf_trace.profile.model import Process
from ebpf_trace.views import marks, spent, units
from ebpf_trace.views.html.markup import WIDTH, Markup, box, clipped, join, label, legend, note, plot, rule

_MOST_BARS = 24
_MOST_COLUMNS = 224
_COLOURS = ("#2f6fb5", "#e8912d", "#2a9d7f", "#c8504f", "#8765b8", "#5fb8dd", "#b59a2a")
_COMPUTE_COLOUR = "#d9dee5"
STATE_COLOURS = {
    "waiting": "#a9c7e8",
    "user": "#c3cad4",
    "kernel": "#4b5563",
    "preempted": "#d6249f",
    "throttled": "#7b1230",
    "io": "#7a4a1e",
    "sleep": "#b9dd8a",
}
_REST: Category = ("", "other calls")
_REST_COLOUR = "#7a828e"

Shares = Mapping[Category, float]


def time_by_rank(processes: Sequence[Process]) -> Markup | None:
    processes = [process for process in processes if process.observed_ns and _has_time(process)]
    if not processes:
        return None
    shares = [
        {category: time_ns / process.observed_ns for category, time_ns in breakdown_by_state(process).items()}
        for process in processes
    ]
    totals: Counter[Category] = Counter()
    for share in shares:
        totals.update(share)
    ranked = [category for category, total in totals.most_common() if category not in (COMPUTE, *BY_STATE) and total]
    colours = dict(zip(ranked, _COLOURS, strict=False))
    if rest := ranked[len(_COLOURS) :]:
        colours[_REST] = _REST_COLOUR
        for share in shares:
            share[_REST] = sum(share.pop(category, 0) for category in rest)
    states = {category: STATE_COLOURS[state] for category, state in BY_STATE.items() if totals[category]}
    colours |= states
    if totals[COMPUTE] or not states:
        colours[COMPUTE] = _COMPUTE_COLOUR

    draw = _bars if len(processes) <= _MOST_BARS else _columns
    sampled = any(row.sampled for process in processes for row in process.functions)
    return join(
        [
            legend((colour, _title(category)) for category, colour in colours.items()),
            draw(processes, shares, colours),
            note("The time of sampled functions is estimated, or is a lower bound.") if sampled else None,
            note("The time outside traced calls is split by sampling, so its parts are estimates.") if states else None,
        ]
    )


def _has_time(process: Process) -> bool:
    return bool(process.functions or process.in_flight or (process.rank is not None and process.thread_times))


def _title(category: Category) -> str:
    if state := BY_STATE.get(category):
        return "uncounted waits" if state == "waiting" else spent.TITLES[state]
    return " ".join(category).strip()


def _name(process: Process) -> str:
    if process.rank is not None:
        return f"rank {process.rank}"
    if process.helper_of:
        return f"helper {process.pid}"
    return f"{process.folded:,} ended" if process.pid is None else f"PID {process.pid}"


def _stack(
    process: Process, shares: Shares, colours: Mapping[Category, str]
) -> Iterator[tuple[float, float, str, str]]:
    """Yields the start, length, colour and tooltip of each piece of a rank's bar."""
    start = 0.0
    for category, colour in colours.items():
        if share := shares.get(category, 0):
            time = units.duration(share * process.observed_ns)
            where = f" on {process.host}" if process.host else ""
            mark = marks.SAMPLED * (category in BY_STATE)
            figures = f"{mark}{units.percent(share)}, {mark}{time}"
            yield start, share, colour, f"{_name(process)}{where}: {_title(category)} {figures}"
            start += share


def _bars(processes: Sequence[Process], shares: Sequence[Shares], colours: Mapping[Category, str]) -> Markup:
    left, width, step = 90, WIDTH - 160, 28 if len(processes) <= 8 else 20
    bottom = step * len(processes)
    shapes = []
    for index, (process, share) in enumerate(zip(processes, shares, strict=True)):
        top, baseline = index * step, index * step + step / 2 + 2
        shapes.append(label(left - 8, baseline, clipped(_name(process), 12), "end"))
        shapes.append(label(WIDTH, baseline, units.duration(process.observed_ns), "end"))
        for start, length, colour, tip in _stack(process, share, colours):
            shapes.append(box(left + start * width, top, length * width, step - 4, colour, tip))
    for quarter in range(5):
        x = left + width * quarter / 4
        shapes += [rule(x, bottom - 2, x, bottom + 3), label(x, bottom + 17, f"{quarter * 25}%", "middle")]
    return plot("Time by rank and category", bottom + 22, shapes)


def _columns(processes: Sequence[Process], shares: Sequence[Shares], colours: Mapping[Category, str]) -> Markup:
    """Draws a column for each rank.

    If ranks must share a column, it shows the most unusual one, because a mean would hide a late rank.
    """
    typical = {category: median(share.get(category, 0) for share in shares) for category in colours}
    oddness = [sum(abs(share.get(category, 0) - usual) for category, usual in typical.items()) for share in shares]
    per_column = ceil(len(processes) / _MOST_COLUMNS)
    starts = range(0, len(processes), per_column)
    left, top, height = 44, 24, 240
    step = (WIDTH - left - 20) / len(starts)
    shapes = []
    for column, first in enumerate(starts):
        index = max(range(first, min(first + per_column, len(processes))), key=oddness.__getitem__)
        x = left + column * step
        for start, length, colour, tip in _stack(processes[index], shares[index], colours):
            y = top + (1 - start - length) * height
            shapes.append(box(x, y, step - 1 if step > 8 else step, length * height, colour, tip))
        if oddness[index] > 0.2 and index == oddness.index(max(oddness)):
            anchor = "start" if column < len(starts) / 2 else "end"
            text = f"▼ {_name(processes[index])}" if anchor == "start" else f"{_name(processes[index])} ▼"
            shapes.append(label(x + step / 2 + (-5 if anchor == "start" else 5), top - 5, text, anchor))
    for quarter in range(5):
        y = top + height * (1 - quarter / 4)
        shapes += [rule(left - 4, y, left, y), label(left - 7, y + 4, f"{quarter * 25}%", "end")]
    for index in range(0, len(processes), ceil(len(processes) / 8)):
        x = left + (index / per_column + 0.5 / per_column) * step
        shapes += [
            rule(x, top + height, x, top + height + 4),
            label(x, top + height + 18, _name(processes[index]), "middle"),
        ]
    shared = note(f"Each column shows the most unusual of {per_column} neighbouring ranks.") if per_column > 1 else None
    return join([plot("Time by rank and category", top + height + 24, shapes), shared])
