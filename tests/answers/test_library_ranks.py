"""Rank and world size are the MPI library's, whatever the launcher's variables say."""

import json
import shlex

import pytest

from ebpf_trace.profile.file import from_json
from ebpf_trace.profile.jobs import jobs_of
from tests.catalog.ledgers import peers
from tests.cluster.nodes import node, serving
from tests.harness import MPIS, Run, attached, mpirun, printed, running, trace, until

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

OTHER = dict(zip(MPIS, reversed(MPIS), strict=True))
WAYS = ("started", "attached", "stuck", "serve")


def ranks_printed(lines):
    """Each process's MPI rank, by PID."""
    return {int(pid): int(rank) for rank, pid in map(str.split, lines)}


def observe(way, folder, command, processes):
    """Runs a job of mpi_ranks.c whose gate is folder/go. Returns our profiles, and the ranks that the job printed."""
    gate = folder / "go"
    if way == "started":
        gate.touch()
        run = trace(*command)
        assert run.status == 0, run.stderr
        return [run], ranks_printed(run.stdout.splitlines())
    if way == "serve":
        return under_serve(folder, command, processes)
    with running(*command) as job:
        ranks = ranks_printed(job.stdout.readline() for _ in range(processes))
        if way == "stuck":
            answer = printed("stuck", "-p", job.pid, "--wait", "0.1", "-o", folder / "stuck.json")
            run = Run(0, answer, "", json.loads((folder / "stuck.json").read_text()))
            gate.touch()
        else:
            with attached("-p", job.pid, "--exact") as tracing:
                gate.touch()
                run = tracing.wait()
        assert job.wait() == 0
    return [run], ranks


def under_serve(folder, command, processes):
    """The exporter is there first, so it usually meets each process before MPI_Init."""
    with node("localhost") as there, serving(there, "--exact", "--profile-dir", folder / "profiles") as served:
        with running(*there, *command) as job:
            ranks = ranks_printed(job.stdout.readline() for _ in range(processes))
            until(lambda: (served.total("processes") or 0) >= processes)
            (folder / "go").touch()
            assert job.wait() == 0
        served.stop()
    return [Run(0, "", "", json.loads(path.read_text())) for path in (folder / "profiles").rglob("*.json")], ranks


def ranked(runs):
    return {each["pid"]: each for run in runs for each in run.processes if each["rank"] is not None}


def check_one_world(way, runs, ranks):
    found, size = ranked(runs), len(ranks)
    assert {pid: (each["rank"], each["world_size"]) for pid, each in found.items()} == {
        pid: (rank, size) for pid, rank in ranks.items()
    }
    if way != "serve":
        assert [job.ranks for job in jobs_of(from_json(json.dumps(runs[0].profile))) if job.ranks] == [(*range(size),)]
    if way in ("started", "attached"):
        for pid, rank in ranks.items():
            assert peers(found[pid]) == {((rank + 1) % size, False): (1, 4 * (rank + 1))}
    assert not any("singletons" in run.findings for run in runs)


@pytest.mark.parametrize("mpi", MPIS)
@pytest.mark.parametrize("way", WAYS)
def test_another_mpis_launcher_makes_singletons(build, tmp_path, way, mpi):
    program = build("mpi_ranks.c", compiler=f"mpicc.{mpi}")
    # Open MPI's singletons would otherwise each start a daemon, and race for one session folder.
    alone = ("sh", "-c", 'TMPDIR=$(mktemp -d -p "$0") exec env OMPI_MCA_ess_singleton_isolated=1 "$@"', tmp_path)
    [run], ranks = observe(way, tmp_path, mpirun(OTHER[mpi], *alone, program, tmp_path / "go", ranks=3), 3)
    found = ranked([run])
    assert found.keys() == ranks.keys() and set(ranks.values()) == {0}
    assert [(each["rank"], each["world_size"], each["peers"]) for each in found.values()] == [(0, 1, [])] * 3
    assert sorted((each["launcher_rank"], each["launcher_world_size"]) for each in found.values()) == [
        (rank, 3) for rank in range(3)
    ]
    [finding] = run.profile["findings"]
    assert finding["kind"] == "singletons" and finding["evidence"] == {"started": 3, "seen": 3}
    assert finding["text"].startswith("The launcher started 3 ranks of mpi_ranks, but each is rank 0 of a world of 1")
    assert way == "serve" or "The launcher started 3 ranks" in run.stdout + run.stderr


@pytest.mark.slow
@pytest.mark.parametrize("mpi", MPIS)
@pytest.mark.parametrize("way", WAYS)
def test_rank_0_starts_rank_1_and_both_have_slurms_number_0(build, tmp_path, way, mpi):
    """The real launcher only serves MPI_Init. Its second process hands its variables to rank 0's child, and waits."""
    program, gate = build("mpi_ranks.c", compiler=f"mpicc.{mpi}"), tmp_path / "go"
    handed, ended = tmp_path / "variables", tmp_path / "ended"
    as_slurms = "env -u OMPI_COMM_WORLD_RANK -u PMI_RANK SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_STEP_ID=0"
    child = f"until [ -e {handed} ]; do sleep 0.01; done; . {handed}; exec {as_slurms} {program} {gate}"
    first = f"{as_slurms} {program} {gate} starts {shlex.quote(child)}; touch {ended}"
    hand_over = f"(export PMIX_RANK=1; export -p) > {handed}.new; mv {handed}.new {handed}"
    second = f"{hand_over}; until [ -e {ended} ]; do sleep 0.05; done"
    by_port = ["-pmi-port"] * (mpi == "mpich")
    no_rank = ("env", "-u", "OMPI_COMM_WORLD_RANK", "-u", "PMIX_RANK")
    command = [f"mpirun.{mpi}", *by_port, "-n", "1", "sh", "-c", first, ":", "-n", "1", *no_rank, "sh", "-c", second]
    runs, ranks = observe(way, tmp_path, command, 2)
    check_one_world(way, runs, ranks)
    [pid] = (pid for pid, rank in ranks.items() if rank == 1)
    note = f"PID {pid} is rank 1 of 2 to its MPI library, but rank 0 of 2 by its launcher's variables."
    assert any(note in run.notes for run in runs)


@pytest.mark.slow
@pytest.mark.parametrize("mpi", MPIS)
@pytest.mark.parametrize("way", WAYS)
def test_one_rank_has_overwritten_its_environment(build, tmp_path, way, mpi):
    program, gate = build("mpi_ranks.c", compiler=f"mpicc.{mpi}"), tmp_path / "go"
    runs, ranks = observe(way, tmp_path, [*mpirun(mpi, program, gate), ":", "-n", "1", program, gate, "scribble"], 3)
    check_one_world(way, runs, ranks)
    assert not any("launcher's variables" in run.notes for run in runs)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["attached", "stuck"])
def test_a_forked_helper_does_not_take_the_rank_in_its_memory(build, tmp_path, way):
    program = build("mpi_ranks.c", compiler="mpicc.mpich")
    check_one_world(way, *observe(way, tmp_path, mpirun("mpich", program, tmp_path / "go", "forks"), 2))


@pytest.mark.slow
def test_a_program_that_no_launcher_started_is_no_rank(build, tmp_path):
    [run], ranks = observe("started", tmp_path, [build("mpi_ranks.c", compiler="mpicc.mpich"), tmp_path / "go"], 1)
    assert [(each["pid"], each["rank"]) for each in run.processes] == [(*ranks, None)] and not run.findings


@pytest.mark.slow
def test_the_rank_is_read_whichever_functions_are_traced(build, tmp_path):
    (gate := tmp_path / "go").touch()
    program = build("mpi_ranks.c", compiler="mpicc.openmpi")
    run = trace(
        *mpirun("openmpi", "env", "-u", "OMPI_COMM_WORLD_RANK", program, gate), options=("--func", "MPI_Comm_size")
    )
    assert {pid: each["rank"] for pid, each in ranked([run]).items()} == ranks_printed(run.stdout.splitlines())
    assert run.calls() == {"MPI_Comm_size": 2}
