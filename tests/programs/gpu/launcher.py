"""Launches an empty kernel through the driver API. It needs no compiler, as the driver compiles the PTX.

It says "ready", and answers a line "launch COUNT" with the nanoseconds that a launch took, and "name" with what
cuFuncGetName says. Without a GPU it has no kernel, and its launches fail.
"""

import ctypes
import sys
import time

PTX = b".version 7.0\n.target sm_52\n.address_size 64\n.visible .entry _Z7nothingv() { ret; }\n"

cuda = ctypes.CDLL("libcuda.so.1")
context, module, function = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
has_gpu = not cuda.cuInit(0)
if has_gpu:
    assert not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) and not cuda.cuCtxSetCurrent(context)
    assert not cuda.cuModuleLoadData(ctypes.byref(module), PTX)
    assert not cuda.cuModuleGetFunction(ctypes.byref(function), module, b"_Z7nothingv")
cuda.cuLaunchKernel.argtypes = [ctypes.c_void_p, *[ctypes.c_uint] * 7, *[ctypes.c_void_p] * 3]
print("ready", flush=True)

for line in sys.stdin:
    if line == "name\n":
        name = ctypes.c_char_p()
        assert not cuda.cuFuncGetName(ctypes.byref(name), function)
        print(name.value.decode(), flush=True)
        continue
    count, start_ns = int(line.split()[1]), time.perf_counter_ns()
    for _ in range(count):
        status = cuda.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, None, None, None)
    elapsed_ns = time.perf_counter_ns() - start_ns
    assert not has_gpu or not (status or cuda.cuCtxSynchronize())
    print(elapsed_ns / count, flush=True)
