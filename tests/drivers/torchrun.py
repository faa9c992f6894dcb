"""Starting PyTorch jobs with the real torchrun, on loopback. A test that uses this is `slow`."""

import socket
from contextlib import contextmanager
from pathlib import Path

from tests import wheels
from tests.harness import running

PROGRAMS = Path(__file__).parent.parent / "programs/torch"
TORCH_ENV = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}


def python():
    """The interpreter that has PyTorch."""
    return wheels.environment("torch") / "bin/python"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(script, *arguments, ranks=2):
    """The command. Run it with `env=TORCH_ENV`."""
    rendezvous = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    return [python().with_name("torchrun"), *rendezvous, "--nproc-per-node", str(ranks), script, *map(str, arguments)]


class OnCue:
    """Steers the two ranks of programs/torch/on_cue.py."""

    def __init__(self, process, cues):
        self.process = process
        self._cues = cues
        assert self._until_both("ready") == []

    def tell(self, line):
        with open(self._cues, "a") as file:
            print(line, file=file)

    def do(self, line):
        """Returns what else the ranks printed, once both have done it."""
        self.tell(line)
        return self._until_both("done")

    def _until_both(self, word):
        lines = []
        while lines.count(word) < 2:
            lines.append(self.process.stdout.readline().strip())
            assert lines[-1], lines
        return [line for line in lines if line != word]


@contextmanager
def on_cue(folder, launcher=torchrun):
    cues = folder / "cues"
    cues.touch()
    with running(*launcher(PROGRAMS / "on_cue.py", cues), env=TORCH_ENV) as process:
        yield OnCue(process, cues)
