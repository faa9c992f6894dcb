"""The command line of the tracer, `list` and `doctor`: bad input, and the ways a run ends."""

import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from ebpf_trace.linux import procfs
from tests.harness import EBPF_TRACE, attached, running, until


def ebpf_trace(*arguments, prefix=()):
    return subprocess.run([*prefix, EBPF_TRACE, *map(str, arguments)], capture_output=True, text=True)


def assert_refused(result, status, *words):
    assert result.returncode == status, result.stderr
    assert result.stderr.startswith("ebpf-trace: ") and len(result.stderr.splitlines()) <= 2
    assert all(word in result.stderr for word in words), result.stderr


@pytest.fixture
def pid(build):
    with running(build("obedient.c", "-fopenmp", "-pthread"), "") as process:
        process.stdout.readline()
        yield process.pid


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Say what to trace"),
        (["--"], "Say what to trace"),
        (["-p", "1", "--", "true"], "Say what to trace"),
        (["-p", "abc"], "not a list of PIDs"),
        (["--lib", "cudaa", "--", "true"], "Did you mean cuda"),
        (["reprot", "x.json"], "ebpf-trace report"),
        (["mpirun", "-n", "2"], "put -- before"),
        (["--durration", "1"], "--duration"),
        (["--duration", "nan", "--", "true"], "not a time"),
        (["--duration", "0", "--", "true"], "not a time"),
        (["--max-overhead", "101", "--", "true"], "not a percentage"),
        (["--max-overhead", "5%", "--exact", "--", "true"], "contradict"),
        (["--max-rows", "9999999", "--", "true"], "--max-rows"),
        (["--slower-than", "1ms", "--", "true"], "--timeline"),
        (["\x1b[2J"], "\\x1b[2J"),
    ],
)
def test_usage_errors(arguments, words):
    assert_refused(ebpf_trace(*arguments), 2, words)


def test_no_such_pid():
    assert_refused(ebpf_trace("-p", 2**22 + 1), 1, "no process with PID")


@pytest.mark.root
def test_not_root(pid):
    powerless = ("setpriv", "--bounding-set=-all")
    assert_refused(ebpf_trace("-p", pid, prefix=powerless), 1, "needs root", "sudo")
    doctor = ebpf_trace("doctor", prefix=powerless)
    assert doctor.returncode == 1 and "FAIL  privileges" in doctor.stdout and "sudo" in doctor.stdout


@pytest.mark.kernel
def test_no_bcc(pid):
    hide = 'mount -t tmpfs none /usr/lib/python3/dist-packages && exec "$@"'
    without = ("unshare", "--mount", "--propagation=private", "sh", "-c", hide, "sh")
    assert_refused(ebpf_trace("-p", pid, prefix=without), 1, "BCC is not installed", "python3-bpfcc")
    doctor = ebpf_trace("doctor", prefix=without)
    assert doctor.returncode == 1 and "FAIL  BCC" in doctor.stdout and "python3-bpfcc" in doctor.stdout


@pytest.mark.kernel
def test_a_busy_port_and_unwritable_files_are_found_before_tracing(pid, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_refused(ebpf_trace("-p", pid, "--listen", taken.getsockname()[1]), 1, "cannot listen", "in use")
    for option in ("--output", "--timeline"):
        assert_refused(ebpf_trace("-p", pid, option, tmp_path / "missing/file"), 1, "cannot write", "missing/file")


@pytest.mark.kernel
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_run_with_its_profile(pid, number):
    with attached("-p", pid) as tracing:
        run = tracing.stop(number)
    assert (run.status, run.process(pid=pid)["comm"]) == (0, "obedient")
    assert run.stderr.count("\n") == 1 and "summary" in run.stdout


@pytest.mark.kernel
def test_a_signal_ends_the_run_whichever_thread_takes_it(pid):
    with attached("-p", pid) as tracing:
        main = tracing.process.pid
        until(lambda: "futex" in Path(f"/proc/{main}/wchan").read_text())
        other = min(set(procfs.threads(main)) - {main})
        os.kill(other, signal.SIGTERM)  # Sent to the process, but the kernel prefers the thread that is named.
        run = tracing.wait()
    assert (run.status, run.process(pid=pid)["comm"]) == (0, "obedient")


@pytest.mark.kernel
def test_a_closed_pipe_costs_only_the_summary(pid, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [EBPF_TRACE, "-p", str(pid), "--duration", "100ms", "-o", tmp_path / "%h.json"]
    result = subprocess.run(command, stdout=writer, stderr=writer)
    os.close(writer)
    profile = json.loads((tmp_path / f"{os.uname().nodename}.json").read_text())
    assert result.returncode == 0 and profile["end_time"] - profile["start_time"] >= 0.1


@pytest.mark.kernel
def test_a_target_without_the_libraries_is_described_and_fails_in_the_end(pid):
    result = ebpf_trace("-p", pid, "--lib", "libcuda", "--duration", "0.1")
    assert result.returncode == 1 and "ebpf-trace: tracing" not in result.stderr
    assert "libgomp.so" in result.stderr and "nothing was traced" in result.stderr


@pytest.mark.kernel
@pytest.mark.parametrize("lifetime_s", [0.2, 0.35, 0.5, 0.8])
def test_a_target_may_exit_at_any_moment(build, lifetime_s):
    with running("timeout", lifetime_s, build("obedient.c", "-fopenmp", "-pthread")) as process:
        result = ebpf_trace("-p", process.pid)
    assert "Traceback" not in result.stderr
    assert result.returncode == (0 if "ebpf-trace: tracing" in result.stderr else 1)


def test_list_shows_what_a_process_maps(pid):
    result = ebpf_trace("list", "-p", pid, "--func", "gomp_barrier", "--links", "session")
    heading, row = result.stdout.splitlines()
    assert "libgomp.so" in heading and heading.endswith("1 function")
    assert row.split()[:2] == ["GOMP_barrier", "barrier"] and "GOMP_barrier+0x" in row


@pytest.mark.standard
def test_list_finds_installed_libraries_and_refuses_other_files(tmp_path):
    assert "MPI_Allreduce" in ebpf_trace("list", "--lib", "mpi").stdout
    os.mkfifo(tmp_path / "fifo")
    assert_refused(ebpf_trace("list", tmp_path / "fifo"), 1, "not a regular file")
    result = ebpf_trace("list", __file__)
    assert result.returncode == 1 and "cannot be traced" in result.stdout


@pytest.mark.kernel
def test_doctor_finds_this_machine_well():
    result = ebpf_trace("doctor")
    assert result.returncode == 0, result.stdout
    assert "session, multi, perf" in result.stdout and "a traced call costs" in result.stdout


def test_the_help_names_the_default_libraries():
    assert "Default: cuda, hip, mpi, nccl, omp, rccl, shmem and torch." in " ".join(ebpf_trace("--help").stdout.split())
