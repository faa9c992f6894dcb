"""Fixtures around tests/programs/puppet.c, which maps files and starts threads on request."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import pytest

from ebpf_trace.linux import procfs
from ebpf_trace.process.handle import ProcessHandle


class Puppet:
    """A running tests/programs/puppet.c, below whatever `argv` puts above it."""

    def __init__(self, argv, **options):
        self.process = subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True, **options
        )
        self.process.stdout.readline()
        # Not the PID that it printed, which may be of another namespace.
        self.pid = procfs.with_descendants([self.process.pid])[-1]
        self.target = ProcessHandle(self.pid)

    def __call__(self, verb, argument=""):
        self.process.stdin.write(os.fsencode(f"{verb} {argument}\0"))
        self.process.stdin.flush()
        answer = int(self.process.stdout.readline())
        assert answer != -1, f"{verb} failed"
        return answer

    def map(self, path, verb="code"):
        address = self(verb, path)
        return next(mapping for mapping in self.target.mappings() if mapping.start == address)

    def retire_main_thread(self):
        survivor = self("retire")
        while procfs.stat(self.pid).state != "Z":
            time.sleep(0.001)
        return survivor

    def end(self):
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.communicate()


@pytest.fixture
def puppet_program(build):
    return build("puppet.c", "-pthread")


@pytest.fixture
def start(puppet_program):
    started = []

    def start(*above, **options):
        started.append(Puppet([*above, puppet_program], **options))
        return started[-1]

    yield start
    for puppet in started:
        puppet.end()
        puppet.target.close()


@pytest.fixture
def puppet(start):
    return start()


@pytest.fixture
def library(public):
    path = public / "libone.so"
    path.write_bytes(b"one")
    return path


@pytest.fixture
def as_user():
    """Calls a function in a child that has become that user, and gives its result or its exception."""

    def call(uid, function):
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            with suppress(BaseException):
                os.setgid(uid)
                os.setuid(uid)
                try:
                    outcome = function()
                except Exception as error:
                    outcome = error
                os.write(writer, pickle.dumps(outcome))
            os._exit(0)
        os.close(writer)
        with open(reader, "rb") as pipe:
            outcome = pickle.load(pipe)
        os.waitpid(child, 0)
        return outcome

    return call


@pytest.fixture
def overlay(public):
    """The words that run a command where `lower` is seen through an overlay at `merged`, with layers of two devices."""

    def words(lower, merged, options="xino=off"):
        top = Path(tempfile.mkdtemp(dir=public))
        merged.mkdir(exist_ok=True)
        script = (
            f"mount -t tmpfs none {top} && mkdir {top}/upper {top}/work && mount -t overlay none "
            f'-o lowerdir={lower},upperdir={top}/upper,workdir={top}/work,{options} {merged} && exec "$0"'
        )
        return "unshare", "--mount", "sh", "-c", script

    return words


@pytest.fixture
def in_namespace():
    """Runs Python source as the first process of a new PID namespace, and gives what it printed."""

    def run(source, own_proc=True, **options):
        command = ["unshare", "--pid", "--kill-child", *["--mount-proc"] * own_proc, sys.executable, "-c"]
        return subprocess.check_output([*command, textwrap.dedent(source)], text=True, **options)

    return run


@pytest.fixture
def stepd_double(public):
    """The words that run a command below a shell with slurmstepd's name and title."""
    (public / "slurmstepd").symlink_to("/bin/sh")
    return lambda job: (
        "/bin/bash",
        "-c",
        f"""exec -a 'slurmstepd: [{job}.0]' {public}/slurmstepd -c '"$@"; exit' sh "$@" """,
        "bash",
    )
