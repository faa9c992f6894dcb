"""Following processes in a container whose RLIMIT_MEMLOCK is small, on a node where root's allowance is used up."""

import os
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from ebpf_trace.linux import perf

pytestmark = pytest.mark.root
FOLLOW = "from ebpf_trace.targets.events import Events; Events()"


@pytest.fixture(scope="module", autouse=True)
def allowance_used_up():
    allowance_bytes = int(Path("/proc/sys/kernel/perf_event_mlock_kb").read_text()) * 1024 * os.cpu_count()
    event = perf.open_event(perf.Attributes(type=perf.TYPE_SOFTWARE, config=perf.COUNT_SW_DUMMY), os.getpid())
    with ExitStack() as stack:
        stack.callback(os.close, event)
        stack.enter_context(closing(perf.Ring(event, 1 << allowance_bytes.bit_length())))
        yield


def complaint(limits, *dropped):
    line = ("prlimit", f"--memlock={limits}", "setpriv", *(f"--bounding-set=-{name}" for name in dropped))
    return subprocess.run([*line, sys.executable, "-c", FOLLOW], capture_output=True, text=True).stderr


def test_it_starts_with_the_capability_or_below_a_larger_hard_limit():
    assert complaint("65536") == complaint("0:", "ipc_lock") == ""


def test_otherwise_it_names_the_limit():
    said = complaint("65536", "ipc_lock")
    assert "the limit on locked memory, 64 KiB, is too low" in said and "CAP_IPC_LOCK" in said
    assert "CAP_PERFMON" not in said
