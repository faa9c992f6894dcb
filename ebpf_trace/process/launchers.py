"""The table of launchers: the names of their processes, and the variables that they set for a rank.

Everything that ebpf-trace knows about a launcher is here. To support another one, add a row.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from ebpf_trace.text import printable

SRUN = "srun"

_NUMBER = re.compile(r"[0-9]{1,9}")
_LAUNCH_PART_CHARS = 128


class Launcher(NamedTuple):
    """Where a field lists several variables for one number, the first that is set counts."""

    name: str
    programs: frozenset[str]
    """The names of its own processes, cut to the 15 bytes that the kernel keeps."""
    rank_variable: str
    size_variables: tuple[str, ...]
    local_size_variables: tuple[str, ...] = ()
    """How many ranks it started on this node."""
    node_count_variable: str = ""
    """If this is 1, all the ranks are on this node."""
    required_variables: tuple[str, ...] = ()
    """The rank variable counts only if one of these is a number too."""
    id_variables: tuple[tuple[str, ...], ...] = ()
    """The parts of the ID that it gives a launch. Each part lists its alternative variables."""
    address_variables: tuple[str, ...] = ()
    """Where the ranks of a launch meet. A launcher has these if its ID alone does not tell launches apart."""
    address_options: tuple[str, ...] = ()
    """The same, for a launcher that puts the address on its daemon's command line and in no variable."""
    terminal_variable: str = ""
    """Set when the launcher gives a rank a terminal, which it does for an interactive shell."""
    python_modules: frozenset[str] = frozenset()
    """The launcher's names under `python -m`."""

    def rank(self, environ: Mapping[str, str]) -> int | None:
        """None unless the environment is that of one of this launcher's ranks."""
        if self.rank_variable not in environ:
            return None
        rank, size = _number(environ, self.rank_variable), self.size(environ)
        if self.required_variables and _number(environ, *self.required_variables) is None:
            return None
        return rank if rank is not None and (size is None or rank < size) else None

    def size(self, environ: Mapping[str, str]) -> int | None:
        return _number(environ, *self.size_variables)

    def local_size(self, environ: Mapping[str, str]) -> int | None:
        if environ.get(self.node_count_variable) == "1":
            return self.size(environ)
        return _slurm_tasks_here(environ) if self is SLURM else _number(environ, *self.local_size_variables)

    def launch_id(self, environ: Mapping[str, str]) -> str | None:
        parts = (next((environ[name] for name in names if name in environ), "") for names in self.id_variables)
        return _joined(".", list(parts))

    def address(self, environ: Mapping[str, str], daemon_cmdline: Sequence[str]) -> str | None:
        options = dict(pairwise(daemon_cmdline))
        parts = [environ.get(name, "") for name in self.address_variables]
        return _joined(":", parts + [options.get(name, "") for name in self.address_options])


TORCHRUN = Launcher(
    "torchrun",
    frozenset({"torchrun", "pt_elastic"}),
    "RANK",
    ("WORLD_SIZE",),
    ("LOCAL_WORLD_SIZE",),
    required_variables=("WORLD_SIZE",),  # RANK alone could mean anything.
    id_variables=(("TORCHELASTIC_RUN_ID",),),  # It is "none" unless the user gives --rdzv-id.
    address_variables=("MASTER_ADDR", "MASTER_PORT"),
    python_modules=frozenset({"torch.distributed.run", "torch.distributed.launch"}),
)
JSM = Launcher(
    "jsrun",
    frozenset({"jsrun", "jsmd"}),
    "JSM_NAMESPACE_RANK",
    ("JSM_NAMESPACE_SIZE",),
    ("JSM_NAMESPACE_LOCAL_SIZE",),
    id_variables=(("LSB_JOBID",), ("PMIX_NAMESPACE",)),
)
OPEN_MPI = Launcher(
    "Open MPI",
    frozenset({"mpirun", "mpiexec", "mpirun.openmpi", "mpiexec.openmpi", "oshrun"})
    | {"orterun", "orted", "prterun", "prte", "prted"},
    "OMPI_COMM_WORLD_RANK",
    ("OMPI_COMM_WORLD_SIZE",),
    ("OMPI_COMM_WORLD_LOCAL_SIZE",),
    id_variables=(("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),),
)
PALS = Launcher(
    "PALS",
    frozenset({"palsd"}),
    "PALS_RANKID",
    ("PMI_SIZE",),
    ("PALS_LOCAL_SIZE",),
    id_variables=(("PALS_APID",),),
)
FLUX = Launcher(
    "Flux",
    frozenset({"flux-shell"}),
    "FLUX_TASK_RANK",
    ("FLUX_JOB_SIZE",),
    node_count_variable="FLUX_JOB_NNODES",
    id_variables=(("FLUX_JOB_ID_PATH", "FLUX_JOB_ID"),),  # An ID is unique only within one instance of Flux.
)
HYDRA = Launcher(
    "Hydra",
    frozenset({"mpirun", "mpiexec", "mpirun.mpich", "mpiexec.mpich", "mpiexec.hydra", "hydra_pmi_proxy"}),
    "PMI_RANK",
    ("PMI_SIZE",),
    ("MPI_LOCALNRANKS",),
    id_variables=(("I_MPI_HYDRA_UUID",),),  # Only Intel MPI's Hydra sets it.
    # mpiexec gives the proxy on every node the same host and port to connect back to. MPI_Comm_spawn raises the pgid.
    address_options=("--control-port", "--pgid"),
)
SLURM = Launcher(
    "Slurm",
    frozenset({SRUN, "slurmstepd"}),
    "SLURM_PROCID",
    ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
    node_count_variable="SLURM_STEP_NUM_NODES",
    # A batch script has SLURM_PROCID=0 and no step. The interactive and extern steps have IDs of ten digits.
    required_variables=("SLURM_STEP_ID", "SLURM_STEPID"),
    id_variables=(("SLURM_JOB_ID", "SLURM_JOBID"), ("SLURM_STEP_ID", "SLURM_STEPID")),
    terminal_variable="SLURM_PTY_PORT",
)
PMIX = Launcher("PMIx", frozenset(), "PMIX_RANK", (), id_variables=(("PMIX_NAMESPACE",),))
"""Any other launcher that speaks PMIx. The protocol has no variable for a size."""

LAUNCHERS = (TORCHRUN, OPEN_MPI, JSM, FLUX, PALS, HYDRA, SLURM, PMIX)
"""Innermost first, as they usually nest. The order decides only where the process tree does not.

Flux comes before PALS because on a Cray it sets PALS's variables too.
"""


def launchers_named_by(environ: Mapping[str, str]) -> dict[Launcher, int]:
    """The rank that each launcher's variables give, without those that another launcher set to speak its protocol.

    Many set PMIx's variables. Slurm with --mpi=pmi2, Flux and PALS set Hydra's, except for its local size.
    """
    ranks = {each: rank for each in LAUNCHERS if (rank := each.rank(environ)) is not None}
    if HYDRA in ranks and HYDRA.local_size(environ) is None:
        size = HYDRA.size(environ)
        if any(ranks.get(each) == ranks[HYDRA] and each.size(environ) == size for each in (SLURM, FLUX, PALS)):
            del ranks[HYDRA]
    return {each: rank for each, rank in ranks.items() if each is not PMIX} or ranks


def launchers_running(comm: str, cmdline: Sequence[str] = ()) -> list[Launcher]:
    """The launchers that a process with this name and command line may be a part of."""
    return [each for each in LAUNCHERS if comm in each.programs or not each.python_modules.isdisjoint(cmdline[:4])]


def _number(environ: Mapping[str, str], *names: str) -> int | None:
    return next((int(environ[name]) for name in names if _NUMBER.fullmatch(environ.get(name, ""))), None)


def _joined(separator: str, parts: Sequence[str]) -> str | None:
    return separator.join(printable(part[:_LAUNCH_PART_CHARS]) for part in parts if part) or None


def _slurm_tasks_here(environ: Mapping[str, str]) -> int | None:
    """Slurm lists the tasks of all nodes. "4(x2),3" means four tasks on each of two nodes, and three on the next."""
    node = _number(environ, "SLURM_NODEID")
    if node is None:
        return None
    for tasks, nodes in re.findall(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return None
