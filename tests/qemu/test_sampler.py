"""This kernel has what the sampler reads, and its ticks, checks and looks work."""

import pytest

from ebpf_trace.analysis import account
from ebpf_trace.kernel.compiler import compile_sampler
from tests.drivers.causes import job, profile_of
from tests.harness import trace

pytestmark = [pytest.mark.kernel, pytest.mark.slow]


def test_time_on_and_off_the_cpu_is_placed(build):
    assert not compile_sampler().missing
    run = trace(*job(build, "mpich", "sleep", steps=300), options=("--exact",))
    late = [process for process in profile_of(run).processes if process.rank == 1]
    times_ns = {row.frame.function: row.times_ns for row in account.by_function(late)}
    assert times_ns["relax"]["user"] > 0 and times_ns["next_batch"]["sleep"] > 0, run.notes
