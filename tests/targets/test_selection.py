import os
import subprocess
from pathlib import Path

import pytest

from ebpf_trace.errors import TraceError, UsageError
from ebpf_trace.targets.selection import Cgroup, Pids, SlurmJob

WRAPPER = ("/bin/sh", "-c", '"$@"; exit', "sh")
JOB = str(4_000_000_000 + os.getpid())
ALICE, BOB = 54321, 54322


def test_pids_cover_descendants_present_and_future_and_no_neighbour(start):
    job, neighbour = start(*WRAPPER), start(*WRAPPER)
    selection = Pids([job.process.pid, job.process.pid])
    assert selection.description == f"PID {job.process.pid}"
    assert selection.find() == [job.process.pid, job.pid]
    job.retire_main_thread()
    child = job("fork")
    assert selection.admits(child) and not selection.admits(neighbour.pid)
    assert selection.find() == [job.process.pid, job.pid, child]
    job.end()
    assert selection.find() == []


def test_we_never_select_ourselves(puppet):
    selection = Pids([os.getppid()])
    assert not {os.getpid(), puppet.pid} & set(selection.find())
    assert not selection.admits(os.getpid()) and not selection.admits(puppet.pid)
    with pytest.raises(TraceError, match="itself"):
        Pids([os.getpid()])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Pids([os.getppid(), 2**22 + 1]), "no process with PID 4194305"),
        (lambda: SlurmJob(JOB), f"No process of job {JOB}"),
        (lambda: Cgroup("/no/such\x1b"), r"no cgroup /no/such\\x1b"),
        (lambda: Cgroup("/etc"), "no cgroup /etc"),
        (lambda: Cgroup("/cgroup.procs"), "no cgroup /cgroup.procs"),
    ],
)
def test_naming_nothing_fails_with_a_cure(make, cause):
    with pytest.raises(TraceError, match=cause) as caught:
        make()
    assert caught.value.cure and caught.value.status == 1


def test_a_malformed_job_id_is_a_usage_error():
    with pytest.raises(UsageError, match="not a Slurm job ID"):
        SlurmJob("12_3")


@pytest.mark.parametrize(
    ("typed", "ours", "others"),
    [
        (f"{JOB}[2].pbs01", {"PBS_JOBID": f"{JOB}[2].pbs01"}, {"PBS_JOBID": f"{JOB}[3].pbs01"}),
        (JOB, {"LSB_JOBID": JOB, "LSB_JOBINDEX": "2"}, {"LSB_JOBID": "1"}),
        ("ƒDCB6RV", {"FLUX_JOB_ID_PATH": "/ƒD2e7/ƒDCB6RV"}, {"FLUX_JOB_ID_PATH": "/ƒD2e7/ƒDCB6RW"}),
    ],
)
def test_the_jobs_of_other_schedulers(start, typed, ours, others):
    job, _ = start(env=ours), start(env=others)
    assert SlurmJob(typed).find() == [job.pid]


def test_a_job_keeps_a_child_that_cleared_its_environment(start):
    job = start(*WRAPPER, "env", "-i", env={"SLURM_JOB_ID": JOB})
    other = start(env={"SLURM_JOB_ID": "1"})
    selection = SlurmJob(JOB)
    assert selection.find() == [job.process.pid, job.pid]
    assert selection.admits(start(env={"SLURM_JOB_ID": JOB}).pid) and not selection.admits(other.pid)


@pytest.mark.root
def test_another_user_cannot_join_a_job_by_claiming_to(start, stepd_double):
    alice = start(*stepd_double(JOB), "setpriv", f"--reuid={ALICE}")
    by_ssh = start(env={"SLURM_JOB_ID": JOB}, user=ALICE)
    bob = start(env={"SLURM_JOB_ID": JOB}, user=BOB)
    assert set(SlurmJob(JOB).find()) == {alice.process.pid, alice.pid, by_ssh.pid}
    alice.end()
    with pytest.raises(TraceError, match="several users"):
        SlurmJob(JOB)
    assert SlurmJob(JOB, uid=BOB).find() == [bob.pid]


@pytest.mark.root
def test_a_job_with_only_its_slurmstepd_admits_no_claim_but_what_that_starts(start, stepd_double):
    stepd = start(*stepd_double(JOB))
    selection = SlurmJob(JOB)
    assert not selection.admits(start(env={"SLURM_JOB_ID": JOB}, user=BOB).pid)
    assert selection.admits(stepd("fork"))


@pytest.fixture(params=["cgroup", "cgroup2"])
def cgroup(request):
    """A cgroup of our own, with `job`, `job/step` and `job2` below it, and the way that /proc/PID/cgroup names it."""
    listing = subprocess.run(["findmnt", "-rno", "TARGET", "-t", request.param], capture_output=True, text=True)
    mounts = [mount for mount in listing.stdout.split() if request.param == "cgroup2" or mount.endswith("/pids")]
    # A machine has one version or both.
    top = Path(mounts[0] if mounts else "/sys/fs/cgroup" if request.param == "cgroup" else "/sys/fs/cgroup/pids")
    ours = top / f"ebpf-trace-test-{os.getpid()}"
    folders = [ours / name for name in ("", "job", "job/step", "job2")]
    for folder in folders:
        folder.mkdir()
    yield ours
    for folder in reversed(folders):
        folder.rmdir()


@pytest.mark.root
def test_a_cgroup_covers_those_below_it(cgroup, start):
    puppets = {name: start() for name in ("job", "job/step", "job2")}
    for name, puppet in puppets.items():
        (cgroup / name / "cgroup.procs").write_text(str(puppet.pid))
    puppets["job/step"].retire_main_thread()
    for path in (cgroup / "job", f"/{cgroup.name}/job/", f"{cgroup.name}/job"):
        assert set(Cgroup(path).find()) == {puppets["job"].pid, puppets["job/step"].pid}
    assert os.getpid() not in Cgroup("/").find()


@pytest.mark.root
def test_pids_are_those_of_our_namespace(start, in_namespace):
    contained = start("unshare", "--pid", "--kill-child")
    assert Pids([contained.process.pid]).find() == [contained.process.pid, contained.pid]
    source = """
        import subprocess
        from ebpf_trace.errors import TraceError
        from ebpf_trace.linux import procfs
        from ebpf_trace.targets import selection

        try:
            print(selection.Pids([subprocess.Popen(["sleep", "60"]).pid]).find(), procfs.in_first_pid_namespace())
        except TraceError as error:
            print(error.cause)
    """
    assert in_namespace(source) == "[2] False\n"
    assert in_namespace(source, own_proc=False) == "/proc does not show this PID namespace.\n"
