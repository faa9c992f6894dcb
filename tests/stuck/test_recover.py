"""What `stuck` recovers of a real call's arguments, and the verdicts that rest on them."""

import os
import random
import signal

import pytest

from ebpf_trace.abi.objects import MpiObjects
from ebpf_trace.abi.requests import Requests
from ebpf_trace.analysis.calls import arguments
from ebpf_trace.catalog.load import Catalog, built_in
from ebpf_trace.linux import maps, procfs
from ebpf_trace.process.files import OpenFiles
from ebpf_trace.process.handle import ProcessHandle
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.modules import Modules
from ebpf_trace.stuck.mpi_library import mpi_libraries
from ebpf_trace.stuck.survey import survey
from ebpf_trace.targets.selection import Pids
from tests.drivers.ranks import launched
from tests.harness import MPIS, mpirun
from tests.paths import marked

pytestmark = [pytest.mark.root, pytest.mark.slow_variants]

CALLS = [
    "MPI_Recv from rank 0, tag 40 on @",
    "MPI_Recv from any rank on @",
    "MPI_Ssend to rank 2, tag 42 on @",
    "MPI_Send to rank 0, tag 43 on @",
    "MPI_Probe from rank 2, tag 44 on @",
    "MPI_Sendrecv for MPI_Send to rank 0, tag 45 and MPI_Recv from rank 2, tag 46, both on @",
    "MPI_Barrier on @",
    "MPI_Bcast with root 2 on @",
    "MPI_Allreduce on @",
    "MPI_Gather with root 1 on @",
    "MPI_Reduce with root 1 on @",
    "MPI_Comm_dup on @",
    "MPI_Waitall for MPI_Irecv from rank 0, tag 47 and MPI_Isend to rank 2, tag 48, both on @",
    "MPI_Waitany for MPI_Irecv from any rank, tag 49 and MPI_Isend to rank 0, tag 50, both on @",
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


@pytest.mark.parametrize("mpi", MPIS)
def test_no_other_number_passes_for_a_request(build, mpi):
    rng = random.Random(1)
    program = build("hang_graphs.c", "-pthread", compiler=f"mpicc.{mpi}")
    with launched(mpirun(mpi, program, "halo", ranks=4), 4) as job, ProcessHandle(job.ranks[1]) as handle:
        job.await_hang()
        with ProcessImage(handle, Modules(Catalog(built_in()), OpenFiles())) as image:
            [library] = mpi_libraries(image)
            top = maps.special_range(procfs.read(f"/proc/{handle.pid}/maps"), "[stack]").stop
            stack = memoryview(image.read(top - (32 << 10), 32 << 10))
        guesses = {*stack.cast("Q"), *stack.cast("I"), *(rng.getrandbits(rng.choice([32, 64])) for _ in range(2000))}
        requests = Requests(MpiObjects(handle.read, library.layout.loaded_at(library.bias)))
        found = {(each.name, each.peer, each.tag) for each in map(requests.pending, guesses) if each}
    assert found == {("MPI_Irecv", 0, 8)}


def findings(build, mpi, case):
    program = build("hang_graphs.c", "-pthread", compiler=f"mpicc.{mpi}")
    with launched(mpirun(mpi, program, case, ranks=4), 4) as job:
        job.await_hang()
        return {finding.kind: finding for finding in survey(Pids((job.pid,)), 0.4).findings}


def site(mark):
    return marked("hang_graphs.c", mark)


@pytest.mark.parametrize("mpi", MPIS)
def test_a_deadlock_across_communicators(build, mpi):
    found = findings(build, mpi, "crossed")
    assert list(found) == ["deadlock", "stuck"]
    assert found["deadlock"].ranks == (0, 1, 2, 3)
    assert found["deadlock"].text.startswith(
        f'Deadlock between "row" and "column": rank 0 waits for rank 1 in MPI_Allreduce on "row" ({site("sum")}), '
    )


@pytest.mark.parametrize("mpi", MPIS[::-1])
def test_a_deadlock_through_a_request(build, mpi):
    found = findings(build, mpi, "halo")
    assert found["deadlock"].text.endswith(f"rank 1 waits for rank 0, tag 8, in MPI_Waitall ({site('waitall')}).")


@pytest.mark.parametrize("mpi", MPIS)
def test_a_mismatch(build, mpi):
    assert findings(build, mpi, "mismatch")["mismatch"].text == (
        f"Mismatch on MPI_COMM_WORLD: rank 2 is in MPI_Bcast with root 0 ({site('bcast')}), "
        f"while ranks 0-1, 3 are in MPI_Allreduce ({site('sum')})."
    )


@pytest.mark.parametrize("mpi", MPIS)
@pytest.mark.parametrize(
    ("case", "named"),
    [
        ("late_thread", {}),
        ("funneled", {"deadlock": (0, 1, 2, 3)}),
        ("joined", {"deadlock": (0, 1, 2, 3)}),
        ("skip", {"mismatch": (2,), "deadlock": (0, 1, 2, 3)}),
        ("wildcard", {"deadlock": (0, 1)}),
    ],
)
def test_only_what_is_certain_is_claimed(build, mpi, case, named):
    found = findings(build, mpi, case)
    assert {kind: found[kind].ranks for kind in ("mismatch", "deadlock") if kind in found} == named


@pytest.mark.parametrize("mpi", MPIS)
def test_ranks_in_successive_collectives_behind_one_that_computes_are_healthy(build, mpi):
    assert list(findings(build, mpi, "late_rank")) == ["long_wait"]
