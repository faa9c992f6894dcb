"""Which line makes the calls, and who sends how much to whom."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from ebpf_trace.analysis.traffic import traffic
from ebpf_trace.profile.file import from_json
from ebpf_trace.profile.jobs import jobs_of
from tests.harness import MPIS, mpirun, oshrun, trace
from tests.paths import marked

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]


def sites(run, rank, name):
    """A function's calls and bytes, by line."""
    return {
        f"{Path(row['site']['file']).name}:{row['site']['line']}": (row["calls"], row["bytes"])
        for row in run.process(rank=rank)["call_sites"]
        if row["name"] == name
    }


def matrix(run):
    [job] = (job for job in jobs_of(from_json(json.dumps(run.profile))) if job.ranks)
    return traffic(job)


@pytest.mark.parametrize("mpi", MPIS)
def test_lines_and_the_matrix_in_world_ranks(build, mpi):
    run = trace(*mpirun(mpi, build("neighbours.c", compiler=f"mpicc.{mpi}"), ranks=3), options=())
    on, back = marked("neighbours.c", "on"), marked("neighbours.c", "back")
    assert sites(run, 1, "MPI_Isend") == {on: (10, 20_000), back: (3, 24)}
    found = matrix(run)
    assert found.bytes == {(0, 1): 10_000, (1, 2): 20_000, (2, 0): 30_000, (1, 0): 24, (2, 1): 24, (0, 2): 24}
    assert found.unmapped_calls == 0
    assert re.search(r"rank 2 +rank 0 +mpi +10 +29.3 KiB", run.stderr)


def test_without_debug_information_a_site_is_a_symbol_and_an_offset(build):
    program = build("neighbours.c", "-g0", compiler="mpicc.openmpi")
    run = trace(*mpirun("openmpi", program, ranks=3), options=("--all-rows",))
    found = [row["site"] for row in run.process(rank=0)["call_sites"] if row["name"] == "MPI_Isend"]
    assert sorted((site["function"], site["line"]) for site in found) == [("pass_back", None), ("pass_on", None)]
    assert all(0 < site["offset"] < 200 for site in found)
    assert re.search(r"pass_(on|back)\+0x", run.stderr)


@pytest.mark.parametrize("mpi", MPIS)
@pytest.mark.parametrize("flag", ["-DHEADER", "-DMODULE", "-DF08"])
def test_fortran_gives_the_users_line(build, mpi, flag):
    run = trace(*mpirun(mpi, build("two_sums.F90", flag, compiler=f"mpif90.{mpi}")), options=())
    often, once = marked("two_sums.F90", "often"), marked("two_sums.F90", "once")
    assert sites(run, 1, "MPI_Allreduce") == {often: (7, 112), once: (1, 4)}


def test_a_shmem_get_flows_towards_its_caller(build):
    run = trace(*oshrun(build("neighbours_shmem.c", compiler="oshcc")), options=())
    assert matrix(run).bytes == {(0, 1): 4000, (1, 0): 128}
    assert sites(run, 0, "shmem_long_put") == {marked("neighbours_shmem.c", "put"): (5, 4000)}


def test_a_loop_that_was_unrolled_has_one_site(build):
    program = build("barriers_per_line.c", "-l:libgomp.so.1", compiler="clang")
    code = subprocess.check_output(["objdump", "--disassemble=main", program], text=True)
    assert code.count("<GOMP_barrier@plt>") >= 4
    [row] = trace("sh", "-c", 'echo 103 | "$0"', program).process(comm=program.name[:15])["call_sites"]
    assert (f"barriers_per_line.c:{row['site']['line']}", row["calls"]) == (
        marked("barriers_per_line.c", "barrier"),
        103,
    )
