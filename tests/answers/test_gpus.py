"""The real tracer and the real pynvml, on doubles of NVML, the CUDA driver and NCCL."""

import re
import subprocess

import psutil
import pytest

from ebpf_trace.linux import ptrace
from tests import harness, nvml
from tests.nvml import SYSTEM, WHOLE, Gpus, stepping, watching
from tests.paths import PROGRAMS, marked
from tests.wheels import environment

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]
STEP_US = 60_000


@pytest.fixture
def gpus(build, tmp_path):
    return Gpus(build, tmp_path, 4)


def figures(run, pid):
    return {gpu["uuid"]: gpu for gpu in run.process(pid=pid)["gpus"]}


def doctor(gpus):
    done = subprocess.run([*gpus.prefix, harness.EBPF_TRACE, "doctor"], capture_output=True, text=True)
    return done.returncode, " ".join(done.stdout[done.stdout.index("GPUs") - 6 :].split())


def test_a_hot_gpu_is_why_its_rank_is_late(build, gpus):
    with stepping(build, "mpi", 0, STEP_US, 2 * STEP_US) as pids:
        gpus.run(2, pids[0], use=50, reasons=nvml.POWER_CAP, mhz=1900)
        gpus.run(3, pids[1], reasons=nvml.HARDWARE | nvml.HARDWARE_HEAT, mhz=950, milliwatts=312_500)
        gpus.tell(2, "context", pids[1], 400)  # a stray context
        gpus.tell(2, "xid", 48, WHOLE)  # from before tracing
        with watching(gpus, pids) as tracing:
            gpus.await_readings(6, 2, 3)
            run = tracing.stop()
    assert run.findings.keys() == {"straggler"}
    late = run.findings["straggler"]
    assert (late["ranks"], late["cause"]) == ([1], "gpu")
    assert "GPU 3's clock is lowered for heat (950 MHz on average, against 1,900 in the other ranks)" in late["text"]
    hot, stray = (figures(run, pids[1])[uuid] for uuid in ("GPU-3", "GPU-2"))
    expected = {"use": 1, "own_use": 1, "foreign_use": 0, "power_w": 312.5, "power_limit_w": 700, "clock_mhz": 950}
    expected |= {"memory_bytes": 4 << 30, "total_memory_bytes": 80 << 30, "lowered_ns": {"heat": hot["observed_ns"]}}
    assert {key: hot[key] for key in expected} == expected
    assert (stray["own_use"], stray["foreign_use"], stray["xids"]) == (0, 0, [])
    rows = re.findall(r"^rank \d +\d +Double.*", run.stdout, re.MULTILINE)
    assert [" ".join(row.split()) for row in rows] == [
        "rank 1 3 Double 80GB 100% 100% 4.00 GiB (5%) 312/700 W 950/1980 MHz heat 100% none",
        "rank 0 2 Double 80GB 50% 50% 4.00 GiB (5%) 500/700 W 1900/1980 MHz power cap 100% none",
    ]


@pytest.mark.slow
def test_in_an_nccl_job_only_nvml_shows_the_slow_gpu(build, gpus):
    with stepping(build, "nccl", 0, STEP_US, STEP_US) as pids:
        gpus.run(0, pids[0], reasons=nvml.SOFTWARE_HEAT, mhz=1200)
        gpus.run(1, pids[1])
        with watching(gpus, pids) as tracing:
            gpus.await_readings(4, 0, 1)
            run = tracing.stop()
    assert run.findings.keys() == {"straggler"}
    assert (run.findings["straggler"]["ranks"], run.findings["straggler"]["cause"]) == ([0], "gpu")
    assert "GPU 0's clock is lowered for heat (1,200 MHz" in run.findings["straggler"]["text"]


def test_measured_use_tells_a_starved_gpu_from_an_overlapped_one(build, gpus):
    """Neither host ever waits for its GPU."""
    with stepping(build, "sync", STEP_US, 1) as [starved], stepping(build, "overlap", STEP_US, STEP_US) as [fed]:
        gpus.run(0, starved, use=2, reasons=nvml.IDLE, mhz=345)
        gpus.run(1, fed, use=98)
        with watching(gpus, [starved, fed]) as tracing:
            gpus.await_readings(6, 0, 1)
            run = tracing.stop()
    assert run.findings.keys() == {"gpu_starved"}
    text = run.findings["gpu_starved"]["text"]
    assert text.startswith(f"The GPU of PID {starved} is starved: it is busy 2% of the time")
    assert text.endswith(f"the host sleeps in `next_batch` ({marked('gpu_steps.c', 'batch')}).")
    idle = figures(run, starved)["GPU-0"]
    assert (idle["clock_mhz"], idle["lowered_ns"]) == (None, {})


@pytest.mark.slow
def test_a_starved_training_job_waits_for_its_loader(build, gpus):
    """Real PyTorch and its DataLoader, in a process that is no rank."""
    python, script = environment("torch") / "bin/python", PROGRAMS / "starved_training.py"
    _, driver = nvml.single_program(build)
    with harness.running(python, script, driver) as job:
        assert job.stdout.readline() == "running\n"
        gpus.run(0, job.pid, use=10)
        with watching(gpus, [job.pid]) as tracing:
            gpus.await_readings(8, 0)
            run = tracing.stop()
    text = run.findings["gpu_starved"]["text"]
    assert f"the host waits for its DataLoader ({marked('starved_training.py', 'next')})" in text


def test_mig_devices_mps_and_xid_errors(build, gpus):
    with (
        stepping(build, "sync", 0, STEP_US) as [first],
        stepping(build, "sync", 0, STEP_US) as [second],
        stepping(build, "sync", 0, STEP_US) as [client],
    ):
        gpus.tell(0, "mig", 0b101)
        gpus.tell(0, "context", first, 1000, 0)
        gpus.tell(0, "context", second, -1, 2)
        gpus.run(1, 1, use=80)  # the MPS server
        gpus.tell(1, "mps", client, 2000)
        with watching(gpus, [first, second, client]) as tracing:
            gpus.await_readings(1, 0, 1)
            for gpu, code, mig in ((0, 31, 2), (0, 31, 2), (0, 45, WHOLE), (1, 79, WHOLE), (2, 48, WHOLE)):
                gpus.tell(gpu, "xid", code, mig)
            gpus.tell(1, "fail", "*", nvml.GPU_IS_LOST)
            gpus.await_readings(2, 0)
            run = tracing.stop()
    one, other, shared = figures(run, first)["MIG-0-0"], figures(run, second)["MIG-0-2"], figures(run, client)["GPU-1"]
    assert [(gpu["mig"], gpu["use"], gpu["own_use"], gpu["memory_bytes"]) for gpu in (one, other, shared)] == [
        (0, None, None, 1000 << 20),
        (2, None, None, None),
        (None, 0.8, None, 2000 << 20),
    ]
    assert (one["total_memory_bytes"], one["power_w"], one["clock_mhz"]) == (10 << 30, 500, 1980)
    assert [{xid["code"]: xid["count"] for xid in gpu["xids"]} for gpu in (one, other, shared)] == [
        {45: 1},
        {31: 2, 45: 1},
        {79: 1},
    ]
    assert run.findings.keys() == {"gpu_xid", "gpu_lost"}
    assert re.match(
        rf"GPU 1, of PID {client}, reported Xid 79 \(it fell off the bus\) at [\d:]+; GPU 0:2, of PID {second}, "
        r"reported Xid 31 \(an access to a bad address\), last at [\d:]+\. The GPU or its driver may be at fault",
        run.findings["gpu_xid"]["text"],
    )


REFUSALS = {
    "nvmlDeviceGetUtilizationRates": {"use", "own_use", "foreign_use"},
    "nvmlDeviceGetProcessUtilization": {"own_use", "foreign_use"},
    "nvmlDeviceGetPowerUsage": {"power_w"},
    "nvmlDeviceGetEnforcedPowerLimit": {"power_limit_w"},
    "nvmlDeviceGetClockInfo": {"clock_mhz"},
    "nvmlDeviceGetMaxClockInfo": {"max_clock_mhz"},
    "nvmlDeviceGetCurrentClocksThrottleReasons": {"lowered_ns"},
    "nvmlDeviceGetMemoryInfo": {"total_memory_bytes"},
    "nvmlDeviceGetName": {"model"},
    "nvmlDeviceGetUUID": set(),
    "nvmlDeviceGetMigMode": set(),
    "nvmlDeviceGetMPSComputeRunningProcesses_v3": set(),
    "nvmlDeviceRegisterEvents": set(),
}


def test_each_refusal_costs_only_its_own_figure(build, tmp_path):
    """One process is on a GPU for each function, and on one that lists no processes. The driver is an old one."""
    gpus = Gpus(build, tmp_path, len(REFUSALS) + 2, "-DBEFORE_535")
    with stepping(build, "sync", 0, STEP_US) as [pid]:
        gpus.tell(len(REFUSALS) + 1, "fail", "nvmlDeviceGetHandleByIndex_v2", nvml.NO_PERMISSION)
        for index, function in enumerate([*REFUSALS, "nvmlDeviceGetComputeRunningProcesses_v3"]):
            gpus.run(index, pid)
            gpus.tell(index, "fail", function, nvml.NOT_SUPPORTED)
        with watching(gpus, [pid]) as tracing:
            gpus.await_readings(5, *range(len(REFUSALS)))
            run = tracing.stop()
    found = dict(zip(REFUSALS, run.process(pid=pid)["gpus"], strict=True))
    unknown = {function: {key for key in gpu if gpu[key] is None} - {"mig"} for function, gpu in found.items()}
    assert unknown == REFUSALS
    assert [function for function, gpu in found.items() if not gpu["xids_watched"]] == ["nvmlDeviceRegisterEvents"]
    assert run.findings == {} and "NVML" not in run.notes


@pytest.mark.slow
def test_a_process_whose_gpu_is_not_known_is_told_what_nvml_refuses(build, gpus):
    gpus.tell(1, "fail", "nvmlDeviceGetHandleByIndex_v2", nvml.NO_PERMISSION)
    gpus.tell(2, "fail", "nvmlDeviceGetComputeRunningProcesses_v3", nvml.NOT_SUPPORTED)
    with stepping(build, "sync", 0, STEP_US) as [pid]:
        gpus.run(0, 1)
        gpus.run(2, pid)
        with watching(gpus, [pid]) as tracing:
            gpus.await_readings(7, 0)
            run = tracing.stop()
    assert run.process(pid=pid)["gpus"] == []
    assert "cannot read GPU 1: Insufficient Permissions." in run.notes and "which processes use GPU 2" in run.notes


@pytest.mark.slow
def test_a_hanging_call_stalls_neither_other_gpus_nor_the_exit(build, gpus):
    with stepping(build, "sync", 0, STEP_US) as [hung], stepping(build, "sync", 0, STEP_US) as [well]:
        gpus.run(0, hung)
        gpus.run(1, well)
        with watching(gpus, [hung, well]) as tracing:
            gpus.await_readings(1, 0, 1)
            gpus.tell(0, "hang", "nvmlDeviceGetPowerUsage", 1)
            gpus.await_readings(14, 1)
            # Like a process that hangs in the kernel, one that we trace cannot be reaped by its parent.
            [child] = {pid for _, _, pid in gpus.calls()}
            ptrace.seize(child, follow=False)
            run = tracing.stop()
            assert psutil.pid_exists(child)
            ptrace.next_change(child)
            ptrace.collect(child)
    assert run.status == 0 and "NVML has hung for GPU 0." in run.notes and "GPU 1" not in run.notes
    assert figures(run, hung)["GPU-0"]["observed_ns"] < figures(run, well)["GPU-1"]["observed_ns"] - 6e9
    assert [len(run.process(pid=pid)["recent_gpus"]) for pid in (hung, well)] == [0, 1]


@pytest.mark.parametrize(
    ("order", "note"),
    [
        (("hang", "nvmlInitWithFlags", 1), None),
        (("fail", "nvmlInitWithFlags", nvml.DRIVER_NOT_LOADED), "as NVML fails: Driver Not Loaded."),
        (("crash", 1), "the process that reads NVML failed: it ended."),
    ],
)
def test_a_started_command_is_traced_whatever_becomes_of_nvml(build, gpus, order, note):
    gpus.tell(SYSTEM, *order)
    program = build("cuda_faults.c", build("cuda_faults.c", "-DDOUBLE", "-shared", "-fPIC"))
    # The second program runs once NVML has been called.
    script = f"until {program} healthy && test -s {gpus.folder}/nvidia/calls; do :; done; {program} healthy"
    run = harness.trace("sh", "-c", script, prefix=gpus.prefix)
    assert run.status == 0 and run.calls()["cuLaunchKernel"] >= 20
    assert not any(process["gpus"] for process in run.processes)
    assert note is None or note in run.notes
    harness.until(lambda: not any(harness.is_running(pid) for _, _, pid in gpus.calls()))


@pytest.mark.slow
def test_nvml_is_not_touched_without_a_driver_or_without_a_gpu_library(build, gpus):
    program = build("cuda_faults.c", build("cuda_faults.c", "-DDOUBLE", "-shared", "-fPIC"))
    without_cuda = harness.trace(program, "healthy", options=("--lib", "libc"), prefix=gpus.prefix)
    (gpus.folder / "nvidia/version").unlink()
    without_driver = harness.trace(program, "healthy", prefix=gpus.prefix)
    assert without_driver.calls()["cuLaunchKernel"] == 10 and gpus.calls() == []
    assert "NVML" not in without_cuda.stderr + without_driver.stderr and "GPUs" not in without_driver.stderr


@pytest.mark.slow
def test_doctor_tries_nvml(gpus):
    gpus.tell(1, "mig", 1)
    assert doctor(gpus) == (0, "ok GPUs NVML reads 4 GPUs, with driver 595.double; MIG devices have no figure of use")
    gpus.tell(2, "fail", "*", nvml.GPU_IS_LOST)
    assert doctor(gpus) == (1, "FAIL GPUs NVML cannot read GPU 2: GPU is lost")
