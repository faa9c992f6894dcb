"""Each cause is planted in a real MPI job with one rank on each of two "nodes", under one real Prometheus."""

import re
from contextlib import ExitStack

import pytest

from tests.cluster.grafana import Page
from tests.cluster.nodes import node, run, serving, top
from tests.drivers.causes import hogs, job, late_pid, on_disk, quota
from tests.harness import running, until
from tests.prometheus_server import RULES, Prometheus

pytestmark = [pytest.mark.kernel, pytest.mark.slow, pytest.mark.alone]

PLANTED = {
    "compute": ("compute", "it computes for longer"),
    "kernel": ("faults", "page faults a second"),
    "io": ("io", "it waits for I/O"),
    "sleep": ("sleep", "it sleeps"),
    "preempted": ("none", "it waits for a CPU"),
    "throttled": ("none", "its CPU quota stops it"),
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ExitStack() as stack:
        nodes = {name: stack.enter_context(node(name)) for name in ("node1", "node2")}
        # Open MPI does not map the shared memory of a peer that has its own PID, so node2 uses the low ones up.
        run(*nodes["node2"], "bash", "-c", "for _ in {1..2000}; do (:); done", check=True)
        targets = {f"{name}:10435": stack.enter_context(serving(there)).address for name, there in nodes.items()}
        rules = RULES / "recording.yml", RULES / "alerts.yml"
        yield nodes.values(), stack.enter_context(Prometheus(tmp_path_factory.mktemp("causes"), targets, rules))


@pytest.mark.parametrize("cause", PLANTED)
def test_the_alert_the_dashboard_and_top_name_the_cause(build, cluster, tmp_path, cause):
    (nodes, prometheus), (planted, words), name = cluster, PLANTED[cause], str(100 + list(PLANTED).index(cause))

    def alert_says():
        ours = (each for each in prometheus.ask("alerts")["alerts"] if each["labels"].get("slurm_job") == name)
        return " ".join(each["annotations"]["summary"] for each in ours)

    def dashboard_says():
        shown = Page("job", prometheus, slurm_job=name).shown("Late ranks")
        return [(labels["rank"], labels.get("cause")) for labels, _ in shown]

    with ExitStack() as stack:
        folder, first = stack.enter_context(on_disk()), ":"
        if cause == "throttled":
            first = stack.enter_context(quota(0.25))
        elif cause == "preempted":
            stack.enter_context(hogs(tmp_path))
            first = "renice 5 $$ >/dev/null"
        line = job(build, "openmpi", planted, 10**6, first, prefixes=[(*there, f"--wd={folder}") for there in nodes])
        environment = {"SLURM_JOB_ID": name, "OMPI_MCA_btl_vader_single_copy_mechanism": "none"}
        late_pid(stack.enter_context(running(*line, env=environment)))
        recorded = f'rank:ebpf_trace_cause:ratio_rate5m{{slurm_job="{name}", cause="{cause}"}}'
        prometheus.wait_for(f"count_over_time({recorded}[1h]) > 3")
        until(lambda: re.search(rf"Rank 1 on node2:10435 arrives last: .* Cause: {cause}, for", alert_says()))
        until(lambda: dashboard_says() == [("1", cause)])
        text = " ".join(top(prometheus.url, "--job", name).split())
    assert re.search(rf"Rank 1 on node2 arrives last, and costs the job \d+%: [^.]*{words}", text), text
