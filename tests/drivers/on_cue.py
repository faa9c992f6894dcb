"""Steers tests/programs/on_cue.c, and reads the calls of GOMP_barrier that it and its like make."""

from contextlib import contextmanager

from tests.harness import await_idle_tracers, changed_bytes, running, until


class Cued:
    """A running tests/programs/on_cue.c. `pid` is that of the process that answered last, in its own namespace."""

    def __init__(self, process):
        self.process = process
        self.pid = int(process.stdout.readline())

    def __call__(self, *words):
        print(*words, file=self.process.stdin, flush=True)
        self.pid = int(self.process.stdout.readline())
        return self.pid

    def end(self):
        self.process.stdin.close()
        assert self.process.wait() == 0


@contextmanager
def cued(*command, **popen):
    with running(*command, errors="surrogateescape", **popen) as process:
        yield Cued(process)


def await_probe(pid, name="gomp"):
    """Traced with `--func GOMP_barrier`, a process's calls count from here on."""
    until(lambda: changed_bytes(pid, name))
    await_idle_tracers()


def barriers(process):
    """(calls, exact) of one of a profile's processes."""
    return next(((row["calls"], row["exact"]) for row in process["functions"] if row["name"] == "GOMP_barrier"), None)


def barrier_counts(profile):
    return sorted(filter(None, map(barriers, profile["processes"])))
