"""The whole screen, as a function of a frame and the user's choices."""

import textwrap
from dataclasses import dataclass

from ebpf_trace.text import printable
from ebpf_trace.views import gpus, marks, tables, units
from ebpf_trace.views.grid import Line, apart, fit, joined, width_of
from ebpf_trace.views.live import panes
from ebpf_trace.views.live.frame import Frame
from ebpf_trace.views.live.state import TABS, Pane, State

_SEPARATOR = (" · ", "dim")
_GRAVE = frozenset({"stuck", "deadlock", "mismatch"})
_HINTS = (
    ("q", "quit"),
    ("?", "help"),
    ("Tab", "pane"),
    ("s", "sort"),
    ("/", "filter"),
    ("p", "pause"),
    ("↑↓", "move"),
    ("Enter", "details"),
    ("t", "span"),
    ("r", "reverse"),
)
_SHORT_TABS = {Pane.FUNCTIONS: "funcs", Pane.IN_FLIGHT: "flight", Pane.COMMUNICATORS: "comms"}
"""With these names, all tabs but the last fit in 80 columns."""
_CHROME_FROM_HEIGHT = 8
"""A screen with fewer lines than this leaves out the tabs and the hints, to show more rows."""


@dataclass(frozen=True, slots=True)
class Feed:
    """The latest result of taking a snapshot."""

    frame: Frame | None = None
    interval_s: float = 1.0
    error: str | None = None
    """Why the latest snapshot failed. The frame is then an older one."""


def screen(feed: Feed, state: State, width: int, height: int, keyboard: bool = True) -> list[Line]:
    """Exactly `height` lines of exactly `width` cells."""
    frame = feed.frame
    top = [_title(feed, state, width)]
    bottom: list[Line] = []
    if feed.error:
        top += _sentence(feed.error, "bold red", width, 2)
    if frame and height >= _CHROME_FROM_HEIGHT:
        top += _facts(frame, width)
        if state.pane not in (Pane.FINDINGS, Pane.HELP):
            top += _findings(frame, width, max(height // 6, 1))
        top += [[]] * (height >= 30) + [_tabs(state, width)] * keyboard
        bottom = [*_caveats(frame, width), _hints(state, width, keyboard)]
    room = max(height - len(top) - len(bottom), 0)
    body = panes.body(frame, state, width, room) if frame else [[], [(" Waiting for the first snapshot.", "dim")]]
    lines = top + (body + [[]] * room)[:room] + bottom
    return [fit(line, width) for line in lines[:height]]


def _title(feed: Feed, state: State, width: int) -> Line:
    left = [(" ebpf-trace ", "bold reverse cyan")]
    right: list[Line] = []
    if feed.frame:
        profile = feed.frame.profile
        left.append((f" {printable(profile.target)}", "bold"))
        if host := marks.where(profile):
            left.append((f" on {host}", "dim"))
        if feed.frame.span:
            right.append([("findings: ", "dim"), (feed.frame.span, "")])
        right.append([(units.duration(round(max(profile.end_time - profile.start_time, 0), 1) * 1e9), "")])
    if state.paused:
        right.insert(0, [(" PAUSED ", "bold reverse yellow")])
    elif feed.interval_s >= 1.5:
        right.insert(0, [(f"every {feed.interval_s:.0f} s", "dim")])
    return apart(left, joined(right, ("  ", "")), width)


def _facts(frame: Frame, width: int) -> list[Line]:
    profile = frame.profile
    overhead, lost = marks.overhead(profile), sum(profile.lost.values())
    over = overhead is not None and profile.max_overhead is not None and overhead > profile.max_overhead
    facts: list[Line] = [
        [(printable(frame.coverage), "bold yellow") if frame.coverage else (marks.seen(profile), "bold")]
    ]
    if frame.libraries:
        facts.append(joined(([(lib, tables.library_style(lib))] for lib in frame.libraries), (" ", "")))
    facts.append([("overhead ", "dim"), (marks.estimate(units.percent(overhead), True), "bold red" * over)])
    if marks.why_over_budget(profile):
        facts[-1].append((" (why: press 2)", "dim"))
    facts.append([("lost ", "dim"), (units.count(lost if profile.lost else None), "bold red" * bool(lost))])
    optional: list[Line] = list(filter(None, [gpus.fact(profile.processes)]))
    if len(profile.efficiency) == 1:
        figures = marks.pop_figures(profile.efficiency[0])
        for title, text in zip(("efficiency", "load balance", "communication"), figures, strict=True):
            optional.append([(f"{title} ", "dim"), (text, "")])
    lines: list[Line] = [[(" ", ""), *facts[0]]]
    for number, fact in enumerate([*facts[1:], *optional], 1):
        if width_of([*lines[-1], _SEPARATOR, *fact]) <= width:
            lines[-1] += [_SEPARATOR, *fact]
        elif number < len(facts):
            lines.append([(" ", ""), *fact])
        else:
            break
    return lines


def _sentence(text: str, style: str, width: int, most: int) -> list[Line]:
    lines = textwrap.wrap(printable(" ".join(text.splitlines())), max(width - 3, 10)) or [""]
    # The last line takes all the rest, so that it ends in an ellipsis once it is fitted.
    lines[most - 1 :] = [" ".join(lines[most - 1 :])] if len(lines) > most else lines[most - 1 :]
    return [[("   " if number else " ● ", style), (line, style)] for number, line in enumerate(lines)]


def _findings(frame: Frame, width: int, most: int) -> list[Line]:
    findings = frame.profile.findings
    lines: list[Line] = []
    for number, finding in enumerate(findings):
        later = len(findings) - number - 1
        room = most - len(lines) - bool(later)
        if room < 1 and lines:
            return [*lines, [(f"   and {later + 1} more: press 2", "dim")]]
        lines += _sentence(finding.text, "bold red" if finding.kind in _GRAVE else "bold yellow", width, max(room, 1))
    return lines


def _tabs(state: State, width: int) -> Line:
    def tabs(padding: str, named: bool, short: bool = False, count: int = len(TABS)) -> Line:
        line: Line = [(" " * (not padding), "")]
        for place, pane in enumerate(TABS[:count], 1):
            number, title = place % 10, _SHORT_TABS.get(pane, pane.value) if short else pane.value
            if pane is state.pane:
                line.append((f"{padding}{number} {title}{padding}", "bold reverse"))
            else:
                line += [(f"{padding}{number}", "cyan"), (f" {title}" * named + padding, "dim")]
            line.append((" ", ""))
        return line[:-1]

    forms = [tabs(" ", True), tabs("", True), tabs("", True, short=True)]
    if state.pane is not TABS[-1]:
        forms.append(tabs("", True, short=True, count=len(TABS) - 1))
    return next((form for form in forms if width_of(form) <= width), tabs("", False))


def _caveats(frame: Frame, width: int) -> list[Line]:
    """One line for the marks in use and for the notes, if there are any."""
    used = {mark for usage in frame.functions.values() for mark in marks.of(usage.row)}
    parts: list[Line] = [
        [(mark, marks.STYLE), (f" {meaning}", "dim")] for mark, meaning in marks.SHORT_MEANINGS.items() if mark in used
    ]
    notes = [*marks.timing(frame.profile), *frame.profile.notes]
    if notes:
        parts.append([(f"{units.plural(len(notes), 'note')} (2): ", marks.STYLE), (printable(notes[0]), "dim")])
    return [fit([(" ", ""), *joined(parts, ("  ", ""))], width)] if parts else []


def _hints(state: State, width: int, keyboard: bool) -> Line:
    if not keyboard:
        return [(" Ctrl-C", "bold cyan"), (" quit", "dim")]
    line: Line = []
    hints: tuple[tuple[str, str], ...] = _HINTS
    if state.typing or state.filter:
        line = [(" filter: ", "bold yellow"), (state.filter, "bold"), (" ", "reverse" * state.typing), (" ", "")]
        hints = (("Enter", "keep"), ("Esc", "clear")) if state.typing else (("Esc", "clear"), *_HINTS)
    for key, action in hints:
        hint = [(f" {key}", "bold cyan"), (f" {action} ", "dim")]
        if width_of(line + hint) > width:
            break
        line += hint
    return line
