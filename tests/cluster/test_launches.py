"""Two real mpiruns of one user outside Slurm, under one real `serve` and a real Prometheus that has our rules.

In the late job, rank 0 waits for rank 1 all the time. The calm job makes a known number of calls, and then idles.
"""

import json
import re
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests import harness
from tests.cluster.grafana import Page
from tests.cluster.nodes import node, serving, top
from tests.prometheus_server import RULES, Prometheus

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

CALM_CALLS = 50
WAITING = "rank:ebpf_trace_waiting:ratio_rate5m"
REDUCTIONS = 'ebpf_trace_call_duration_seconds_count{function="MPI_Allreduce"}'


@pytest.fixture(scope="module", params=harness.MPIS)
def cluster(request, build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("launches")
    program = build("rounds_on_cue.c", compiler=f"mpicc.{request.param}")
    with ExitStack() as stack:
        there = stack.enter_context(node())

        def start(*arguments, ranks):
            line = harness.mpirun(request.param, program, folder, *arguments, ranks=ranks)
            job = stack.enter_context(harness.running(*there, *line))
            assert job.stdout.readline() == "ready\n"
            return job

        start(10**6, 200_000, ranks=2)
        calm = start(CALM_CALLS, 0, ranks=3)
        # The exporter starts last, so both jobs have their probes before they make a reduction.
        served = stack.enter_context(serving(there, "--exact", "--profile-dir", folder / "profiles"))
        (folder / "go").touch()
        assert calm.stdout.readline() == "done\n"
        prometheus = stack.enter_context(Prometheus(folder, {"node1:10435": served.address}, RULES.glob("*.yml")))
        prometheus.wait_for(f"count(count_over_time({WAITING}[1h]) >= 4) == 5")
        by_size = {size: labels["launch"] for labels, size in prometheus.query("ebpf_trace_world_size")}
        yield SimpleNamespace(prometheus=prometheus, served=served, folder=folder, late=by_size[2], calm=by_size[3])


def test_each_launch_has_its_own_ranks(cluster):
    shares = {(labels["launch"], labels["rank"]): share for labels, share in cluster.prometheus.query(WAITING)}
    # Summed with the calm job's rank 0, this share would be one half.
    assert shares.pop((cluster.late, "0")) > 0.85
    assert shares.pop((cluster.late, "1")) < 0.3
    assert shares == {(cluster.calm, rank): 0 for rank in "012"}


def test_the_calm_job_is_exact_and_the_users_sum_has_both(cluster):
    calls = {labels["launch"]: value for labels, value in cluster.prometheus.query(REDUCTIONS)}
    assert calls[cluster.calm] == 3 * CALM_CALLS
    [(labels, value)] = cluster.prometheus.query(f"sum by (user) ({REDUCTIONS})")
    assert labels == {"user": "root"} and value >= sum(calls.values()) > 3 * CALM_CALLS


def test_the_rules_judge_each_launch(cluster):
    judged = cluster.prometheus.wait_for("slurm_job:ebpf_trace_judged_ranks:count")
    assert {labels["launch"]: ranks for labels, ranks in judged} == {cluster.late: 2, cluster.calm: 3}
    alerts = cluster.prometheus.wait_for('ALERTS{alertname="EbpfTraceStraggler"}')
    assert [(labels["launch"], labels["rank"]) for labels, _ in alerts] == [(cluster.late, "1")]


def test_top_lists_both_and_shows_each(cluster):
    url = cluster.prometheus.url
    listed = re.findall(r"^(\S+) +root +1 +(\d) +(\d) ", top(url), re.MULTILINE)
    assert sorted(listed) == sorted([(cluster.late, "2", "2"), (cluster.calm, "3", "3")])
    assert "Rank 1 arrives last" in top(url, "--job", cluster.late)
    calm = top(url, "--job", cluster.calm)
    assert "3 ranks" in calm and "arrives last" not in calm
    assert re.search(rf"^MPI_Allreduce .* {3 * CALM_CALLS} ", calm, re.MULTILINE), calm


def test_the_dashboards_offer_each_launch(cluster):
    running = Page("cluster", cluster.prometheus).shown("Running jobs")
    assert {labels["launch"]: processes for labels, processes in running} == {cluster.late: 2, cluster.calm: 3}
    for launch, ranks in ((cluster.late, 2), (cluster.calm, 3)):
        page = Page("job", cluster.prometheus, slurm_job=launch)
        assert page.shown("Ranks seen") == page.shown("World size") == [({}, ranks)]


def test_each_launch_gets_a_profile_of_its_own(cluster):
    """This stops the exporter, so it comes last."""
    assert cluster.served.stop().status == 0
    late, calm = (
        json.loads((cluster.folder / "profiles/0" / launch / "node1.json").read_text())
        for launch in (cluster.late, cluster.calm)
    )
    assert sorted(process["rank"] for process in late["processes"]) == [0, 1]
    rows = [row for process in calm["processes"] for row in process["functions"] if row["name"] == "MPI_Allreduce"]
    assert [(row["calls"], row["exact"]) for row in rows] == [(CALM_CALLS, True)] * 3
