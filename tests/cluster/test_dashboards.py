"""The dashboards as files. test_two_nodes.py runs their queries on a real job."""

import itertools
import re
import sys

import pytest
import yaml

from tests.cluster.grafana import DASHBOARDS, FOLDER, Page, panels
from tests.cluster.made_up import exporter, rank
from tests.cluster.nodes import ROOT, run
from tests.prometheus_server import RULES, Prometheus

each_dashboard = pytest.mark.parametrize("dashboard", DASHBOARDS.values(), ids=DASHBOARDS)


def test_the_generated_files_are_current(tmp_path):
    alerts, recording = tmp_path / "alerts.yml", tmp_path / "recording.yml"
    run(
        sys.executable, "-m", "dashboards", tmp_path, "--alerts", alerts, "--recording", recording, cwd=ROOT, check=True
    )
    for rules in (alerts, recording):
        assert rules.read_text() == (RULES / rules.name).read_text(), "run `.venv/bin/python -m dashboards`"
    fresh, kept = ({path.name: path.read_text() for path in folder.glob("*.json")} for folder in (tmp_path, FOLDER))
    assert len(fresh) == 4 and fresh == kept, "run `.venv/bin/python -m dashboards`"


@each_dashboard
def test_panels_fill_the_grid_without_overlap(dashboard):
    cells = [
        cell
        for box in (panel["gridPos"] for panel in dashboard["panels"])
        for cell in itertools.product(range(box["y"], box["y"] + box["h"]), range(box["x"], box["x"] + box["w"]))
    ]
    assert sorted(cells) == list(itertools.product(range(len(cells) // 24), range(24)))


@each_dashboard
def test_a_variable_is_always_inside_quotes_and_holds_none(dashboard):
    variables = {each["name"]: each for each in dashboard["templating"]["list"] if each["type"] == "query"}
    queries = [target["expr"] for _, panel in panels(dashboard) for target in panel["targets"]]
    text = "\n".join([*queries, *(variable["query"] for variable in variables.values())])
    for name, variable in variables.items():
        assert not variable["allowCustomValue"] and not re.search(variable["regex"].strip("/"), 'a"b')
        # Grafana escapes a value for a regular expression only where several may be chosen.
        text = text.replace(f'{"=~" if variable["multi"] else "="}"${name}"', "")
    assert set(re.findall(r"\$\w*", text)) <= {"$__rate_interval", "$__range"}


@pytest.mark.slow
def test_the_job_dashboard_on_kubernetes(tmp_path):
    pods = [rank("", number, 2, 0.25, labels={"namespace": "ml", "pod": f"trainer-{number}"}) for number in (0, 1)]
    with (
        exporter(*pods) as server,
        Prometheus(tmp_path, [f"127.0.0.1:{server.port}"], RULES.glob("*.yml")) as prometheus,
    ):
        prometheus.wait_for("slurm_job:ebpf_trace_load_balance:ratio_rate5m")
        page = Page("job", prometheus)
        assert (page.choices["slurm_job"], page.choices["namespace"]) == (["none"], ["ml"])
        assert page.shown("Ranks seen") == [({}, 2)]
        assert [value for _, value in page.shown("Parallel efficiency")] == [pytest.approx(0.75, abs=0.01)]


def test_provisioning_names_what_the_dashboards_expect():
    folder = ROOT / "dashboards/provisioning"
    [provider] = yaml.safe_load((folder / "dashboards/ebpf-trace.yml").read_text())["providers"]
    [source] = yaml.safe_load((folder / "datasources/prometheus.yml").read_text())["datasources"]
    assert provider["options"]["path"] == "/var/lib/grafana/dashboards/ebpf-trace"
    assert source["url"] == "http://prometheus:9090"
    for dashboard in DASHBOARDS.values():
        [chooser] = [each for each in dashboard["templating"]["list"] if each["type"] == "datasource"]
        assert chooser["query"] == source["type"]
        assert {panel["datasource"]["uid"] for _, panel in panels(dashboard)} == {f"${{{chooser['name']}}}"}
