"""Processes beside the ranks that have only imported a framework, such as a launcher or a loader's workers."""

import pytest

from ebpf_trace.profile.model import Library
from ebpf_trace.views import marks
from ebpf_trace.views.times import observed_ns
from tests.made_up_jobs import SECOND, process, profile, row


@pytest.mark.parametrize(
    ("lib", "name", "category", "counts"),
    [
        ("torch", "omp_set_num_threads", "other", False),
        ("torch", "GOMP_parallel", "parallel", True),
        ("omp", "omp_set_num_threads", "other", True),
    ],
)
def test_a_process_in_which_a_framework_only_set_up_dilutes_no_share(lib, name, category, counts):
    other = process(row(name, [1000], lib="omp", category=category), pid=101, libraries=(Library(lib, "/lib/a.so"),))
    job = profile(process(rank=0), other)
    assert marks.seen(job) == "1 rank" + " and 1 other process" * counts
    assert observed_ns(job.processes) == (1 + counts) * 10 * SECOND
