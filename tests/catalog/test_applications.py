"""Debian's LAMMPS and HPC Challenge, against a PMPI tool that counts the same run from inside."""

from pathlib import Path

import pytest

from tests.catalog.ledgers import table, traced
from tests.harness import mpirun

pytestmark = [pytest.mark.kernel, pytest.mark.slow]


def check_against_the_tool(build, folder, *command):
    tool = build("pmpi_counter.c", "-shared", "-fPIC", compiler="mpicc.openmpi")
    run = traced(folder, *mpirun("openmpi", "env", f"LD_PRELOAD={tool}", *command), env={"OMP_NUM_THREADS": "1"})
    for rank in (0, 1):
        lines = map(str.split, (folder / f"counted.{rank}").read_text().splitlines())
        counted = {name: (int(calls), None if size == "-1" else int(size)) for name, calls, size in lines}
        assert counted["MPI_Send"][1] > 1_000_000
        assert table(run.process(rank=rank), "mpi") == counted
    return run


def test_lammps(build, tmp_path):
    run = check_against_the_tool(build, tmp_path, "lmp", "-in", "/usr/share/lammps/examples/melt/in.melt")
    assert "Total wall time" in run.stdout


def test_hpc_challenge(build, tmp_path):
    settings = Path("/usr/share/doc/hpcc/examples/_hpccinf.txt").read_text().splitlines()
    settings[5], settings[10] = "500 Ns", "1 Ps"
    (tmp_path / "hpccinf.txt").write_text("\n".join(settings) + "\n")
    check_against_the_tool(build, tmp_path, "hpcc")
    assert "Success=1" in (tmp_path / "hpccoutf.txt").read_text()
