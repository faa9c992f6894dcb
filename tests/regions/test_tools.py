"""Other tools' markers, on doubles: no registry has these tools."""

import pytest

from tests.harness import attached, running, trace
from tests.paths import PROGRAMS, marked
from tests.regions.marked import calls_by_region, inexact, passes

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

WITH_PHASES = [
    *("scorep", "scorep-by-name", "scorep-class", "scorep-rewind", "tau", "tau-timers", "tau-c++", "geopm"),
    "caliper-phases",
]
WITHOUT_PHASES = [
    "tau-strings",
    "tau-tasks",
    "extrae",
    "meric",
    "timeprof",
    "caliper",
    "caliper-classes",
    "caliper-loops",
]
WITH_PAUSES = ["scorep", "tau", "extrae", "meric"]


@pytest.fixture
def doubles(build):
    return build("regions/doubles/all.cc", "-shared", "-fPIC")


@pytest.fixture
def program(build, doubles):
    return build("regions/tools.cc", doubles, "-lgomp")


@pytest.fixture
def awkward(build, doubles):
    return build("regions/awkward.cc", doubles, "-lgomp")


def sites(*marks):
    return [f"unnamed at {marked('regions/awkward.cc', mark).removeprefix('regions/')}" for mark in marks]


def assert_steps_and_solves(run, step="step"):
    [process] = run.processes
    assert passes(process) == {step: 5, f"{step}/solve": 10}
    assert calls_by_region(process) == {f"{step}/solve": 30}
    assert (run.status, inexact(process), process["unpaired_markers"], process["unread_markers"]) == (0, set(), 0, {})


@pytest.mark.parametrize("tool", [*WITH_PHASES, *WITHOUT_PHASES])
def test_each_tools_markers_are_regions(program, tool):
    run = trace(program, tool)
    assert_steps_and_solves(run, "epoch" if tool == "geopm" else "step")
    assert [region["phase"] for region in run.processes[0]["regions"]] == [tool in WITH_PHASES, False]
    assert run.calls() == {"GOMP_barrier": 37 if tool in WITH_PAUSES else 30}


@pytest.mark.parametrize("tool", ["scorep", "scorep-by-name", "tau", "extrae"])
def test_markers_in_fortran(build, doubles, tool):
    run = trace(build("regions/tools.f90", doubles, "-lgomp"), tool, options=["--exact", "--obey-pauses"])
    assert_steps_and_solves(run)
    assert [region["phase"] for region in run.processes[0]["regions"]] == [tool != "extrae", False]
    assert run.calls() == {"GOMP_barrier": 30 if tool in WITH_PAUSES and tool != "tau" else 31}


@pytest.mark.parametrize("tool", WITH_PAUSES)
def test_pauses_are_obeyed_on_request(program, tool):
    assert trace(program, tool, options=["--exact", "--obey-pauses"]).calls() == {"GOMP_barrier": 30}


@pytest.mark.parametrize("options", [[], ["--return-probes", "never"], ["--links", "multi"]])
@pytest.mark.parametrize("tool", ["scorep", "tau-timers"])
def test_a_tool_that_is_linked_in(build, tool, options):
    program = build("regions/tools.cc", PROGRAMS / "regions/doubles/all.cc", "-lgomp")
    assert_steps_and_solves(trace(program, tool, options=["--exact", *options]))


def test_taus_outer_timer_has_its_name_and_a_gpus_does_not_nest_in_the_thread(program):
    [process] = trace(program, "tau-initialised").processes
    root = ".TAU application"
    assert passes(process) == {root: 1, f"{root}/step": 5, f"{root}/step/solve": 10}
    assert (inexact(process), process["unpaired_markers"]) == (set(), 0)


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


def test_filtered_regions_that_begin_by_name_stay_apart(awkward):
    [process] = trace(awkward, "filtered-begins").processes
    assert passes(process) == {"x_solve": 3, "x_solve/kept": 3, "x_solve/kept/x_halo": 3}
    assert calls_by_region(process) == {"x_solve": 3, "x_solve/kept/x_halo": 3}
    assert (inexact(process), process["unpaired_markers"]) == (set(), 0)


def test_filtered_regions_that_begin_by_their_handle_are_known_by_their_sites(awkward):
    run = trace(awkward, "filtered-enters")
    [process] = run.processes
    solve, halo = (f"kept/{site}" for site in sites("scorep_solve", "scorep_halo"))
    assert (passes(process), calls_by_region(process)) == ({"kept": 1, solve: 30, halo: 10}, {solve: 30, halo: 10})
    assert (inexact(process), process["unpaired_markers"]) == ({solve, halo}, 0)
    assert f"In what begins at {solve.split()[-1]}, " in run.stderr
    assert "are named after the place where they begin" in run.notes


@pytest.mark.parametrize(("state", "before"), [("absent", 0), ("absent", 77), ("idle", 77), (None, 0)])
def test_geopms_regions_stay_apart_whether_it_measures_or_not(awkward, state, before):
    [process] = trace(awkward, "geopm", str(before), env={"GEOPM_DOUBLE": state} if state else {}).processes
    solve, halo = sites("geopm_solve", "geopm_halo") if state else ("solve", "halo")
    assert passes(process) == calls_by_region(process) == {solve: 30, halo: 10}
    assert (inexact(process), process["unpaired_markers"]) == ({solve, halo} if state else set(), 0)


def test_markers_that_are_not_read_get_a_note(awkward):
    run = trace(awkward, "unread")
    [process] = run.processes
    assert (passes(process), inexact(process)) == ({"solve": 3}, set())
    assert process["unread_markers"] == {"Extrae_nevent": 3, "cali::Annotation::begin()": 3}
    assert "could not be read, so their regions are missing: Extrae_nevent, cali::Annotation::begin." in run.notes


def test_a_marker_whose_arguments_cannot_be_read_is_not_guessed(awkward):
    [process] = trace(awkward, "untouched").processes
    assert (passes(process), inexact(process)) == ({"event 1000": 1}, {"event 1000"})
    assert (list(process["unread_markers"].values()), process["unpaired_markers"]) == ([1], 0)


def test_pops_past_the_depth_limit_end_no_outer_region(awkward):
    run = trace(awkward, "recursion")
    [process] = run.processes
    paths = ["/".join((["odd", "even"] * 16)[:depth]) for depth in range(1, 33)]
    assert calls_by_region(process) == dict.fromkeys(paths, 1) | {paths[-1]: 9}
    assert (run.profile["lost"]["too_deep"], process["unpaired_markers"]) == (8, 0)
