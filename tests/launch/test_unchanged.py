"""A started command sees, says and returns what it would untraced."""

import json
import os
import resource
import signal
import subprocess
from pathlib import Path

import pytest

from ebpf_trace.linux import procfs
from tests.drivers.on_cue import Cued, barrier_counts
from tests.harness import (
    EBPF_TRACE,
    MPIS,
    OMP,
    changed_bytes,
    is_running,
    mpirun,
    ptracer_of,
    running,
    started,
    trace,
    until,
)

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

SELF_PORTRAIT = """
env | sort; umask; ulimit -a; pwd; ls /proc/$$/fd
grep -E '^(Sig(Blk|Ign)|Cpus_allowed|NoNewPrivs|Seccomp):' /proc/self/status
cut -d' ' -f5,6 /proc/$$/stat
"""


def test_it_inherits_what_we_were_given_and_nothing_else(tmp_path):
    def make_odd():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    with open(os.devnull) as extra:
        odd = {"preexec_fn": make_odd, "pass_fds": [extra.fileno()], "umask": 0o027, "cwd": tmp_path}
        odd["env"] = {"PATH": os.defpath, "LATIN": os.fsdecode(b"\xe9 \n="), "LD_LIBRARY_PATH": "/nowhere"}
        command = ["bash", "-c", SELF_PORTRAIT]
        untraced = subprocess.check_output(command, **odd)
        assert subprocess.check_output([EBPF_TRACE, *OMP, "--", *command], **odd) == untraced


def test_streams_and_status_are_the_commands(tmp_path):
    data = bytes(range(256)) * 1000
    result = subprocess.run(
        [EBPF_TRACE, *OMP, "--", "sh", "-c", "cat; echo complaint >&2; exit 42"], input=data, capture_output=True
    )
    assert (result.returncode, result.stdout) == (42, data)
    assert result.stderr.splitlines().count(b"complaint") == 1


@pytest.mark.parametrize("mpi", MPIS)
def test_a_launcher_says_nothing_more(mpi, omp_at_once, env, tmp_path):
    command = ["sh", "-c", '"$@" 2>"$0"', tmp_path / "stderr", *mpirun(mpi, omp_at_once)]
    run = trace(*command, options=OMP, env=env)
    assert (run.status, run.stdout, (tmp_path / "stderr").read_text()) == (0, "done\ndone\n", "")
    assert barrier_counts(run.profile) == [(6, True)] * 2


def test_closed_streams_stay_closed(tmp_path):
    look = f"for n in 0 1 2; do test -e /proc/$$/fd/$n && touch {tmp_path}/$n; done; exit 5"
    line = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh", EBPF_TRACE, *OMP, "-o", tmp_path / "p.json", "--", "sh", "-c", look]
    assert subprocess.run(line).returncode == 5
    assert os.listdir(tmp_path) == ["p.json"]


def test_a_reader_sees_the_end_when_the_command_closes_its_output():
    with started("sh", "-c", "echo all; exec >&-; read line") as command:
        assert command.stdout.read() == "all\n" and command.poll() is None


def test_a_summary_that_nobody_reads_costs_neither_the_status_nor_the_file(omp_at_once, env, tmp_path):
    options = (*OMP, "-o", tmp_path / "profile.json")
    with started("sh", "-c", '"$0"; read line; exit 9', omp_at_once, options=options, env=env) as command:
        assert command.stdout.readline() == "done\n"
        command.stderr.close()
        command.stdin.close()
        assert command.wait() == 9
    assert barrier_counts(json.loads((tmp_path / "profile.json").read_text())) == [(6, True)]


def test_the_profile_can_follow_the_commands_output(omp_at_once, env):
    with started(omp_at_once, options=(*OMP, "-o", "/dev/stdout"), env=env) as command:
        first, _, rest = command.communicate()[0].partition("\n")
    assert first == "done" and barrier_counts(json.loads(rest)) == [(6, True)]


@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGKILL])
def test_death_by_a_signal(omp_at_once, env, number):
    run = trace("sh", "-c", f'ulimit -c 0; "$0"; kill -{number:d} $$', omp_at_once, options=OMP, env=env)
    assert run.status == 128 + number and barrier_counts(run.profile) == [(6, True)]


@pytest.mark.parametrize(
    ("name", "status", "reason"),
    [
        ("no-such-program", 127, "command not found"),
        ("./missing", 127, "No such file or directory"),
        ("/etc/passwd", 126, "Permission denied"),
        ("/etc", 126, "Is a directory"),
    ],
)
def test_a_command_that_cannot_run(name, status, reason):
    run = trace(name, options=OMP, env={"PATH": os.defpath})
    assert (run.status, run.stderr, run.profile) == (status, f"ebpf-trace: cannot run {name}: {reason}\n", None)


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (("--lib", "mip"), 2, "mpi"),
        (("--frob",), 2, "--frob"),
        (("-o",), 2, "-o"),
        (("-p", "1"), 2, "one of"),
        (("-o", "/nowhere/p.json"), 1, "cannot write"),
    ],
)
def test_the_command_does_not_run_if_the_tracer_cannot(options, status, words):
    with started("echo", "ran", options=options) as command:
        stdout, stderr = command.communicate()
    assert (command.returncode, stdout) == (status, "")
    assert words in stderr and len(stderr.splitlines()) <= 2


def test_options_after_the_dashes_are_the_commands():
    assert trace("echo", "--", "-p", "1", "--help", options=OMP).stdout == "-- -p 1 --help\n"


def test_each_signal_arrives_once(build):
    with started(build("name_signals.c"), process_group=0) as command:
        pid = int(command.stdout.readline().split()[1])
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGRTMIN + 1):
            for send, whom in ((os.kill, command.pid), (os.killpg, command.pid), (os.kill, pid)):
                send(whom, number)
                assert command.stdout.readline() == f"signal {number:d}\n"
                # Passed on in order, so a second copy of the other would come before this one.
                until(lambda: not int(procfs.status(command.pid)[b"ShdPnd"][0], 16))
                command.send_signal(signal.SIGWINCH)
                assert command.stdout.readline() == f"signal {signal.SIGWINCH:d}\n"
        assert ptracer_of(pid)
        assert (command.communicate()[0], command.returncode) == ("", 0)


def test_an_ignored_signal_interrupts_no_wait(build):
    program = build("ignored_signals.c")
    assert trace(program, options=OMP).stdout == subprocess.check_output([program], text=True)


def test_it_stops_and_continues_with_the_command(on_cue, gomp, tmp_path):
    with started(on_cue, gomp, options=(*OMP, "-o", tmp_path / "profile.json"), process_group=0) as command:
        job = Cued(command)
        for send, whom in ((os.killpg, command.pid), (os.kill, command.pid), (os.kill, job.pid)):
            send(whom, signal.SIGTSTP)
            stop = os.waitid(os.P_PID, command.pid, os.WSTOPPED)
            assert stop.si_status == signal.SIGTSTP and procfs.stat(job.pid).state in "Tt"
            send(whom, signal.SIGCONT)
            os.waitid(os.P_PID, command.pid, os.WCONTINUED)
            # Until it has been scheduled again, a stop signal would stop it alone.
            until(lambda: procfs.stat(command.pid).state == "S")
            job("call", 10)
        job.end()
    assert barrier_counts(json.loads((tmp_path / "profile.json").read_text())) == [(30, True)]


def test_ctrl_c_at_a_terminal_ends_the_command_and_leaves_the_summary(on_cue, gomp):
    keyboard, terminal = os.openpty()
    streams = {"stdin": terminal, "stdout": subprocess.PIPE}
    with started(on_cue, gomp, prefix=("setsid", "--ctty"), **streams) as command, open(keyboard, "wb", 0) as keys:
        os.close(terminal)
        keys.write(b"call 10\n")
        assert command.stdout.readline() == command.stdout.readline()
        keys.write(b"\x03")
        assert "GOMP_barrier" in command.communicate()[1]
    assert command.returncode == 128 + signal.SIGINT


def test_when_the_duration_ends_first_the_command_runs_on(on_cue, gomp, tmp_path):
    output = tmp_path / "profile.json"
    with started(
        "sh", "-c", '"$@"; exit 3', "sh", on_cue, gomp, options=(*OMP, "--duration", 1, "-o", output)
    ) as command:
        job = Cued(command)
        until(output.exists)
        written = output.read_text()
        until(lambda: not changed_bytes(job.pid) and not ptracer_of(job.pid))
        job("call", 10)
        job("exec")
        command.communicate()
    assert command.returncode == 3 and output.read_text() == written
    assert barrier_counts(json.loads(written)) == []


def test_a_blocked_signal_of_ours_is_taken_back(dlopen_then_call, env, tmp_path):
    output = tmp_path / "profile.json"
    command = ["sh", "-c", 'echo $$; exec "$0" blocked', dlopen_then_call]
    with started(*command, options=(*OMP, "-o", output), env=env) as process:
        pid = int(process.stdout.readline())
        assert process.stdout.readline() == "loaded\n"
        os.kill(ptracer_of(pid), signal.SIGTERM)
        until(output.exists)
        assert process.communicate()[0] == "pending 0, blocked 1\n"


def test_a_daemon_is_let_go_and_not_waited_for(on_cue, gomp):
    script = 'exec 3<&0; { "$@" <&3 2>&- & } | head -n 1'
    with started("sh", "-c", script, "sh", on_cue, gomp) as command:
        daemon = int(command.stdout.readline())
        assert command.wait() == 0
        assert is_running(daemon) and not ptracer_of(daemon)
        until(lambda: not changed_bytes(daemon))
    until(lambda: not is_running(daemon))


def test_when_ebpf_trace_is_killed_the_file_is_written_and_the_command_runs_on(on_cue, gomp, tmp_path):
    output = tmp_path / "profile.json"
    with started(on_cue, gomp, options=(*OMP, "-o", output)) as command:
        job = Cued(command)
        job("call", 10)
        command.kill()
        until(output.exists)
        until(lambda: not changed_bytes(job.pid) and not ptracer_of(job.pid))
        job("call", 10)
    assert barrier_counts(json.loads(output.read_text())) == [(10, True)]


def test_the_tracer_is_isolated_from_the_users_environment(on_cue, gomp):
    with running(EBPF_TRACE, *OMP, "--", on_cue, gomp, env={"SECRET": "1"}) as command:
        job = Cued(command)
        tracer = ptracer_of(job.pid)
        assert Path(f"/proc/{tracer}/cmdline").read_bytes().split(b"\0")[1] == b"-I"
        assert b"SECRET" not in Path(f"/proc/{tracer}/environ").read_bytes()
        assert os.getsid(tracer) == tracer
        job.end()
