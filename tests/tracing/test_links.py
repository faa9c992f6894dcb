"""The tracer uses the best kind of link that the kernel has. `make test-kernels` says which that is in each guest."""

import os
import re
from contextlib import suppress
from pathlib import Path

import pytest

from ebpf_trace.kernel.features import link_kinds
from tests.harness import attached

pytestmark = pytest.mark.kernel


def link_types(pid):
    """The kernel's names for the BPF links that a process holds."""
    for path in Path(f"/proc/{pid}/fdinfo").iterdir():
        with suppress(FileNotFoundError):
            yield from re.findall(r"^link_type:\s+(\w+)", path.read_text().replace("uretprobe", "uprobe"), re.MULTILINE)


def test_the_best_kind_of_link_is_used(job):
    best = link_kinds()[0]
    assert best == os.environ.get("EBPF_TRACE_TEST_BEST_LINK", best)
    # The sampler's timers have perf links on every kernel.
    with attached("-p", job.pid, "--exact", "--no-stacks") as tracing:
        job.do("barriers", 5)
        held = set(link_types(tracing.process.pid))
        run = tracing.stop()
    assert held & {"perf", "uprobe_multi"} == {"perf" if best == "perf" else "uprobe_multi"}
    assert run.calls() == {"GOMP_barrier": 5}
