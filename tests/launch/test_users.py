"""Who runs as whom, with the real sudo."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from ebpf_trace.linux import procfs
from tests.accounts import EXTRA_GID, GID, UID, Accounts
from tests.drivers.on_cue import Cued, barrier_counts
from tests.harness import EBPF_TRACE, MPI, OMP, mpirun, ptracer_of, running, started, until

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

FORMS = pytest.mark.parametrize("sudo", [(), ("sudo",)], ids=["plain", "under sudo"])


@pytest.fixture
def accounts(public):
    return Accounts(public)


def finish(*command, **popen):
    with running(*command, stderr=subprocess.PIPE, start_new_session=True, **popen) as process:
        stdout, stderr = process.communicate()
    return process.returncode, stdout, stderr


def test_an_ordinary_user_keeps_their_whole_environment(accounts, env):
    env |= {"LOADEDMODULES": "gcc/13", "PATH": f"{accounts.home}:{os.defpath}"}
    portrait = ("sh", "-c", "id; env | sort; umask; ls /proc/$$/fd; grep ^Cap /proc/$$/status")
    untraced = finish(*accounts.prefix(), *portrait, env=env)
    assert "uid=54321(trusted)" in untraced[1] and "LD_LIBRARY_PATH" in untraced[1]
    assert finish(*accounts.prefix(), EBPF_TRACE, *OMP, "--", *portrait, env=env)[:2] == untraced[:2]


def test_under_sudo_the_command_drops_to_the_user(accounts):
    portrait = "id -u; id -g; id -G; echo $HOME $USER $LOGNAME; grep -E '^(Uid|CapPrm)' /proc/$$/status"
    status, stdout, _ = finish(*accounts.prefix(), "sudo", EBPF_TRACE, *OMP, "--", "sh", "-c", portrait)
    expected = [UID, GID, GID, EXTRA_GID, accounts.home, "trusted", "trusted", "Uid:", *[UID] * 4, "CapPrm:", "0" * 16]
    assert (status, stdout.split()) == (0, list(map(str, expected)))


@FORMS
def test_only_the_tracer_is_root_and_the_file_is_the_users(accounts, on_cue, gomp, sudo):
    options = (*OMP, "-o", "profile.json")
    with started(on_cue, gomp, options=options, prefix=(*accounts.prefix(), *sudo), umask=0o027) as command:
        job = Cued(command)
        job("call", 10)
        assert [procfs.status(pid)[b"Uid"][1] for pid in (job.pid, ptracer_of(job.pid))] == [b"%d" % UID, b"0"]
        job.end()
        assert "GOMP_barrier" in command.stderr.read()
    [output] = accounts.home.iterdir()
    assert (output.stat().st_uid, output.stat().st_gid, output.stat().st_mode & 0o777) == (UID, GID, 0o640)
    assert barrier_counts(json.loads(output.read_text())) == [(10, True)]


@FORMS
@pytest.mark.parametrize("option", ["-o", "--timeline"])
def test_a_file_that_only_root_may_write_is_refused(accounts, public, sudo, option):
    roots = public / "roots"
    roots.write_text("root's")
    (accounts.home / "link.json").symlink_to(roots)
    status, stdout, stderr = finish(*accounts.prefix(), *sudo, EBPF_TRACE, option, "link.json", "--", "echo", "ran")
    assert (status, stdout, roots.read_text()) == (1, "", "root's")
    assert "cannot write link.json: permission denied" in stderr.lower()


@FORMS
def test_a_timeline_is_the_users(accounts, on_cue, gomp, sudo):
    options = (*OMP, "--timeline", "calls.json")
    with started(on_cue, gomp, options=options, prefix=(*accounts.prefix(), *sudo)) as command:
        command.communicate("call 3\n")
    timeline = accounts.home / "calls.json"
    assert timeline.stat().st_uid == UID and timeline.read_text().count("GOMP_barrier") >= 3


def test_with_a_pid_the_file_is_the_users_too(accounts, on_cue, gomp):
    with running(*accounts.prefix(), on_cue, gomp) as process:
        line = ("sudo", EBPF_TRACE, *OMP, "-p", Cued(process).pid, "--duration", 0.1, "-o", "profile.json")
        assert finish(*accounts.prefix(), *line)[0] == 0
    assert (accounts.home / "profile.json").stat().st_uid == UID


@pytest.mark.parametrize("user", ["untrusted", "asked"])
def test_without_sudo_the_command_does_not_run(accounts, user):
    status, stdout, stderr = finish(*accounts.prefix(user), EBPF_TRACE, "--", "echo", "ran")
    assert (status, stdout) == (1, "") and "sudo did not start the tracer" in stderr and "Traceback" not in stderr


def test_a_usage_error_needs_no_sudo(accounts):
    status, _, stderr = finish(*accounts.prefix("untrusted"), EBPF_TRACE, "--duration", "soon", "--", "true")
    assert status == 2 and "sudo" not in stderr


def test_a_setuid_program_keeps_its_privilege(accounts, public):
    shutil.copy(shutil.which("id"), public)
    os.chown(public / "id", UID + 9, GID)
    (public / "id").chmod(0o4755)
    untraced = finish(*accounts.prefix(), public / "id", "-u")
    assert finish(*accounts.prefix(), EBPF_TRACE, *OMP, "--", public / "id", "-u")[:2] == untraced[:2]


@FORMS
def test_at_a_terminal_input_and_ctrl_c_reach_the_command(accounts, build, sudo):
    keyboard, terminal = os.openpty()
    prefix = ("setsid", "--ctty", *accounts.prefix(), *sudo)
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    with started(build("name_signals.c"), prefix=prefix, **streams) as command, open(keyboard, "r+b", 0) as tty:
        os.close(terminal)
        screen = bytearray()

        def shows(text):
            while text not in screen:
                screen.extend(tty.read(4096))

        shows(b"pid ")
        tty.write(b"\x03")
        shows(b"signal %d" % signal.SIGINT)
        tty.write(b"\x04")
        until(lambda: command.poll() is not None)
    assert command.returncode == 0 and screen.count(b"signal %d" % signal.SIGINT) == 1


def test_a_users_ranks_share_one_tracer(accounts, build):
    program = build("barriers_at_once.c", compiler="mpicc.mpich")
    status, _, stderr = finish(*accounts.prefix(), *mpirun("mpich", EBPF_TRACE, *MPI, "-o", "p.json", "--", program))
    assert status == 0 and stderr.count("ebpf-trace: tracing") == 1
    [output] = accounts.home.iterdir()
    assert output.stat().st_uid == UID
    assert sorted(process["rank"] for process in json.loads(output.read_text())["processes"]) == [0, 1]
