"""The sections that are made from stacks: the late rank against a typical one, and the flame graphs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ebpf_trace.analysis import account, words
from ebpf_trace.profile.model import Process
from ebpf_trace.profile.names import short_name
from ebpf_trace.views import spent, units
from ebpf_trace.views.html.flame import FUNCTION_COLOURS, flame
from ebpf_trace.views.html.markup import WIDTH, Markup, box, clipped, join, label, legend, note, plot, rule, tag
from ebpf_trace.views.html.ranks import STATE_COLOURS
from ebpf_trace.views.spent import Straggler

_LATE_COLOUR, _TYPICAL_COLOUR = "#c8504f", "#9aa5b3"
_MOST_FUNCTIONS = 10
_SMALLEST = 0.005
_LEFT, _RIGHT, _STEP = 330, 130, 30


class _Pair(NamedTuple):
    title: str
    place: str
    late: float
    typical: float


def comparison(straggler: Straggler) -> Markup | None:
    late, typical = straggler
    if typical is None or not (ours := account.split(late)) or not (theirs := account.split(typical)):
        return None
    states = [_Pair(title, "", ours.share(state), theirs.share(state)) for state, title in spent.TITLES.items()]
    states = [pair for pair in states if max(pair.late, pair.typical) >= _SMALLEST]
    functions = _functions(late, ours.window_ns, typical, theirs.window_ns) if late.stacks and typical.stacks else []
    return join(
        [
            legend([(_LATE_COLOUR, f"{_name(late)} (late)"), (_TYPICAL_COLOUR, f"{_name(typical)} (typical)")]),
            tag("h3", "By state"),
            _bars("The two ranks' time by state", states),
            *(note(f"In {words.who([late])}, {spent.preemption(each)}.") for each in spent.neighbours(late)[:2]),
            *([tag("h3", "By function"), _bars("The two ranks' time by function", functions)] if functions else []),
            note(
                "Shares of each rank's time, estimated from samples."
                + " The functions that differ most come first. Their threads add up." * bool(functions)
            ),
        ]
    )


def _name(process: Process) -> str:
    return words.who([process]) + (f" on {process.host}" if process.host else "")


def _functions(late: Process, late_ns: int, typical: Process, typical_ns: int) -> list[_Pair]:
    ours, theirs = ({each.frame[:2]: each for each in account.by_function([rank])} for rank in (late, typical))

    def share(functions: Mapping[tuple[str, str], account.FunctionTime], key: tuple[str, str], window_ns: int) -> float:
        return functions[key].time_ns / window_ns if key in functions else 0

    pairs = (
        _Pair(short_name(key[0]), each.frame.place, share(ours, key, late_ns), share(theirs, key, typical_ns))
        for key, each in (theirs | ours).items()
    )
    visible = (pair for pair in pairs if max(pair.late, pair.typical) >= _SMALLEST)
    return sorted(visible, key=lambda pair: -abs(pair.late - pair.typical))[:_MOST_FUNCTIONS]


def _bars(description: str, pairs: Sequence[_Pair]) -> Markup:
    scale = (WIDTH - _LEFT - _RIGHT) / max(1, *(max(pair.late, pair.typical) for pair in pairs))
    shapes = [rule(_LEFT, 0, _LEFT, _STEP * len(pairs))]
    for index, pair in enumerate(pairs):
        top = index * _STEP
        title = pair.title + (f" ({pair.place})" if pair.place else "")
        shapes.append(label(_LEFT - 8, top + 18, title if len(title) <= 46 else clipped(pair.title, 46), "end"))
        for y, share, colour in ((top + 2, pair.late, _LATE_COLOUR), (top + 15, pair.typical, _TYPICAL_COLOUR)):
            text = spent.estimate(share).text
            shapes += [
                box(_LEFT, y, share * scale, 12, colour, f"{title}: {text}"),
                label(_LEFT + share * scale + 5, y + 10, text),
            ]
        points = round(100 * (pair.late - pair.typical))
        shapes.append(label(WIDTH, top + 18, f"{points:+} points" if abs(points) > 1 else "", "end"))
    return plot(description, _STEP * len(pairs), shapes)


def _helpers_of(ranks: Sequence[Process], processes: Sequence[Process]) -> list[Process]:
    theirs = {(rank.host, rank.pid) for rank in ranks}
    return [each for each in processes if each.helper_of is not None and (each.host, each.helper_of) in theirs]


def flames(processes: Sequence[Process], stragglers: Sequence[Straggler]) -> Markup | None:
    """A graph each for the late rank and the typical one. With no straggler, one for the ranks with whole stacks."""
    graphs = [
        (f"{_name(process)} ({role})", [process, *_helpers_of([process], processes)])
        for late, typical in stragglers
        for process, role in ((late, "late"), (typical, "typical"))
        if process and process.stacks
    ]
    if not graphs:
        sampled = [process for process in processes if process.stacks and process.helper_of is None]
        chosen = list(filter(account.has_whole_stacks, sampled)) or sampled
        part = f", of {units.plural(len(sampled), 'process', 'processes')}" if len(chosen) < len(sampled) else ""
        graphs = [(words.who(chosen) + part, [*chosen, *_helpers_of(chosen, processes)])] if chosen else []
    drawn = [join([tag("h3", title[0].upper() + title[1:]), graph]) for title, of in graphs if (graph := flame(of))]
    if not drawn:
        return None
    states = ((colour, spent.TITLES[state]) for state, colour in STATE_COLOURS.items() if state != "user")
    return join(
        [
            legend([(FUNCTION_COLOURS[0], "function"), *states]),
            *drawn,
            note(
                "Width is time in all threads, estimated from samples. A function is above its caller. Only the late "
                "rank and a typical one on each node are sampled with their callers, unless they run Python."
            ),
        ]
    )
