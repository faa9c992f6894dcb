"""The live view of a made-up job, in real terminals."""

import re
import signal
import subprocess
import sys

import pytest

from tests.harness import await_idle
from tests.views.terminals import ROOT, Pty, Tmux

pytestmark = pytest.mark.standard

VIEW = [sys.executable, "-m", "tests.made_up_jobs", "4"]
ENDED = (0, "the view has ended\n")
COLOUR = rb"\x1b\[(\d+;)*[349]\d(;\d+)*m"


def view_of(snapshot):
    """A command that shows a snapshot function, given as source."""
    imports = "import threading, time\nfrom ebpf_trace import errors\nfrom ebpf_trace.views import live\n"
    code = f"{imports}from tests.made_up_jobs import solver\ndef snapshot(): {snapshot}\n"
    return [sys.executable, "-c", f"{code}live.run(snapshot, threading.Event())"]


def test_keys_resizes_and_job_control(tmp_path):
    with Tmux(tmp_path) as tmux:
        tmux.press(" ".join(VIEW), "Enter")
        tmux.expect("▶MPI_Allreduce")
        tmux.press("Down", "Enter")
        tmux.expect(r"GOMP_parallel +omp, other")
        tmux.resize(1, 1)
        tmux.expect(r"\A…\n\Z")
        tmux.resize(200, 50)
        tmux.press("1")
        tmux.expect("latency of GOMP_parallel")

        tmux.press("C-z")
        tmux.expect("Stopped")
        assert tmux.restored()
        tmux.press("bg; echo continued $(jobs -p).", "Enter")
        await_idle(int(re.search(r"continued (\d+)\.", tmux.expect(r"continued \d+\."))[1]))
        tmux.press("jobs", "Enter")
        tmux.expect("Running")
        assert tmux.restored()
        tmux.press("fg", "Enter")
        tmux.expect("▶GOMP_parallel")
        tmux.press("q")
        assert "Traceback" not in tmux.expect("the view has ended")
        assert tmux.restored()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT])
def test_a_fatal_signal_finds_the_terminal_restored(number):
    with Pty(["prlimit", "--core=0", *VIEW]) as pty:
        pty.expect(b"MPI_Allreduce")
        assert not pty.restored()
        pty.process.send_signal(number)
        assert pty.finish()[0] == -number
        assert pty.restored()


@pytest.mark.parametrize(("environment", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour(environment, coloured):
    with Pty(VIEW, **environment) as pty:
        pty.expect(b"MPI_Allreduce")
        pty.press(b"q")
        assert pty.finish() == ENDED
        assert pty.restored()
        assert bool(re.search(COLOUR, pty.output)) == coloured


def test_a_dumb_terminal_gets_plain_text():
    with Pty(VIEW, TERM="dumb", PYTHONIOENCODING="ascii") as pty:
        pty.expect(b">MPI_Allreduce")
        pty.press(b"q")
        assert pty.finish() == ENDED
        assert pty.restored()
        assert b"\x1b" not in pty.output
        assert b"??" not in pty.output


def test_without_a_keyboard_it_goes_on_refreshing():
    with Pty(VIEW, stdin=subprocess.DEVNULL) as pty:
        pty.expect(b"Ctrl-C", times=2)
        assert pty.process.poll() is None


@pytest.mark.parametrize("stdin", [None, subprocess.DEVNULL])
def test_a_vanished_terminal_ends_the_view(stdin):
    with Pty(["env", "--ignore-signal=HUP", *VIEW], stdin=stdin) as pty:
        pty.expect(b"MPI_Allreduce")
        pty.hang_up()
        assert pty.finish() == ENDED


def test_a_closed_pipe_ends_the_view():
    with subprocess.Popen(VIEW, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=ROOT) as view:
        view.stdout.close()
        assert (view.wait(), view.stderr.read()) == ENDED


def test_keys_work_while_a_snapshot_does_not_return():
    with Pty(view_of("time.sleep(600)")) as pty:
        pty.expect(b"Waiting for the first snapshot")
        pty.press(b"q")
        assert pty.finish() == (0, "")


def test_a_failure_is_shown_and_a_bug_is_raised():
    with Pty(view_of("raise errors.TraceError('no answer')")) as pty:
        pty.expect(b"no answer")
        assert pty.process.poll() is None
    with Pty(view_of("1 / 0")) as pty:
        assert "ZeroDivisionError" in pty.finish()[1]
        assert pty.restored()
