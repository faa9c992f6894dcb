"""The prolog and the epilog under the real Slurm, for a user who may not use sudo."""

import json
import stat

import pytest

from tests.accounts import GID, UIDS
from tests.deploy.cluster import HOOKS, RANKS, Job, all_barriers, barriers, cluster, processes
from tests.harness import until

pytestmark = [pytest.mark.kernel, pytest.mark.slow]
USER = "untrusted"
OPT_IN = "--comment=ebpf-trace"
CONFIG = "/etc/ebpf-trace/slurm.toml"


@pytest.fixture(scope="module")
def hooked(installed):
    with cluster(installed, *HOOKS, "PrologFlags=Alloc") as slurm:
        yield slurm


@pytest.fixture
def slurm(hooked):
    """Whatever a test does, no node is drained and nothing is left on one."""
    configure(hooked, "exact = true")
    yield hooked
    until(lambda: hooked.run("sinfo", "--noheader", "--format=%t") == "idle")
    until(lambda: not processes(hooked, "/usr/bin/ebpf-trace"))
    for node in RANKS:
        assert hooked.run("find", "/run", "-path", "/run/ebpf-trace-jobs/*", node=node) == ""


def configure(slurm, text):
    for node in RANKS:
        slurm.run("sh", "-c", f'echo "$0" >{CONFIG}', text, node=node)


def run(slurm, *options, command=("true",)):
    job = slurm.submit(*command, options=("-N1", "-wnode1", *options), user=USER)
    assert slurm.wait(job) == "COMPLETED"
    return job


def assert_delivered(slurm, job):
    folder = slurm.work / f"ebpf-trace-{job}"
    files = {path.name: (path.stat().st_uid, stat.S_IMODE(path.stat().st_mode)) for path in [folder, *folder.iterdir()]}
    names = [f"{node}.{kind}" for node in RANKS for kind in ("json", "log")]
    assert files == {folder.name: (UIDS[USER], 0o700)} | dict.fromkeys(names, (UIDS[USER], 0o600))
    for node in RANKS:
        assert barriers(folder / f"{node}.json") == all_barriers(node)
    report = json.loads(slurm.run("ebpf-trace", "report", folder, "--format", "json", user=USER))
    assert (report["job"], report["world_size"], barriers(report)) == (job, 4, all_barriers())


def test_a_user_opts_in_and_gets_a_profile_of_each_node(slurm, program, public):
    job = Job(slurm, program, public / "cue", options=("--comment=run 7,ebpf-trace",))
    other = Job(slurm, program, public / "cue2", options=("--comment=not-ebpf-trace",))
    job.await_probes()
    until(lambda: len(processes(slurm, "/usr/bin/ebpf-trace")) == len(RANKS))
    other.finish()
    job.finish()
    assert_delivered(slurm, job.id)
    assert not (slurm.work / f"ebpf-trace-{other.id}").exists()


def test_it_works_without_prolog_flags_too(installed, program, public):
    with cluster(installed, *HOOKS) as slurm:
        configure(slurm, "exact = true")
        job = Job(slurm, program, public / "cue", options=(OPT_IN,))
        job.await_probes()
        job.finish()
        assert_delivered(slurm, job.id)


def test_a_job_that_is_cancelled_leaves_its_profiles(slurm, program, public):
    job = Job(slurm, program, public / "cue", options=(OPT_IN,))
    job.await_probes()
    slurm.run("scancel", job.id, user=USER)
    assert slurm.wait(job.id) == "CANCELLED"
    for node, ranks in RANKS.items():
        profile = json.loads((slurm.work / f"ebpf-trace-{job.id}/{node}.json").read_text())
        assert [process["rank"] for process in profile["processes"]] == ranks


def test_each_run_of_a_requeued_job_has_its_own_folder(slurm):
    """The test stands in for slurmd, as Slurm holds a requeued job back for two minutes."""
    job = {"ID": 999, "UID": UIDS[USER], "GID": GID, "COMMENT": "ebpf-trace", "WORK_DIR": slurm.work}
    for restarts in range(2):
        variables = [f"SLURM_JOB_{name}={value}" for name, value in (job | {"RESTART_COUNT": restarts}).items()]
        for hook in HOOKS:
            assert slurm.run("env", "-i", *variables, hook.partition("=")[2]) == ""
    logs = sorted(str(path.relative_to(slurm.work)) for path in slurm.work.glob("ebpf-trace-999*/*"))
    assert logs == ["ebpf-trace-999.1/node1.log", "ebpf-trace-999/node1.log"]


def test_a_tracer_that_cannot_start_says_why_and_the_job_runs(slurm):
    configure(slurm, "exat = true")
    folder = slurm.work / f"ebpf-trace-{run(slurm, OPT_IN)}"
    assert [path.name for path in folder.iterdir()] == ["node1.log"]
    assert "unknown key 'exat'" in (folder / "node1.log").read_text()


def test_a_tracer_that_is_killed_harms_no_job(slurm, program, public):
    job = Job(slurm, program, public / "cue", options=(OPT_IN,))
    job.await_probes()
    processes(slurm, "/usr/bin/ebpf-trace", nodes=["node2"])[0].kill()
    job.finish()
    assert [path.name for path in (slurm.work / f"ebpf-trace-{job.id}").glob("*.json")] == ["node1.json"]


def test_nothing_is_written_where_the_user_cannot_write(slurm, public):
    """By way of the working folder, and of a link. The home folder then gets it."""
    roots = public / "roots"
    roots.mkdir(mode=0o755)
    jobs = [
        run(slurm, OPT_IN, f"--chdir={roots}", "--output=/dev/null"),
        run(slurm, OPT_IN, command=("sh", "-c", f"ln -s {roots} ebpf-trace-$SLURM_JOB_ID")),
    ]
    assert list(roots.iterdir()) == []
    for job in jobs:
        assert f"tracing job {job}" in (slurm.home / f"ebpf-trace-{job}/node1.log").read_text()


def test_a_job_runs_where_ebpf_trace_is_missing_and_no_folder_can_be_written(slurm, public):
    slurm.run("mv", "/usr/bin/ebpf-trace", "/usr/bin/aside")
    slurm.home.chmod(0o755)
    try:
        job = run(slurm, OPT_IN, f"--chdir={public}", "--output=/dev/null")
    finally:
        slurm.run("mv", "/usr/bin/aside", "/usr/bin/ebpf-trace")
        slurm.home.chmod(0o1777)
    assert not list(public.iterdir()) and not (slurm.home / f"ebpf-trace-{job}").exists()
