"""Late attaches to the real driver, and to PyTorch with the real NCCL."""

import sys
import time
from contextlib import ExitStack, contextmanager

import pytest

from tests.drivers.torchrun import TORCH_ENV, free_port
from tests.gpu.doubles import Ranks
from tests.gpu.machine import TORCH_PYTHON, driver, require_gpus, require_torch
from tests.harness import attached, running
from tests.paths import PROGRAMS

pytestmark = [pytest.mark.gpu, pytest.mark.kernel]
STEPS = 40


def test_a_kernel_is_named_as_the_driver_names_it():
    require_gpus()
    with running(sys.executable, PROGRAMS / "gpu/launcher.py") as job:
        assert job.stdout.readline() == "ready\n"
        with attached("-p", job.pid, "--exact", "--lib", "cuda") as tracing:
            job.stdin.write("launch 7\nname\n")
            assert float(job.stdout.readline()) > 0 and job.stdout.readline() == "_Z7nothingv\n"
            kernels = tracing.stop().process()["kernels"]
    assert [(kernel["name"], kernel["calls"]) for kernel in kernels] == [("nothing()", 7)]


@contextmanager
def training(device, size):
    """The ranks of train.py, after their first steps. Each needs its own input, so there is no torchrun."""
    require_torch(with_cuda=device == "cuda")
    launch = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env = TORCH_ENV | launch | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": None}
    with ExitStack() as stack:
        each = (env | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size))
        job = Ranks(
            [stack.enter_context(running(TORCH_PYTHON, PROGRAMS / "gpu/train.py", device, env=e)) for e in each]
        )
        job.await_line("ready")
        yield job


def trained(device, size):
    with training(device, size) as job, attached(*job.options, "--exact") as tracing:
        job.go(str(STEPS), until="done")
        run = tracing.stop()
    assert [run.rows(pid=process.pid)["all_reduce"]["calls"] for process in job.processes] == [STEPS] * size
    return run


def test_pytorch_on_the_cpu():
    """It needs no GPU. It shows that this node's PyTorch can be traced at all."""
    assert sorted(process["rank"] for process in trained("cpu", 2).processes) == [0, 1]


def test_every_kernel_of_pytorch_is_named():
    require_gpus()
    kernels = trained("cuda", 1).process()["kernels"]
    assert sum(kernel["calls"] for kernel in kernels) >= 3 * STEPS
    assert [kernel["name"] for kernel in kernels if kernel["name"].startswith("kernel ")] == []


def test_pytorch_with_nccl_has_its_communicator_and_its_waits():
    require_gpus()
    size = min(driver().gpus, 2)
    run = trained("cuda", size)
    for rank in range(size):
        process = run.process(rank=rank)
        [row] = [row for row in process["communicators"] if row["calls"]]
        assert (row["rank"], row["communicator"]["size"], row["collectives"]) == (rank, size, STEPS)
        synced_ns = run.rows(rank=rank)["cuStreamSynchronize"]["total_ns"]
        assert synced_ns / 4 <= process["communicating_ns"] <= process["active_ns"]


def test_the_rank_that_skips_an_nccl_collective_is_named():
    require_gpus(2)
    with training("cuda", 2) as job, attached(*job.options, "--exact") as tracing:
        job.go(str(STEPS), until="done")
        job.processes[0].stdin.write("extra\n")
        time.sleep(12)
        run = tracing.stop()
    if run.process(rank=0)["communicators"][0]["launched"] is None:
        pytest.skip("needs NCCL 2.26 or later")
    finding = run.findings["behind"]
    assert finding["ranks"] == [1] and finding["evidence"]["peers_issued"] == finding["evidence"]["issued"] + 1
