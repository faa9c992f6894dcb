from dataclasses import replace

import pytest

from ebpf_trace.analysis.findings import with_findings
from ebpf_trace.profile.model import ParallelRegion, ThreadTime
from tests.profile.made_up import at, call, ns, process, profile, row


def team(*contents, work=(9, 9, 9, 9), parallel=9, rank=None, cpus=range(4)):
    region = ParallelRegion(at(30), 100, ns(parallel), tuple(map(ns, work)))
    opened = row("GOMP_parallel", parallel, category="parallel", lib="omp")
    return process(rank, opened, *contents, parallel_regions=(region,), affinity=tuple(cpus))


def omp(name, category, seconds):
    return row(name, seconds, category=category, lib="omp")


@pytest.mark.parametrize(
    ("processes", "kind", "words"),
    [
        ([team(work=(9, 1, 1, 1))], "omp_imbalance", "solver.c:30 is unbalanced in PID 100: the busiest of 4 threads"),
        ([team(omp("GOMP_barrier", "barrier", 24), work=(9, 1, 1, 1))], "omp_imbalance", "average one 3.0 s"),
        ([team(omp("GOMP_barrier", "barrier", 18))], "omp_barriers", "at barriers for 50% of their time"),
        ([team(omp("omp_set_lock", "lock", 27))], "omp_locks", "75% of their time in parallel regions"),
        ([team(work=(2, 2), parallel=2)], "omp_serial", "80% of the time of PID 100 is serial"),
        ([team(cpus=[3])], "omp_oversubscribed", "4 OpenMP threads of PID 100 share 1 allowed CPU (3)"),
        (
            [team(rank=0), team(rank=1)],
            "omp_oversubscribed",
            "8 OpenMP threads of ranks 0-1 share 4 allowed CPUs (0-3)",
        ),
    ],
)
def test_each_fault_is_one_finding(processes, kind, words):
    (finding,) = with_findings(profile(*processes)).findings
    assert finding.kind == kind
    assert words in finding.text


@pytest.mark.parametrize(
    "processes",
    [
        pytest.param([team(omp("GOMP_barrier", "barrier", 3), work=(9, 8, 8.5, 8))], id="balanced"),
        pytest.param([team(rank=0), team(rank=1, cpus=range(4, 8))], id="bound apart"),
        pytest.param([team(row("MPI_Allreduce", 7), work=(2, 2), parallel=2)], id="MPI is not serial work"),
        pytest.param([team(omp("GOMP_task", "task", 1), omp("GOMP_barrier", "barrier", 27), work=(9, 0))], id="tasks"),
        pytest.param([team(work=(2,), parallel=2)], id="one thread"),
        pytest.param([team(work=(0.03, 0.01), parallel=0.03)], id="OpenMP in passing"),
        pytest.param(
            [team(call("GOMP_parallel", 8, "parallel", "omp", runs_user_code=True), work=(1, 1), parallel=1)],
            id="a region under way",
        ),
    ],
)
def test_healthy_threads_have_no_finding(processes):
    assert with_findings(profile(*processes)).findings == ()


@pytest.mark.parametrize(("state", "kinds"), [("user_ns", []), ("io_ns", ["omp_imbalance"])])
def test_only_work_on_the_cpu_has_an_allowance_for_its_speed(state, kinds):
    threads = (ThreadTime("lead", 1, 500, **{state: ns(9)}),)
    uneven = replace(team(work=(9, 8, 8, 8)), thread_times=threads)
    assert [each.kind for each in with_findings(profile(uneven)).findings] == kinds


@pytest.mark.parametrize(("timed_calls", "kinds"), [(100, ["omp_barriers"]), (95, ["omp_barriers"]), (60, [])])
def test_threads_that_take_turns_wait_at_the_end_of_each_run(timed_calls, kinds):
    even = team(work=(0.06 * timed_calls,) * 4)
    regions = tuple(replace(each, calls=100, timed_calls=timed_calls) for each in even.parallel_regions)
    found = with_findings(profile(replace(even, parallel_regions=regions))).findings
    assert [each.kind for each in found] == kinds
    assert all("33% of their time" in each.text and "at the ends of the regions" in each.text for each in found)


@pytest.mark.parametrize(("name", "category"), [("GOMP_critical_start", "lock"), ("GOMP_loop_runtime_next", "loop")])
def test_the_probes_own_time_is_no_waiting(name, category):
    quick = replace(omp(name, category, 16), calls=16_000_000, probe_ns=2000)
    job = team(quick, work=(5,) * 4)
    regions = tuple(replace(each, timed_calls=each.calls) for each in job.parallel_regions)
    assert with_findings(profile(replace(job, parallel_regions=regions))).findings == ()
