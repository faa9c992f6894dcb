"""The live view and /metrics, on a real job with a straggler."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess

import pytest

from ebpf_trace.linux import procfs
from tests.drivers.ranks import gated
from tests.harness import EBPF_TRACE, attached, until
from tests.paths import marked
from tests.prometheus_server import Prometheus, check_metrics, get, samples, total
from tests.views.terminals import Pty, Tmux

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

LATE = "Rank 1 arrives last"


@pytest.fixture
def job(build, tmp_path):
    with gated(build, tmp_path, "endless_late") as job:
        job.release()
        yield job


def view(job, *options):
    return [str(EBPF_TRACE), "-p", str(job.pid), *map(str, options)]


def test_every_pane_at_every_size_and_then_the_summary(job, tmp_path):
    with Tmux(tmp_path) as tmux:
        tmux.press(shlex.join(view(job, "-o", tmp_path / "run.json")) + "; echo status $?", "Enter")
        screen = tmux.expect(LATE)
        assert re.search(r"2 ranks · mpi · overhead .* · lost 0", screen) and "▶MPI_Allreduce" in screen
        panes = {
            "2": "Parallel efficiency",
            "3": r"waiting, last .*\n 0 \S*[▆▇]{3} .*\n 1 \S*▁{3} (.|\n)*└\d\d:\d\d:\d\d(.|\n)*for others +transfer",
            "4": r"MPI_Allreduce .* rank 0",
            "5": marked("mpi_faults.c", "wait"),
            "6": "No kernel launch is known",
            "8": r"latency ─+ +size ─+",
        }
        for key, pattern in panes.items():
            tmux.press(key)
            tmux.expect(pattern)
        tmux.resize(1, 1)
        tmux.expect(r"\A…\n\Z")
        tmux.resize(200, 50)
        tmux.press("1")
        tmux.expect("latency of MPI_Allreduce")
        tmux.press("q")
        summary = tmux.expect(r"status \d")
        assert "status 0" in summary and "ebpf-trace summary" in summary and LATE in summary
        assert tmux.restored()
    assert json.loads((tmp_path / "run.json").read_text())["findings"][0]["ranks"] == [1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_restores_the_terminal_and_gives_the_summary(job, number):
    with Pty(view(job)) as pty:
        pty.expect(b"MPI_Allreduce")
        assert not pty.restored()
        pty.process.send_signal(number)
        assert pty.finish()[0] == 0
        assert pty.restored() and b"ebpf-trace summary" in pty.output.rpartition(b"\x1b[?1049l")[2]


def test_a_dumb_terminal_gets_no_escape_code(job):
    with Pty(view(job), TERM="dumb") as pty:
        pty.expect(b"q quit")
        pty.press(b"q")
        status, said = pty.finish()
        assert status == 0 and "Traceback" not in said
        assert pty.restored() and b"\x1b" not in pty.output and b"ebpf-trace summary" in pty.output


@pytest.mark.parametrize("lines", [0, 1])
def test_piping_to_head(job, lines):
    pipeline = f"set -o pipefail; {shlex.join(view(job, '--duration', 1))} | head -n {lines}"
    done = subprocess.run(["bash", "-c", pipeline], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert (done.returncode, len(done.stdout.splitlines())) == (0, lines)
    assert [line[:19] for line in done.stderr.splitlines()] == ["ebpf-trace: tracing"]


@pytest.mark.slow
def test_prometheus_answers_a_quantile_and_names_the_straggler(job, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with attached("-p", job.pid, "--listen", address) as tracing, Prometheus(tmp_path, [address]) as prometheus:
        count = 'ebpf_trace_call_duration_seconds_count{function="MPI_Allreduce"}'
        prometheus.wait_for(f"{count} > 40")
        # With the job still, the scrape and the closing profile hold the same calls.
        for pid in job.ranks.values():
            os.kill(pid, signal.SIGSTOP)
        until(lambda: all(procfs.stat(pid).state == "T" for pid in job.ranks.values()))
        text = get(f"http://{address}/metrics")
        calls = total(samples(text), "call_duration_seconds_count", function="MPI_Allreduce")
        prometheus.wait_for(f"{count} == {calls}")
        buckets = count.replace("_count", "_bucket")
        [(_, quantile_s)] = prometheus.query(f"histogram_quantile(0.75, {buckets})")
        [(least_waiting, _)] = prometheus.query("bottomk(1, ebpf_trace_rank_wait_seconds_total)")
        run = tracing.stop()
    check_metrics(text)
    assert calls == run.calls()["MPI_Allreduce"]
    assert total(samples(text), "bytes_total", function="MPI_Allreduce") == 4 * calls
    # Half of the calls are rank 0's, which wait 114 ms by construction, so this is their median.
    assert quantile_s == pytest.approx(run.rows(rank=0)["MPI_Allreduce"]["p50_ns"] / 1e9, rel=0.3)
    assert quantile_s == pytest.approx(0.114, rel=0.5)
    assert least_waiting["rank"] == "1"
