"""Driving the real command, and reading the profile that it writes."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ebpf_trace.linux import procfs
from ebpf_trace.process.handle import ProcessHandle

EBPF_TRACE = Path(sys.executable).with_name("ebpf-trace")
MPIS = ("openmpi", "mpich")
ENVIRONMENT = os.environ | {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMP_WAIT_POLICY": "passive",
}
PATIENCE_S = float(os.environ.get("EBPF_TRACE_TEST_PATIENCE_S", "120"))


def mpirun(mpi, program, *arguments, ranks=2):
    return [f"mpirun.{mpi}", "-n", str(ranks), program, *arguments]


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str
    profile: dict | None

    @property
    def processes(self):
        assert self.profile, self.stderr
        return self.profile["processes"]

    @property
    def notes(self):
        return "\n".join(self.profile["notes"])

    def process(self, **keys):
        """The one process with these keys, such as rank=1."""
        [found] = [each for each in self.processes if all(each[key] == value for key, value in keys.items())]
        return found

    def rows(self, **keys):
        """That process's rows, by name."""
        return {row["name"]: row for row in self.process(**keys)["functions"]}

    def calls(self):
        """By name, over all processes."""
        total = Counter()
        for process in self.processes:
            total.update({row["name"]: row["calls"] for row in process["functions"]})
        return total


def _profile_in(path):
    return json.loads(path.read_text()) if path.exists() else None


def trace(*command, options=("--exact",), env=None, prefix=(), **popen):
    """Runs `PREFIX ebpf-trace OPTIONS -- COMMAND` to its end."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "profile.json"
        line = [*prefix, EBPF_TRACE, "-o", output, *options, "--", *command]
        with running(*line, env=env, stderr=subprocess.PIPE, errors="replace", **popen) as process:
            stdout, stderr = process.communicate(timeout=PATIENCE_S)
        return Run(process.returncode, stdout, stderr, _profile_in(output))


@contextmanager
def running(*command, env=None, **popen):
    """A process with text pipes for its input and output. It and its descendants end with the block."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(list(map(str, command)), env=ENVIRONMENT | (env or {}), **pipes | popen) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for pid in reversed(procfs.with_descendants([process.pid])[1:]):
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                process.terminate()  # A launcher then removes its shared memory.
                with suppress(subprocess.TimeoutExpired):
                    process.wait(5)
                process.kill()


class Tracing:
    def __init__(self, process, folder):
        self.process = process
        self._folder = folder

    def said(self):
        return (self._folder / "stderr").read_text(errors="replace")

    def await_words(self, words):
        until(lambda: words in self.said() or self.process.poll() is not None)
        assert words in self.said(), self.said()

    def wait(self):
        """For it to end by itself."""
        stdout, _ = self.process.communicate(timeout=PATIENCE_S)
        return Run(self.process.returncode, stdout, self.said(), _profile_in(self._folder / "profile.json"))

    def stop(self, number=signal.SIGINT):
        self.process.send_signal(number)
        return self.wait()


@contextmanager
def attached(*options, ready="ebpf-trace: tracing", prefix=(), env=None):
    """`ebpf-trace OPTIONS`, such as "-p", pid, "--exact", once it has said `ready`."""
    with tempfile.TemporaryDirectory() as name, open(Path(name) / "stderr", "w") as stderr:
        line = [*prefix, EBPF_TRACE, "-o", Path(name) / "profile.json", *options]
        with running(*line, env=env, stderr=stderr) as process:
            tracing = Tracing(process, Path(name))
            tracing.await_words(ready)
            yield tracing


def changed_bytes(pid, soname):
    """How many bytes of that library's code differ from the file."""
    with ProcessHandle(pid) as target:
        [code] = [each for each in target.mappings(executable_only=True) if each.path.endswith(soname)]
        memory = target.read(code.start, code.end - code.start)
    with open(code.path, "rb") as file:
        original = os.pread(file.fileno(), len(memory), code.offset)
    return 0 if memory == original else sum(map(int.__ne__, memory, original))


def until(condition):
    """The condition's first true value."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value
