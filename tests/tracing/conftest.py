"""A program that makes calls on request, on a copy of libgomp that no other process maps."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from ebpf_trace.kernel.features import link_kinds
from ebpf_trace.linux import procfs
from tests.harness import running, until


class Obedient:
    def __init__(self, process):
        self.process = process
        self.pid = process.pid

    def do(self, *words):
        print(*words, file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline())

    def await_sleepers(self, pid=None):
        """Until every thread is asleep."""
        pid = pid or self.pid
        until(lambda: all(procfs.stat(pid, thread).state == "S" for thread in procfs.threads(pid)))


@pytest.fixture
def program(build):
    return build("obedient.c", "-fopenmp", "-pthread")


@pytest.fixture
def own_libgomp(program, tmp_path):
    """The environment in which the program loads its own copy."""
    listing = subprocess.check_output([program], env={"LD_TRACE_LOADED_OBJECTS": "1"}, text=True)
    shutil.copy(listing.partition("libgomp.so.1 => ")[2].split()[0], tmp_path)
    return {"LD_LIBRARY_PATH": str(tmp_path)}


@pytest.fixture
def start(program, own_libgomp):
    @contextmanager
    def started(*first_words):
        with running(program, " ".join(map(str, first_words)), env=own_libgomp) as process:
            process.stdout.readline()
            yield Obedient(process)

    return started


@pytest.fixture
def job(start):
    with start() as started:
        yield started


@pytest.fixture(params=[kind.value for kind in link_kinds()] if os.geteuid() == 0 else ["session"])
def links(request):
    """The options for each kind of link that this kernel has."""
    return "--links", request.param
