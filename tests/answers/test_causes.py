"""Each cause is planted in rank 1 of a real MPI job, and the finding must name it."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from ebpf_trace.analysis import account
from ebpf_trace.profile.file import to_json
from tests.cluster.nodes import as_user, node, serving
from tests.drivers.causes import CPUS, hogs, job, late_pid, on_disk, profile_of, quota
from tests.harness import MPIS, attached, mpirun, printed, running, trace, until
from tests.paths import marked

pytestmark = [pytest.mark.kernel, pytest.mark.alone]
each_mpi = pytest.mark.parametrize("mpi", MPIS)


def straggler(run):
    assert run.status == 0, run.stderr
    found = run.findings["straggler"]
    assert found["ranks"] == [1]
    return found["cause"], found["text"]


def in_function(name):
    return f"in `{name}` ({marked('causes.c', name)})"


@pytest.mark.slow_variants
@each_mpi
@pytest.mark.parametrize(
    ("planted", "cause", "function", "words"),
    [
        ("copy", "compute", "pack_halo", "spends"),
        ("compute", "compute", "build_lists", "where a typical rank spends almost none"),
        ("faults", "kernel", "resize", "page faults a second"),
        ("calls", "kernel", "draw_seeds", "in the kernel"),
        ("io", "io", "dump", "waits for I/O"),
        ("sleep", "sleep", "next_batch", "sleeps"),
    ],
)
def test_a_cause_in_the_program(build, mpi, planted, cause, function, words):
    with on_disk() as folder:
        run = trace(*job(build, mpi, planted), options=(), cwd=folder)
    found, text = straggler(run)
    assert found == cause, text
    assert in_function(function) in text and words in text
    assert 35 <= int(re.search(r"costs the job (\d+)%", text)[1]) <= 85
    rows = list(profile_of(run).processes[1].stacks)
    assert sum(row.time_ns for row in rows if not row.frames) < 0.1 * sum(row.time_ns for row in rows)


@pytest.mark.slow_variants
@each_mpi
def test_a_neighbour(build, tmp_path, mpi):
    with hogs(tmp_path):
        # Launchers start sessions, and the scheduler may share a CPU evenly between those.
        cause, text = straggler(trace(*job(build, mpi, "none", late_rank_first="renice 5 $$ >/dev/null"), options=()))
    assert cause == "preempted", text
    assert re.search(rf"`backup` takes [3-9]\d% of its CPU {CPUS[-1]}\.", text), text


@pytest.mark.slow_variants
@each_mpi
def test_a_quota(build, mpi):
    with quota(0.25) as join:
        cause, text = straggler(trace(*job(build, mpi, "none", late_rank_first=join), options=()))
    assert cause == "throttled", text
    assert re.search(r"its CPU quota stops it [5-8]\d% of the time", text) and "Raise the quota" in text


@pytest.mark.slow_variants
@each_mpi
def test_a_balanced_job_has_no_finding_and_its_parts_add_up(build, mpi):
    run = trace(*job(build, mpi, "none", steps=200), options=())
    assert run.findings == {}
    for process in profile_of(run).processes:
        split = account.split(process)
        assert 0.6 * process.observed_ns < split.window_ns <= process.observed_ns
        assert split.times_ns["user"] == pytest.approx(200 * 10e6, rel=0.5)
        assert split.share("kernel", "io", "throttled", "sleep") < 0.1
        busy_ns = account.split_of(process.thread_times).times_ns["user"]
        assert sum(row.time_ns for row in process.stacks if row.state == "user") == pytest.approx(busy_ns, rel=1e-4)
        assert account.by_function([process])[0].frame.place == marked("causes.c", "relax")


@pytest.mark.slow
def test_two_causes_of_like_size_are_no_cause(build):
    cause, text = straggler(trace(*job(build, "mpich", "compute+sleep", steps=150), options=()))
    assert cause is None and "`" not in text


def test_an_attached_job_and_the_callers_of_a_wrapper(build, tmp_path):
    with running(*job(build, "openmpi", "sleep", steps=100_000)) as launcher:
        late_pid(launcher)
        with attached("-p", launcher.pid, "--duration", 3) as tracing:
            run = tracing.wait()
    cause, text = straggler(run)
    assert cause == "sleep" and in_function("next_batch") in text
    profile = profile_of(run)
    [site] = [site for site in profile.processes[0].call_sites if site.name == "MPI_Allreduce"]
    [(callers, share)] = account.Callers(profile.processes).of(site)
    assert [frame.function for frame in callers] == ["converge", "main"] and share == 1
    assert callers[0].place == marked("causes.c", "converge")

    # Each rank in a file of its own, as from two nodes.
    for process in profile.processes:
        part = replace(profile, run_id=f"run{process.rank}", processes=(process,), findings=())
        (tmp_path / f"{process.rank}.json").write_text(to_json(part))
    [merged] = json.loads(printed("report", tmp_path / "0.json", tmp_path / "1.json", "--format", "json"))["findings"]
    assert (merged["cause"], merged["text"]) == (cause, text)


def test_no_stacks_samples_nothing(build):
    run = trace(*job(build, "mpich", "sleep", steps=40), options=("--no-stacks",))
    assert straggler(run)[0] is None
    assert all(not process["thread_times"] and process["stacks"] is None for process in run.processes)


@pytest.mark.slow
def test_waits_that_no_probe_sees_are_still_waits(build):
    run = trace(*job(build, "openmpi", "compute"), options=("--exclude", "MPI_Allreduce"))
    early, late = map(account.split, profile_of(run).processes)
    assert early.share("waiting") > 0.45 and late.share("waiting") < 0.25


@pytest.mark.slow
def test_a_stripped_program_gives_its_module_and_an_offset(build):
    cause, text = straggler(trace(*job(build, "mpich", "compute", flags=("-s",)), options=()))
    assert cause == "compute" and re.search(r"in `causes\+0x[0-9a-f]+`,", text), text


@pytest.mark.slow
def test_a_program_with_no_unwind_tables_gives_less_and_says_so(build):
    flags = ("-g0", "-fno-asynchronous-unwind-tables")
    run = trace(*job(build, "mpich", "sleep", flags=flags), options=())
    assert "it sleeps in `next_batch`," in straggler(run)[1]
    assert "Code in causes has no unwind tables" in run.notes


@pytest.mark.slow_variants
@each_mpi
def test_fortran_in_an_openmp_worker(build, mpi):
    program = build("late_rank.f90", "-fopenmp", "-fno-inline", compiler=f"mpif90.{mpi}")
    cause, text = straggler(trace(*mpirun(mpi, program), options=()))
    assert cause == "compute", text
    assert re.search(rf"[2-4]\.\d times as long in `work::sweep` \({marked('late_rank.f90', 'sweep')}\)", text), text


@pytest.mark.slow
@pytest.mark.parametrize(("uid", "words"), [(0, "`backup` takes"), (61002, "a process outside the job takes")])
def test_under_serve_only_the_owners_own_neighbour_is_named(build, public, uid, words):
    with node() as there, hogs(public, (*there, *as_user(uid))), serving(there, "--profile-dir", public / "saved"):
        with running(*there, *job(build, "mpich", "none", 250, late_rank_first="renice 5 $$ >/dev/null")) as launcher:
            assert launcher.wait() == 0
        [saved] = until(lambda: list(Path(public / "saved").glob("*/*/*.json")))
    [finding] = json.loads(saved.read_text())["findings"]
    assert finding["cause"] == "preempted" and words in finding["text"], finding["text"]
    assert uid == 0 or "backup" not in saved.read_text()


@pytest.mark.slow
def test_lammps_with_its_atoms_in_part_of_the_box(tmp_path):
    melt = Path("/usr/share/lammps/examples/melt/in.melt").read_text()
    script = re.sub(r"region\s+box .*", "region box block 0 30 0 12 0 12\nregion part block 0 13 0 12 0 12", melt)
    script = re.sub(r"create_atoms\s+1 box", "create_atoms 1 region part", script)
    (tmp_path / "in.part").write_text(re.sub(r"(?m)^run\s.*", "run 700", script))
    run = trace(*mpirun("openmpi", "lmp", "-in", "in.part", "-log", "none"), options=(), cwd=tmp_path)
    found = run.findings["straggler"]
    assert (found["ranks"], found["cause"]) == ([0], "compute")
    assert "`LAMMPS_NS::PairLJCut::compute`" in found["text"]
