"""An mpi4py job whose two ranks receive from each other."""

import os
import signal

from mpi4py import MPI


def exchange(comm):
    os.write(1, f"{comm.rank} {os.getpid()}\n".encode())
    comm.Recv(bytearray(8), source=1 - comm.rank, tag=5)  # @receive


signal.alarm(170)  # Ends the job if the test does not.
exchange(MPI.COMM_WORLD)
