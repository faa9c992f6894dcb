"""The programs that the `gpu` tests compile. On a node with no nvcc they come ready built, in a payload."""

import os
from pathlib import Path

from tests.cuda import toolkit, with_driver, with_runtime

READY_BUILT = os.environ.get("EBPF_TRACE_TEST_PROGRAMS")
BUILDERS = {
    "cupti_counter.so": lambda build: with_driver(
        build, "cupti_counter.c", toolkit() / "lib/libcupti.so.13", "-shared", "-fPIC", "-Wl,-rpath,$ORIGIN"
    ),
    "runtime_static": lambda build: with_runtime(build, "cuda_runtime.cu", "static"),
    "runtime_shared": lambda build: with_runtime(build, "cuda_runtime.cu", "shared", "-Xlinker=-rpath=$ORIGIN"),
}


def program(build, name):
    return Path(READY_BUILT, name) if READY_BUILT else BUILDERS[name](build)


def run_time_libraries():
    """Those that the programs look for beside themselves."""
    return [toolkit() / "lib" / name for name in ("libcupti.so.13", "libcudart.so.13")]
