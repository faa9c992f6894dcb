"""What the user has chosen to see, and how keys change it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from ebpf_trace.views.grid import Table


class Pane(Enum):
    FUNCTIONS = "functions"
    FINDINGS = "findings"
    RANKS = "ranks"
    IN_FLIGHT = "in flight"
    SITES = "sites"
    KERNELS = "kernels"
    REGIONS = "regions"
    DETAIL = "detail"
    TIME = "time"
    COMMUNICATORS = "communicators"
    HELP = "help"


TABS = tuple(Pane)[:-1]
_OPENS = {Pane.FUNCTIONS: Pane.DETAIL, Pane.RANKS: Pane.TIME}
"""What Enter opens: a pane about the row under the cursor."""
_OWNERS = {opened: pane for pane, opened in _OPENS.items()}


@dataclass(frozen=True, slots=True)
class Place:
    """Where the user is in one pane."""

    line: int = 0
    key: tuple[str, ...] | None = None
    """The key of the row under the cursor, so that the cursor follows the row. With None it is at the start."""
    sort: str | None = None
    """A column's title, or None for the pane's own order."""
    reverse: bool = False


@dataclass(frozen=True, slots=True)
class State:
    pane: Pane = Pane.FUNCTIONS
    places: Mapping[Pane, Place] = field(default_factory=dict)
    filter: str = ""
    typing: bool = False
    paused: bool = False
    whole_run: bool = False
    """The heat map covers the whole run, and not the last half minute."""
    quit: bool = False

    @property
    def owner(self) -> Pane:
        """The pane that holds the cursor. One that Enter opens has none of its own."""
        return _OWNERS.get(self.pane, self.pane)

    @property
    def place(self) -> Place:
        return self.places.get(self.owner, Place())

    def at(self, place: Place) -> "State":
        return replace(self, places={**self.places, self.owner: place})


_NAMED = {
    **{"\r": "enter", "\n": "enter", "\t": "tab", "\x7f": "backspace", "\b": "backspace", "\x1b": "escape"},
    **{"A": "up", "B": "down", "C": "right", "D": "left", "H": "home", "F": "end", "Z": "left"},
    **{"1~": "home", "7~": "home", "4~": "end", "8~": "end", "5~": "page up", "6~": "page down"},
}
_KEY = re.compile(r"\x1b[\[O]([0-9;]*[@-~])|(.)", re.DOTALL)


def keys_in(typed: str) -> list[str]:
    """Splits input into keys. A character is itself, another key is its name, and an unknown sequence is dropped."""
    keys = (
        _NAMED.get(sequence) if sequence else char if char.isprintable() else _NAMED.get(char)
        for sequence, char in _KEY.findall(typed)
    )
    return [key for key in keys if key]


def cursor(place: Place, table: Table) -> int:
    keys = [row.key for row in table.rows]
    line = table.start if place.key is None else place.line
    return keys.index(place.key) if place.key in keys else max(min(line, len(keys) - 1), 0)


def press(state: State, key: str, table: Table, page: int) -> State:
    """The state after a key. `table` is what the pane lists, in the order shown."""
    if state.typing:
        return _type(state, key)
    steps = {"up": -1, "k": -1, "down": 1, "j": 1, "page up": -page, "page down": page}
    steps |= {"home": -len(table.rows), "g": -len(table.rows), "end": len(table.rows), "G": len(table.rows)}
    if key in steps:
        return _move(state, steps[key], table)
    match key:
        case "q" | "Q":
            return replace(state, quit=True)
        case "p" | " ":
            return replace(state, paused=not state.paused)
        case "t":
            return replace(state, whole_run=not state.whole_run)
        case "/":
            return replace(state, typing=True, filter="")
        case "s" | ">" | "<":
            return _sort(state, -1 if key == "<" else 1, table)
        case "r":
            return state.at(Place(sort=state.place.sort, reverse=not state.place.reverse))
        case "tab" | "right" | "left":
            step = -1 if key == "left" else 1
            return replace(state, pane=TABS[(tuple(Pane).index(state.pane) + step) % len(TABS)])
        case "enter" if state.pane in _OPENS:
            return replace(_move(state, 0, table), pane=_OPENS[state.pane])
        case "?" | "h" if state.pane is not Pane.HELP:
            return replace(state, pane=Pane.HELP)
        case "escape" if state.filter:
            return replace(state, filter="")
        case "escape" | "enter" | "?" | "h":
            return replace(state, pane=_OWNERS.get(state.pane, Pane.FUNCTIONS))
    panes = {str(number % 10): pane for number, pane in enumerate(TABS, 1)}
    return replace(state, pane=panes.get(key, state.pane))


def _type(state: State, key: str) -> State:
    match key:
        case "enter":
            return replace(state, typing=False)
        case "escape":
            return replace(state, typing=False, filter="")
        case "backspace":
            return replace(state, filter=state.filter[:-1])
    return replace(state, filter=state.filter + key) if len(key) == 1 else state


def _move(state: State, step: int, table: Table) -> State:
    if not table.rows:
        return state
    line = max(min(cursor(state.place, table) + step, len(table.rows) - 1), 0)
    return state.at(replace(state.place, line=line, key=table.rows[line].key))


def _sort(state: State, step: int, table: Table) -> State:
    titles: Sequence[str | None] = [
        None,
        *(
            column.title
            for index, column in enumerate(table.columns)
            if column.title and any(row.cells[index].order is not None for row in table.rows)
        ),
    ]
    now = titles.index(state.place.sort) if state.place.sort in titles else 0
    return state.at(Place(sort=titles[(now + step) % len(titles)]))
