"""The flame graph, as plain SVG."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ebpf_trace.profile.model import Process
from ebpf_trace.views import folded, spent, units
from ebpf_trace.views.html.markup import WIDTH, Markup, box, clipped, label, plot
from ebpf_trace.views.html.ranks import STATE_COLOURS

FUNCTION_COLOURS = ("#f6d8a8", "#f3c98b", "#f8e3bd")
_ROW, _CHARACTER = 19, 6.9
_NARROWEST = 1.5
_MOST_BOXES = 1200
_MOST_ROWS = 48
_DARK = frozenset({"kernel", "preempted", "throttled", "io"})


@dataclass(slots=True)
class _Node:
    time_ns: int = 0
    callees: dict[str, "_Node"] = field(default_factory=dict)
    states: Counter[str] = field(default_factory=Counter)
    """The time in the function itself."""


@dataclass(frozen=True, slots=True)
class _Box:
    depth: int
    start_ns: int
    time_ns: int
    name: str
    state: str | None = None


def flame(processes: Sequence[Process]) -> Markup | None:
    """Callers are below their callees. Any state but running in user space is a box on top of its function."""
    root = _tree(folded.paths(processes))
    if not root.time_ns:
        return None
    scale = WIDTH / root.time_ns
    wide = (each for each in _boxes(root, 0, 0) if each.time_ns * scale >= _NARROWEST)
    boxes = sorted(wide, key=lambda each: (-each.time_ns, each.depth))[:_MOST_BOXES]
    rows = 1 + max((each.depth for each in boxes), default=0)
    shapes = []
    for each in boxes:
        x, y, width = each.start_ns * scale, (rows - 1 - each.depth) * _ROW, each.time_ns * scale
        colour = STATE_COLOURS[each.state] if each.state else FUNCTION_COLOURS[len(each.name) % len(FUNCTION_COLOURS)]
        tip = f"{each.name}: ~{units.percent(each.time_ns / root.time_ns)}, ~{units.duration(each.time_ns)}"
        shapes.append(box(x, y, width - 1, _ROW - 1, colour, tip))
        if (room := int((width - 6) / _CHARACTER)) >= 3:
            name = each.name if len(each.name) <= room else each.name.rpartition("::")[2]
            shapes.append(label(x + 3, y + 13, clipped(name, room), on_dark=each.state in _DARK))
    return plot("Flame graph", rows * _ROW, shapes)


def _tree(times_ns: Mapping[tuple[tuple[str, ...], str], int]) -> _Node:
    root = _Node()
    for (path, state), time_ns in times_ns.items():
        node = root
        root.time_ns += time_ns
        half = _MOST_ROWS // 2
        for name in path if len(path) <= _MOST_ROWS else (*path[:half], "…", *path[1 - half :]):
            node = node.callees.setdefault(name, _Node())
            node.time_ns += time_ns
        node.states[state] += time_ns
    return root


def _boxes(node: _Node, depth: int, start_ns: int) -> Iterator[_Box]:
    for name, callee in sorted(node.callees.items()):
        yield _Box(depth, start_ns, callee.time_ns, name)
        yield from _boxes(callee, depth + 1, start_ns)
        start_ns += callee.time_ns
    for state, title in spent.TITLES.items():
        if state != "user" and (time_ns := node.states[state]):
            yield _Box(depth, start_ns, time_ns, title, state)
            start_ns += time_ns
