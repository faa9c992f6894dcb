import pytest

from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.profile.histogram import SIZE
from tests.profile.made_up import call, process, profile, row


def cuda(name, category, seconds, calls=1000, lib="cuda", **fields):
    return row(name, seconds, calls, category, lib, **fields)


def copies(size, calls=1000):
    return cuda("cuMemcpyHtoD", "copy", 0.1, calls, sizes=SIZE.of([size] * calls))


def failing(name, code, lib="cuda"):
    return cuda(name, "other", 0.01, lib=lib, errors=3, error_codes={code: 3})


LAUNCH = cuda("cuLaunchKernel", "launch", 0.01)
BUSY = [LAUNCH, cuda("cuStreamSynchronize", "sync", 9)]


@pytest.mark.parametrize(
    ("contents", "kind", "words"),
    [
        ([LAUNCH, cuda("cuStreamSynchronize", "sync", 0.49)], "gpu_starved", "for 95% of the time"),
        ([*BUSY, cuda("cuMemAlloc", "memory", 0.2), cuda("cuMemFree", "memory", 0.2)], "cuda_churn", "1,000 buffers"),
        ([*BUSY, copies(4096)], "cuda_tiny_copies", "1,000 of 1,000 carry 4 KiB or less"),
        ([failing("cuMemAlloc", "CUDA_ERROR_OUT_OF_MEMORY")], "cuda_errors", "cuMemAlloc 3 times with CUDA_ERROR_OUT"),
        (
            [failing("cuMemAlloc", "A"), failing("cudaMalloc", "B", "cudart")],
            "cuda_errors",
            ": cudaMalloc 3 times with B.",
        ),
    ],
)
def test_each_fault_is_one_finding(contents, kind, words):
    (finding,) = with_findings(profile(process(None, *contents))).findings
    assert finding.kind == kind
    assert words in finding.text


@pytest.mark.parametrize(
    "contents",
    [
        pytest.param(BUSY, id="waiting in syncs"),
        pytest.param([LAUNCH, call("cuCtxSynchronize", 9, "sync", "cuda")], id="a sync under way"),
        pytest.param([LAUNCH, cuda("cuEventQuery", "sync", 0.1, 10**6)], id="waiting by polling"),
        pytest.param([LAUNCH, row("MPI_Allreduce", 9.5)], id="waiting in MPI"),
        pytest.param([LAUNCH, cuda("cuInit", "other", 9.5, 1)], id="a slow start"),
        pytest.param([*BUSY, cuda("cuMemAlloc", "memory", 0.2)], id="buffers that are kept"),
        pytest.param(
            [*BUSY, cuda("cuMemAllocAsync", "memory", 0.2), cuda("cuMemFreeAsync", "memory", 0.2)], id="a pool"
        ),
        pytest.param([*BUSY, copies(4097)], id="larger copies"),
        pytest.param([*BUSY, copies(8, 100)], id="few tiny copies"),
        pytest.param([failing("cuPointerGetAttribute", "CUDA_ERROR_INVALID_VALUE")], id="a question"),
        pytest.param([failing("cuMemRetainAllocationHandle", "CUDA_ERROR_INVALID_VALUE")], id="is it mapped memory"),
        pytest.param([failing("cuMemGetAddressRange", "CUDA_ERROR_NOT_FOUND")], id="is it device memory"),
        pytest.param(
            [failing("cudaHostGetFlags", "cudaErrorInvalidValue", "cudart"), failing("cuMemHostGetFlags", "X")],
            id="is it pinned memory, through the runtime",
        ),
        pytest.param([failing("cuMemFree", "CUDA_ERROR_DEINITIALIZED")], id="a destructor at exit"),
    ],
)
def test_a_healthy_host_has_no_finding(contents):
    assert with_findings(profile(process(None, *contents))).findings == ()
