"""On a GPU, launches, copies and kernel names are those that CUPTI reports for the same run."""

import ctypes
import re
import subprocess
from collections import Counter

import pytest

from tests.catalog.ledgers import table, traced
from tests.gpu.machine import TORCH_PYTHON, require_gpus, require_torch
from tests.gpu.programs import program

COMPARED = re.compile(r"cu(LaunchKernel|Memcpy|Memset)")
KEPT = 100
"""Names are compared up to this length, since very long ones are cut."""
TRAINING = """
import torch
model = torch.nn.Linear(64, 64).cuda()
for _ in range(20):
    loss = model(torch.randn(32, 64).cuda()).relu().sum()
    loss.backward()
    loss.item()
"""


@pytest.fixture
def counter(build):
    return program(build, "cupti_counter.so")


@pytest.fixture
def gpu():
    require_gpus(cuda=13)


def check(folder, counter, *command):
    run = traced(folder, *command, env={"CUDA_INJECTION64_PATH": str(counter)})
    [report] = folder.glob("cupti.*")
    calls = [line.split() for line in report.read_text().splitlines()]
    process = run.process(pid=int(report.suffix[1:]))

    theirs = Counter(re.sub(r"_(v\d+|ptds|ptsz)", "", name) for name, _ in calls if COMPARED.match(name))
    assert {name: count for name, (count, _) in table(process, "cuda").items() if COMPARED.match(name)} == theirs

    mangled = "\n".join(symbol for _, symbol in calls if symbol != "-")
    names = subprocess.check_output(["c++filt"], input=mangled, text=True).splitlines()
    ours = Counter()
    for kernel in process["kernels"]:
        ours[kernel["name"][:KEPT]] += kernel["calls"]
    assert ours == Counter(name[:KEPT] for name in names)
    return ours


def test_the_counter_builds_against_the_real_cupti(counter):
    assert ctypes.CDLL(counter).InitializeInjection


@pytest.mark.gpu
@pytest.mark.kernel
@pytest.mark.parametrize("linkage", ["static", "shared"])
def test_a_program_that_nvcc_built(gpu, build, counter, tmp_path, linkage):
    assert check(tmp_path, counter, program(build, f"runtime_{linkage}"), "valid").total() == 14


@pytest.mark.gpu
@pytest.mark.kernel
def test_pytorch(gpu, counter, tmp_path):
    require_torch()
    assert check(tmp_path, counter, TORCH_PYTHON, "-c", TRAINING).total() >= 20
