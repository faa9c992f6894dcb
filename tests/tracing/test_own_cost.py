"""Quick functions: their probes are cheap where they can be, and their cost is not reported as the program's."""

import pytest

from tests.harness import mpirun, trace

pytestmark = pytest.mark.kernel

CALLS = 1000


@pytest.mark.parametrize("return_probes", ["auto", "never"])
def test_quick_calls(build, return_probes):
    program = build("quick_calls.c", "-fopenmp", compiler="mpicc.openmpi")
    options = ("--exact", "--return-probes", return_probes)
    run = trace(*mpirun("openmpi", program, str(CALLS), ranks=1), options=options)
    rows = run.rows(rank=0)
    assert run.status == 0
    for name, calls in (("MPI_Wtime", CALLS), ("MPI_Sendrecv", CALLS), ("GOMP_critical_start", 100 * CALLS)):
        assert (rows[name]["calls"], rows[name]["untimed_calls"], rows[name]["exact"]) == (calls, 0, True)
    assert rows["MPI_Sendrecv"]["error_codes"] == {"6": CALLS // 4}
    emulated = ["MPI_Wtime", "MPI_Sendrecv"] + ["GOMP_critical_start", "GOMP_critical_end"] * (return_probes == "auto")
    step_ns = rows["omp_get_thread_num"]["step_ns"]
    assert max(rows[name]["probe_ns"] for name in emulated) < rows["MPI_Wtime"]["probe_ns"] + step_ns
    assert rows["MPI_Wtime"]["probe_ns"] + step_ns <= rows["omp_get_thread_num"]["probe_ns"]
    assert step_ns > rows["MPI_Wtime"]["step_ns"] == 0
    assert "omp_locks" not in run.findings
