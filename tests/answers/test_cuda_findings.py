"""Failing calls come from NVIDIA's real driver, which finds no GPU. Calls that must succeed go to a test double."""

import pytest

from tests.harness import trace
from tests.paths import marked

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]


@pytest.fixture
def on_the_double(build):
    program = build("cuda_faults.c", build("cuda_faults.c", "-DDOUBLE", "-shared", "-fPIC"))
    return lambda fault: trace(program, fault)


@pytest.mark.parametrize("twin", ["healthy", "polling"])
def test_waiting_for_a_busy_gpu_is_healthy(on_the_double, twin):
    run = on_the_double(twin)
    assert run.findings == {}
    assert [(kernel["name"], kernel["calls"]) for kernel in run.process()["kernels"]] == [("stencil(double*, int)", 10)]
    assert "  stencil\n" in run.stderr


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("starved", "gpu_starved", "the host neither submits work nor waits for it"),
        ("churn", "cuda_churn", f"1,001 buffers are allocated by cuMemAlloc ({marked('cuda_faults.c', 'churn')})"),
        ("tiny", "cuda_tiny_copies", "1,000 of 1,010 carry 4 KiB or less, most of them in cuMemcpyHtoD"),
    ],
)
def test_a_planted_fault_is_the_only_finding(on_the_double, fault, kind, words):
    found = on_the_double(fault).findings
    assert found.keys() == {kind}
    assert words in found[kind]["text"]


def test_the_real_drivers_failures_are_named(build, libcuda):
    program = build("cuda_faults.c", libcuda, f"-Wl,-rpath,{libcuda.parent}")
    found = trace(program, "healthy", env={"CUDA_VISIBLE_DEVICES": ""}).findings
    assert found.keys() == {"cuda_errors"}
    assert "cuLaunchKernel 10 times with CUDA_ERROR_NOT_INITIALIZED" in found["cuda_errors"]["text"]
