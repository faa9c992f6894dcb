"""GROMACS must keep its return addresses, and libgomp's GOMP_parallel ends in a tail call."""

import json
import os
import subprocess

import psutil
import pytest

from tests.harness import ENVIRONMENT, OMP, PATIENCE_S, Run, changed_bytes, mpirun, started, trace

pytestmark = [pytest.mark.kernel, pytest.mark.slow]

STEPS = 100
TOPOLOGY = """\
#include "oplsaa.ff/forcefield.itp"
#include "oplsaa.ff/spce.itp"
[ system ]
water
[ molecules ]
SOL 216
"""
PARAMETERS = f"nsteps = {STEPS}\ndt = 0.001\nrcoulomb = 0.6\nrvdw = 0.6\ncoulombtype = reaction-field\n"
MDRUN = ("mdrun", "-pin", "off", "-notunepme", "-reprod")


@pytest.fixture
def water(tmp_path):
    """A folder with the input for a box of 216 water molecules."""
    (tmp_path / "topol.top").write_text(TOPOLOGY)
    (tmp_path / "grompp.mdp").write_text(PARAMETERS)
    command = ["gmx", "grompp", "-c", "/usr/share/gromacs/top/spc216.gro", "-maxwarn", "2"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    return tmp_path


def check_regions(process):
    assert process["timing"] == "exits"
    [opener] = [row for row in process["functions"] if row["name"] == "GOMP_parallel"]
    assert opener["calls"] > STEPS and (opener["untimed_calls"], opener["exact"]) == (0, True)
    assert sum(region["calls"] for region in process["parallel_regions"]) == opener["calls"]


def test_with_mpi(water):
    command, result = mpirun("openmpi", "gmx_mpi", *MDRUN, "-ntomp", "2"), water / "confout.gro"
    subprocess.run(command, cwd=water, env=ENVIRONMENT, check=True, capture_output=True)
    untraced = result.read_text()
    result.unlink()
    run = trace(*command, cwd=water)
    assert (run.status, result.read_text()) == (0, untraced), run.stderr
    for rank in (0, 1):
        check_regions(run.process(rank=rank))
        exchange = run.rows(rank=rank)["MPI_Sendrecv"]
        assert exchange["calls"] > STEPS and not exchange["untimed_calls"]


def test_four_threads_on_two_cpus(water):
    """The library is stripped, so a region's body is probed only some time after the region has first run."""
    cpus = sorted(os.sched_getaffinity(0))[:2]
    endless = ["gmx", *MDRUN, "-ntmpi", "1", "-ntomp", "4", "-nsteps", "-1", "-v", "-stepout", str(STEPS)]
    command, profile = ["taskset", "-c", ",".join(map(str, cpus)), *endless], water / "profile.json"
    with started(*command, options=(*OMP, "-o", profile), cwd=water, stdout=subprocess.DEVNULL) as supervisor:
        progress = (line for line in supervisor.stderr if line.startswith("step "))
        next(progress)
        [gmx] = [each for each in psutil.Process(supervisor.pid).children(recursive=True) if each.name() == "gmx"]
        next(line for line in progress if changed_bytes(gmx.pid, "libgromacs"))
        next(progress), next(progress)
        gmx.terminate()
        _, stderr = supervisor.communicate(timeout=PATIENCE_S)
    run = Run(supervisor.returncode, "", stderr, json.loads(profile.read_text()))
    process = run.process(comm="gmx")
    check_regions(process)
    assert max(len(region["thread_ns"]) for region in process["parallel_regions"]) == 4
    assert run.findings["omp_oversubscribed"]["evidence"] == {"threads": 4, "cpus": len(cpus)}
