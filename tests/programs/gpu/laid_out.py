"""laid_out.py LIBCUDA LIBNCCL OFFSETS: calls NVIDIA's real libraries with objects that it has laid out itself.

Without a GPU the launches and the collectives fail, but NCCL's getters work. It prints what those answer.
"""

import ctypes
import json
import struct
import sys

cuda, nccl, offsets = ctypes.CDLL(sys.argv[1]), ctypes.CDLL(sys.argv[2]), json.loads(sys.argv[3])
names = [ctypes.create_string_buffer(name) for name in (b"_Z5saxpyifPfS_", b"triton_fused_0", b"of_another_kind")]
handles = [
    ctypes.create_string_buffer(struct.pack("=QQ", n + 1, ctypes.addressof(name)), 999) for n, name in enumerate(names)
]

comm, never = ctypes.create_string_buffer(1 << 22), ctypes.c_int(0)
for field, shape, value in (
    ("startMagic", "=Q", 0x0280028002800280),
    ("endMagic", "=Q", 0x0280028002800280),
    ("abortFlag", "=Q", ctypes.addressof(never)),
    ("commHash", "=Q", 0xFEDC0123456789AB),
    ("rank", "=i", 5),
    ("nRanks", "=i", 12),
    ("seqNumber", "=32xQ", 41),
):
    struct.pack_into(shape, comm, offsets[field], value)
rank, size = ctypes.c_int(), ctypes.c_int()
assert not nccl.ncclCommUserRank(comm, ctypes.byref(rank)) and not nccl.ncclCommCount(comm, ctypes.byref(size))
struct.pack_into("=Q", comm, offsets["endMagic"], 0)  # So the collectives are refused at once.
print(rank.value, size.value, flush=True)

input()
for times, handle in enumerate(handles, 1):
    for _ in range(times):
        cuda.cuLaunchKernel(handle, 1, 1, 1, 1, 1, 1, 0, None, None, None)
nccl.ncclAllReduce(None, None, 1, 7, 0, comm, None)
nccl.ncclAllGather(None, None, 1, 7, comm, None)
nccl.ncclReduce(None, None, 1, 7, 0, 0, comm, None)
nccl.ncclBcast(None, 1, 7, 0, comm, None)
nccl.ncclSend(None, 1, 7, 0, comm, None)
print("called", flush=True)
input()
