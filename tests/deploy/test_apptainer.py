"""A job inside the real Apptainer, whose library exists only in its image."""

import re
import shutil
import subprocess

import pytest

from tests import harness
from tests.accounts import Accounts
from tests.cluster import nodes
from tests.cluster.nodes import serving, tell
from tests.deploy.manifests import TOOLS, tool
from tests.paths import system_library

pytestmark = [pytest.mark.kernel, pytest.mark.slow]


@pytest.fixture
def image(build, public):
    """A SIF file of barriers_on_request.c, libgomp, a shell, and what they link to."""
    root = public / "root"
    needed = subprocess.check_output(["ldd", "/bin/sh"], text=True)
    copies = {path: path for path in ("/bin/sh", *re.findall(r"/\S+", needed))}
    copies |= {build("barriers_on_request.c"): "/job", system_library("libgomp.so.1"): "/lib/libgomp.so.1"}
    for source, name in copies.items():
        (root / name[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / name[1:])
    subprocess.run([*apptainer(public), "--silent", "build", public / "job.sif", root], check=True)
    return public / "job.sif"


def apptainer(home):
    return "env", f"PATH={TOOLS}:/usr/sbin:/usr/bin:/bin", f"APPTAINER_CONFIGDIR={home}/settings", tool("apptainer")


@pytest.mark.parametrize(("user", "how"), [("root", "--userns"), ("untrusted", "--unsquash")])
def test_serve_traces_a_job_in_an_image(image, public, user, how):
    """The first mounts the image with squashfuse. The second unpacks it, as /dev/fuse may be root's alone."""
    accounts = Accounts(public)
    line = (*accounts.prefix(user), *apptainer(public), "exec", how, "--no-home", image, "/job")
    with nodes.node() as node, harness.running(*node, *line) as job:
        tell(job, "load")
        with serving(node, "--exact") as served:
            tell(job, 12)
            assert served.total("call_duration_seconds_count", function="GOMP_barrier") == 12, served.said()
        job.communicate()
    assert job.returncode == 0
