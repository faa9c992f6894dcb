import os
import subprocess
import sys

import pytest

from ebpf_trace.launch.protocol.messages import Step
from ebpf_trace.launch.protocol.sockets import new_socket
from ebpf_trace.launch.sudo_user import User
from ebpf_trace.launch.user_side.election import address_of, elect
from ebpf_trace.launch.user_side.step import current_step

SRUN = {"SLURM_JOB_ID": "12", "SLURM_STEP_ID": "3", "SLURM_PROCID": "9", "SLURM_STEP_NUM_TASKS": "11"}
NODES = {"SLURM_STEP_NUM_NODES": "3", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4", "PMIX_NAMESPACE": "77"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (SRUN, ("12.3", 9, None, False)),
        (SRUN | {"SLURM_STEP_NUM_NODES": "1"}, ("12.3", 9, 11, True)),
        (SRUN | NODES | {"SLURM_NODEID": "1"}, ("12.3", 9, 4, False)),
        (SRUN | NODES | {"SLURM_NODEID": "2"}, ("12.3", 9, 3, False)),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, ("77", 1, 4, True)),
        (SRUN | OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, ("77", 1, 2, False)),
    ],
)
def test_a_rank_knows_its_step(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "environ", environment)
    step = current_step()
    assert (step.name, step.rank, step.local_size, step.one_node) == expected


@pytest.mark.parametrize(
    "environment",
    [
        {},
        {"RANK": "3"},
        {"SLURM_JOB_ID": "12", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"},
        SRUN | {"SLURM_STEP_NUM_TASKS": "1"},
        SRUN | {"SLURM_PROCID": "../x"},
    ],
)
def test_what_is_not_one_of_several_ranks(monkeypatch, environment):
    monkeypatch.setattr(os, "environ", environment)
    assert current_step() is None


@pytest.mark.parametrize(("terminal", "rank"), [(True, "None"), (False, "9")])
def test_an_interactive_shell_is_no_rank_but_the_ranks_of_its_srun_are(terminal, rank):
    source = "from ebpf_trace.launch.user_side.step import current_step as step; print(step() and step().rank)"
    near, far = os.openpty()
    command = ["setsid", "--wait", *["--ctty"] * terminal, sys.executable, "-c", source]
    with open(near), open(far) as stdin:
        environment = os.environ | SRUN | {"SLURM_PTY_PORT": "4000"}
        assert subprocess.check_output(command, stdin=stdin, env=environment, text=True).strip() == rank


def address(name="step", arguments=()):
    return address_of(Step(f"{name} {os.getpid()}", 0, None, False, 0.0), arguments)


def test_the_first_wins_until_it_leaves():
    with elect(address()).listener:
        second = elect(address())
        assert second.listener is None
        second.link.close()
    with elect(address()).listener as third:
        assert third.getsockname().decode() == address()


def test_other_steps_and_other_options_hold_their_own_elections():
    assert len({address(), address("other"), address(arguments=["--exact"])}) == 3


@pytest.mark.root
def test_nothing_is_handed_to_another_users_socket():
    with new_socket() as squatter:
        squatter.bind(address())
        User(65534, 65534, ()).run(squatter.listen)
        assert elect(address()) == (None, None)
