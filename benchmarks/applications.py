"""The jobs that the benchmarks run, each for a problem size."""

import re
import subprocess
from collections.abc import Callable
from pathlib import Path

from benchmarks.bench import MPICC, Bench, Unmeasurable, require
from benchmarks.jobs import Job
from tests.harness import mpirun

Application = Callable[[int], Job]
ENDLESS = 2_000_000_000
"""With this size, a steady job goes on until it is ended, and reports its progress about every 25 ms."""

_MELT = Path("/usr/share/lammps/examples/melt/in.melt")
_HPCC_INPUT = Path("/usr/share/doc/hpcc/examples/_hpccinf.txt")
_WATER = Path("/usr/share/gromacs/top/spc216.gro")
_TOPOLOGY = """\
#include "oplsaa.ff/forcefield.itp"
#include "oplsaa.ff/spce.itp"
[ system ]
water
[ molecules ]
SOL 1728
"""
_DYNAMICS = "dt = 0.002\ncoulombtype = PME\ntcoupl = v-rescale\ntc-grps = system\ntau-t = 1\nref-t = 300\nld-seed = 1\n"


def _example(path: Path) -> str:
    if not path.exists():
        raise Unmeasurable(f"{path} is not installed: run `make setup`")
    return path.read_text()


def lammps(bench: Bench) -> Application:
    def job(steps: int) -> Job:
        folder = bench.folder()
        reports = "thermo 40\nthermo_modify flush yes\n" * (steps == ENDLESS)
        (folder / "in.melt").write_text(re.sub(r"(?m)^run\s+\d+", f"{reports}run {steps}", _example(_MELT)))
        command = mpirun("openmpi", require("lmp"), "-in", "in.melt", "-log", "none")
        return Job(bench, command, folder, progress=r"\n *\d+0 ")

    return job


def gromacs(bench: Bench) -> Application:
    """1,728 water molecules, with PME. Whatever adapts to timings is off, so that each run does the same work."""
    folder, gmx = bench.folder(), require("gmx_mpi")
    for name, text in (("cell.gro", _example(_WATER)), ("topol.top", _TOPOLOGY), ("grompp.mdp", _DYNAMICS)):
        (folder / name).write_text(text)
    for step in ("genconf -f cell.gro -nbox 2 2 2 -o conf.gro", "grompp -maxwarn 2"):
        subprocess.run([require("gmx"), *step.split()], cwd=folder, check=True, capture_output=True)
    options = ("-nobackup", "-noconfout", "-ntomp", 1, "-pin", "off", "-notunepme", "-dlb", "no")

    def job(steps: int) -> Job:
        reports = ("-v", "-stepout", 10) * (steps == ENDLESS)
        command = mpirun("openmpi", gmx, "mdrun", *options, *reports, "-nsteps", steps)
        return Job(bench, command, folder, progress=r"step \d")

    return job


def hpcc(bench: Bench) -> Application:
    def job(order: int) -> Job:
        folder = bench.folder()
        text = re.sub(r"(?m)^\d+(?=\s+Ns$)", str(order), _example(_HPCC_INPUT))
        (folder / "hpccinf.txt").write_text(re.sub(r"(?m)^\d+(?=\s+Ps$)", "1", text))
        return Job(bench, mpirun("openmpi", require("hpcc")), folder)

    return job


def short_regions(bench: Bench) -> Application:
    program = bench.build("short_regions.c", "-fopenmp")
    return lambda steps: Job(bench, [program, steps], program.parent, {"OMP_NUM_THREADS": "2"}, progress="step")


def polls(bench: Bench) -> Application:
    program = bench.build("polls.c", compiler=MPICC)
    report = r"Loop time of (\S+), usual (\S+), CPU time of (\S+)"
    return lambda calls: Job(bench, mpirun("openmpi", program, calls), program.parent, report=report)
