"""A thread that is looked at must not be able to tell."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from ebpf_trace.catalog.load import load
from ebpf_trace.linux import procfs
from ebpf_trace.process.handle import ProcessHandle
from ebpf_trace.stuck.look import Thread, look
from ebpf_trace.stuck.pause import pause
from ebpf_trace.stuck.space import Modules, Space

pytestmark = pytest.mark.root

KILLED_WHILE_HOLDING = """
import os, sys
from ebpf_trace.stuck.pause import pause
pause(map(int, sys.argv[1:]), lambda *_: os.kill(os.getpid(), 9), 5)
"""


@pytest.fixture
def touchy(build):
    with subprocess.Popen([build("touchy_waits.c")], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        try:
            program.stdout.readline()
            yield program
        finally:
            program.kill()


def harm(program):
    """How many calls were disturbed, and how many signals lost."""
    return program.communicate()[0].split()


def test_looks_disturb_no_system_call(touchy):
    with ExitStack() as resources, ProcessHandle(touchy.pid) as target:
        space = Space(target, Modules(load(), resources), resources)
        threads = [Thread(space, id) for id in target.threads()]
        for _ in range(30):
            snapshots = look(threads, pausing=threads)
    _, in_epoll, _, in_sigtimedwait, in_transfer, running = ("rbp" in snapshots[each].registers for each in threads)
    assert (in_epoll, in_sigtimedwait, in_transfer, running) == (True, True, False, True)
    assert harm(touchy) == [b"0", b"0"]


def test_a_pause_loses_no_signal(touchy):
    signalling, paused = procfs.threads(touchy.pid)[-1], []
    for _ in range(300):
        pause([signalling], lambda thread, _: paused.append(thread), 5)
    assert paused == [signalling] * 300
    assert harm(touchy) == [b"0", b"0"]


@pytest.mark.parametrize("index", [1, -1], ids=["in epoll_wait", "signalling"])
def test_threads_go_on_when_we_are_killed(touchy, index):
    thread = procfs.threads(touchy.pid)[index]
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_HOLDING, str(thread)]).returncode == -9
    assert procfs.stat(touchy.pid, thread).state in "RS"
    assert harm(touchy) == [b"0", b"0"]
