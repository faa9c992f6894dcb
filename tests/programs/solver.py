"""An mpi4py job of so many steps, whose rank 1 is late in the way that the first argument names."""

import gc
import sys
import threading
import time

from mpi4py import MPI

how, comm = sys.argv[1], MPI.COMM_WORLD
is_late = comm.rank == 1


def relax(until):
    while time.thread_time() < until:
        sum(range(5000))  # @relax


def refine(until):
    while time.thread_time() < until:
        sum(range(5000))  # @refine


def hog():
    while True:
        sum(range(3_000_000))  # @hog


def step():
    relax(time.thread_time() + 0.01)
    if is_late and how == "compute":
        refine(time.thread_time() + 0.06)
    elif is_late and how == "sleep":
        time.sleep(0.08)  # @sleep
    elif is_late and how == "gc":
        gc.collect()  # @gc
    comm.Allreduce(MPI.IN_PLACE, [bytearray(8), MPI.BYTE], MPI.BOR)  # @allreduce


garbage = [[] for _ in range(1_500_000 if is_late and how == "gc" else 0)]
if is_late and how == "gil":
    threading.Thread(target=hog, daemon=True).start()
comm.Barrier()
print("ready", flush=True)
for _ in range(int(sys.argv[2])):
    step()  # @step
