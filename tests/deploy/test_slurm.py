"""An MPI job on two nodes of the real Slurm, found by its ID. The recipes are run as docs/deploy.md gives them."""

import json
import re
import subprocess
from contextlib import ExitStack

import pytest

from tests import harness
from tests.accounts import UIDS
from tests.cluster.nodes import serving
from tests.deploy.cluster import BARRIERS, RANKS, Job, all_barriers, barriers, cluster, submit
from tests.deploy.layers import CHECKOUT
from tests.deploy.scrapes import scrape
from tests.harness import until
from tests.paths import marked
from tests.prometheus_server import total

pytestmark = [pytest.mark.kernel, pytest.mark.slow]


@pytest.fixture(scope="module")
def slurm(installed):
    with cluster(installed) as slurm:
        yield slurm


def recipe(folder, job):
    """The documented line that fills that folder."""
    [line] = re.findall(rf"^srun .* -o {folder}/\S+", (CHECKOUT / "docs/deploy.md").read_text(), re.MULTILINE)
    return "sh", "-c", line.replace(" 12 ", f" {job} ")


def test_job_traces_that_job_and_not_its_neighbour(slurm, program, public):
    job, other = Job(slurm, program, public / "cue"), Job(slurm, program, public / "cue2")
    with harness.attached("--job", job.id, "--exact", prefix=slurm.prefix_on("node2")) as tracing:
        other.finish()
        job.finish()
        run = tracing.wait()
    assert (run.status, run.profile["job"], barriers(run.profile)) == (0, job.id, all_barriers("node2"))
    assert run.rows(rank=2)["MPI_Barrier"]["exact"] and "2 of 4 ranks" in run.stdout


def test_serve_exports_it_by_its_id_whatever_its_environment_claims(slurm, program, public):
    with ExitStack() as stack:
        options = ("--exact", "--profile-dir", public / "profiles")
        exporters = [stack.enter_context(serving(slurm.prefix_on(node), *options)) for node in RANKS]

        def totals(name, **labels):
            return [total(scrape(slurm.prefix, each.url), name, **labels) for each in exporters]

        job = Job(slurm, program, public / "cue", wrapper=("env", "SLURM_JOB_ID=777"))
        labels = {"slurm_job": job.id, "user": "untrusted"}
        until(lambda: totals("processes", **labels) == [2, 2])
        job.finish()
        assert totals("call_duration_seconds_count", function="MPI_Barrier", **labels) == [2 * BARRIERS] * 2
        assert [each.stop().status for each in exporters] == [0, 0]
    folder = public / f"profiles/{UIDS['untrusted']}/{job.id}"
    report = slurm.run("ebpf-trace", "report", folder, "--format=json", user="untrusted")
    assert barriers(json.loads(report)) == all_barriers()


def test_the_recipe_for_one_tracer_per_node(slurm, program, public):
    job = Job(slurm, program, public / "cue", user="trusted")
    slurm.run("mkdir", "profiles", user="trusted")
    line = (*slurm.prefix_as("trusted"), *recipe("profiles", job.id))
    with harness.running(*line, stderr=subprocess.PIPE) as srun:
        said = [srun.stderr.readline() for _ in RANKS]
        assert said == [f"ebpf-trace: tracing job {job.id}: mpi in 2 processes\n"] * 2
        job.finish()
        srun.communicate(timeout=harness.PATIENCE_S)
    for node in RANKS:
        path = slurm.work / f"profiles/{node}.json"
        assert (barriers(path), path.stat().st_uid) == (all_barriers(node), UIDS["trusted"])


def test_the_recipe_for_one_stuck_per_node(slurm, build):
    job = submit(slurm, build("hang.c", compiler="mpicc.openmpi"), "recv")
    try:
        slurm.run("mkdir", "looks", user="untrusted")
        slurm.run(*recipe("looks", job), user="untrusted")
    finally:
        slurm.run("scancel", job)
    report = slurm.run("ebpf-trace", "report", "looks/", user="untrusted")
    assert "4 ranks on 2 hosts, 4 stuck" in report and "Deadlock" in report, report
    assert f"ranks 0, 2-3: MPI_Barrier ({marked('hang.c', 'barrier')})" in report
    assert f"rank 1: MPI_Recv from rank 0, tag 77 ({marked('hang.c', 'recv')})" in report
