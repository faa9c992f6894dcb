"""What `stuck` recovers of a real call's arguments, and the verdicts that rest on them."""

import os
import signal

import pytest

from ebpf_trace.analysis.calls import arguments
from ebpf_trace.stuck.survey import survey
from ebpf_trace.targets.selection import Pids
from tests.drivers.ranks import launched
from tests.harness import MPIS, mpirun

pytestmark = [pytest.mark.root, pytest.mark.slow_variants]

CALLS = [
    "MPI_Recv from rank 0, tag 40 on @",
    "MPI_Recv from any rank on @",
    "MPI_Ssend to rank 2, tag 42 on @",
    "MPI_Send to rank 0, tag 43 on @",
    "MPI_Probe from rank 2, tag 44 on @",
    "MPI_Sendrecv for MPI_Send to rank 0, tag 45 on @ and MPI_Recv from rank 2, tag 46 on @",
    "MPI_Barrier on @",
    "MPI_Bcast with root 2 on @",
    "MPI_Allreduce on @",
    "MPI_Gather with root 1 on @",
    "MPI_Reduce with root 1 on @",
    "MPI_Comm_dup on @",
    "MPI_Waitall for MPI_Irecv from rank 0, tag 47 on @ and MPI_Isend to rank 2, tag 48 on @",
    "MPI_Waitany for MPI_Irecv from any rank, tag 49 on @ and MPI_Isend to rank 0, tag 50 on @",
    "MPI_Wait for MPI_Irecv from rank 2, tag 51 on @",
    "MPI_Waitsome for a collective on @",
]


@pytest.mark.parametrize("mpi", MPIS)
def test_each_kind_of_call(build, mpi):
    seen = []
    with launched(mpirun(mpi, build("hang_calls.c", compiler=f"mpicc.{mpi}"), ranks=3), 3) as job:
        for _ in CALLS:
            assert job.output.readline() == "next\n"
            job.await_hang()
            [process] = survey(Pids((job.ranks[1],)), 0.1).processes
            seen += [f"{call.name} {arguments(call)}".replace('"turned"', "@") for call in process.in_flight]
            for rank in (0, 2):
                os.kill(job.ranks[rank], signal.SIGUSR1)
    assert seen == CALLS
