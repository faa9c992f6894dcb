"""Real OpenMP programs under libgomp and LLVM's libomp."""

import os

import pytest

from tests.harness import trace
from tests.paths import marked

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

COMPILERS = ("gcc", "clang")
REGION = marked("omp_faults.c", "region")


def run_with(build, fault, compiler):
    return trace(build("omp_faults.c", "-fopenmp", compiler=compiler), fault, options=())


def about_time(run):
    """Whether the threads outnumber the CPUs depends on the machine."""
    found = run.findings
    if len(os.sched_getaffinity(0)) < len(run.process()["parallel_regions"][0]["thread_ns"]):
        del found["omp_oversubscribed"]
    return found


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_balanced_region_is_timed_on_each_thread(build, compiler):
    run = run_with(build, "healthy", compiler)
    assert about_time(run) == {}
    [region] = run.process()["parallel_regions"]
    assert (region["calls"], len(region["thread_ns"])) == (8, 2)
    assert all(8 * 120e6 <= time_ns <= region["total_ns"] for time_ns in region["thread_ns"])
    assert "OpenMP: serial fraction" in run.stderr and REGION in run.stderr


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("imbalance", f"The OpenMP region at {REGION} is unbalanced"),
        ("barriers", "wait at barriers"),
        ("locks", "wait at locks"),
        ("serial", "is serial, outside OpenMP regions"),
    ],
)
def test_a_planted_fault_is_the_only_finding(build, compiler, fault, words):
    found = about_time(run_with(build, fault, compiler))
    assert found.keys() == {f"omp_{fault}"}
    assert words in found[f"omp_{fault}"]["text"]


def test_more_threads_than_allowed_cpus(build):
    found = run_with(build, "oversubscribed", "gcc").findings
    assert found.keys() == {"omp_oversubscribed"}
    assert found["omp_oversubscribed"]["evidence"] == {"threads": 2, "cpus": 1}
