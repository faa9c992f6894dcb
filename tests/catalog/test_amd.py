"""HIP on AMD's real runtime, whose calls fail without a GPU. RCCL, and calls that must succeed, are test doubles."""

import re
import shutil
import time
from pathlib import Path

import pytest

from ebpf_trace.catalog.load import known_as, load
from tests.catalog.ledgers import Ledger, table, traced
from tests.catalog.test_cuda import directions, kernels
from tests.gpu.doubles import ranks
from tests.harness import attached, printed, trace

HEADER = Path("/usr/include/hip/hip_runtime_api.h")
REAL = ("-D__HIP_PLATFORM_AMD__", "-w", "-lamdhip64")
NO_GPU = {"HIP_VISIBLE_DEVICES": "-1"}
AS_HIP = {
    "cuInit": "hipInit",
    "cuModuleGetFunction": "hipModuleGetFunction",
    "cuLaunchKernel": "hipModuleLaunchKernel",
    "cuCtxSynchronize": "hipDeviceSynchronize",
    "cuEventSynchronize": "hipEventSynchronize",
    "cuStreamSynchronize": "hipStreamSynchronize",
    "cuStreamQuery": "hipStreamQuery",
    "cuMemAlloc_v2": "hipMalloc",
    "cuMemFree_v2": "hipFree",
    "cuMemcpyHtoD_v2": "hipMemcpyHtoD",
}
"""HIP has these functions of CUDA's driver with the same arguments, so the same doubles serve."""


def as_hip(**others):
    return [f"-D{cuda}={hip}" for cuda, hip in (AS_HIP | others).items()]


@pytest.fixture
def header():
    if not HEADER.exists():
        pytest.skip("libamdhip64-dev is not installed: run `make setup`")
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", HEADER.read_text(), flags=re.DOTALL)


@pytest.mark.standard
def test_results_and_error_names_are_those_of_amds_header(header):
    hip = known_as("hip")
    declared = re.findall(r"^(hipError_t|int|const char ?\*) ?(hip[A-Z]\w+)\(", header, re.MULTILINE)
    assert len(declared) > 250
    for result, name in declared:
        api = hip.describe_symbol(name)
        assert not api or bool(api.errors) == (result == "hipError_t" and "LastError" not in name), name
        assert api or name.endswith(("ApiCallback", "ActivityCallback")), name
    codes = dict(re.findall(r"(hipError\w+) = (\d+)", header))
    assert all(codes[hip.error_name(int(code))] == code for code in codes.values())


def test_rccl_is_told_from_nccl_by_its_file():
    plain = {"ncclGetUniqueId", "ncclAllReduce", "ncclAllToAllv", "ncclInternalHelper"}
    both = plain | {"pncclGetUniqueId", "pncclAllReduce"}

    def found(libs, symbols, path):
        return {(api.lib, api.name, api.category) for api in load(libs).recognise(symbols, (), path).values()}

    collectives = {("rccl", name, "collective") for name in ("ncclAllReduce", "ncclAllToAllv")}
    for symbols in (plain, both):
        assert found([], symbols, "/torch/lib/librccl.so") == {("rccl", "ncclGetUniqueId", "other"), *collectives}
        assert found(["nccl"], symbols, "/opt/rocm/lib/librccl.so.1.0") == set()
    assert {lib for lib, *_ in found([], both, "/opt/librccl/libnccl.so.2")} == {"nccl"}


@pytest.mark.kernel
@pytest.mark.slow_variants
@pytest.mark.parametrize("flags", [(), ("-DHIP_API_PER_THREAD_DEFAULT_STREAM",)], ids=["legacy", "per-thread"])
def test_the_real_runtimes_bytes_errors_and_categories(build, header, tmp_path, flags):
    run = traced(tmp_path, build("gpu/hip_payloads.c", *flags, *REAL), env=NO_GPU)
    process, rows = run.process(), run.rows()
    ledger = Ledger(tmp_path, process)
    assert table(process, "hip") == ledger.table
    assert directions(process) == ledger.directions
    assert [rows.pop(name)["errors"] for name in ("hipGetLastError", "hipGetErrorName")] == [None, None]
    assert all(row["error_codes"] == {"hipErrorInvalidDevice": row["calls"]} for row in rows.values())
    categories = {"hipMemcpy": "copy", "hipMalloc": "memory", "hipStreamSynchronize": "sync"}
    assert {name: rows[name]["category"] for name in categories} == categories
    finding = run.findings["cuda_errors"]
    assert finding["text"].startswith("HIP calls fail") and "hipMemcpy 2 times with hipErrorInv" in finding["text"]
    assert finding["evidence"]["errors"] == sum(row["calls"] for row in rows.values()) - 1  # The query may fail.
    assert not re.search("CUDA|NVIDIA|NVML", run.stderr)


@pytest.mark.kernel
@pytest.mark.slow_variants
@pytest.mark.parametrize("flags", [("-fPIE", "-pie"), ("-fno-PIE", "-no-pie")], ids=["pie", "fixed"])
def test_the_kernels_of_a_program_that_clang_built(build, header, tmp_path, flags):
    host_only = ("--cuda-host-only", "-nogpulib", "-nogpuinc", "-fhip-new-launch-api")
    host = build("gpu/hip_kernels.hip", "-c", *host_only, flags[0], *REAL, compiler="clang++")
    run = traced(tmp_path, build("gpu/no_gpu_code.c", host, flags[1], *REAL), env=NO_GPU)
    assert kernels(run.process()) == {
        "fill(float*)": 3,
        "void math::scale<double>(double*)": 4,
        "plain": 2,
        "kernel 0x1234": 1,
    }
    assert {row["name"]: row["calls"] for row in run.rows().values() if row["category"] == "launch"} == {
        "hipLaunchKernel": 9,
        "hipExtModuleLaunchKernel": 1,
    }


@pytest.mark.kernel
@pytest.mark.slow_variants
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("churn", {"cuda_churn": "1,001 buffers are allocated by hipMalloc"}),
        ("tiny", {"cuda_tiny_copies": "1,000 of 1,010 carry 4 KiB or less, most of them in hipMemcpyHtoD"}),
        ("starved", {"gpu_starved": "the host neither submits work nor waits for it"}),
        ("polling", {}),
    ],
)
def test_a_fault_planted_on_the_double_is_the_only_finding(build, fault, words):
    run = trace(
        build("cuda_faults.c", *as_hip(), build("cuda_faults.c", *as_hip(), "-DDOUBLE", "-shared", "-fPIC")), fault
    )
    assert run.findings.keys() == words.keys() and all(words[kind] in run.findings[kind]["text"] for kind in words)
    assert kernels(run.process()) == {"stencil(double*, int)": 10}


def training(build, folder, sync):
    names = as_hip(cuStreamSynchronize=sync)
    rccl = shutil.copy(build("gpu/nccl_double.cpp", "-shared", "-fPIC"), folder / "librccl.so.1")
    return build("gpu/training.c", *names, rccl, build("gpu/driver_double.c", *names, "-shared", "-fPIC"))


@pytest.mark.kernel
@pytest.mark.slow_variants
@pytest.mark.parametrize("sync", ["hipMemcpyWithStream", "hipStreamSynchronize"])
def test_the_late_rank_of_a_job_on_the_doubles(build, tmp_path, sync):
    with (
        ranks(training(build, tmp_path, sync), tmp_path, 30, host_ms=(5, 120, 5)) as job,
        attached(*job.options, "--exact") as tracing,
    ):
        job.go(until="stepped")
        run = tracing.stop()
    row = run.rows(rank=0)["ncclAllReduce"]
    assert (row["lib"], row["calls"], row["bytes"]) == ("rccl", 30, 30 * 256 * 4)
    assert run.findings["straggler"]["ranks"] == [1] and sync in run.findings["straggler"]["text"]
    assert "RCCL" in run.stdout and not re.search("CUDA|NCCL", run.stdout)


@pytest.mark.kernel
@pytest.mark.slow
def test_the_rank_that_skips_a_collective_on_the_doubles(build, tmp_path):
    with ranks(training(build, tmp_path, "hipStreamSynchronize"), tmp_path, 5, last=(1, 1, 0)) as job:
        job.go(until="stepped")
        job.go()
        look = printed("stuck", *job.options, "--wait=0.5")
        with attached(*job.options, "--exact") as tracing:
            time.sleep(4)
            text = tracing.stop().findings["behind"]["text"]
    assert text == "Rank 2 has issued 5 collectives on the RCCL communicator of ranks 0-2, and its peers 6."
    assert "ranks 0-1: hipStreamSynchronize (training.c:" in look
