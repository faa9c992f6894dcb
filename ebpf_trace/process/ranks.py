"""Which rank a process is, from the variables that its launcher set."""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from ebpf_trace.linux import procfs
from ebpf_trace.process.handle import Gone, ProcessHandle, Unreadable
from ebpf_trace.text import printable


class Rank(NamedTuple):
    rank: int
    world_size: int | None
    launch: str | None = None
    """Tells this launch from others, and is the same on every node. Hydra gives none."""


class _Launcher(NamedTuple):
    rank_variable: str
    size_variables: tuple[str, ...]
    launch_variables: tuple[str, ...]
    programs: frozenset[str]
    """The names of its own processes, cut to the 15 bytes that the kernel keeps."""


_TORCHRUN = _Launcher("RANK", ("WORLD_SIZE",), ("TORCHELASTIC_RUN_ID",), frozenset({"torchrun", "pt_elastic"}))
_OPEN_MPI = _Launcher(
    "OMPI_COMM_WORLD_RANK",
    ("OMPI_COMM_WORLD_SIZE",),
    ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    frozenset({"mpirun.openmpi", "mpiexec.openmpi", "orterun", "orted", "oshrun", "prterun", "prte", "prted"}),
)
_HYDRA = _Launcher(
    "PMI_RANK", ("PMI_SIZE",), (), frozenset({"mpirun.mpich", "mpiexec.mpich", "mpiexec.hydra", "hydra_pmi_proxy"})
)
_SLURM = _Launcher(
    "SLURM_PROCID",
    ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
    ("SLURM_STEP_ID", "SLURM_STEPID"),
    frozenset({"srun", "slurmstepd"}),
)
_LAUNCHERS = (_TORCHRUN, _OPEN_MPI, _HYDRA, _SLURM)
"""Innermost first, as they usually nest. The order decides only where the process tree does not."""

_EITHER_MPI = frozenset({"mpirun", "mpiexec"})
_TORCH_MODULES = frozenset({"torch.distributed.run", "torch.distributed.launch"})
_COUNT = re.compile(r"[0-9]{1,9}")


def rank_of(target: ProcessHandle, is_worker: Callable[[int], bool]) -> Rank | None:
    """The rank of a process that maps a traced library. `is_worker` says whether one of its ancestors does too.

    Everything below a launcher inherits its variables. The rank is the topmost worker there: above it are wrapper
    scripts, and below it helpers.
    """
    try:
        claims = _claims(target.environ())
        if not claims or _runs(target):
            return None
    except Unreadable:
        return None
    for pid, launchers, inherited in _ancestors(target):
        # A rank may copy its own number into another launcher's variables, as PyTorch programs do.
        known = {*inherited.values(), *(rank._replace(launch=None) for rank in inherited.values())}
        new = [rank for rank in claims.values() if rank not in known]
        launched = [rank for launcher, rank in claims.items() if launcher in launchers]
        if best := [rank for rank in launched if rank in new] or launched or new:
            return best[0]
        if is_worker(pid):
            return None
    return next(iter(claims.values()))


def _ancestors(target: ProcessHandle) -> Iterator[tuple[int, list[_Launcher], dict[_Launcher, Rank]]]:
    for pid, found in islice(procfs.lineage(target.pid), 1, None):
        try:
            with ProcessHandle(pid) as ancestor:
                facts = _runs(ancestor), _claims(ancestor.environ())
        except (Gone, Unreadable):  # Another user's process, such as slurmstepd, still shows its name.
            facts = _named(found.comm.decode(errors="replace")), {}
        yield pid, *facts


def _runs(target: ProcessHandle) -> list[_Launcher]:
    """The launchers that this process may be a part of."""
    return _named(target.comm()) or ([] if _TORCH_MODULES.isdisjoint(target.cmdline()[:4]) else [_TORCHRUN])


def _named(comm: str) -> list[_Launcher]:
    if comm in _EITHER_MPI:
        return [_OPEN_MPI, _HYDRA]
    return [launcher for launcher in _LAUNCHERS if comm in launcher.programs]


def _claims(environ: Mapping[str, str]) -> dict[_Launcher, Rank]:
    claims = {}
    for launcher in _LAUNCHERS:
        rank = _count(environ, launcher.rank_variable)
        size = _count(environ, *launcher.size_variables)
        if rank is None or (size is not None and rank >= size):
            continue
        if launcher is _TORCHRUN and size is None:  # RANK alone could mean anything.
            continue
        # A batch script has SLURM_PROCID=0 and no step. The interactive and extern steps have IDs of ten digits.
        if launcher is _SLURM and _count(environ, *launcher.launch_variables) is None:
            continue
        launch = next((printable(environ[name][:128]) for name in launcher.launch_variables if name in environ), None)
        claims[launcher] = Rank(rank, size, launch)
    return claims


def _count(environ: Mapping[str, str], *names: str) -> int | None:
    return next((int(environ[name]) for name in names if _COUNT.fullmatch(environ.get(name, ""))), None)
