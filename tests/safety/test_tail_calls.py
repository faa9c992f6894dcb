"""Timing at exits follows tail calls, so it times what return probes time."""

import pytest

from tests.drivers.harm import LINKS
from tests.harness import OMP, trace

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

NEVER = ("--return-probes", "never")
NAP_NS = 2_000_000


def counts(run):
    return {name: (row["calls"], row["untimed_calls"]) for name, row in run.rows().items()}


@pytest.mark.parametrize(
    ("links", "flags"),
    [*((links, ()) for links in LINKS), ("session", ("-fno-plt",)), ("session", ("-fcf-protection",))],
)
def test_your_own_functions(build, links, flags):
    program = build("harm/tail_calls.c", "-fopenmp", *flags)
    probes = ("--probe", f"{program}:to_*,nap", "--func", "omp_get_wtime", "--func", "to_*", "--func", "nap")
    run = trace(program, options=(*OMP, *NEVER, "--links", links, *probes))
    assert (run.stdout, run.status) == ("50\n", 0)
    slept = {"to_unprobed": 10, "to_probed": 20, "to_tail_caller": 10, "to_traced_library": 10, "nap": 20}
    lost = {"to_other_library": (10, 10), "to_lost": (10, 10)}
    others = {"to_step": (10, 0), "omp_get_wtime": (10, 0)}
    assert counts(run) == {name: (calls, 0) for name, calls in slept.items()} | lost | others
    assert all(run.rows()[name]["min_ns"] >= NAP_NS for name in slept)
    assert not run.process()["in_flight"]


def test_a_hot_function_that_shares_an_exit_is_charged_to_the_budget(build):
    program = build("harm/tail_calls.c", "-fopenmp")
    # With the probe left on, these calls would take an hour.
    run = trace(program, 500_000_000, options=(*NEVER, "--lib", "omp", "--probe", f"{program}:to_step"))
    assert (run.stdout, run.status) == ("50\n", 0)
    assert not run.rows()["to_step"]["exact"]


@pytest.mark.parametrize(
    ("compiler", "flags", "options", "opener"),
    [
        ("gcc", ("-static",), (), "GOMP_parallel"),
        ("gcc", (), NEVER, "GOMP_parallel"),
        ("clang", (), NEVER, "__kmpc_fork_call"),
    ],
)
def test_openmp_regions(build, compiler, flags, options, opener):
    run = trace(build("harm/regions.c", "-fopenmp", *flags, compiler=compiler), options=(*OMP, *options))
    assert (run.stdout, run.status, run.process()["timing"]) == ("120\n", 0, "exits")
    assert counts(run)[opener] == (20, 0) and run.rows()[opener]["min_ns"] >= NAP_NS
    if compiler == "gcc":
        expected = {"GOMP_barrier": (30, 0), "GOMP_loop_end": (30, 0), "GOMP_critical_start": (80, 0)}
        assert counts(run).items() >= expected.items()
    assert not any(untimed for _, untimed in counts(run).values())
    [region] = run.process()["parallel_regions"]
    worker_ns, first_ns = sorted(region["thread_ns"])
    assert region["calls"] == 20 and worker_ns >= 10 * NAP_NS and first_ns >= 20 * NAP_NS
