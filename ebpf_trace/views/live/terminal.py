"""The terminal: taken over while the view runs, and given back however it ends or is suspended."""

import codecs
import os
import select
import signal
import sys
import termios
import threading
from contextlib import suppress
from types import FrameType
from typing import Any, Self

from ebpf_trace.views.grid import Line, plain
from ebpf_trace.views.live.charts import ASCII
from ebpf_trace.views.live.state import keys_in
from ebpf_trace.views.paint import Painter

# Switch to the alternate screen, hide the cursor, and turn wrapping off so that a full last line does not scroll.
_TAKE = "\x1b[?1049h\x1b[?25l\x1b[?7l"
_GIVE_BACK = "\x1b[0m\x1b[?7h\x1b[?25h\x1b[?1049l"
_STOP_OR_END = (signal.SIGTSTP, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_INPUT_FLAGS, _LOCAL_FLAGS, _CHARACTERS = 0, 3, 6


class Gone(Exception):
    """The terminal hung up, or the pipe was closed."""


class Terminal:
    """Standard output, and standard input if that is a terminal."""

    def __init__(self) -> None:
        sys.stdout.flush()
        self._out = sys.stdout.fileno()
        self._encoding = codecs.lookup(sys.stdout.encoding).name
        self._in = sys.stdin.fileno() if sys.stdin and sys.stdin.isatty() and os.isatty(self._out) else None
        self._decode = codecs.getincrementaldecoder(self._encoding)("ignore").decode
        self._painter = Painter()
        self.addressable = os.isatty(self._out) and not self._painter.dumb
        """Whether the cursor can be moved. If not, screens are printed one after another."""
        self.keyboard = self._in is not None
        self.stale = True
        """The screen no longer shows what was drawn, and needs a full redraw."""
        self._taken = False
        self._modes: list[Any] | None = None
        self._handlers: dict[int, Any] = {}
        self._signals: list[int] = []

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            # If the caller has its own handler for a signal, the caller ends the view cleanly.
            unhandled = (number for number in _STOP_OR_END if signal.getsignal(number) == signal.SIG_DFL)
            self._handlers = {number: signal.signal(number, self._note) for number in (*unhandled, signal.SIGCONT)}
        return self

    def __exit__(self, *_: object) -> None:
        self._give_back()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        for number in self._signals:
            signal.raise_signal(number)

    def size(self) -> tuple[int, int]:
        try:
            columns, lines = os.get_terminal_size(self._out)
        except OSError:
            columns = lines = 0
        return columns or 80, lines or 24

    def attend(self) -> bool:
        """Handles pending signals. Returns whether we may draw, which we may not while running in the background."""
        while self._signals:
            number = self._signals.pop(0)
            self._give_back()
            if number != signal.SIGCONT:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
                signal.signal(number, self._note)
        if not self._taken and self._in_foreground():
            self._take()
        return self._taken

    def keys(self, timeout_s: float) -> list[str]:
        watched = [self._in] if self._taken and self._in is not None else []
        if not select.select(watched, [], [], timeout_s)[0] or self._signals:
            return []
        try:
            typed = os.read(watched[0], 4096)
        except BlockingIOError:
            return []
        except OSError:
            raise Gone from None
        if not typed:
            raise Gone
        return keys_in(self._decode(typed))

    def draw(self, lines: list[Line]) -> None:
        if self.addressable:
            self._write("".join(f"\x1b[{row}H{self._painter.paint(line)}" for row, line in enumerate(lines, 1)))
        else:
            texts = [plain(line) for line in lines]
            self._write("\n".join(filter(None, texts)) + "\n\n")
        self.stale = False

    def _note(self, number: int, _: FrameType | None) -> None:
        self._signals.append(number)

    def _in_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(self._out) == os.getpgrp()
        except OSError:
            return True  # Not our controlling terminal, so job control does not apply.

    def _take(self) -> None:
        self._taken = self.stale = True
        if self._in is not None:
            try:
                self._modes = termios.tcgetattr(self._in)
                modes = termios.tcgetattr(self._in)
                modes[_INPUT_FLAGS] &= ~termios.IXON  # Ctrl-S would block the view, and with it the way out.
                modes[_LOCAL_FLAGS] &= ~(termios.ICANON | termios.ECHO)
                modes[_CHARACTERS][termios.VMIN], modes[_CHARACTERS][termios.VTIME] = 1, 0
                termios.tcsetattr(self._in, termios.TCSANOW, modes)
            except termios.error:
                raise Gone from None
        if self.addressable:
            self._write(_TAKE)

    def _give_back(self) -> None:
        if not self._taken:
            return
        self._taken = False
        if self.addressable:
            with suppress(Gone):
                self._write(_GIVE_BACK)
        # After SIGSTOP and bg the modes are the shell's, and setting them would stop us again.
        if self._in is not None and self._modes and self._in_foreground():
            with suppress(termios.error):
                termios.tcsetattr(self._in, termios.TCSANOW, self._modes)

    def _write(self, text: str) -> None:
        data = (text if self._encoding == "utf-8" else text.translate(ASCII)).encode(self._encoding, "replace")
        while data:
            try:
                data = data[os.write(self._out, data) :]
            except BlockingIOError:
                select.select([], [self._out], [])
            except OSError:
                raise Gone from None
