"""Without a GPU: NVIDIA's real driver and runtime, whose calls fail, and a double for calls that must succeed."""

import pytest

from tests.catalog.ledgers import Ledger, table, traced
from tests.cuda import toolkit, with_driver, with_runtime

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def directions(process):
    return {row["name"]: row["bytes_by_direction"] for row in process["functions"] if row["bytes_by_direction"]}


def kernels(process):
    return {kernel["name"]: kernel["calls"] for kernel in process["kernels"]}


@pytest.mark.parametrize("flags", [(), ("-DCUDA_API_PER_THREAD_DEFAULT_STREAM",)], ids=["legacy", "per-thread"])
def test_the_drivers_bytes_and_errors(build, libcuda, tmp_path, flags):
    process = traced(tmp_path, with_driver(build, "cuda_payloads.c", libcuda, *flags), env=NO_GPU).process()
    ledger = Ledger(tmp_path, process)
    assert table(process, "cuda") == ledger.table
    assert directions(process) == ledger.directions
    for row in process["functions"]:
        assert row["errors"] == sum(row["error_codes"].values()) == row["calls"], row["name"]
    codes = {row["name"]: row["error_codes"] for row in process["functions"]}
    assert codes["cuMemcpyHtoD"] == {"CUDA_ERROR_NOT_INITIALIZED": 2}
    assert codes["cuLaunchKernelEx"] == {"CUDA_ERROR_INVALID_VALUE": 1}


def test_launches_on_the_double_are_counted_by_kernel_name(build, tmp_path):
    double = build("cuda_driver_double.c", f"-I{toolkit()}/include", "-shared", "-fPIC")
    run = traced(tmp_path, with_driver(build, "cuda_kernels.c", double))
    launches = kernels(run.process())
    assert launches.pop("saxpy(int, float, float*, float*)") == 2
    assert launches.pop("void math::scale<double>(double*)") == 3
    assert launches.pop("triton_fused_0") == 4
    assert [calls for name, calls in launches.items() if "0x1234" in name] == [7]
    assert sorted(calls for name, calls in launches.items() if "elementwise" in name) == [5, 6]
    assert len(launches) == 3
    rows = run.rows()
    assert (rows["cuLaunchKernel"]["calls"], rows["cuLaunchKernelEx"]["calls"]) == (26, 1)
    assert rows["cuModuleGetFunction"]["error_codes"] == {"CUDA_ERROR_NOT_FOUND": 1}
    assert (rows["cuStreamQuery"]["calls"], rows["cuStreamQuery"]["errors"]) == (2, 1)
    assert rows["cuStreamQuery"]["error_codes"] == {"CUDA_ERROR_ILLEGAL_ADDRESS": 1}


@pytest.mark.parametrize("linkage", ["static", "shared"])
def test_the_runtime_of_a_program_that_nvcc_built(build, libcuda, tmp_path, linkage):
    program = with_runtime(build, "cuda_runtime.cu", linkage)
    env = NO_GPU | {"LD_LIBRARY_PATH": str(libcuda.parent)}
    process = traced(tmp_path, program, options=("--exact", "--lib", "cudart"), env=env).process()
    ledger = Ledger(tmp_path, process)
    counted = table(process, "cudart")
    assert {name: counted.get(name) for name in ledger.table} == ledger.table
    assert directions(process) == ledger.directions
    assert "cudaCheckError" not in counted
    assert counted["cudaLaunchKernel"] == (14, None)
    assert kernels(process) == {
        "fill(float*)": 3,
        "void math::scale<float>(float*)": 4,
        "void math::scale<double>(double*)": 5,
        "plain": 2,
    }
    [malloc] = [row for row in process["functions"] if row["name"] == "cudaMalloc"]
    assert malloc["error_codes"] == {"cudaErrorNoDevice": 1}
