"""The sampler's pure parts: its pace, and what it makes of a stack."""

import pytest

from ebpf_trace.catalog.model import Api
from ebpf_trace.tracing.sample import pace
from ebpf_trace.tracing.sample.code import Module, Place, interpret

SECOND = 10**9
APIS = (
    (0, 10, Api("mpi", "MPI_Recv")),
    (10, 20, Api("mpi", "MPI_Wtime", worth=0)),
    (20, 30, Api("mpi", "MPI_Test", category="poll", worth=0)),
)
MPI, GOMP = Module("libmpi", is_runtime=True, apis=APIS), Module("libgomp", is_runtime=True, runs_user_code=True)
PLACES = {
    "main": Place(Module("app", is_own=True, is_executable=True), 0),
    "solver": Place(Module("libsolver", is_own=True), 0),
    "ucx": Place(Module("libucp", is_own=True), 0),
    "blas": Place(Module("libblas"), 0),
    "libc": Place(Module("libc"), 0),
    "gomp": Place(GOMP, 0),
    **{name: Place(MPI, offset) for name, offset in (("recv", 5), ("wtime", 15), ("test", 25), ("progress", 99))},
}


@pytest.mark.parametrize(
    ("stack", "waits", "kept"),
    [
        ("libc main solver blas libc", False, "main solver blas"),
        ("libc main recv progress ucx libc", True, "main recv"),
        ("main test progress", True, "main test"),
        ("main wtime libc", False, "main wtime"),
        ("main gomp solver blas", False, "main solver blas"),
        ("main gomp solver gomp libc", True, "main solver gomp"),
        ("solver recv progress main", False, "solver main"),
        ("libc blas", False, "blas"),
    ],
)
def test_a_stack_keeps_the_programs_frames_and_what_they_called(stack, waits, kept):
    assert interpret([PLACES[name] for name in stack.split()]) == (waits, tuple(PLACES[name] for name in kept.split()))


@pytest.mark.parametrize("budget", [0.0005, 0.001, 0.02, 0.5])
def test_ticks_take_at_most_a_tenth_of_the_budget(budget):
    assert all(pace.TICK_COST_NS / pace.tick_ns(age, budget) <= 1.001 * budget / 10 for age in (0, 3600 * SECOND))


def test_looks_at_a_whole_node_are_no_more_frequent_than_at_two_ranks():
    assert 128 / pace.look_ns(60 * SECOND, 128) == pytest.approx(2 / pace.look_ns(60 * SECOND, 2))


def test_the_focus_is_on_the_late_rank_and_a_typical_one_and_does_not_follow_noise():
    waiting = {"a": 0.50, "b": 0.05, "c": 0.52, "d": 0.55, "e": 0.9}
    assert pace.in_focus(waiting, set()) == {"b", "c"}
    assert pace.in_focus(waiting | {"d": 0.51}, {"b", "c"}) == {"b", "c"}
    assert pace.in_focus(waiting | {"b": 0.5, "e": 0.1}, {"b", "c"}) > {"e"}
