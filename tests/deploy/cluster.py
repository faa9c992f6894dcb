"""An MPI job of two ranks on each of two Slurm nodes, whose calls wait for the test's cue."""

import json
import os
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.accounts import Accounts
from tests.deploy.layers import layered
from tests.harness import Run, await_idle_tracers, changed_bytes, until
from tests.slurm import SRUN, Slurm

BARRIERS = 25
RANKS = {"node1": [0, 1], "node2": [2, 3]}
HOOKS = ("Prolog=/usr/libexec/ebpf-trace/prolog", "Epilog=/usr/libexec/ebpf-trace/epilog")
_OVER_TCP = ("env", "OMPI_MCA_btl=self,tcp", "OMPI_MCA_btl_tcp_if_include=lo")


@contextmanager
def cluster(installed, *settings):
    """Slurm with ebpf-trace installed and the accounts of tests/accounts.py, whose home folder is `slurm.home`."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        accounts = Accounts(Path(folder))
        accounts.home.chmod(0o1777)
        with Slurm(*settings, nodes=len(RANKS), setup=[*layered(installed), *accounts.steps]) as slurm:
            slurm.home = accounts.home
            yield slurm


def submit(slurm, *command, options=(), user="untrusted"):
    """Returns the job's ID once each rank has printed a line."""
    job = slurm.submit(*_OVER_TCP, *SRUN, *command, options=("-N2", "--ntasks-per-node=2", *options), user=user)
    until(lambda: slurm.output(job).count("\n") >= 4 or slurm.state(job) in ("FAILED", "COMPLETED"))
    assert slurm.state(job) == "RUNNING" and "error" not in slurm.output(job), slurm.output(job) + slurm.logs()
    return job


def processes(slurm, *words, nodes=RANKS):
    """Those whose command line has these words."""
    found = []
    for process in (each for node in nodes for each in slurm.inits[node].children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            if set(map(str, words)) <= set(process.cmdline()):
                found.append(process)
    return found


class Job:
    def __init__(self, slurm, program, cue, wrapper=(), **keys):
        self._slurm, self._program, self._cue = slurm, program, cue
        self.id = submit(slurm, *wrapper, program, cue, **keys)

    def ranks(self):
        running = processes(self._slurm, self._program, self._cue)
        return [process for process in running if process.cmdline()[0] == str(self._program)]

    def await_probes(self):
        """For tracers that cannot be asked. One that has placed its probes is recording by the time it sleeps."""
        until(lambda: sum(bool(changed_bytes(rank.pid, "libmpi.so")) for rank in self.ranks()) == 4)
        await_idle_tracers()

    def finish(self):
        self._cue.touch()
        ending = self._slurm.wait(self.id), self._slurm.output(self.id)
        assert ending == ("COMPLETED", "ready\n" * 4), ending


def barriers(profile):
    """By rank. A profile is a file or its contents."""
    run = Run(0, "", "", json.loads(profile.read_text()) if isinstance(profile, Path) else profile)
    return {each["rank"]: run.rows(rank=each["rank"])["MPI_Barrier"]["calls"] for each in run.processes}


def all_barriers(*nodes):
    return {rank: BARRIERS for node in nodes or RANKS for rank in RANKS[node]}
