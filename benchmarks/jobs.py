"""Running a command to its end: untraced, started by ebpf-trace, attached to, or under one of the peers."""

import ctypes
import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from threading import Timer
from typing import Any

import psutil

from benchmarks import tracers
from benchmarks.bench import MPICC, Bench, Unmeasurable, expect, using
from benchmarks.rounds import CONTROL, UNTRACED
from ebpf_trace.linux import procfs
from tests.harness import EBPF_TRACE, running

WRAPPER, BPFTRACE = "a preloaded PMPI wrapper", "bpftrace"
_ENV = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "LC_ALL": "C"}
_SPINNING = {"OMPI_MCA_mpi_yield_when_idle": "0", "OMP_WAIT_POLICY": "active"}
"""As on a node that the job has to itself. `--quick` yields instead, so that it finishes on a busy machine."""
_UNDER_WAY_S = 0.7
_LONGEST_S = 600
_SET_CHILD_SUBREAPER = 36

Stretch = tuple[float, float]


@dataclass(frozen=True, slots=True)
class Run:
    stretches: tuple[Stretch, ...]
    """When it ran, by `time.monotonic`."""
    stderr: str
    report: tuple[float, ...]
    """The numbers in the job's own line, and when that came."""
    was_cut_off: bool
    profile: Any = None

    @property
    def seconds(self) -> float:
        return sum(end - start for start, end in self.stretches)

    def rows(self) -> list[Any]:
        return [row for process in self.profile["processes"] for row in process["functions"]]


@contextmanager
def _awaiting_orphans() -> Iterator[None]:
    """A tracer may go on closing its links after the command's status is back. That must not slow the next run."""
    prctl, before = ctypes.CDLL(None).prctl, psutil.Process().children()
    prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        psutil.wait_procs([child for child in psutil.Process().children() if child not in before], timeout=10)


@dataclass(frozen=True, slots=True)
class Job:
    """It uses the system's libraries, as a user's job does. Only bpftrace, which probes a whole file, gets a copy."""

    bench: Bench
    command: Sequence[object]
    folder: Path
    env: dict[str, str] = field(default_factory=dict)
    report: str | None = None
    """The pattern of a line of its output that holds its own timings."""
    progress: str | None = None
    """The pattern of what it prints after each equal piece of work, if its pace is steady."""

    @property
    def environment(self) -> dict[str, str]:
        return _ENV | self.bench.size(_SPINNING, {}) | self.env

    def untraced(self, meanwhile: Callable[[int], Stretch] | None = None, limit_s: float | None = None) -> Run:
        """`meanwhile` gets its PID, and returns a stretch for which it stood still."""
        env, said = self.environment, self.folder / "stderr"
        stdout = subprocess.PIPE if self.report else subprocess.DEVNULL
        with _awaiting_orphans(), said.open("w") as stderr:
            times = [time.monotonic()]
            with running(*self.command, env=env, cwd=self.folder, stdout=stdout, stderr=stderr) as process:
                times += meanwhile(process.pid) if meanwhile else ()
                limit = Timer(limit_s or _LONGEST_S, process.terminate)
                limit.daemon = True
                limit.start()
                found = self.report and next(filter(None, map(partial(re.match, self.report), process.stdout)), None)
                report = (*map(float, found.groups()), time.monotonic()) if found else ()
                process.wait()
                times.append(time.monotonic())
                limit.cancel()
        has_ended = not limit_s or times[-1] - times[0] < limit_s
        if has_ended and (process.returncode or (self.report and not report)):
            raise Unmeasurable(f"the job ended with status {process.returncode}: {said.read_text()[-500:]}")
        return Run(tuple(zip(times[::2], times[1::2], strict=True)), said.read_text(), report, not has_ended)

    def started(self) -> Run:
        output = self.folder / "profile.json"
        output.unlink(missing_ok=True)
        run = replace(self, command=[EBPF_TRACE, "-o", output, "--", *self.command]).untraced()
        return replace(run, profile=json.loads(output.read_text()))

    def attached(self) -> Run:
        """Once the job is under way it is stopped until the tracer is ready, and that time is left out."""
        with ExitStack() as stack:
            attaching = []

            def attach(pid: int) -> Stretch:
                time.sleep(_UNDER_WAY_S)
                family = procfs.with_descendants([pid])
                workers = family[1:] or family  # A launcher would pass a SIGCONT on, and say so.
                stopped = time.monotonic()
                for each in workers:
                    os.kill(each, signal.SIGSTOP)
                attaching.append(stack.enter_context(tracers.ebpf_trace(self.bench, pid)))
                for each in workers:
                    os.kill(each, signal.SIGCONT)
                return stopped, time.monotonic()

            run = self.untraced(attach)
            attaching[0].process.wait()
        return replace(run, profile=attaching[0].profile())

    @contextmanager
    def contestants(
        self, lib: str, limit_s: float | None = None, like: "Job | None" = None
    ) -> Iterator[dict[str, Callable[[], Run]]]:
        """The untraced pair and the peers, which trace the functions that ebpf-trace saw the job call.

        That first traced run, which may be of a smaller job `like` it, also fills the caches. bpftrace's runs are cut
        off after `limit_s`.
        """
        first = (like or self).started()
        functions = sorted({row["name"] for row in first.rows() if row["lib"] == lib and row["calls"]})
        if not functions:
            raise Unmeasurable(f"ebpf-trace counted no call: {first.stderr[-500:]}")
        found: dict[str, Callable[[], Run]] = {UNTRACED: self.untraced, CONTROL: self.untraced}
        if lib == "mpi":
            found[WRAPPER] = self._wrapped(functions)
        library = self.bench.private(lib)
        with tracers.bpftrace(self.bench, library, functions) as peer:
            yield found | {BPFTRACE: partial(replace(self, env=self.env | using(library)).untraced, limit_s=limit_s)}
            peer.stop()
        expect("bpftrace counted calls", tracers.bpftrace_calls(peer) > 0, True)

    def _wrapped(self, functions: Sequence[str]) -> Callable[[], Run]:
        wraps = " ".join(f"WRAP{'_CLOCK' * (name in ('MPI_Wtime', 'MPI_Wtick'))}({name})" for name in functions)
        wrapper = self.bench.build("pmpi_timer.c", "-shared", "-fPIC", f"-DFUNCTIONS={wraps}", compiler=MPICC)
        launcher, *arguments = self.command

        def run() -> Run:
            wrapped = replace(self, command=[launcher, "-x", f"LD_PRELOAD={wrapper}", *arguments]).untraced()
            expect("the PMPI wrapper counted calls", bool(re.search(r"pmpi_timer: [1-9]", wrapped.stderr)), True)
            return wrapped

        return run
