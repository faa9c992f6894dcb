"""What the tracer's own CPU time costs a job. The clocks are doubles."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from ebpf_trace.profile.model import Process
from ebpf_trace.tracing.budget import crowding
from ebpf_trace.tracing.budget.policy import Budget
from ebpf_trace.tracing.sample.pace import python_share

SECOND_NS = 10**9


def metered(monkeypatch, cpus, cores_by_job, tracer_share, seconds=40):
    """Each process's use after so many seconds, and the meter."""
    clock = SimpleNamespace(monotonic_ns=lambda: now_ns)
    now_ns = 0
    monkeypatch.setattr(crowding, "time", clock)
    monkeypatch.setattr(crowding.os, "sched_getaffinity", lambda _: set(range(cpus)))
    monkeypatch.setattr(crowding, "_tracer_cpu_ns", lambda _: now_ns * tracer_share)
    monkeypatch.setattr(crowding, "cpu_ns", lambda pid: now_ns * cores_by_job[pid][1])
    meter, uses = crowding.Meter(), [crowding.CpuUse(pid, job) for pid, (job, _) in enumerate(cores_by_job)]
    for second in range(seconds + 1):
        now_ns = second * SECOND_NS
        meter.read(uses, ())
    return uses, meter


@pytest.mark.parametrize(
    ("cpus", "cores_by_job", "lost"),
    [
        (2, [("a", 0.99), ("a", 0.99)], [0.02, 0.02]),
        (3, [("a", 0.99), ("a", 0.99)], [0, 0]),
        (2, [("a", 0.01), ("a", 0.01)], [0, 0]),
        (4, [("a", 3), ("b", 1)], [0.015, 0.005]),
    ],
)
def test_only_jobs_that_fill_every_core_pay_for_the_tracer(monkeypatch, cpus, cores_by_job, lost):
    uses, meter = metered(monkeypatch, cpus, cores_by_job, 0.02)
    entries = [use.added_to(Process(1, "app", observed_ns=40 * SECOND_NS, overhead=0.01)) for use in uses]
    assert [entry.tracer_overhead for entry in entries] == pytest.approx(lost, rel=0.03)
    assert [entry.overhead - 0.01 for entry in entries] == pytest.approx(lost, rel=0.03)
    assert meter.crowding.tracer_load == pytest.approx(0.02 * any(lost), rel=0.03)


def test_the_tracers_work_on_a_young_job_takes_nothing_from_the_probes(monkeypatch):
    uses, meter = metered(monkeypatch, 2, [("a", 0.99), ("a", 0.99)], 0.03, seconds=15)
    assert meter.crowding == (1, 0) and uses[0].taken_ns == pytest.approx(0.03 * 15 * SECOND_NS)


def test_a_childs_time_counts_while_it_runs_and_once_it_has_ended():
    work = "import time\nwhile time.process_time() < 0.1: pass\nprint(flush=True); input()"
    before_ns = crowding._tracer_cpu_ns(())
    with subprocess.Popen([sys.executable, "-c", work], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        assert crowding._tracer_cpu_ns(()) - before_ns > 0.1 * SECOND_NS
        child.communicate(b"\n")
    assert crowding._tracer_cpu_ns(()) - before_ns > 0.1 * SECOND_NS


@pytest.mark.parametrize(
    ("percent", "turn_ms", "windows", "only_queries", "pause_ms"),
    [
        (2, 2, 10, False, 250),
        (2, 2, 30, False, 500),
        (2, 6, 10, False, 500),
        (2, 60, 30, False, 1000),
        (10, 2, 30, False, 250),
        (2, 1, 0, True, 1000),
    ],
)
def test_a_full_node_gets_the_windows_that_it_can_pay_for(percent, turn_ms, windows, only_queries, pause_ms):
    pause_ns = Budget(percent / 100).crowded_pause_ns(turn_ms * 1e6, windows, only_queries)
    assert pause_ns == pytest.approx(pause_ms * 1e6)


def test_python_looks_keep_to_a_quarter_of_a_full_nodes_budget():
    for age_s in (30, 45, 600):
        assert python_share(age_s * SECOND_NS, 1, 0.02) == pytest.approx(0.005)
    assert python_share(10 * SECOND_NS, 1, 0.02) < python_share(10 * SECOND_NS, 0, 0.02) == python_share(10 * SECOND_NS)
