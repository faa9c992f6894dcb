"""Two terminals to run a command in: tmux, to see the screen, and a bare pseudo-terminal, to see the bytes."""

import fcntl
import os
import re
import select
import shutil
import subprocess
import termios
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
_LIMIT_S = 30


def _environment(**changes):
    kept = {name: value for name, value in os.environ.items() if name not in ("NO_COLOR", "TMUX", "COLORTERM")}
    return kept | {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8"} | changes


class Tmux:
    """A tmux server of its own, with an interactive shell in an 80x24 window."""

    def __init__(self, folder):
        self._command = [shutil.which("tmux") or pytest.skip("tmux is not installed"), "-uS", folder / "tmux"]

    def __enter__(self):
        shell = "env PS1='ready> ' HISTFILE= bash --norc"
        self.run("-f", "/dev/null", "new-session", "-d", "-x80", "-y24", "-c", ROOT, shell)
        self.expect("ready>")
        return self

    def __exit__(self, *_):
        self.run("kill-server")

    def run(self, *arguments):
        return subprocess.check_output([*self._command, *arguments], text=True, env=_environment())

    def press(self, *keys):
        self.run("send-keys", *keys)

    def resize(self, width, height):
        self.run("resize-window", f"-x{width}", f"-y{height}")

    def expect(self, pattern):
        """The screen, once it matches."""
        deadline = time.monotonic() + _LIMIT_S
        while not re.search(pattern, text := self.run("capture-pane", "-p")):
            assert time.monotonic() < deadline, f"{pattern!r} is not on the screen:\n{text}"
            time.sleep(0.03)
        return text

    def restored(self):
        return self.run("display-message", "-p", "#{alternate_on} #{cursor_flag} #{wrap_flag}").split() == list("011")


class Pty:
    """A command whose controlling terminal and standard output this is. Its standard error is a pipe."""

    def __init__(self, command, stdin=None, **environment):
        self._near, self._far = os.openpty()
        termios.tcsetwinsize(self._far, (24, 80))
        self._modes = termios.tcgetattr(self._far)
        self.output = b""
        self.process = subprocess.Popen(
            command,
            stdin=stdin or self._far,
            stdout=self._far,
            stderr=subprocess.PIPE,
            cwd=ROOT,
            env=_environment(**environment),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(1, termios.TIOCSCTTY, 0),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.process.stderr.close()
        os.close(self._far)
        self.hang_up()

    def press(self, keys):
        os.write(self._near, keys)

    def hang_up(self):
        if self._near is not None:
            os.close(self._near)
            self._near = None

    def expect(self, text, times=1):
        self._read_until(lambda: self.output.count(text) >= times)

    def finish(self):
        """The exit status and the standard error."""
        self._read_until(lambda: self.process.poll() is not None)
        return self.process.returncode, self.process.stderr.read().decode()

    def restored(self):
        left = self.output.count(b"\x1b[?1049h") == self.output.count(b"\x1b[?1049l")
        return left and termios.tcgetattr(self._far) == self._modes

    def _read_until(self, condition):
        deadline = time.monotonic() + _LIMIT_S
        met = False
        while not met:
            assert time.monotonic() < deadline, self.output[-2000:]
            met = condition()
            while select.select([] if self._near is None else [self._near], [], [], 0.02)[0]:
                self.output += os.read(self._near, 1 << 16)
