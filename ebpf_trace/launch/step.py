"""Recognising that a launcher has started ebpf-trace once per rank."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from ebpf_trace.linux import procfs
from ebpf_trace.process.handle import Gone, ProcessHandle, Unreadable


class _Launcher(NamedTuple):
    """The names of a launcher's variables."""

    rank: str
    size: str
    local_size: str
    identity: tuple[str, ...] = ()


# Slurm is last: the other launchers start their daemons through srun, and their ranks inherit its variables.
_LAUNCHERS = (
    _Launcher("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", ("PMIX_NAMESPACE",)),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    _Launcher("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_SIZE", ("PALS_APID",)),
    _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
)


@dataclass(frozen=True, slots=True)
class Step:
    """One launch of several ranks, as one of them sees it."""

    name: str
    """The same for all of the launch's ranks on this node, and for no others."""
    rank: int
    local_size: int | None
    one_node: bool
    """Known to have no ranks elsewhere."""
    start_time: float
    """When the launcher's process on this node started, in seconds since the epoch."""


def current_step() -> Step | None:
    """None unless we are one of several ranks."""
    environment = os.environ
    launcher = next((launcher for launcher in _LAUNCHERS if _started_us(launcher, environment)), None)
    if launcher is None:
        return None
    size, local_size = _number(environment, launcher.size), _number(environment, launcher.local_size)
    if size == 1:
        return None
    if launcher.rank == "SLURM_PROCID":
        local_size = size if environment.get("SLURM_STEP_NUM_NODES") == "1" else _slurm_tasks_here(environment)
    pid, start_time = _launcher_process(launcher.rank)
    identity = [environment[name] for name in launcher.identity if name in environment]
    name = ".".join(identity) or f"pid {pid}"
    return Step(name, int(environment[launcher.rank]), local_size, size is not None and size == local_size, start_time)


def _started_us(launcher: _Launcher, environment: Mapping[str, str]) -> bool:
    if launcher.rank == "RANK" and launcher.size not in environment:
        return False  # too common a name to go by alone
    if launcher.rank == "SLURM_PROCID" and ("SLURM_STEP_ID" not in environment or "SLURM_PTY_PORT" in environment):
        return False  # a batch script and an interactive shell have a rank too
    return _number(environment, launcher.rank) is not None


def _number(environment: Mapping[str, str], name: str) -> int | None:
    value = environment.get(name, "")
    return int(value) if value.isdecimal() and len(value) < 10 else None


def _slurm_tasks_here(environment: Mapping[str, str]) -> int | None:
    """From a list such as "4(x2),3": four tasks on each of two nodes, then three."""
    node = _number(environment, "SLURM_NODEID")
    if node is None:
        return None
    for tasks, nodes in re.findall(
        r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", "")
    ):
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return None


def _launcher_process(rank_variable: str) -> tuple[int, float]:
    """The nearest ancestor that is not this rank: wrapper scripts lie between."""
    found = 0, 0.0
    with suppress(Gone, Unreadable):
        for pid, _ in procfs.lineage(os.getppid()):
            with ProcessHandle(pid) as ancestor:
                found = pid, ancestor.start_time
                if ancestor.environ().get(rank_variable) != os.environ[rank_variable]:
                    break
    return found
