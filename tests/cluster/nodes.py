"""A "node" for a test: a PID namespace with a host name of its own. An exporter there sees no other process."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests import harness
from tests.prometheus_server import get, samples, total

ROOT = Path(__file__).parents[2]


@contextmanager
def node(name="node1"):
    """Yields the prefix that runs a command there. All that runs there ends with the block."""
    boot = ("bash", "-c", f"hostname {name} && echo up && read -r _")
    with harness.running("unshare", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child", *boot) as unshare:
        assert unshare.stdout.readline() == "up\n"
        [first] = psutil.Process(unshare.pid).children()
        yield ("nsenter", f"--target={first.pid}", "--mount", "--uts", "--pid")
        unshare.communicate()


def as_user(uid):
    return ("setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups")


class Serving(harness.Tracing):
    @property
    def url(self):
        return re.search(r"metrics at (\S+)", self.said())[1]

    @property
    def address(self):
        return self.url.split("/")[2]

    @property
    def exporter(self):
        [child] = psutil.Process(self.process.pid).children()  # of nsenter
        return child

    def await_probes(self):
        """Until every process that was there at the start has its probes."""
        self.await_words("ebpf-trace: tracing")
        if "still being read" in self.said():
            self.await_words("at the start have been read")

    def scrape(self):
        return samples(get(self.url))

    def total(self, name, **labels):
        return total(self.scrape(), name, **labels)

    def stop(self):
        self.exporter.terminate()
        return self.wait()


@contextmanager
def serving(prefix, *options, listen="127.0.0.1:0", command=(harness.EBPF_TRACE,), wait=True):
    """`ebpf-trace serve` on a node, once it is watching, or at once without `wait`."""
    assert prefix[0] == "nsenter" and "--pid" in prefix, "serve must be confined"
    line = (*prefix, *command, "serve", *(("--listen", listen) if listen else ()), *options)
    with (
        tempfile.TemporaryDirectory() as folder,
        open(Path(folder) / "stderr", "w") as stderr,
        harness.running(*line, stderr=stderr) as process,
    ):
        served = Serving(process, Path(folder))
        if wait:
            served.await_probes()
        yield served


def run(*command, **options):
    line = list(map(str, command))
    return subprocess.run(line, capture_output=True, text=True, timeout=harness.PATIENCE_S, **options)


def top(url, *options):
    """What `ebpf-trace top` prints when it has no terminal."""
    result = run(harness.EBPF_TRACE, "top", "--prometheus", url, *options)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout


def tell(process, *lines):
    """For barriers_on_request.c and calls_by_name.c."""
    for line in lines:
        print(line, file=process.stdin, flush=True)
        assert process.stdout.readline() == "done\n"
