"""What this machine has. Other processes answer, so that no test's own process loads the driver."""

import os
import subprocess
import sys
from functools import cache
from typing import NamedTuple

import pytest

_ASK_DRIVER = """
import ctypes
cuda, count, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
name = ctypes.create_string_buffer(99)
cuda.cuDriverGetVersion(ctypes.byref(version))
cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)) or cuda.cuDeviceGetName(name, 99, 0)
print(count.value, version.value, name.value.decode(), sep=",")
"""
TORCH_PYTHON = os.environ.get("EBPF_TRACE_TEST_TORCH_PYTHON", sys.executable)
"""The Python that has the node's own PyTorch."""


class Driver(NamedTuple):
    gpus: int = 0
    version: int = 0
    """The newest CUDA that it supports, such as 13000. It is 0 if there is no driver."""
    first_gpu: str = ""


def _answer(python, script):
    return subprocess.run([python, "-c", script], capture_output=True, text=True, timeout=150).stdout.strip()


@cache
def driver():
    if not (answer := _answer(sys.executable, _ASK_DRIVER)):
        return Driver()
    gpus, version, name = answer.split(",", 2)
    return Driver(int(gpus), int(version), name)


@cache
def torch_version():
    """Its version and whether it can use a GPU. None if there is no PyTorch."""
    words = _answer(TORCH_PYTHON, "import torch; print(torch.__version__, torch.cuda.is_available())").split()
    return (words[-2], words[-1] == "True") if words else None


def require_gpus(count=1, cuda=0):
    if driver().gpus < count:
        pytest.skip("needs an NVIDIA GPU" if count == 1 else f"needs {count} NVIDIA GPUs")
    if driver().version < 1000 * cuda:
        pytest.skip(f"needs a driver for CUDA {cuda}")


def require_torch(with_cuda=True):
    found = torch_version()
    if not found or (with_cuda and not found[1]):
        pytest.skip(f"needs PyTorch{' with CUDA' * with_cuda} in {TORCH_PYTHON}")
