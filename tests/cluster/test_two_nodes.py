"""One real MPI job on two "nodes", each with its own exporter, under one real Prometheus that has our rules.

Ranks 0 and 1 are on node1, where CUDA is NVIDIA's library and every call fails. Ranks 2 and 3 are on node2, where it
is a double. Rank 1 is late at every step.
"""

import re
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests import harness
from tests.cluster.grafana import DASHBOARDS, Page
from tests.cluster.nodes import node, run, serving, top
from tests.cuda import toolkit
from tests.harness import until
from tests.prometheus_server import RULES, Prometheus

pytestmark = [pytest.mark.kernel, pytest.mark.slow]

JOB = "4711"
LATE = r"Rank 1 on node1 arrives last, and costs the job \d+%: it sleeps for \d+% of its time\. The other 3 ranks wait"
WAITING = "rank:ebpf_trace_waiting:ratio_rate5m"
REDUCTIONS = 'ebpf_trace_call_duration_seconds_count{function="MPI_Allreduce", instance="%s:10435"}'
MOST_PER_S = 10
"""Reductions on a node: a step takes at least 0.2 s, and it has two ranks."""
ENVIRONMENT = {
    "SLURM_JOB_ID": JOB,
    "CUDA_VISIBLE_DEVICES": "",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",  # The others name a peer by its PID.
}


def impatient_rules(folder):
    """Ours, but a call is stuck after 5 s and not ten minutes. test_rules.py has the real limit."""
    text, changes = re.subn(r"> 600$", "> 5", (RULES / "alerts.yml").read_text(), flags=re.MULTILINE)
    assert changes == 1
    (folder / "alerts.yml").write_text(text)
    return RULES / "recording.yml", folder / "alerts.yml"


@pytest.fixture(scope="module")
def cluster(build, libcuda, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    program = build("steered.c", compiler="mpicc.openmpi")
    markers = build("steered_markers_double.c", "-shared", "-fPIC")
    drivers = {"node1": libcuda, "node2": build("cuda_driver_double.c", "-shared", "-fPIC", f"-I{toolkit()}/include")}
    with ExitStack() as stack:
        nodes = {name: stack.enter_context(node(name)) for name in drivers}
        # Open MPI does not map the shared memory of a peer that has its own PID, so node2 uses the low ones up.
        run(*nodes["node2"], "bash", "-c", "for _ in {1..500}; do (:); done", check=True)
        exporters = {name: stack.enter_context(serving(there)) for name, there in nodes.items()}
        targets = {f"{name}:10435": served.address for name, served in exporters.items()}
        prometheus = stack.enter_context(Prometheus(folder, targets, impatient_rules(folder)))
        first, second = (("-n", 2, *nodes[name], program, folder, drivers[name], markers) for name in nodes)
        job = stack.enter_context(harness.running("mpirun.openmpi", *first, ":", *second, env=ENVIRONMENT))
        assert job.stdout.readline() == "running\n"
        prometheus.wait_for(f"count(count_over_time({WAITING}[1h]) >= 5) == 4")

        def start_again(name):
            exporters[name] = stack.enter_context(serving(nodes[name], listen=exporters[name].address))

        yield SimpleNamespace(prometheus=prometheus, exporters=exporters, start_again=start_again, folder=folder)
        (folder / "stop").touch()
        assert job.wait(harness.PATIENCE_S) == 0


def summary(cluster):
    return " ".join(top(cluster.prometheus.url, "--job", JOB).split())


def value(cluster, expression):
    [(_, found)] = cluster.prometheus.wait_for(expression)
    return found


def test_top_lists_the_job_and_names_the_straggler(cluster):
    assert re.search(rf"^{JOB} +root +2 +4 +4 ", top(cluster.prometheus.url), re.MULTILINE)
    text = summary(cluster)
    assert "4 ranks on 2 hosts" in text and re.search(LATE, text) and "The job waits longest in MPI_Allreduce." in text
    assert "CUDA calls fail: cu" in text and "stencil" in text


def test_the_rules_agree_with_top(cluster):
    late = cluster.prometheus.wait_for('ALERTS{alertname="EbpfTraceStraggler"}')
    assert [(labels["rank"], labels["instance"], labels["slurm_job"]) for labels, _ in late] == [
        ("1", "node1:10435", JOB)
    ]
    names = ("parallel_efficiency", "load_balance", "communication_efficiency")

    def agree():  # The rules are a scrape or two behind.
        shown = re.search(r"efficiency ~?(\d+)% = load balance ~?(\d+)% x communication ~?(\d+)%", summary(cluster))
        recorded = [100 * value(cluster, f"slurm_job:ebpf_trace_{name}:ratio_rate5m") for name in names]
        return recorded == pytest.approx(list(map(int, shown.groups())), abs=2)

    until(agree)


def test_failing_cuda_calls_fire_the_alert_on_their_node(cluster):
    firing = 'ALERTS{alertname="EbpfTraceCudaErrors", alertstate="firing", function="cuLaunchKernel"}'
    assert [labels["instance"] for labels, _ in cluster.prometheus.wait_for(firing)] == ["node1:10435"]


@pytest.mark.parametrize("name", DASHBOARDS)
def test_every_panel_has_data(cluster, name):
    """test_gpus.py has the GPUs' panels."""
    assert Page(name, cluster.prometheus).blanks(lambda row: row not in ("Regions", "GPUs")) == []


def test_the_region_panels_have_data(cluster):
    page = Page("job", cluster.prometheus)
    assert page.blanks(lambda row: row == "Regions") == []
    assert {"region": "solve", "function": "MPI_Allreduce"} in [
        labels for labels, _ in page.shown("Functions in regions")
    ]


def test_panels_show_what_was_planted(cluster):
    everything, job, cuda, health = (Page(name, cluster.prometheus) for name in ("cluster", "job", "cuda", "health"))
    assert everything.shown("Running jobs") == [({"slurm_job": JOB, "user": "root"}, 4)]
    assert (job.choices["slurm_job"], job.choices["user"]) == ([JOB], ["root"])
    assert "MPI_Allreduce" in job.choices["function"]
    assert job.shown("Ranks seen") == job.shown("World size") == [({}, 4)]
    assert min(job.shown("Ranks that wait least"), key=lambda row: row[1])[0] == {
        "rank": "1",
        "instance": "node1:10435",
    }
    assert max(job.shown("Time by function"), key=lambda row: row[1])[0] == {"function": "MPI_Allreduce"}
    assert "stencil" in [labels["kernel"] for labels, _ in cuda.shown("Launches")]
    assert cuda.shown("Mean size of a copy") == [({"function": "cuMemcpyHtoD"}, pytest.approx(4096, rel=0.1))]
    assert (health.shown("Answering"), health.shown("Silent")) == ([({}, 2)], [({}, 0)])


def test_a_hang_fires_the_alert_until_it_ends(cluster):
    firing = 'ALERTS{alertname="EbpfTraceJobStuck", alertstate="firing"}'
    assert cluster.prometheus.query(firing) == []
    (cluster.folder / "hang").touch()
    try:
        [(labels, _)] = cluster.prometheus.wait_for(firing)
        assert (labels["slurm_job"], labels["user"]) == (JOB, "root")
        cluster.prometheus.wait_for("count(ebpf_trace_oldest_call_age_seconds > 10) == 3")
        text = summary(cluster)
    finally:
        (cluster.folder / "hang").unlink()
    assert re.search(r"Stuck for \d+ s: ranks 0, 2-3: MPI_Allreduce \(steered.c:\d+\); rank 1: outside MPI", text)
    assert "arrives last" not in text
    cluster.prometheus.wait_for(f"absent({firing})")


def test_restarting_an_exporter_breaks_no_rate(cluster):
    prometheus, ours, theirs = cluster.prometheus, REDUCTIONS % "node2", REDUCTIONS % "node1"
    names = "ebpf_trace_(call_duration|rank|bytes|errors|lost)_.*"
    counters = f'{{__name__=~"{names}", function=~"|MPI_Allreduce|cuLaunchKernel", instance="node2:10435"}}'
    value(cluster, f"{ours} > 100")
    before = {repr(labels) for labels, _ in prometheus.query(counters)}

    stopped = time.time()
    assert cluster.exporters["node2"].stop().status == 0
    prometheus.wait_for(f"absent({ours})")
    text = summary(cluster)
    assert "No answer from node2" in text and "2 of 4 ranks" in text
    cluster.start_again("node2")
    value(cluster, f"{ours} > 0")
    away_s = time.time() - stopped
    value(cluster, f"{ours} > 30")

    # The same series go on from zero, so rate() can bridge the gap.
    assert {repr(labels) for labels, _ in prometheus.query(counters)} >= before
    assert value(cluster, f"resets({ours}[1h])") == 1
    # Both nodes make the same calls, so node2 lacks only those of its absence, give or take a scrape or two.
    missing = value(cluster, f"increase({theirs}[1h]) - ignoring (instance) increase({ours}[1h])")
    assert -2 * MOST_PER_S <= missing <= (away_s + 2) * MOST_PER_S
    span = {"start": stopped, "end": time.time(), "step": 1}
    [rates] = prometheus.ask("query_range", query=f"rate({ours}[5m])", **span)["result"]
    assert len(rates["values"]) >= span["end"] - stopped - 1
    assert all(0 < float(rate) <= MOST_PER_S for _, rate in rates["values"])

    text = summary(cluster)
    assert re.search(LATE, text) and "The exporter was restarted on node2." in text and "No answer" not in text
