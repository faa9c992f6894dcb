"""Builds HTML. Plain strings are always escaped, so text from a profile cannot become markup."""

from collections.abc import Container, Iterable, Sequence
from html import escape

from ebpf_trace.text import printable

WIDTH = 960
"""The width of every plot, in the units of its view box."""

MOST_ROWS = 400
_FIRST_ROWS = 20


class Markup(str):
    """Text that is already HTML."""


def _escaped(content: object) -> str:
    return content if isinstance(content, Markup) else escape(printable(str(content)))


def join(parts: Iterable[object]) -> Markup:
    return Markup("".join(_escaped(part) for part in parts if part is not None))


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """An element. In an attribute's name, `class_` is `class` and `text_anchor` is `text-anchor`."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(round(value, 2) if isinstance(value, float) else value))}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{listed}>{join(children)}</{name}>")


def plot(description: str, height: float, shapes: Iterable[Markup], width: float = WIDTH) -> Markup:
    box = f"0 0 {width:.0f} {height:.0f}"
    return tag("svg", *shapes, viewBox=box, role="img", aria_label=description, style=f"max-width:{width:.0f}px")


def box(x: float, y: float, width: float, height: float, fill: str, tip: str | None = None) -> Markup:
    return tag("rect", tag("title", tip) if tip else None, x=x, y=y, width=width, height=height, fill=fill)


def label(x: float, y: float, text: str, anchor: str = "start", on_dark: bool = False) -> Markup:
    return tag("text", text, x=x, y=y, text_anchor=anchor, **({"class_": "light"} if on_dark else {}))


def rule(x1: float, y1: float, x2: float, y2: float) -> Markup:
    return tag("line", x1=x1, y1=y1, x2=x2, y2=y2)


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def note(text: str) -> Markup:
    return tag("p", text, class_="note")


def legend(entries: Iterable[tuple[str, str]]) -> Markup:
    """Builds a legend from (colour, name) pairs."""
    keys = (tag("span", tag("i", style=f"background:{colour}"), name) for colour, name in entries)
    return tag("p", *keys, class_="legend")


def section(title: str, *content: Markup | None) -> Markup | None:
    """A section with a heading. None if it has no content."""
    return tag("section", tag("h2", title), *content) if any(content) else None


def table(
    header: Sequence[str], rows: Sequence[Sequence[object]], text_columns: int | Container[int] = 1
) -> Markup | None:
    """Rows past the first screenful are folded away, or only counted.

    `text_columns` are aligned left: so many from the start, or those with these indices.
    """
    if not rows:
        return None
    left = range(text_columns) if isinstance(text_columns, int) else text_columns

    def line(cell: str, values: Sequence[object]) -> Markup:
        kinds = ("text" if index in left else "number" for index in range(len(values)))
        return tag("tr", *(tag(cell, value, class_=kind) for value, kind in zip(values, kinds, strict=True)))

    def grid(part: Sequence[Sequence[object]]) -> Markup:
        return tag("div", tag("table", line("th", header), *(line("td", row) for row in part)), class_="scroll")

    first, folded, rest = rows[:_FIRST_ROWS], rows[_FIRST_ROWS:MOST_ROWS], len(rows) - MOST_ROWS
    return join(
        [
            grid(first),
            tag("details", tag("summary", f"{len(folded):,} more"), grid(folded)) if folded else None,
            note(f"The JSON report has {rest:,} more.") if rest > 0 else None,
        ]
    )
