"""The unit's capabilities are enough for `serve`, and none can be left out."""

import json
import os
from contextlib import suppress

import psutil
import pytest

from tests import harness
from tests.cluster import nodes
from tests.deploy import private_job
from tests.deploy.unit import DROP_IN, capabilities

pytestmark = [pytest.mark.kernel, pytest.mark.slow]
WHOLE = [("barriers_on_request.c", 12)]
WITHOUT = {
    "BPF": "tracing needs root",
    "PERFMON": "tracing needs root",
    "SYS_PTRACE": "other users' jobs will not be seen",
    "DAC_READ_SEARCH": "other users' jobs will not be seen",
    "CHECKPOINT_RESTORE": [],
    "SETUID": [("", 12)],
    "SETGID": [("", 12)],
    "CHOWN": "cannot keep profiles",
}
"""What is left of the job's call sites, or the words of the failure."""


@pytest.fixture
def home(public, build):
    private_job.lay_out(public / "home", build)
    return public / "home"


def has_reader():
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "confined_child" in " ".join(child.cmdline()):
                return True
    return False


def serve(home, granted, *options, leaves_reader=False):
    """Traces 12 calls. Returns the call sites in the job's profile, and what was said.

    `leaves_reader` is whether a child that reads debug information must outlive the exporter.
    """
    bounds = ",".join(["-all", *(f"+{name.lower()}" for name in granted)])
    limited = ("setpriv", f"--bounding-set={bounds}", "--inh-caps=-all", "--no-new-privs")
    shelf, log = home.with_name("profiles"), home.with_name("stderr")
    arguments = ("serve", "--exact", "--listen", "127.0.0.1:0", "--profile-dir", shelf, *options)
    with (
        nodes.node() as node,
        private_job.started(node, home) as job,
        log.open("w") as stderr,
        harness.running(*node, *limited, harness.EBPF_TRACE, *arguments, stderr=stderr) as process,
    ):
        harness.until(lambda: "ebpf-trace: tracing this" in log.read_text() or process.poll() is not None)
        served = nodes.Serving(process, home.parent)
        if process.poll() is None:
            served.await_probes()
        nodes.tell(job, 12)
        if process.poll() is None:
            served.stop()
        harness.until(lambda: has_reader() == leaves_reader)
    paths = list(shelf.glob(f"{private_job.PROFILE}/*.json"))
    assert all(path.stat().st_uid == private_job.UID for path in paths)
    return [site for path in paths for site in private_job.call_sites(json.loads(path.read_text()))], log.read_text()


def test_the_units_set_is_enough(home):
    sites, said = serve(home, capabilities())
    assert (sites, said.count("\n")) == (WHOLE, 1), said


def test_each_of_the_set_has_its_test():
    assert capabilities() == {*WITHOUT, "KILL"}


@pytest.mark.parametrize(("name", "left"), WITHOUT.items())
def test_without_one_something_is_lost(home, name, left):
    sites, said = serve(home, capabilities() - {name})
    assert (sites == [] and left in said) if isinstance(left, str) else sites == left, (sites, said)


@pytest.mark.parametrize("dropped", [set(), {"KILL"}], ids=["with", "without"])
def test_kill_is_for_a_debug_file_that_never_answers(home, dropped):
    (home / "job.debug").unlink()
    os.mkfifo(home / "job.debug", 0o644)
    sites, said = serve(home, capabilities() - dropped, leaves_reader=bool(dropped))
    assert sites == [("", 12)], said


@pytest.mark.parametrize(("links", "added", "left"), [("multi", (), WHOLE), ("perf", (), []), ("perf", DROP_IN, WHOLE)])
def test_only_perf_links_need_the_drop_in(home, links, added, left):
    granted = capabilities() | (capabilities(added) if added else set())
    sites, said = serve(home, granted, "--links", links, "--func", "GOMP_barrier")
    assert sites == left, said
