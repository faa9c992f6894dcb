"""Every user of the table of launchers knows every launcher alike.

Open MPI and Hydra are real. The other launchers are doubles: a shell with the launcher's name, which sets its
variables.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from ebpf_trace.process.handle import ProcessHandle
from ebpf_trace.process.launchers import LAUNCHERS
from ebpf_trace.process.ranks import rank_of, started_here

# One write, so that two ranks' lines do not mix.
RANK = """
import json, os, signal
from ebpf_trace.launch.user_side.step import current_step
step = current_step()
os.write(1, json.dumps([os.getpid(), step.name, step.rank, step.local_size]).encode() + b"\\n")
signal.pause()
"""
WRAPPED_RANK = ["/bin/sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", RANK]
REAL = {
    "Open MPI": ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", "2"],
    "Hydra": ["mpiexec.hydra", "-n", "2"],
}
# $$ is the double's PID, which stands for whatever differs between two launches.
DOUBLES = {
    "torchrun": (
        "pt_elastic",
        "RANK=$r WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none MASTER_ADDR=node1 MASTER_PORT=$$",
    ),
    "PALS": ("palsd", "PALS_RANKID=$r PMI_RANK=$r PMI_SIZE=2 PALS_LOCAL_SIZE=2 PALS_APID=$$"),
    # With the variables that `srun --mpi=pmi2` shares with Hydra.
    "Slurm": (
        "slurmstepd",
        "SLURM_PROCID=$r SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1 SLURM_JOB_ID=$$ SLURM_STEP_ID=0"
        " PMI_RANK=$r PMI_SIZE=2",
    ),
    # With the variables of its PMI server, and those that it sets for Cray MPICH.
    "Flux": (
        "flux-shell",
        "FLUX_TASK_RANK=$r FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=1 FLUX_JOB_ID=f2 FLUX_JOB_ID_PATH=/f$$/f2"
        " PMI_RANK=$r PMI_SIZE=2 PALS_RANKID=$r",
    ),
    "jsrun": (
        "jsmd",
        "JSM_NAMESPACE_RANK=$r JSM_NAMESPACE_SIZE=2 JSM_NAMESPACE_LOCAL_SIZE=2 LSB_JOBID=$$ PMIX_NAMESPACE=1"
        " PMIX_RANK=$r OMPI_COMM_WORLD_RANK=$r OMPI_COMM_WORLD_SIZE=2",
    ),
    "PMIx": ("pmix-server", "PMIX_RANK=$r PMIX_NAMESPACE=$$"),
}


@contextmanager
def launched(command):
    """What the two ranks found out about themselves, in the order of their ranks."""
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    with subprocess.Popen([*command, *WRAPPED_RANK], stdout=subprocess.PIPE, start_new_session=True) as launcher:
        try:
            yield sorted((json.loads(launcher.stdout.readline()) for _ in range(2)), key=lambda said: said[2])
        finally:
            os.killpg(launcher.pid, signal.SIGTERM)


def command_of(name, folder):
    if name in REAL:
        return REAL[name]
    program, variables = DOUBLES[name]
    (folder / program).symlink_to("/bin/sh")
    return [folder / program, "-c", f'for r in 0 1; do {variables} "$@" & done; wait', "sh"]


def seen(pid):
    with ProcessHandle(pid) as target:
        return rank_of(target, lambda _: False), started_here(target)


@pytest.mark.standard
@pytest.mark.parametrize("name", [launcher.name for launcher in LAUNCHERS if launcher.size_variables])
def test_two_launches_at_once_are_told_apart_alike_by_the_tracer_by_stuck_and_by_a_rank_itself(name, tmp_path):
    command = command_of(name, tmp_path)
    identities = []
    with ExitStack() as stack:
        for ranks in [stack.enter_context(launched(command)) for _ in range(2)]:
            agreed = set()
            for number, (pid, step_name, step_rank, step_size) in enumerate(ranks):
                rank, here = seen(pid)
                assert (rank.rank, step_rank) == (number, number)
                assert (rank.world_size, step_size, here.ranks) == (2, 2, 2)
                assert seen(here.launcher_pid)[0] is None
                agreed.add((rank.launch, step_name, here.launcher_pid))
            (identity,) = agreed
            identities.append(identity)
    assert all(first and second and first != second for first, second in zip(*identities, strict=True))


@pytest.mark.standard
def test_pmix_alone_gives_ranks_and_a_launch_but_no_size(tmp_path):
    with launched(command_of("PMIx", tmp_path)) as ranks:
        launch = ranks[0][1]
        assert [said[1:] for said in ranks] == [[launch, 0, None], [launch, 1, None]]
        assert [seen(pid) for pid, *_ in ranks] == [((0, None, launch), None), ((1, None, launch), None)]


@pytest.mark.standard
def test_hydras_proxies_on_two_hosts_give_one_launch():
    with launched([*REAL["Hydra"], "-launcher", "fork", "-hosts", "localhost,127.0.0.1"]) as ranks:
        (first, first_here), (second, second_here) = (seen(pid) for pid, *_ in ranks)
    assert first_here.launcher_pid != second_here.launcher_pid
    assert first.launch is not None
    assert first.launch == second.launch
