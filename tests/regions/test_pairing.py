"""Nesting, pauses and limits, with markers that pair up and markers that do not."""

import json
import re
import subprocess
import urllib.request
from collections import Counter
from decimal import Decimal

import pytest

from tests.harness import EBPF_TRACE, attached, running, trace, until
from tests.regions.marked import calls_by_region, include, inexact, passes, regions

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]


@pytest.fixture
def program(build):
    return build("regions/scripted.c", "-fopenmp", "-pthread", f"-I{include()}")


@pytest.fixture
def script(program):
    def run(words, *options):
        done = trace(program, *words.split(), options=options or ["--exact"])
        assert done.status == 0, done.stderr
        return done

    return run


def test_calls_go_to_the_innermost_region(script):
    run = script("b [4 *step b [2 +solve 5 b b -solve ] -step ] +solve b -solve")
    [process] = run.processes
    assert passes(process) == {"step": 4, "step/solve": 8, "solve": 1}
    assert calls_by_region(process) == {"step": 4, "step/solve": 16, "solve": 1}
    found = regions(process)
    assert [path for path in found if found[path]["phase"]] == ["step"]
    assert found["step"]["total_ns"] > found["step/solve"]["total_ns"] > 8 * 5e6
    assert (inexact(process), process["unpaired_markers"], run.calls()) == (set(), 0, {"GOMP_barrier": 22})
    assert re.search(r"step/solve +8 ", run.stderr)


@pytest.mark.parametrize(
    ("words", "counts", "marked", "unpaired"),
    [
        ("+a -stray +b b -b -a -stray", {"a": 1, "a/b": 1}, set(), 2),
        ("[50 +a +leak -a +b b -b ]", {"a": 50, "a/leak": 50, "b": 50}, {"a/leak"}, 50),
        ("[100 +x +b b -b ]", {"x": 1, "x/b": 100}, {"x"}, 100),
        ("+a +b -a -b +b b -b", {"a": 1, "a/b": 1, "b": 1}, set(), 0),
        ("[100 +a ] +b b -b [100 -a ]", {"a": 100, "a/b": 1}, set(), 0),
        ("+a [3 { +b b -b +leak -a } ] -a 1200 [2 { } ] 1200", {"a": 1, "b": 3, "leak": 3}, {"leak"}, 6),
    ],
    ids=["stray-ends", "forgotten-end", "never-ended", "overlap", "recursion", "threads"],
)
def test_markers_that_do_not_nest_leave_other_regions_right(script, words, counts, marked, unpaired):
    run = script(words)
    [process] = run.processes
    assert (passes(process), inexact(process), process["unpaired_markers"]) == (counts, marked, unpaired)
    assert sum(calls_by_region(process).values()) == run.calls()["GOMP_barrier"]
    assert ("had no partner" in run.notes) == bool(unpaired)
    assert not any(run.profile["lost"].values())


def test_regions_that_call_each_other_keep_their_calls_and_never_fill_the_stack(script):
    [process] = script("+a b +b b b +a b b b -a -b -a").processes
    assert calls_by_region(process) == {"a": 1, "a/b": 2, "a/b/a": 3}
    run = script("[100 +x +y +b b -b ] [100 -y -x ]")
    [process] = run.processes
    assert sum(count for path, count in passes(process).items() if path.endswith("b")) == 100
    assert (sum(passes(process).values()), process["unpaired_markers"], run.profile["lost"]["too_deep"]) == (300, 0, 0)


def test_the_share_of_a_sampled_function_is_a_lower_bound(script):
    run = script("+polling [3000000 b ] -polling", "--max-overhead", "2")
    [region] = run.processes[0]["regions"]
    assert region["exact"] and not region["functions"][0]["exact"]
    assert re.search(r"In polling, at least \d+% is GOMP_barrier", run.stderr)


def test_time_is_neither_doubled_by_recursion_nor_cut_by_overlap(script):
    [process] = script("+whole +a +a 100 -a -a +c +d -c 100 -d -whole").processes
    time_ns = {path: region["total_ns"] for path, region in regions(process).items()}
    assert min(time_ns["whole/a"], time_ns["whole/c/d"]) > 100e6
    assert time_ns["whole/a"] + time_ns["whole/c/d"] < time_ns["whole"]


def test_regions_past_the_depth_limit_are_lost(script):
    names = [f"r{level}" for level in range(100)]
    run = script(" ".join([*(f"+{name}" for name in names), "b", *(f"-{name}" for name in names[::-1]), "+z b -z"]))
    [process] = run.processes
    assert passes(process) == {"/".join(names[:depth]): 1 for depth in range(1, 33)} | {"z": 1}
    assert (run.profile["lost"]["too_deep"], process["unpaired_markers"]) == (68, 0)


def test_a_name_for_each_step_cannot_take_the_tables(script):
    run = script("+kept -kept +outer #20000 -outer +kept b -kept")
    [process] = run.processes
    found = calls_by_region(process)
    assert (len(process["regions"]), found["kept"], found["outer/made up 253"]) == (256, 1, 1)
    assert found["outer"] == run.profile["lost"]["regions_full"] == 20000 - 254
    assert (run.profile["lost"]["details_full"], process["unpaired_markers"]) == (0, 0)


def test_ignoring_leaves_out_calls_regions_and_time(script):
    run = script("+a b ( b +hidden b -hidden 1000 ) b -a")
    [process] = run.processes
    assert (passes(process), calls_by_region(process), run.calls()) == ({"a": 1}, {"a": 2}, {"GOMP_barrier": 2})
    wall_ns = (run.profile["end_time"] - run.profile["start_time"]) * 1e9
    assert process["paused_ns"] > 1e9
    assert regions(process)["a"]["total_ns"] < process["observed_ns"] < wall_ns - 1e9
    assert "paused recording" in run.notes


def test_a_pause_never_hides_a_call_in_flight(program):
    with running(program, ".", "(", "w") as job:
        job.stdout.readline()
        with attached("-p", job.pid) as tracing:
            print(file=job.stdin)
            job.stdout.readline()
            [process] = tracing.stop().processes
    assert [call["name"] for call in process["in_flight"]] == ["GOMP_parallel"]
    assert process["paused_ns"] > 0


def test_metrics_and_the_profile_include_a_pass_under_way(program):
    with running(program, *["+early", ".", "-early", "+solve", "[3", "b", "]", "200", "."]) as job:
        job.stdout.readline()
        with attached("-p", job.pid, "--listen", "127.0.0.1:0") as tracing:
            print(file=job.stdin)
            job.stdout.readline()
            url = until(lambda: re.search(r"http://\S+", tracing.said()))[0]
            with urllib.request.urlopen(url) as answer:
                metrics = answer.read().decode()
            [process] = tracing.stop().processes
    assert float(re.search(r'_region_seconds_total\{region="solve".*\} (\S+)', metrics)[1]) >= 0.2
    assert re.search(r'_region_function_seconds_total\{function="GOMP_barrier",lib="omp",region="solve"', metrics)
    assert (passes(process), calls_by_region(process), inexact(process)) == ({"solve": 0}, {"solve": 3}, set())
    assert process["unpaired_markers"] == 1  # `early` began before tracing did.


def test_hot_markers_are_given_up_for_the_budget_and_marked(script):
    run = script("( [30000000 +hot -hot ] ) b", "--max-overhead", "2")
    [process] = run.processes
    assert "too often for the budget" in run.notes
    assert passes(process).get("hot", 0) < 3_000_000
    assert inexact(process) == passes(process).keys()
    assert run.calls() == {"GOMP_barrier": 1}  # The pause cannot outlast the marker that would have ended it.


@pytest.mark.parametrize(
    ("options", "counts", "calls"),
    [
        (["--no-regions"], {}, {"GOMP_barrier": 1}),
        (["--func", "GOMP_barrier"], {"a": 1}, {"GOMP_barrier": 1}),
        (["--lib", "mpi"], {"a": 1}, {}),
        (["--lib", "regions"], {"a": 1}, {}),
        (["--return-probes", "never"], {"a": 1}, {"GOMP_barrier": 1}),
        (["--links", "perf"], {"a": 1}, {"GOMP_barrier": 1}),
    ],
)
def test_regions_are_read_whatever_else_is_traced(script, options, counts, calls):
    run = script("+a b -a", *options)
    assert (passes(run.processes[0]), run.calls()) == (counts, calls)


def test_a_name_stays_text(program, tmp_path):
    names = ["\x1b[2J<script>", "größe" + "x" * 400, ""]
    run = trace(program, *(word for name in names for word in (f"+{name}", "b", f"-{name}")))
    assert passes(run.processes[0]) == {"\\x1b[2J<script>": 1, "größe" + "x" * 248: 1, "(unnamed)": 1}
    (tmp_path / "run.json").write_text(json.dumps(run.profile))
    page = subprocess.check_output([EBPF_TRACE, "report", tmp_path / "run.json", "--format", "html"], text=True)
    assert "&lt;script&gt;" in page and "<script>" not in page and "\x1b" not in run.stderr


def slices_of(path):
    return [event for event in json.loads(path.read_text(), parse_float=Decimal) if event["ph"] == "X"]


def test_the_timeline_has_each_pass_around_its_calls(script, tmp_path):
    timeline = tmp_path / "timeline.json"
    script("[3 *step +solve b ( 20 ) b -solve +leak -step ] { +thread } +last", "--exact", "--timeline", timeline)
    found = slices_of(timeline)
    kinds = Counter((each["cat"], each["name"], "cut_short" in each["args"]) for each in found)
    assert kinds == {
        **{("regions", "step", False): 3, ("regions", "solve", False): 3, ("omp", "GOMP_barrier", False): 6},
        **{("regions", "leak", True): 3, ("regions", "thread", True): 1, ("regions", "last", True): 1},
    }
    for inner, outer, times in (("GOMP_barrier", "solve", 2), ("solve", "step", 1), ("leak", "step", 1)):
        for around in (each for each in found if each["name"] == outer):
            start, end = around["ts"], around["ts"] + around["dur"]
            inside = [each for each in found if start <= each["ts"] <= each["ts"] + each["dur"] <= end]
            assert [each["tid"] for each in inside if each["name"] == inner] == [around["tid"]] * times
    assert json.loads(timeline.read_text())[-1]["args"] == {"recorded": 6, "dropped": 0, "regions": 11}


def test_the_timeline_has_a_slow_region_that_is_open_when_tracing_stops(program, tmp_path):
    timeline = tmp_path / "timeline.json"
    with running(program, *[".", "+open", "300", "+quick", "-quick", "."]) as job:
        job.stdout.readline()
        with attached("-p", job.pid, "--timeline", timeline, "--slower-than", "250ms") as tracing:
            print(file=job.stdin)
            job.stdout.readline()
            tracing.stop()
    assert [(each["name"], each["args"]) for each in slices_of(timeline)] == [("open", {"cut_short": 1})]
