"""Two jobs on a node whose GPUs are the double of NVML, under a real exporter and a real Prometheus.

The node is a PID namespace, so NVML's PIDs are not the exporter's.
"""

import json
import os
import re
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest

from ebpf_trace.linux import procfs
from tests import harness, nvml
from tests.cluster.grafana import Page
from tests.cluster.nodes import node, run, serving, top
from tests.cluster.rule_cases import alert, run_case, written
from tests.nvml import WHOLE, Gpus, stepping
from tests.prometheus_server import RULES, Prometheus

pytestmark = [pytest.mark.kernel, pytest.mark.slow]


def on_host(pids):
    """The host's PIDs of our descendants that have these PIDs on the node."""
    known = (procfs.status(child.pid).get(b"NSpid", ()) for child in psutil.Process().children(recursive=True))
    outer = {int(numbers[-1]): int(numbers[0]) for numbers in known if len(numbers) > 1}
    return [outer[pid] for pid in pids]


@pytest.fixture(scope="module")
def site(build, tmp_path_factory):
    if not procfs.in_first_pid_namespace():
        pytest.skip("the host's PIDs cannot be seen from here")
    folder = tmp_path_factory.mktemp("gpus")
    gpus = Gpus(build, folder, 4)
    with ExitStack() as stack:
        there = stack.enter_context(node())
        run(*there, "sh", "-c", gpus.mounts, check=True)

        def start(job, *arguments):
            return stack.enter_context(stepping(build, *arguments, prefix=there, env={"SLURM_JOB_ID": job}))

        ranks, [alone] = start("7", "nccl", 0, 50_000, 50_000), start("8", "sync", 0, 50_000)
        first, second, third = on_host([*ranks, alone])
        gpus.run(0, first)
        gpus.run(1, second, reasons=nvml.SOFTWARE_HEAT, mhz=990)
        # Newer drivers list the caller's own PIDs, but still sample by the host's.
        gpus.tell(2, "use", 60)
        gpus.tell(2, "context", alone, 2048)
        gpus.tell(2, "sample", third, 60)
        # Two processes outside the node, of which one has a host PID that is also a rank's PID there.
        gpus.run(3, ranks[0])
        gpus.tell(3, "context", os.getpid(), 100)
        served = stack.enter_context(serving(there, "--profile-dir", folder / "profiles"))
        prometheus = stack.enter_context(Prometheus(folder, {"node1:10435": served.address}, RULES.glob("*.yml")))
        prometheus.wait_for("count(ebpf_trace_gpu_own_use_ratio) == 3")
        gpus.tell(2, "xid", 48, WHOLE)
        prometheus.wait_for("count_over_time(ebpf_trace_gpu_xid_time_seconds[1m]) >= 3")
        yield SimpleNamespace(gpus=gpus, served=served, prometheus=prometheus, folder=folder)


def test_each_job_has_the_series_of_its_own_gpus(site):
    def by_place(name):
        found = site.prometheus.wait_for(f"ebpf_trace_gpu_{name}")
        return {(labels["slurm_job"], labels.get("rank"), labels["gpu"]): value for labels, value in found}

    first, second, alone = ("7", "0", "0"), ("7", "1", "1"), ("8", None, "2")
    assert by_place("use_ratio") == by_place("own_use_ratio") == {first: 1, second: 1, alone: 0.6}
    assert by_place("memory_bytes") == {first: 4 << 30, second: 4 << 30, alone: 2 << 30}
    assert by_place('lowered_ratio{reason="heat"}') == {first: 0, second: 1, alone: 0}
    assert by_place('xid_time_seconds{xid="48"}').keys() == {alone}


def test_top_names_the_slow_gpu_and_the_error(site):
    seven, eight = (" ".join(top(site.prometheus.url, "--job", job).split()) for job in "78")
    assert "Rank 1 arrives last if the ranks have equal work: GPU 1's clock is lowered for heat (990 MHz" in seven
    assert "rank 0 0 Double 80GB 100% 100% 4.00 GiB (5%) 500/700 W 1980/1980 MHz no none" in seven
    assert "Xid 48" not in seven and "reported Xid 48 (a double-bit memory error)" in eight
    assert re.search(r" 2 Double 80GB 60% 60% 2.00 GiB .* 48", eight) and "heat" not in eight


def test_the_panels_have_data_and_the_alerts_fire(site):
    assert Page("cuda", site.prometheus).blanks(lambda row: row == "GPUs") == []
    alerts = harness.until(lambda: len(found := site.prometheus.wait_for('ALERTS{gpu!=""}')) == 2 and found)
    assert {(labels["alertname"], labels["alertstate"], labels["gpu"]) for labels, _ in alerts} == {
        ("EbpfTraceGpuXid", "firing", "2"),
        ("EbpfTraceGpuSlowed", "pending", "1"),
    }


def test_each_saved_profile_has_only_its_own_gpus(site):
    site.gpus.tell(2, "fail", "*", nvml.GPU_IS_LOST)
    site.prometheus.wait_for('ALERTS{alertname="EbpfTraceGpuLost", gpu="2"}')
    assert site.served.stop().status == 0
    saved = {path.parent.name: path.read_text() for path in (site.folder / "profiles").glob("*/*/*.json")}
    assert {job: set(re.findall(r"GPU[- ](\d)", saved[job])) for job in "78"} == {"7": {"0", "1"}, "8": {"2"}}
    assert [finding["kind"] for finding in json.loads(saved["8"])["findings"]] == ["gpu_xid", "gpu_lost"]


def test_an_xid_alerts_for_ten_minutes_even_if_its_job_ends(tmp_path):
    labels = {"slurm_job": "7", "user": "alice", "instance": "a", "gpu": "3"}
    inputs = [
        {"series": "ebpf_trace_gpu_xid_time_seconds" + written(labels | {"xid": code}), "values": "_x5 290x2 stale"}
        for code in (45, 79)
    ]
    fired = (alert("GpuXid", at, "GPU 3 on a has reported Xid 79.", **labels, xid="79") for at in ("5m", "14m"))
    run_case(tmp_path, inputs, alert("GpuXid", "4m"), *fired, alert("GpuXid", "15m"))
