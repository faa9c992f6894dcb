"""Markers on the real LIKWID, Kokkos, ROCTx, NVTX and MPIs, and on doubles of their other builds."""

import re

import pytest

from tests import debian13, wheels
from tests.harness import MPIS, attached, mpirun, running, trace
from tests.paths import PROGRAMS, marked
from tests.regions.marked import calls_by_region, inexact, passes, regions

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

SOLVE = "step/a name too long to lie in the string"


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


@pytest.mark.parametrize("sections", [[], ["section"]])
def test_kokkos(build, sections):
    program = build("regions/kokkos.cc", "-I/usr/include/trilinos", "-ltrilinos_kokkoscore", "-fopenmp")
    run = trace(program, *sections)
    [process] = run.processes
    assert (passes(process), calls_by_region(process)) == ({"step": 5, SOLVE: 10}, {SOLVE: 30})
    assert (inexact(process), process["unpaired_markers"]) == (set(), 0)
    assert sum(process["unread_markers"].values()) == len(sections)
    assert ("missing: Kokkos::Profiling::startSection." in run.notes) == bool(sections)


@pytest.mark.parametrize("flags", [["-O0"], ["-O2"], ["-D_GLIBCXX_USE_CXX11_ABI=0"], ["-DLIBCXX"]])
def test_a_double_of_kokkos_that_is_linked_in(build, flags):
    program = build("regions/kokkos.cc", PROGRAMS / "regions/doubles/kokkos.cc", "-DDOUBLE", *flags, "-lgomp")
    [process] = trace(program).processes
    step, solve = "step", SOLVE
    if "-DLIBCXX" in flags:
        step, inner = (f"unnamed at {marked('regions/kokkos.cc', mark)[8:]}" for mark in ("step", "solve"))
        solve = f"{step}/{inner}"
    assert (passes(process), calls_by_region(process)) == ({step: 5, solve: 10}, {solve: 30})
    assert process["unpaired_markers"] == 0


def with_roctx(build, is_real=True):
    if is_real:
        [library] = debian13.unpacked("libroctx64-4").glob("usr/lib/*/libroctx64.so.4")
    else:
        library = build("regions/doubles/rocprofiler_roctx.c", "-shared", "-fPIC")
    return build("regions/roctx.c", library, f"-Wl,-rpath,{library.parent}", "-lgomp")


@pytest.mark.parametrize("is_real", [True, False], ids=["roctracer", "double-of-rocprofiler-sdk"])
def test_roctx(build, is_real):
    [process] = trace(with_roctx(build, is_real)).processes
    inside = {"step/solve": 5, "step/copy": 5, "step/copy/pack": 5}
    assert (passes(process), calls_by_region(process)) == ({"step": 5, **inside}, inside)
    assert (inexact(process), process["unpaired_markers"]) == (set(), 0)


def test_a_roctx_range_that_another_thread_stops_is_marked_while_the_job_runs(build):
    with running(with_roctx(build), "wait") as job:
        job.stdout.readline()
        with attached("-p", job.pid) as tracing:
            print(file=job.stdin)
            job.stdout.readline()
            [process] = tracing.stop().processes
    assert (passes(process)["step/copy"], inexact(process), process["unpaired_markers"]) == (5, {"handed over"}, 1)


@pytest.mark.parametrize("is_inlined", [True, False])
def test_nvtx_is_read_unless_it_is_inlined_and_then_gets_a_note(build, is_inlined):
    [include] = wheels.installed("nvtx").glob("lib/*/site-packages/nvidia/*/include")
    run = trace(build("regions/nvtx.c", f"-I{include}", "-O2" if is_inlined else "-O0", "-lgomp"))
    assert calls_by_region(run.processes[0]) == ({} if is_inlined else {"step": 3})
    assert ("missing: inlined nvtxRangePushA." in run.notes) == is_inlined


def test_a_double_of_pytorchs_copy_of_nvtx(build):
    [process] = trace(build("regions/nvtx_double.cc", "-O2", "-fopenmp", compiler="g++")).processes
    assert passes(process) == {"step": 3, "step/inner": 6}
    assert calls_by_region(process) == {"step": 6, "step/inner": 6}
    assert process["unpaired_markers"] == 0
