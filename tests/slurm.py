"""Debian's real Slurm for a test: munged, slurmctld and slurmd, in network, mount, host-name and PID namespaces.

Nothing outside can reach it, and all that it starts ends with it. A process joins it through `Slurm.prefix`. Its nodes
share only the network and the files, so a process on one sees none of another's.
"""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests import harness

NODE = "node1"
CPUS = 8
USER = "nobody"
SRUN = ("srun", "--mpi=pmix")
"""Starts programs that were built with Open MPI."""

_SETTINGS = """
ClusterName=test
SlurmctldHost={node}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool/%n
TmpFS={folder}/spool/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
MessageTimeout=60
ReturnToService=2
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""

_NETWORK = """
ip link set lo up
# Slurm resolves with AI_ADDRCONFIG, for which 127.0.0.1 alone is no network.
ip address add 127.0.0.2/8 dev lo
mungekey --create --keyfile {folder}/munge.key
"""

# The shell stays, as the first process of the namespace, until its input closes.
_BOOT = """
set -e
hostname {node}
for private in /run /dev/shm; do mount -t tmpfs tmpfs $private; done
chmod 755 /run
{setup}
mount --bind {folder}/hosts /etc/hosts
mkdir -m 755 /run/munge {folder}/spool/{node}
munged --force --key-file {folder}/munge.key --log-file {folder}/munged.{node}.log --seed-file /run/munge/seed
{controller}
slurmd -N {node}
echo up
read -r _ || true
"""


class Slurm:
    """`with Slurm() as slurm:`. Each argument is one more line of slurm.conf.

    PIDs inside differ from those outside: run ebpf-trace inside too, as in
    `harness.trace(*SRUN, "-n2", program, prefix=slurm.prefix)`.
    """

    def __init__(self, *settings: str, nodes: int = 1, setup: Sequence[str] = ()) -> None:
        """`setup` is shell commands for root to run on each node, before its daemons start."""
        self._settings = settings
        self._setup = setup
        self.nodes = [f"node{number + 1}" for number in range(nodes)]

    def __enter__(self) -> "Slurm":
        path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
        for program in ("munged", "slurmctld", "slurmd", "sbatch", "ip"):
            if not shutil.which(program, path=path):
                pytest.skip(f"{program} is not installed: run `make setup`")
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
            self._configure()
            variables = {"PATH": path, "SLURM_CONF": str(self.folder / "slurm.conf")}
            variables["OMPI_MCA_oob_tcp_if_include"] = "lo"  # mpirun passes over loopback unless told.
            self.inits: dict[str, psutil.Process] = {}
            """The first process of each node."""
            self._variables = variables
            for node in self.nodes:
                self._boot(node, stack)
            self.prefix = self.prefix_on(NODE)
            """Runs a command inside, as root and as a child of nsenter, which passes on no signal."""
            harness.until(lambda: self.run("sinfo", "--noheader", "--format=%t") == "idle")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _boot(self, node: str, stack: ExitStack) -> None:
        if node == NODE:
            network, setup, controller = ("unshare", "--net"), [_NETWORK.format(folder=self.folder)], "slurmctld"
        else:
            network, setup, controller = ("nsenter", f"--target={self.inits[NODE].pid}", "--net"), [], ""
        setup_text = "\n".join([*setup, *self._setup])
        script = _BOOT.format(node=node, folder=self.folder, setup=setup_text, controller=controller)
        namespaces = ("--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child")
        boot = (*network, "unshare", *namespaces, "bash", "-c", script)
        unshare = stack.enter_context(harness.running(*boot, env=self._variables))
        stack.callback(unshare.communicate)
        assert unshare.stdout.readline() == "up\n", self.logs()
        [self.inits[node]] = psutil.Process(unshare.pid).children()

    def _configure(self) -> None:
        self.folder.chmod(0o755)
        self.work = self.folder / "work"
        """Where commands and jobs run. Every user may write to it."""
        for name, mode in (("state", 0o755), ("spool", 0o755), ("work", 0o1777)):
            (self.folder / name).mkdir()
            (self.folder / name).chmod(mode)
        nodes = "\n".join(
            f"NodeName={node} NodeAddr=127.0.0.1 Port={port} CPUs={CPUS}" for port, node in enumerate(self.nodes, 6818)
        )
        settings = _SETTINGS.format(node=NODE, folder=self.folder, nodes=nodes) + "\n".join(self._settings) + "\n"
        for name, text in (("slurm.conf", settings), ("hosts", f"127.0.0.1 localhost {' '.join(self.nodes)}\n")):
            (self.folder / name).write_text(text)
            (self.folder / name).chmod(0o644)

    def prefix_on(self, node: str) -> tuple[str, ...]:
        return (
            *("nsenter", f"--target={self.inits[node].pid}", "--net", "--mount", "--uts", "--pid", f"--wd={self.work}"),
            *("env", *(f"{name}={value}" for name, value in self._variables.items())),
        )

    def prefix_as(self, user: str, node: str = NODE) -> tuple[str, ...]:
        group = subprocess.check_output([*self.prefix, "id", "-g", user], text=True).strip()
        rights = ("setpriv", f"--reuid={user}", f"--regid={group}", "--init-groups")
        return (*self.prefix_on(node), *rights, "env", f"HOME={self.work}", f"USER={user}")

    def run(self, *command: object, user: str = "root", node: str = NODE) -> str:
        """The output of a command that must succeed."""
        with harness.running(*self.prefix_as(user, node), *command, stderr=subprocess.PIPE) as process:
            stdout, stderr = process.communicate(timeout=harness.PATIENCE_S)
        assert process.returncode == 0, stderr + self.logs()
        return stdout.strip()

    def submit(self, *command: object, options: tuple[str, ...] = ("-n2",), user: str = USER) -> str:
        """Hands a command to sbatch, and returns the job's ID."""
        script = shlex.join(map(str, command))
        return self.run("sbatch", "--parsable", *options, f"--wrap={script}", user=user)

    def output(self, job: str) -> str:
        """What a submitted job has printed so far."""
        path = self.work / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def state(self, job: str) -> str:
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")

    def wait(self, job: str) -> str:
        """For the job and its epilog to end. Returns its state, such as COMPLETED."""
        going = ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING")
        return harness.until(lambda: (state := self.state(job)) not in going and state)

    def logs(self) -> str:
        return "".join(f"\n{log.name}:\n{log.read_text()[-2000:]}" for log in sorted(self.folder.glob("*.log")))
