"""Lines of styled text, and tables laid out in them. No text is ever read as markup."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size

from ebpf_trace.text import printable

Span = tuple[str, str]
"""Printable text and its Rich style."""
Line = list[Span]

_GAP = 2


@dataclass(frozen=True, slots=True)
class Column:
    title: str
    left: bool = False
    least: int = 0
    """The column's smallest width. It keeps a live table still while its numbers change."""
    drop: int = 0
    """If the table is too wide, the column with the highest value is dropped first. 0 means never."""
    cut: int | None = None
    """The width to which the column's text may be cut before other columns are dropped."""
    most: int = 0
    """For a chart, the width to which it grows if there is spare room."""


@dataclass(frozen=True, slots=True)
class Cell:
    text: str = ""
    style: str = ""
    order: float | str | None = None
    """The value that the cell is sorted by."""
    draw: Callable[[int], Line] | None = None
    """For a chart, draws the cell at a given width."""


@dataclass(frozen=True, slots=True)
class Row:
    key: tuple[str, ...]
    """The texts that a filter is matched against. They also identify the row for the cursor."""
    cells: tuple[Cell, ...]
    notes: tuple[str, ...] = ()
    """Printable lines that say more about the row. Each view places them itself."""


@dataclass(frozen=True, slots=True)
class Table:
    columns: tuple[Column, ...]
    rows: tuple[Row, ...]
    start: int = 0
    """The row on which a cursor begins."""

    def without(self, *titles: str) -> "Table":
        kept = [index for index, column in enumerate(self.columns) if column.title not in titles]
        rows = tuple(Row(row.key, tuple(row.cells[index] for index in kept), row.notes) for row in self.rows)
        return Table(tuple(self.columns[index] for index in kept), rows, self.start)


def name(text: str, style: str = "") -> Cell:
    """A cell for text that came from a traced process or a file."""
    text = printable(text)
    return Cell(text, style, text.casefold())


def width_of(line: Iterable[Span]) -> int:
    return sum(cell_len(text) for text, _ in line)


def plain(line: Iterable[Span]) -> str:
    return "".join(text for text, _ in line).rstrip()


def fit(line: Line, width: int) -> Line:
    """Pad a line to a width, or cut it there with an ellipsis."""
    spare = width - width_of(line)
    if spare >= 0:
        return [*line, (" " * spare, "")]
    ending = "…" if cell_len(plain(line)) > width > 0 else ""
    kept: Line = []
    for text, style in line:
        if cell_len(text) >= width:
            return [*kept, (set_cell_size(text, max(width - len(ending), 0)) + ending, style)]
        kept.append((text, style))
        width -= cell_len(text)
    return kept


def apart(left: Line, right: Line, width: int) -> Line:
    """Puts `left` and `right` at the two ends of a line.

    `left` is cut to make room, but if less than a third of the line would remain for it, `right` is dropped instead.
    """
    room = width - width_of(right) - _GAP
    return [*fit(left, room), (" " * _GAP, ""), *right] if room >= width // 3 else fit(left, width)


def joined(parts: Iterable[Line], separator: Span) -> Line:
    return [span for part in parts for span in (separator, *part)][1:]


def lay_out(columns: Sequence[Column], rows: Sequence[Row], width: int | None, sort: Span | None = None) -> list[Line]:
    """The heading, then a line for each row. With no width, nothing is cut or dropped.

    `sort` is the title of the column that orders the rows, and the sign to put beside it.
    """
    titles = [column.title + sort[1] if sort and sort[0] == column.title else column.title for column in columns]
    widths = {
        index: max(column.least, len(titles[index]), *(cell_len(row.cells[index].text) for row in rows))
        for index, column in enumerate(columns)
        if column.title or column.least or any(row.cells[index].text for row in rows)
    }
    if width is not None:
        _squeeze(columns, widths, width, keep=sort[0] if sort else None)
    heading = [
        Cell(title, "bold" if title == column.title else "bold cyan")
        for title, column in zip(titles, columns, strict=True)
    ]
    return [
        joined((_cell(cells[index], columns[index], size) for index, size in widths.items()), (" " * _GAP, ""))
        for cells in (heading, *(row.cells for row in rows))
    ]


def _squeeze(columns: Sequence[Column], widths: dict[int, int], width: int, keep: str | None) -> None:
    def spare() -> int:
        return width - sum(widths.values()) - _GAP * (len(widths) - 1)

    wanted = dict(widths)
    for index in widths:
        widths[index] = min(widths[index], columns[index].cut or widths[index])
    for index in sorted(widths, key=lambda index: -columns[index].drop):
        if spare() < 0 and columns[index].drop and columns[index].title != keep:
            del widths[index]
    for index in widths:
        if cut := columns[index].cut:
            widths[index] = max(min(wanted[index], widths[index] + spare()), min(wanted[index], cut // 2))
    for index in reversed(widths):
        widths[index] += max(min(columns[index].most - widths[index], spare()), 0)


def _cell(cell: Cell, column: Column, width: int) -> Line:
    line = cell.draw(width) if cell.draw else [(cell.text, cell.style)]
    spare = width - width_of(line)
    return fit(line, width) if column.left or spare < 0 else [(" " * spare, ""), *line]
