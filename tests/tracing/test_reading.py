"""Reading the tables while they are written, and after their processes have gone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import attached, until
from tests.tracing.scrapes import LISTEN, calls, scrape

pytestmark = pytest.mark.kernel


def test_two_scrapers_take_nothing_from_800_000_calls(job):
    done = threading.Event()

    def poll():
        counts = []
        while not done.is_set() or not counts:
            counts.append(calls(scrape(tracing), "GOMP_barrier"))
        return counts

    with attached("-p", job.pid, "--exact", *LISTEN) as tracing, ThreadPoolExecutor(2) as scrapers:
        polls = [scrapers.submit(poll) for _ in range(2)]
        try:
            job.do("threads", 8, 100_000)
        finally:
            done.set()
        assert all(each.result() == sorted(each.result()) for each in polls)
        assert calls(scrape(tracing), "GOMP_barrier") == 800_000
        row = tracing.stop().rows(pid=job.pid)["GOMP_barrier"]
    assert row["calls"] == sum(count for _, count in row["latency"]) == 800_000
    assert row["exact"] and row["min_ns"] <= row["p50_ns"] <= row["p99_ns"] <= row["max_ns"]


def test_a_longjmp_leaves_no_call_in_flight_and_hides_no_later_one(job):
    with attached("-p", job.pid, "--exact") as tracing:
        job.do("jump", 3)
        job.do("barriers", 4)
        run = tracing.stop()
    rows = run.rows(pid=job.pid)
    assert (rows["GOMP_parallel"]["calls"], rows["GOMP_parallel"]["untimed_calls"]) == (3, 3)
    assert rows["GOMP_parallel"]["total_ns"] is None
    assert rows["GOMP_barrier"]["calls"] == 4
    assert not run.process(pid=job.pid)["in_flight"]


def test_totals_outlive_their_processes_and_the_tracer_ends_with_the_last(job):
    with attached("-p", job.pid, "--exact", *LISTEN) as tracing:
        job.do("barriers", 9)
        until(lambda: calls(scrape(tracing), "GOMP_barrier") == 9)
        job.process.stdin.close()
        run = tracing.wait()
    assert (run.status, run.calls(), run.process(pid=job.pid)["ended"]) == (0, {"GOMP_barrier": 9}, True)
    assert "GOMP_barrier" in run.stdout


def test_filters_match_the_reported_name_in_any_case(job):
    with attached("-p", job.pid, "--exact", "--func", "gomp_*", "--exclude", "*PARALLEL") as tracing:
        job.do("region")
        job.do("ask", 5)
        run = tracing.stop()
    assert run.calls() == {"GOMP_barrier": 2}
