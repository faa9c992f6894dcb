"""Interactive shells, PMI-2 and heterogeneous jobs, on two nodes of the real Slurm."""

import json
import os
import shlex
import subprocess

import pytest

from tests import harness
from tests.drivers.on_cue import barriers
from tests.harness import EBPF_TRACE, MPI, OMP, running
from tests.launch.test_per_rank import assert_whole
from tests.slurm import SRUN, Slurm

pytestmark = [pytest.mark.kernel, pytest.mark.slow]


@pytest.fixture(scope="module")
def slurm():
    with Slurm(nodes=2) as slurm:
        yield slurm


def test_an_srun_from_an_interactive_shell_has_one_tracer(slurm, build):
    program = build("barriers_at_once.c", compiler="mpicc.openmpi")
    inner = shlex.join(map(str, (*SRUN, "--overlap", "-n2", EBPF_TRACE, *MPI, "-o", "pty.json", "--", program)))
    typed = f"[ ! -t 0 ] || {{ env | grep PTY_PORT; {inner}; }}"
    shell = shlex.join(("srun", "-N1", "-n2", "--pty", "sh", "-c", typed))
    said = slurm.run("sh", "-c", 'script --quiet --return --command "$0" /dev/null </dev/null', shell)
    assert "SLURM_PTY_PORT=" in said and said.count("ebpf-trace: tracing") == 1, said
    [output] = slurm.work.glob("pty*")
    assert_whole(output, 2)


def test_pmi2_is_slurm_and_not_hydra(slurm, on_cue, gomp):
    tracer = (EBPF_TRACE, *OMP, "-o", "pmi2.json", "--")
    slurm.run("srun", "--mpi=pmi2", "-N1", "-n2", *tracer, "sh", "-c", 'echo call 3 | "$@"', "sh", on_cue, gomp)
    [output] = slurm.work.glob("pmi2*")
    profile = json.loads(output.read_text())
    ranks = sorted((each["rank"], each["launch"], barriers(each)) for each in profile["processes"])
    assert ranks == [(rank, f"{profile['job']}.0", (3, True)) for rank in range(2)]


def test_a_heterogeneous_job_is_one_job(slurm, on_cue, gomp):
    """Each component has an ID of its own. Either that or the first one's selects it."""
    # srun gives a line of its input to only one component, by chance. So each rank reads a FIFO.
    cues = [slurm.work / f"cue{rank}" for rank in range(4)]
    for cue in cues:
        os.mkfifo(cue)
        cue.chmod(0o666)
    rank = ("sh", "-c", 'exec "$@" <>"$0$SLURM_PROCID"', slurm.work / "cue", on_cue, gomp)
    parts = [("-n2", f"--nodelist={node}", *rank) for node in slurm.nodes]
    with running(*slurm.prefix, "srun", "--quiet", *parts[0], ":", *parts[1], stderr=subprocess.PIPE) as srun:
        assert all(srun.stdout.readline() for _ in range(4))
        first, second = sorted(slurm.run("squeue", "--noheader", "--format=%A").split(), key=int)
        for node, job in (("node1", first), ("node2", second)):
            slurm.run(EBPF_TRACE, "stuck", "--job", job, "--wait=0.1", "-o", "look.%h.json", node=node)
        with harness.attached("--job", first, *OMP, prefix=slurm.prefix_on("node2")) as tracing:
            for cue in cues:
                cue.write_text("call 10\nexit\n")
            srun.communicate()
            run = tracing.wait()
    assert sorted((each["job"], each["rank"], barriers(each)[0]) for each in run.processes) == [
        (first, 2, 10),
        (first, 3, 10),
    ]
    merged = json.loads(harness.printed("report", *slurm.work.glob("look.*"), "--format=json"))
    assert (merged["job"], merged["coverage"]) == (first, None)
    assert [each["rank"] for each in merged["processes"]] == [0, 1, 2, 3]
