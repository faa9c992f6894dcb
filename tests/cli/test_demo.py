import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

DEMO = [Path(sys.executable).with_name("ebpf-trace"), "demo"]


@pytest.fixture
def scratch(tmp_path_factory):
    """The demo's TMPDIR, with a name short enough for the sockets that MPI puts there."""
    return tmp_path_factory.mktemp("t")


@pytest.mark.kernel
@pytest.mark.alone
def test_it_names_the_planted_straggler(scratch, tmp_path):
    result = subprocess.run(
        [*DEMO, "--duration", "3", "-o", tmp_path / "demo.json"],
        env=os.environ | {"TMPDIR": str(scratch)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    profile = json.loads((tmp_path / "demo.json").read_text())
    (straggler,) = (finding for finding in profile["findings"] if finding["kind"] == "straggler")
    assert (straggler["ranks"], straggler["cause"]) == ([2], "compute")
    assert "`refine_mesh` (demo.c:" in straggler["text"] and result.stdout.splitlines()[-1] == straggler["text"]
    assert all(name in result.stdout for name in ("MPI_Allreduce", "GOMP_parallel", "arrives last"))
    assert list(scratch.iterdir()) == []


@pytest.mark.slow_variants
@pytest.mark.kernel
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_job_ends_with_the_demo(scratch, number):
    command = [*DEMO, "--duration", "100"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}, stderr=subprocess.PIPE) as demo:
        assert any(line.startswith(b"ebpf-trace: tracing") for line in demo.stderr)
        ranks = [child for child in psutil.Process(demo.pid).children(recursive=True) if child.name() == "heat"]
        demo.send_signal(number)
        demo.communicate()
    assert len(ranks) == 4 and psutil.wait_procs(ranks, timeout=60)[1] == []
    if number == signal.SIGINT:
        assert demo.returncode == 0 and list(scratch.iterdir()) == []


def test_without_mpi_it_says_what_to_install(scratch):
    result = subprocess.run(DEMO, env={"PATH": str(scratch)}, capture_output=True, text=True)
    assert result.returncode == 1 and "apt install" in result.stderr and len(result.stderr.splitlines()) == 2


@pytest.mark.standard
def test_a_launcher_that_fails_is_quoted(scratch, tmp_path):
    launcher_double = tmp_path / "mpiexec.openmpi"
    launcher_double.write_text("#!/bin/sh\nprintf -- '------\\nNo slots.\\n------\\n' >&2\nexit 1\n")
    launcher_double.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TMPDIR": str(scratch)}
    result = subprocess.run(DEMO, env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and "did not start the demo's job: No slots.\n" in result.stderr
    assert list(scratch.iterdir()) == []
