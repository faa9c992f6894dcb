"""Styled lines as escape codes, in the colours that the terminal has and the user wants."""

import io
from functools import cache

from rich.console import Console
from rich.text import Text

from ebpf_trace.views.grid import Line


class Painter:
    def __init__(self) -> None:
        # Rich reads TERM, COLORTERM and NO_COLOR.
        self._console = Console(file=io.StringIO(), force_terminal=True)
        self.dumb = self._console.is_dumb_terminal
        self._codes = cache(self._codes_of)

    def paint(self, line: Line) -> str:
        painted = []
        for text, style in line:
            if text:
                before, after = self._codes(style)
                painted += [before, text, after]
        return "".join(painted)

    def _codes_of(self, style: str) -> tuple[str, str]:
        """The escape codes before and after text of a style.

        They are cached, because asking Rich for each span is slow.
        """
        with self._console.capture() as capture:
            self._console.print(Text("#", style), end="", soft_wrap=True)
        before, _, after = capture.get().partition("#")
        return before, after
