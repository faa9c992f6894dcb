"""What the kernel's return probes assume about a thread's stack, and programs that break each assumption."""

import subprocess

import pytest

from ebpf_trace.kernel.constants import MAX_DEPTH
from tests.harness import OMP, trace

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]


def play(build, trick, links):
    """The rows of `outer` and `inner`, once it is clear that the program was not harmed."""
    program = build("harm/stack_tricks.c")
    options = ("--exact", "--links", links, "--return-probes", "always", "--probe", f"{program}:outer,inner")
    run = trace(program, trick, options=options)
    assert (run.stdout, run.status) == (subprocess.check_output([program, trick], text=True), 0)
    [process] = [each for each in run.processes if each["functions"]]
    rows = {row["name"]: row for row in process["functions"]}
    assert (rows["outer"]["calls"], rows["outer"]["exact"]) == (3, True)
    return rows["outer"], rows["inner"], process


@pytest.mark.parametrize(("trick", "calls", "untimed"), [("alternate_stack", 14, 9), ("alternate_stack_jump", 8, 3)])
def test_a_session_link_leaves_a_handler_on_an_alternate_stack_alone(build, trick, calls, untimed):
    outer, inner, _ = play(build, trick, "session")
    assert (inner["calls"], inner["untimed_calls"], inner["exact"], outer["untimed_calls"]) == (calls, untimed, True, 0)


@pytest.mark.parametrize("links", ["session", "multi"])
@pytest.mark.parametrize(
    ("trick", "calls", "untimed"), [("shallow_jump", 20, 15), ("forks", 5, 0), ("vforks", 5, 0), ("same_stack", 14, 0)]
)
def test_counts_stay_exact(build, links, trick, calls, untimed):
    outer, inner, _ = play(build, trick, links)
    assert (inner["calls"], inner["untimed_calls"], inner["exact"], outer["untimed_calls"]) == (calls, untimed, True, 0)


@pytest.mark.parametrize("links", ["session", "multi"])
@pytest.mark.parametrize("trick", ["deep", "deep_jump"])
def test_calls_past_the_depth_limits_are_marked(build, links, trick):
    outer, inner, _ = play(build, trick, links)
    assert (inner["calls"], inner["exact"], outer["untimed_calls"]) == (3 * (MAX_DEPTH - 1) + 5, False, 0)


@pytest.mark.parametrize("links", ["session", "multi"])
def test_a_thread_may_exit_inside_a_call(build, links):
    _, inner, process = play(build, "thread_exits", links)
    assert inner["calls"] + len(process["in_flight"]) == 8


@pytest.mark.slow
def test_a_fortran_backtrace_is_whole_only_without_return_probes(build):
    program = build("harm/out_of_bounds.f90", "-fopenmp", "-fcheck=bounds", "-O0")

    def frames(stderr):
        return [line.rpartition(" in ")[2] for line in stderr.splitlines() if line.startswith("#")]

    untraced = subprocess.run([program], capture_output=True, text=True)
    whole = frames(untraced.stderr)
    assert untraced.returncode == 2 and "main" in whole
    run = trace(program, options=(*OMP, "--return-probes", "never"))
    assert (run.status, frames(run.stderr)) == (2, whole)

    run = trace(program, options=OMP)
    body = next(index for index, name in enumerate(whole) if "_omp_fn" in name)
    assert run.status == 2 and "above upper bound" in run.stderr
    assert frames(run.stderr)[: body + 1] == whole[: body + 1]
