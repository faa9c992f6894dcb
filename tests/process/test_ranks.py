"""Open MPI and Hydra are real here. Slurm and torchrun are doubles: shells with their names and variables."""

import os
import shutil
import subprocess

import pytest

from ebpf_trace.linux import procfs
from ebpf_trace.process.handle import ProcessHandle
from ebpf_trace.process.ranks import Rank, rank_of

WRAPPER = ("/bin/sh", "-c", '"$@"; exit', "sh")
BATCH = ("env", "SLURM_JOB_ID=9", "SLURM_PROCID=0", "SLURM_NTASKS=8")
STEP = ("env", "SLURM_JOB_ID=9", "SLURM_PROCID=5", "SLURM_NTASKS=16", "SLURM_STEP_NUM_TASKS=8", "SLURM_STEP_ID=2")
OPEN_MPI = ("env", "OMPI_COMM_WORLD_RANK=1", "OMPI_COMM_WORLD_SIZE=4")
TORCH = ("env", "RANK=21", "WORLD_SIZE=32", "TORCHELASTIC_RUN_ID=x")
LAUNCHERS = {
    "openmpi": ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", "3"],
    "hydra": ["mpiexec.hydra", "-n", "3"],
}


def nobody(pid):
    return False


def everybody(pid):
    return True


@pytest.mark.standard
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_real_launchers_number_their_ranks_through_a_wrapper(launcher):
    if not shutil.which(LAUNCHERS[launcher][0]):
        pytest.skip(f"{launcher} is not installed")
    # The stale variables of an outer launcher, which must lose although Open MPI's come first in a tie.
    outer = {"openmpi": {"RANK": "7", "WORLD_SIZE": "8"}, "hydra": dict(word.split("=") for word in OPEN_MPI[1:])}
    command = [*LAUNCHERS[launcher], *WRAPPER, "sh", "-c", "echo $$; exec sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | outer[launcher]) as mpirun:
        try:
            pids = [int(mpirun.stdout.readline()) for _ in range(3)]
            ranks = sorted(rank_of(ProcessHandle(pid), nobody) for pid in pids)
            assert [rank[:2] for rank in ranks] == [(0, 3), (1, 3), (2, 3)]
            assert len({rank.launch for rank in ranks}) == 1
            assert rank_of(ProcessHandle(mpirun.pid), nobody) is None
            wrapper = procfs.stat(pids[0]).ppid
            assert rank_of(ProcessHandle(pids[0]), wrapper.__eq__) is None
        finally:
            mpirun.terminate()


@pytest.mark.parametrize(
    ("above", "expected"),
    [
        ((), None),
        (BATCH, None),
        ((*STEP, "SLURM_STEP_ID=4294967290"), None),
        (STEP, Rank(5, 8, "9.2")),
        ((*BATCH, *WRAPPER, *OPEN_MPI), Rank(1, 4)),
        ((*STEP, *WRAPPER, *OPEN_MPI, *WRAPPER), Rank(1, 4)),
        ((*STEP, *WRAPPER, *TORCH), Rank(21, 32, "x")),
        ((*TORCH, *WRAPPER, *STEP), Rank(5, 8, "9.2")),
        (("env", "PMI_RANK=3"), Rank(3, None)),
        (("env", "PALS_RANKID=3"), Rank(3, None)),
        (("env", "PMIX_RANK=3", "PMIX_NAMESPACE=a"), Rank(3, None, "a")),
        (("env", "PALS_RANKID=3", "PALS_APID=b", "PMIX_RANK=3", "PMIX_NAMESPACE=a"), Rank(3, None, "b")),
        # No slurmstepd is above these, as in a container with a PID namespace.
        ((*STEP, "PMI_RANK=5", "PMI_SIZE=8"), Rank(5, 8, "9.2")),
        ((*STEP, "PMI_RANK=5", "PMI_SIZE=8", "MPI_LOCALNRANKS=1"), Rank(5, 8)),
        ((*STEP, "PMI_RANK=5", "PMI_SIZE=64"), Rank(5, 64)),
        (("env", "FLUX_TASK_RANK=1", "FLUX_JOB_SIZE=2", "FLUX_JOB_ID=f2"), Rank(1, 2, "f2")),
        (("env", "PBS_JOBID=7.a", "PBS_NODENUM=1", "PBS_TASKNUM=2", "LSF_PM_TASKID=2"), None),
        (("env", "RANK=3"), None),
        (("env", "PMI_RANK=4", "PMI_SIZE=4"), None),
        (("env", "PMI_RANK=-1"), None),
        (("env", "PMI_RANK=" + "9" * 5000), None),
    ],
)
def test_the_innermost_launcher_wins(start, above, expected):
    assert rank_of(start(*above, env={}).target, nobody) == expected


def test_slurmstepd_beats_variables_that_srun_carried_along(start, stepd_double):
    puppet = start(*stepd_double(9), *STEP, *OPEN_MPI, env={})
    assert rank_of(puppet.target, nobody) == Rank(5, 8, "9.2")


def test_a_forked_helper_is_no_rank(start):
    puppet = start(*OPEN_MPI, env={})
    assert rank_of(ProcessHandle(puppet("fork")), puppet.pid.__eq__) is None
    assert rank_of(puppet.target, everybody) == Rank(1, 4)


def test_a_helper_is_no_rank_although_its_rank_added_torchs_variables(start):
    helper = start(*STEP, *WRAPPER, "env", "RANK=5", "WORLD_SIZE=8", env={})
    assert rank_of(helper.target, everybody) is None


def test_torchrun_is_no_rank_and_takes_none_from_its_workers(start, public):
    (public / "torchrun").symlink_to("/bin/sh")
    worker = start(*STEP, public / "torchrun", *WRAPPER[1:], *TORCH, env={})
    assert rank_of(ProcessHandle(worker.process.pid), nobody) is None
    assert rank_of(worker.target, everybody) == Rank(21, 32, "x")
