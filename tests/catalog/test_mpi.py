import subprocess

import pytest

from tests.catalog.ledgers import Ledger, peers, table, traced
from tests.harness import ENVIRONMENT, MPI, MPIS, mpirun, trace
from tests.paths import system_library

pytestmark = [pytest.mark.kernel, pytest.mark.parametrize("mpi", MPIS)]

BINDINGS = {
    "MPI_Init": (1, None),
    "MPI_Comm_rank": (1, None),
    "MPI_Comm_get_attr": (1, None),
    "MPI_Alltoall": (100, 800),
    "MPI_Alltoallv": (1, 24),
    "MPI_Allgather": (1, 20),
    "MPI_Type_vector": (1, None),
    "MPI_Type_commit": (1, None),
    "MPI_Irecv": (1, 28),
    "MPI_Send": (1, 24),
    "MPI_Wait": (1, None),
    "MPI_Comm_set_errhandler": (1, None),
    "MPI_Ssend": (1, 4),
    "MPI_Wtime": (1, None),
    "MPI_Barrier": (1, None),
    "MPI_Finalize": (1, None),
}


def bindings_program(build, mpi, binding):
    if binding == "C":
        return build("mpi_bindings.c", compiler=f"mpicc.{mpi}")
    return build("mpi_bindings.F90", f"-D{binding}", "-fallow-argument-mismatch", compiler=f"mpif90.{mpi}")


def check_bindings(run):
    for rank in (0, 1):
        process = run.process(rank=rank)
        assert table(process, "mpi") == BINDINGS
        assert {row["name"]: row["errors"] for row in process["functions"] if row["errors"]} == {"MPI_Ssend": 1}
        assert peers(process) == {(1 - rank, False): (2, 28)}
        # MPI_Irecv, MPI_Send and MPI_Wait, and the MPI_Ssend that fails.
        assert [(each["rank"], each["calls"]) for each in process["peer_waits"]] == [(1 - rank, 4)]
        assert {each["communicator"]["name"]: (each["calls"], each["begun"]) for each in process["communicators"]} == {
            "MPI_COMM_SELF": (100, 100),
            "MPI_COMM_WORLD": (7, 3),
        }
        assert {site["site"]["file"].rpartition("/")[2][:13] for site in process["call_sites"]} == {"mpi_bindings."}


@pytest.mark.slow_variants
@pytest.mark.parametrize("binding", ["C", "MPIF_H", "USE_MPI", "USE_MPI_F08"])
def test_every_binding_gives_the_same_table(build, tmp_path, mpi, binding):
    check_bindings(traced(tmp_path, *mpirun(mpi, bindings_program(build, mpi, binding))))


@pytest.mark.slow_variants
@pytest.mark.parametrize("binding", ["C", "USE_MPI"])
def test_so_does_a_program_under_a_pmpi_tool(build, tmp_path, mpi, binding):
    tool = build("pmpi_counter.c", "-shared", "-fPIC", compiler=f"mpicc.{mpi}")
    check_bindings(traced(tmp_path, *mpirun(mpi, "env", f"LD_PRELOAD={tool}", bindings_program(build, mpi, binding))))


@pytest.mark.slow_variants
@pytest.mark.parametrize(("program", "ranks"), [("mpi_payloads.c", 3), ("mpi_peers.c", 4), ("mpi_huge.c", 2)])
def test_bytes_and_peers_are_what_the_program_states(build, tmp_path, mpi, program, ranks):
    run = traced(tmp_path, *mpirun(mpi, build(program, compiler=f"mpicc.{mpi}"), ranks=ranks))
    for rank in range(ranks):
        process = run.process(rank=rank, world_size=ranks)
        ledger = Ledger(tmp_path, process)
        assert table(process, "mpi") == ledger.table
        assert peers(process) == ledger.peers


def beside_eztrace(command, folder):
    """The traced run, once it is clear that EZTrace's output is as untraced."""

    def recorded(where):
        return {path.name: path.stat().st_size for path in where.glob("*_trace/eztrace_log/*.evt")}

    alone, beside = folder / "alone", folder / "beside"
    alone.mkdir()
    beside.mkdir()
    untraced = subprocess.run(command, cwd=alone, env=ENVIRONMENT, check=True, capture_output=True, text=True)
    run = trace(*command, options=MPI, cwd=beside)
    assert (run.status, run.stdout) == (0, untraced.stdout)
    assert recorded(beside) == recorded(alone) and len(recorded(alone)) == 2
    return run


@pytest.mark.slow
def test_so_does_a_program_under_eztrace(build, tmp_path, mpi):
    """EZTrace finds the real functions with dlsym, and has MPI traffic of its own."""
    preload = f"LD_PRELOAD={system_library(f'libeztrace-{mpi}.so')}:{system_library('libeztrace-lib.so')}"
    command = mpirun(mpi, "env", preload, f"EZTRACE_TRACE={mpi}", bindings_program(build, mpi, "C"))
    check_bindings(beside_eztrace(command, tmp_path))


@pytest.mark.slow
def test_eztraces_launcher_can_attach_to_its_child(build, tmp_path, mpi):
    beside_eztrace(mpirun(mpi, "eztrace", "-t", mpi, bindings_program(build, mpi, "C")), tmp_path)
