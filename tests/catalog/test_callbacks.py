"""The program's own code inside an MPI call is the program's, and the library's inner calls stay hidden."""

import pytest

from tests.harness import MPI, MPIS, mpirun, trace

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

FROM_MAIN = {
    **dict.fromkeys(("Init", "Finalize", "Comm_create_errhandler", "Comm_set_errhandler", "Op_create"), 1),
    **dict.fromkeys(("Grequest_start", "Grequest_complete", "Wait"), 1),
    **dict.fromkeys(("Comm_create_keyval", "Comm_set_attr", "Comm_dup"), 2),
    **{"Send": 3, "Reduce_local": 5},
}
FROM_CALLBACKS = {
    **dict.fromkeys(("Comm_rank", "File_open", "File_write_at_all", "File_close", "Comm_size"), 1),
    **dict.fromkeys(("Status_set_elements", "Status_set_cancelled"), 1),
    **{"Allreduce": 10, "Error_class": 3, "Type_size": 5},
}
CALLS = {f"MPI_{name}": calls for name, calls in (FROM_MAIN | FROM_CALLBACKS | {"Comm_free": 2}).items()}
NO_TAIL_CALLS = "-fno-optimize-sibling-calls"


@pytest.mark.parametrize("variant", ["plain", "in a library", "at exits", "under a wrapper", "romio"])
@pytest.mark.parametrize("mpi", MPIS)
def test_callbacks_calls_are_counted(build, tmp_path, mpi, variant):
    compiler = f"mpicc.{mpi}"
    command = [build("mpi_callbacks.c", NO_TAIL_CALLS, compiler=compiler)]
    if variant == "in a library":
        library = build("mpi_callbacks.c", NO_TAIL_CALLS, "-shared", "-fPIC", "-DAS_LIBRARY", compiler=compiler)
        command = [build("plays.c", library)]
    elif variant == "under a wrapper":
        command = ["env", f"LD_PRELOAD={build('pmpi_counter.c', '-shared', '-fPIC', compiler=compiler)}", *command]
    options = (*MPI, "--return-probes", "never" if variant == "at exits" else "auto")
    env = {"OMPI_MCA_io": "romio321"} if variant == "romio" else {}
    run = trace(*mpirun(mpi, *command), options=options, cwd=tmp_path, env=env)
    assert run.status == 0, run.stderr
    assert (tmp_path / "out").read_bytes() == bytes([0, 0, 0, 0, 1, 0, 0, 0])
    for rank in (0, 1):
        rows = run.rows(rank=rank)
        assert {name: row["calls"] for name, row in rows.items()} == CALLS
        assert all(row["exact"] for row in rows.values())
        assert (rows["MPI_Allreduce"]["bytes"], rows["MPI_Allreduce"]["untimed_calls"]) == (40, 0)
        finalize, free = rows["MPI_Finalize"], rows["MPI_Comm_free"]
        assert finalize["self_ns"] <= finalize["total_ns"] - rows["MPI_Allreduce"]["total_ns"]
        assert free["total_ns"] == free["max_ns"]  # The inner call's time is part of the outer one's.


@pytest.mark.parametrize("options", [(), ("--return-probes", "never"), ("--links", "multi")], ids=" ".join)
@pytest.mark.parametrize("mpi", MPIS)
def test_a_callbacks_tail_call_is_counted_and_marked(build, tmp_path, mpi, options):
    run = trace(*mpirun(mpi, build("mpi_callbacks.c", compiler=f"mpicc.{mpi}")), options=(*MPI, *options), cwd=tmp_path)
    assert run.status == 0, run.stderr
    for rank in (0, 1):
        rows = run.rows(rank=rank)
        assert {name: row["calls"] for name, row in rows.items()} == CALLS
        assert {name for name, row in rows.items() if not row["exact"]} == {"MPI_Comm_free", "MPI_Status_set_cancelled"}
