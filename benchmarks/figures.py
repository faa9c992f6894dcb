"""A measured figure beside its target, and the Markdown table that they are printed as."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

_WIDTHS = (66, 28, 16, 6)


@dataclass(frozen=True, slots=True)
class Figure:
    what: str
    value: float
    unit: str = ""
    at_most: float | None = None
    at_least: float | None = None
    span: tuple[float, float] | None = None
    """The lowest and highest of the runs that the value stands for."""

    @property
    def missed(self) -> bool:
        too_high = self.at_most is not None and self.value > self.at_most
        return too_high or (self.at_least is not None and self.value < self.at_least)

    def row(self) -> str:
        unit = self.unit if self.unit in ("", "x", "%") else f" {self.unit}"
        measured = self._digits(self.value) + unit
        if self.span:
            measured += f" ({self._digits(self.span[0])} to {self._digits(self.span[1])})"
        bounds = {"at most": self.at_most, "at least": self.at_least}
        target = ", ".join(f"{words} {bound:,g}{unit}" for words, bound in bounds.items() if bound is not None)
        return _row(self.what, measured, target, "MISSED" if self.missed else "met" if target else "")

    def _digits(self, value: float) -> str:
        if isinstance(value, int) or abs(value) >= 100:
            return f"{value:,.0f}"
        return f"{value:.{1 if abs(value) >= 10 else 3 if self.unit == 'x' and value < 2 else 2}f}"


def median(what: str, values: Sequence[float], unit: str, at_most: float | None = None) -> Figure:
    span = (min(values), max(values)) if len(values) > 1 else None
    return Figure(what, statistics.median(values), unit, at_most=at_most, span=span)


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.ljust(width) for cell, width in zip(cells, _WIDTHS, strict=True)) + " |"


HEADER = _row("", "Measured", "Target", "") + "\n" + _row(*("-" * width for width in _WIDTHS))
