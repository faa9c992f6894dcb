"""An output that cannot be written costs one line on standard error, and no other output."""

import json
import subprocess
from contextlib import contextmanager

import pytest

from tests.harness import EBPF_TRACE, OMP, PATIENCE_S, running, until

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

CALLS = 2000
HOW = pytest.mark.parametrize("how", ["started", "attached"])
ON_A_SMALL_DISK = 'mount -t tmpfs -o size=8k none "$0" && exec "$@"'


@pytest.fixture
def run(build, tmp_path):
    """Traces CALLS barriers in `tmp_path`, whose folder `small` holds 8 KiB. Returns the status and all it printed."""
    program = build("barriers_per_line.c", "-fopenmp")
    (tmp_path / "small").mkdir()

    @contextmanager
    def tracer(redirection, *arguments):
        line = ["unshare", "--mount", "sh", "-c", f"{ON_A_SMALL_DISK} {redirection}", "small", EBPF_TRACE, *OMP]
        with running(*line, *arguments, stderr=subprocess.STDOUT, cwd=tmp_path) as process:
            yield process

    def run(how, output="profile.json", timeline="calls.json", redirection=""):
        options = ("-o", output, "--timeline", timeline)
        if how == "started":
            with tracer(redirection, *options, "--", program) as process:
                printed, _ = process.communicate(f"{CALLS // 2}\n" * 2, PATIENCE_S)
            return process.returncode, printed
        with running(program) as job, tracer(redirection, *options, "-p", job.pid) as process:
            if "2>" in redirection:  # It cannot say when it is tracing, but the timeline shows it.
                until(lambda: job.stdin.write("1\n") and "GOMP_barrier" in text_of(tmp_path / timeline))
            else:
                assert "tracing" in process.stdout.readline()
            job.communicate(f"{CALLS // 2}\n" * 2, PATIENCE_S)
            printed, _ = process.communicate(timeout=PATIENCE_S)
        return process.returncode, printed

    return run


def text_of(path):
    return path.read_text() if path.exists() else ""


def calls_in_profile(folder):
    [process] = json.loads((folder / "profile.json").read_text())["processes"]
    [row] = process["functions"]
    assert row["exact"]
    return row["calls"]


def calls_in_timeline(folder):
    return sum(event["name"] == "GOMP_barrier" for event in json.loads((folder / "calls.json").read_text()))


def has_summary(printed):
    return any("GOMP_barrier" in line and f"{CALLS:,}" in line for line in printed.splitlines())


@HOW
@pytest.mark.parametrize("timeline", ["small/calls.json", "/dev/full"])
def test_a_timeline_on_a_full_disk(run, tmp_path, how, timeline):
    status, printed = run(how, timeline=timeline)
    assert calls_in_profile(tmp_path) == CALLS and has_summary(printed)
    assert "ebpf-trace: cannot write the timeline: No space left on device\n" in printed
    assert status == (0 if how == "started" else 1)


@HOW
def test_a_profile_on_a_full_disk(run, tmp_path, how):
    _, printed = run(how, output="/dev/full")
    assert calls_in_timeline(tmp_path) == CALLS and has_summary(printed)
    assert "ebpf-trace: cannot write /dev/full: No space left on device\n" in printed


@pytest.mark.slow
def test_each_failure_has_its_line(run):
    _, printed = run("attached", output="/dev/full", timeline="/dev/full", redirection=">/dev/full")
    assert all(f"cannot write {what}: No space" in printed for what in ("/dev/full", "the timeline", "the summary"))


@HOW
@pytest.mark.parametrize("redirection", [">&- 2>&-", ">/dev/full 2>&1"])
@pytest.mark.slow
def test_standard_streams_that_are_closed_or_full(run, tmp_path, how, redirection):
    run(how, redirection=redirection)
    assert calls_in_profile(tmp_path) == calls_in_timeline(tmp_path) >= CALLS
