"""The compose file, read by Compose. No engine runs it: Debian's Prometheus stands in for the image's."""

import json
import re
import shlex
from pathlib import Path

import psutil
import pytest
import yaml

from tests import harness
from tests.cluster.nodes import serving, tell
from tests.deploy.layers import layered
from tests.deploy.manifests import compose, kustomized, pod_and_container, services
from tests.deploy.scrapes import fetch
from tests.harness import until

pytestmark = pytest.mark.slow


def binds(service):
    return {volume["target"]: Path(volume["source"]) for volume in service["volumes"] if volume["type"] == "bind"}


def test_it_asks_for_a_password_and_publishes_only_on_loopback():
    assert "GRAFANA_PASSWORD" in compose().stderr
    assert {port["host_ip"] for service in services().values() for port in service.get("ports", ())} == {"127.0.0.1"}


def test_the_exporter_is_set_up_as_in_the_daemonset():
    exporter, (_, container) = services()["exporter"], pod_and_container(kustomized("base"))
    assert exporter["image"] == container["image"]
    assert exporter["cap_add"] == container["securityContext"]["capabilities"]["add"]
    assert Path(exporter["build"]["context"], exporter["build"]["dockerfile"]).is_file()


def test_grafana_is_given_the_dashboards_and_the_prometheus_beside_it():
    found = services()
    mounted = binds(found["grafana"])
    [provider], [source] = (
        [each for path in mounted[f"/etc/grafana/provisioning/{kind}"].iterdir() for each in load(path)[key]]
        for kind, key in (("dashboards", "providers"), ("datasources", "datasources"))
    )
    assert list(mounted[provider["options"]["path"]].glob("*.json"))
    assert source["url"] == f"http://prometheus:{found['prometheus']['ports'][0]['target']}"


def load(path):
    return yaml.safe_load(path.read_text())


@pytest.mark.kernel
def test_prometheus_as_composed_loads_the_rules_and_scrapes_the_exporter(build, tmp_path):
    service = services()["prometheus"]
    steps = ["ip link set lo up", "mount -t tmpfs none /run", *layered(), "echo 127.0.0.1 exporter >>/etc/hosts"]
    for target, source in binds(service).items():
        steps += [f"mkdir -p {target}", shlex.join(["mount", "--bind", str(source), target])]
    options = [re.sub("=/prometheus$", f"={tmp_path}", option) for option in service["command"]]
    steps.append(shlex.join(["exec", "prometheus", *options, "--web.listen-address=127.0.0.1:9090"]))
    namespaces = ("--net", "--mount", "--pid")
    boot = ("unshare", *namespaces, "--fork", "--mount-proc", "--kill-child", "sh", "-ec", "\n".join(steps))
    with harness.running(*boot) as unshare:
        [server] = until(psutil.Process(unshare.pid).children)
        inside = ("nsenter", f"--target={server.pid}", *namespaces)
        until(lambda: server.name() == "prometheus")

        def ask(path):
            return json.loads(until(lambda: fetch(inside, f"http://127.0.0.1:9090/api/v1/{path}")))["data"]

        with harness.running(*inside, build("barriers_on_request.c")) as job:
            tell(job, "load")
            with serving(inside, "--exact", listen="127.0.0.1:10435"):
                tell(job, 12)
                calls = "query?query=sum(ebpf_trace_call_duration_seconds_count)==12"
                until(lambda: ask(calls)["result"])
        assert {Path(group["file"]).name for group in ask("rules")["groups"]} == {"recording.yml", "alerts.yml"}
