import os
import shutil
import subprocess
from functools import cache

import pytest

from tests.drivers.harm import SONAMES
from tests.paths import PROGRAMS, system_library


@pytest.fixture(scope="session")
def command_of(build, tmp_path_factory):
    """`command_of("throws", "mpich")` runs a program of tests/programs/harm/, as a job of one rank."""

    def go_program(mpi):
        output = tmp_path_factory.mktemp("go") / "gopher"
        settings = {"CC": f"mpicc.{mpi}", "GOCACHE": str(tmp_path_factory.getbasetemp() / "go-cache")}
        subprocess.run(
            ["go", "build", "-o", output, PROGRAMS / "harm/gopher.go"], env=os.environ | settings, check=True
        )
        return output

    @cache
    def command(name, mpi):
        match name:
            case "gopher":
                return [go_program(mpi)]
            case "filtered":
                return [build("harm/filtered.c"), *command("ordinary", mpi)]
            case "throws":
                return [build("harm/throws.cc", compiler=f"mpicxx.{mpi}")]
            case "loads_later":
                plugin = build("harm/throws.cc", "-shared", "-fPIC", compiler=f"mpicxx.{mpi}")
                return [build("harm/loads_later.c", compiler=f"mpicc.{mpi}"), plugin]
            case "argobots":
                flags = [build("harm/abt_double.c", "-shared", "-fPIC")]
            case _:
                flags = ["-fexceptions"] * (name == "cancels")
        return [build(f"harm/{name}.c", *flags, compiler=f"mpicc.{mpi}")]

    return command


@pytest.fixture
def own_mpi(tmp_path):
    """The environment for a job of one rank on copies of the MPI libraries, which no other process maps."""
    folder = tmp_path / "lib"
    folder.mkdir()
    for soname in SONAMES.values():
        shutil.copy(system_library(soname), folder / soname)
    return {"LD_LIBRARY_PATH": str(folder), "OMPI_MCA_ess_singleton_isolated": "1", "OMPI_MCA_btl": "self"}
