"""One ebpf-trace for each rank, and a command that runs srun."""

import json
import os
import subprocess

import psutil
import pytest

from ebpf_trace.linux import procfs
from tests.drivers.on_cue import Cued, barrier_counts, barriers
from tests.harness import (
    EBPF_TRACE,
    MPI,
    MPIS,
    OMP,
    Run,
    attached,
    changed_bytes,
    mpirun,
    ptracer_of,
    running,
    started,
    until,
)
from tests.slurm import NODE, SRUN, Slurm

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]


def launch(command, folder):
    with running(*command, stderr=subprocess.PIPE, cwd=folder) as process:
        stdout, stderr = process.communicate()
    return process.returncode, stdout, stderr


def assert_whole(path, ranks):
    run = Run(0, "", "", json.loads(path.read_text()))
    assert sorted(process["rank"] for process in run.processes) == list(range(ranks))
    for rank in range(ranks):
        rows = run.rows(rank=rank)
        assert (rows["MPI_Init"]["calls"], rows["MPI_Barrier"]["calls"], rows["MPI_Barrier"]["exact"]) == (1, 25, True)


def as_rank(rank, size=2, local_size=2):
    """What Open MPI would set."""
    return {
        "OMPI_COMM_WORLD_RANK": str(rank),
        "OMPI_COMM_WORLD_SIZE": str(size),
        "OMPI_COMM_WORLD_LOCAL_SIZE": str(local_size),
        "PMIX_NAMESPACE": f"test.{os.getpid()}",
    }


@pytest.fixture(scope="module")
def slurm():
    with Slurm() as slurm:
        yield slurm


@pytest.mark.parametrize("mpi", MPIS)
def test_a_launchers_ranks_elect_one_tracer(build, mpi, tmp_path):
    program = build("barriers_at_once.c", compiler=f"mpicc.{mpi}")
    status, stdout, stderr = launch(mpirun(mpi, EBPF_TRACE, *MPI, "-o", "p.json", "--", program, ranks=3), tmp_path)
    assert (status, stdout, os.listdir(tmp_path)) == (0, "", ["p.json"]), stderr
    assert stderr.count("ebpf-trace: tracing") == 1
    assert_whole(tmp_path / "p.json", 3)


@pytest.mark.slow
def test_a_launcher_learns_of_a_rank_that_fails(build, tmp_path):
    program = build("barriers_at_once.c", compiler="mpicc.openmpi")
    for failing in range(2):
        assert launch(mpirun("openmpi", EBPF_TRACE, *MPI, "--", program, failing), tmp_path)[0] == 7


def test_the_first_rank_leaves_and_the_last_gets_the_summary(on_cue, gomp, tmp_path):
    options = (*OMP, "-o", tmp_path / "p.json")
    with started(on_cue, gomp, options=options, env=as_rank(0, size=8)) as first:
        one = Cued(first)
        with started(on_cue, gomp, options=options, env=as_rank(1, size=8)) as second:
            two = Cued(second)
            assert ptracer_of(one.pid) == ptracer_of(two.pid) != 0
            assert "GOMP_barrier" not in first.communicate("call 1\n")[1]
            said = second.communicate("call 2\n")[1]
    assert "GOMP_barrier" in said and "2 of 8 ranks" in said
    [output] = tmp_path.iterdir()
    assert output.name == f"p.{os.uname().nodename}.json"
    assert barrier_counts(json.loads(output.read_text())) == [(1, True), (2, True)]


@pytest.mark.slow
def test_a_late_rank_writes_a_file_of_its_own(on_cue, gomp, tmp_path):
    for rank in range(2):
        with started(on_cue, gomp, options=(*OMP, "-o", tmp_path / "p.json"), env=as_rank(rank)) as command:
            _, said = command.communicate(f"call {rank + 1}\n")
    assert "p.rank1.json" in said
    counts = {path.name: barrier_counts(json.loads(path.read_text())) for path in tmp_path.iterdir()}
    assert counts == {"p.json": [(1, True)], "p.rank1.json": [(2, True)]}


@pytest.mark.slow
def test_under_srun_the_ranks_elect_one_tracer(build, slurm):
    program = build("barriers_at_once.c", compiler="mpicc.openmpi")
    line = (*slurm.prefix, *SRUN, "-n3", EBPF_TRACE, *MPI, "-o", "each.%h.%j.json", "--", program)
    status, _, stderr = launch(line, None)
    assert status == 0 and stderr.count("ebpf-trace: tracing") == 1, stderr
    [output] = slurm.work.glob("each.*")
    profile = json.loads(output.read_text())
    assert output.name == f"each.{NODE}.{profile['job']}.json"
    assert_whole(output, 3)


def probed_ranks():
    """By name, as their PIDs are those of Slurm's namespace."""
    family = procfs.with_descendants(child.pid for child in psutil.Process().children())
    return [
        pid for pid in family if (found := procfs.stat(pid)) and found.comm == b"on_cue" and changed_bytes(pid, "gomp")
    ]


@pytest.mark.slow
def test_srun_as_the_command_covers_its_ranks_on_this_node(slurm, on_cue, gomp, tmp_path):
    options = (*OMP, "--func", "GOMP_barrier", "-o", tmp_path / "p.json")
    with (
        running(*slurm.prefix, "srun", "-n1", on_cue, gomp) as neighbour,
        started("srun", "-n2", on_cue, gomp, options=options, prefix=slurm.prefix) as command,
    ):
        other = Cued(neighbour)
        pids = {int(command.stdout.readline()) for _ in range(2)}
        until(lambda: len(probed_ranks()) == 2)
        other("call", 1000)
        _, said = command.communicate("call 10\n")
        other.end()
    profile = json.loads((tmp_path / "p.json").read_text())
    assert command.returncode == 0 and "srun ebpf-trace" in said and "srun ebpf-trace" in "".join(profile["notes"])
    assert {process["pid"] for process in profile["processes"]} == pids
    assert sorted((process["rank"], barriers(process)) for process in profile["processes"]) == [
        (0, (10, False)),
        (1, (10, False)),
    ]


@pytest.mark.slow
def test_a_real_job_by_its_id(slurm, on_cue, gomp):
    allocation = ("salloc", "--quiet", "-n2", "sh", "-c", 'echo $SLURM_JOB_ID; srun "$@"', "sh", on_cue, gomp)
    with running(*slurm.prefix, *allocation) as process:
        job = process.stdout.readline().strip()
        pids = {int(process.stdout.readline()) for _ in range(2)}
        with attached("--job", job, *OMP, prefix=slurm.prefix) as tracing:
            process.communicate("call 10\n")
            run = tracing.wait()
    assert run.status == 0 and run.profile["job"] == job
    assert {each["pid"]: barriers(each)[0] for each in run.processes} == dict.fromkeys(pids, 10)
    assert sorted((each["rank"], each["world_size"]) for each in run.processes) == [(0, 2), (1, 2)]
