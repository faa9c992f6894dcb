"""Other tools' markers: LIKWID's on the real library, MPI_Pcontrol on real MPIs, and the rest on a double."""

import re

import pytest

from tests.harness import MPIS, attached, mpirun, running, trace
from tests.paths import PROGRAMS
from tests.regions.marked import calls_by_region, inexact, passes, regions

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

WITH_PHASES = ["scorep", "scorep-by-name", "tau", "tau-timers", "tau-c++", "geopm"]
WITH_PAUSES = ["scorep", "tau", "extrae", "meric"]


@pytest.fixture
def program(build):
    double = build("regions/tools_double.cc", "-shared", "-fPIC")
    return build("regions/tools.cc", double, "-lgomp")


@pytest.mark.parametrize("tool", [*WITH_PHASES, "extrae", "meric", "timeprof", "caliper"])
def test_each_tools_markers_are_regions(program, tool):
    run = trace(program, tool)
    [process] = run.processes
    step = "epoch" if tool == "geopm" else "step"
    assert passes(process) == {step: 5, f"{step}/solve": 10}
    assert calls_by_region(process) == {f"{step}/solve": 30}
    assert [region["phase"] for region in process["regions"]] == [tool in WITH_PHASES, False]
    assert (inexact(process), process["unpaired_markers"]) == (set(), 0)
    assert run.calls() == {"GOMP_barrier": 37 if tool in WITH_PAUSES else 30}


@pytest.mark.parametrize("tool", WITH_PAUSES)
def test_pauses_are_obeyed_on_request(program, tool):
    assert trace(program, tool, options=["--exact", "--obey-pauses"]).calls() == {"GOMP_barrier": 30}


@pytest.mark.parametrize("options", [[], ["--return-probes", "never"], ["--links", "multi"]])
@pytest.mark.parametrize("tool", ["scorep", "tau-timers"])
def test_a_tool_that_is_linked_in(build, tool, options):
    program = build("regions/tools.cc", PROGRAMS / "regions/tools_double.cc", "-lgomp")
    [process] = trace(program, tool, options=["--exact", *options]).processes
    assert (passes(process), process["unpaired_markers"]) == ({"step": 5, "step/solve": 10}, 0)


@pytest.mark.parametrize(
    ("tool", "path"),
    [("scorep-by-name", "step/handle {}"), ("geopm", "epoch/handle {}"), ("extrae", "event 1000/event 2000")],
)
def test_a_name_from_before_tracing_shows_as_its_handle(program, tool, path):
    with running(program, tool, "wait") as job:
        handle = job.stdout.readline().strip()
        with attached("-p", job.pid) as tracing:
            print(file=job.stdin)
            [process] = tracing.wait().processes
    assert calls_by_region(process) == {path.format(handle): 30}


@pytest.mark.parametrize("obeying", [False, True])
@pytest.mark.parametrize("mpi", MPIS)
def test_likwid_and_pcontrol_in_an_mpi_job(build, mpi, obeying):
    program = build("regions/likwid_mpi.c", "-llikwid", compiler=f"mpicc.{mpi}")
    run = trace(*mpirun(mpi, program), options=["--exact", *["--obey-pauses"] * obeying])
    for rank in (0, 1):
        process = run.process(rank=rank)
        assert passes(process) == {"step": 10, "step/solve": 10, "step/untouched": 10}
        assert calls_by_region(process, "MPI_Allreduce") == {"step/solve": 10}
        assert calls_by_region(process, "MPI_Bcast") == {"step/untouched": 10}
        assert run.rows(rank=rank)["MPI_Barrier"]["calls"] == (2 if obeying else 6)
    waiting = regions(run.process(rank=0))["step/solve"]
    assert waiting["total_ns"] > waiting["functions"][0]["total_ns"] > 100e6
    assert re.search(r"^In solve, \d+% is MPI_Allreduce\.$", run.stderr, re.MULTILINE), run.stderr


def test_likwid_from_fortran(build):
    [process] = trace(build("regions/likwid.f90", "-llikwid")).processes
    assert passes(process) == {"solve": 3}


def test_nvtx_ranges_are_regions(build):
    [process] = trace(build("regions/nvtx_double.cc", "-O2", "-fopenmp", compiler="g++")).processes
    assert passes(process) == {"step": 3, "step/inner": 6}
    assert calls_by_region(process) == {"step": 6, "step/inner": 6}
    assert process["unpaired_markers"] == 0
