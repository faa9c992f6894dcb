"""Our figures against nvidia-smi's, on a real GPU."""

import csv
import shutil
import subprocess
import sys

import pytest

from ebpf_trace.tracing.gpu.child import has_driver
from tests import harness

pytestmark = [pytest.mark.gpu, pytest.mark.kernel]

HELD_BYTES = 1 << 30
JOB = f"""
import ctypes
cuda, context, buffer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
size = ctypes.c_size_t({HELD_BYTES})
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) or cuda.cuCtxSetCurrent(context))
assert not cuda.cuMemAlloc_v2(ctypes.byref(buffer), size)
print("running", flush=True)
while True:
    for _ in range(100):
        assert not cuda.cuMemsetD8_v2(buffer, 1, size)
    assert not cuda.cuCtxSynchronize()
"""
FIELDS = "index,uuid,name,memory.total,utilization.gpu,power.draw,enforced.power.limit,clocks.sm,clocks.max.sm"


def from_nvidia_smi(index):
    """Each field's mean over a few looks, or its text. None where nvidia-smi does not give it."""
    command = ["nvidia-smi", f"--id={index}", f"--query-gpu={FIELDS}", "--format=csv,noheader,nounits"]
    looks = csv.reader((subprocess.check_output(command, text=True).strip() for _ in range(5)), skipinitialspace=True)

    def mean(values):
        try:
            return sum(map(float, values)) / len(values)
        except ValueError:
            return None if values[0].startswith("[") else values[0]

    return dict(zip(FIELDS.split(","), map(mean, zip(*looks, strict=True)), strict=True))


def test_our_figures_agree_with_nvidia_smi():
    if not (has_driver() and shutil.which("nvidia-smi")):
        pytest.skip("there is no NVIDIA driver")
    with harness.running(sys.executable, "-c", JOB) as job:
        assert job.stdout.readline() == "running\n"
        with harness.attached("-p", job.pid, "--lib", "cuda", "--duration", 12) as tracing:
            run = tracing.wait()
        assert run.process(pid=job.pid)["recent_gpus"], f"NVML gave the process no GPU. {run.notes}"
        [ours] = run.process(pid=job.pid)["recent_gpus"]
        theirs = from_nvidia_smi(ours["index"])
    print(f"ours: {ours}\nnvidia-smi: {theirs}")

    def near(field, scale=1, **tolerance):
        return None if theirs[field] is None else pytest.approx(theirs[field] * scale, **tolerance)

    expected = {
        "use": near("utilization.gpu", 0.01, abs=0.15),
        "power_w": near("power.draw", rel=0.25),
        "power_limit_w": near("enforced.power.limit", abs=1),
        "clock_mhz": near("clocks.sm", rel=0.15),
        "max_clock_mhz": near("clocks.max.sm", abs=1),
    }
    if ours["mig"] is None:
        expected |= {"uuid": theirs["uuid"], "model": theirs["name"]}
        expected["total_memory_bytes"] = near("memory.total", 1 << 20, rel=0.001)
    assert {key: ours[key] for key in expected} == expected
    assert ours["memory_bytes"] is None or HELD_BYTES <= ours["memory_bytes"] <= 2 * HELD_BYTES
