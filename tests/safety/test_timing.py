"""Who keeps return probes, and what `--return-probes never` gives."""

import re
import subprocess

import pytest

from tests.drivers.harm import CALLS, FEW, LINKS, counted, ready, untraced
from tests.harness import ENVIRONMENT, attached, mpirun, trace

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

MELT = "/usr/share/lammps/examples/melt/in.melt"


@pytest.mark.slow
def test_lammps_keeps_its_timing_and_its_results(tmp_path):
    def results(output):
        return re.search(r"^ *Step .*?(?=^Loop time)", output, re.MULTILINE | re.DOTALL)[0]

    command = mpirun("openmpi", "lmp", "-in", MELT, "-log", "none")
    run = trace(*command, cwd=tmp_path)
    assert run.status == 0, run.stderr
    assert results(run.stdout) == results(subprocess.check_output(command, cwd=tmp_path, env=ENVIRONMENT, text=True))
    for rank in (0, 1):
        rows = run.rows(rank=rank)
        assert run.process(rank=rank)["timing"] == "return"
        assert rows["MPI_Send"]["calls"] > 250 and rows["MPI_Send"]["total_ns"] > 0
        assert not any(row["untimed_calls"] for row in rows.values())


def test_exceptions_that_stay_inside_an_openmp_region_need_no_precaution(build):
    run = trace(build("harm/catches.cc", "-fopenmp"))
    assert (run.stdout, run.status) == ("30\n", 0)
    row = run.rows(timing="return")["GOMP_parallel"]
    assert (row["calls"], row["untimed_calls"]) == (10, 0)


@pytest.mark.parametrize("links", LINKS)
def test_never_saves_a_program_whose_risk_cannot_be_seen(build, own_mpi, links):
    command = [build("harm/hides_throw.c", build("harm/thrower.cc", "-shared", "-fPIC"), compiler="mpicc.openmpi")]

    def under(choice):
        options = ("--links", links, "--return-probes", choice, *FEW)
        with ready(command, own_mpi) as job, attached("-p", job.pid, *options) as tracing:
            return job.finish(), tracing.wait()

    outcome, run = under("never")
    assert outcome == untraced(command, own_mpi) != under("auto")[0]
    assert counted(run, timing="exits") == CALLS
    send, barrier = (run.rows(timing="exits")[name] for name in CALLS)
    assert (send["untimed_calls"], send["total_ns"]) == (10, None)
    assert barrier["untimed_calls"] == 0 < barrier["total_ns"]
