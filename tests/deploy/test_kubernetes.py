"""The manifests, built by kustomize and held against Kubernetes's schemas. No cluster runs them."""

from importlib.metadata import version

import kubernetes_validate
import pytest

from tests.deploy.manifests import kustomized, pod_and_container
from tests.deploy.unit import DROP_IN, capabilities

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("name", "more"), [("base", set()), ("sys-admin", capabilities(DROP_IN))])
def test_it_builds_is_valid_and_has_the_units_capabilities(name, more):
    resources = kustomized(name)
    assert resources.keys() == {"Namespace", "ConfigMap", "DaemonSet"}
    for resource in resources.values():
        kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)
    pod, container = pod_and_container(resources)
    assert container["image"] == f"ebpf-trace:{version('ebpf-trace')}"
    assert pod["volumes"][0]["configMap"]["name"] == resources["ConfigMap"]["metadata"]["name"]
    security = container["securityContext"]
    assert set(security["capabilities"]["add"]) == capabilities() | {"SYS_NICE", "IPC_LOCK"} | more
    assert ("allowPrivilegeEscalation" in security) == (not more)
