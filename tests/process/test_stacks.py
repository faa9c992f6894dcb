"""Looks at threads find their frames, and the threads cannot tell."""

import gc
import os
import subprocess
import sys

import pytest

from ebpf_trace.catalog.load import load
from ebpf_trace.linux import procfs
from ebpf_trace.process.files import OpenFiles, vdso
from ebpf_trace.process.handle import ProcessHandle
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.modules import Modules
from ebpf_trace.process.stacks.pause import pause
from ebpf_trace.process.stacks.snapshots import Thread, take_snapshots
from ebpf_trace.process.stacks.unwinding import take_looks

pytestmark = pytest.mark.root

KILLED_WHILE_HOLDING = """
import os, sys
from ebpf_trace.process.stacks.pause import pause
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
    with ProcessHandle(touchy.pid) as handle, ProcessImage(handle, Modules(load(), OpenFiles())) as image:
        threads = [Thread(image, id) for id in handle.threads()]
        for _ in range(30):
            snapshots = take_snapshots(threads, pausing=threads)
    _, in_epoll, _, in_sigtimedwait, in_transfer, running = ("rbp" in snapshots[each].registers for each in threads)
    assert (in_epoll, in_sigtimedwait, in_transfer, running) == (True, True, False, True)
    assert harm(touchy) == [b"0", b"0"]


def test_a_look_finds_each_threads_function_and_leaves_no_file_open(touchy):
    def innermost_functions(modules):
        with ProcessHandle(touchy.pid) as handle, ProcessImage(handle, modules) as image:
            threads = [Thread(image, id) for id in handle.threads()]
            looks = take_looks(threads).looks
            program = next(each for each in image.loaded if each.module.file.name == "touchy_waits")
            addresses = [looks[each].own[0].inside - program.bias for each in threads[:5]]
            functions = program.module.elf.functions.items()
            return [name for at in addresses for name, symbol in functions if 0 <= at - symbol.address < symbol.size]

    modules = Modules(load(), OpenFiles())
    assert vdso()
    gc.collect()
    before = os.listdir("/proc/self/fd")
    assert innermost_functions(modules) == ["main", "in_epoll", "in_epoll", "in_sigtimedwait", "in_half_a_transfer"]
    gc.collect()
    assert os.listdir("/proc/self/fd") == before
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
