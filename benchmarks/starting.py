"""What ebpf-trace adds to commands that are nearly all start and end."""

import json
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial

from benchmarks import applications, tracers
from benchmarks.bench import Bench, expect, using, worker
from benchmarks.figures import CONTROL_CONFIDENCE, Figure, delays, mean
from benchmarks.intervals import difference
from benchmarks.jobs import BPFTRACE, WRAPPER, Job, Run
from benchmarks.rounds import CONTROL, OURS, UNTRACED, race
from tests.drivers.torchrun import python
from tests.harness import EBPF_TRACE

_CALLS, _PROCESSES = 10, 50


def _seconds(contestants: Mapping[str, Callable[[], Run]], seconds: float) -> dict[str, list[float]]:
    runs = race(contestants, 2, seconds, (WRAPPER, BPFTRACE), guests_every=3)
    return {name: [run.seconds for run in own] for name, own in runs.items()}


def run_true(bench: Bench) -> Iterator[Figure]:
    job = Job(bench, [EBPF_TRACE, "--", "true"], bench.folder())
    job.untraced()  # The runs that follow find the caches full.
    yield mean("`ebpf-trace -- true`", _seconds({OURS: job.untraced}, bench.seconds(8))[OURS], "s", 0.25)


def run_mpi(bench: Bench) -> Iterator[Figure]:
    job = applications.polls(bench)(0)
    with job.contestants("mpi") as others:
        yield from delays("Two ranks", _seconds(others | {OURS: job.started}, bench.seconds(20)), {OURS: 0.35})


def run_torch(bench: Bench) -> Iterator[Figure]:
    job = Job(bench, [python(), "-c", "import torch"], bench.folder())
    job.started()
    contestants = {UNTRACED: job.untraced, CONTROL: job.untraced, OURS: job.started}
    yield from delays("`import torch`", _seconds(contestants, bench.seconds(36)), {OURS: 0.6})


def run_short(bench: Bench) -> Iterator[Figure]:
    """Each contestant has its own libgomp. Beside an untraced process that maps the same file, no link is shared."""
    program, output = bench.build("one_after_another.c", "-fopenmp", f"-DCALLS={_CALLS}"), bench.folder() / "out.json"
    commands = {UNTRACED: [program], CONTROL: [program], OURS: [EBPF_TRACE, "-o", output, "--", program]}
    with ExitStack() as stack:
        jobs = {
            name: stack.enter_context(worker(*line, env=using(bench.private("omp")), stderr=subprocess.DEVNULL))
            for name, line in commands.items()
        }
        jobs[OURS].ask(_PROCESSES)
        batches = race({name: partial(job.ask, _PROCESSES) for name, job in jobs.items()}, 2, bench.seconds(10))
        jobs[OURS].process.communicate()
    counted = tracers.total(json.loads(output.read_text()), "calls")["GOMP_barrier"]
    expect("calls counted", counted, (len(batches[OURS]) + 1) * _PROCESSES * _CALLS)
    ms = {name: [1e3 * seconds / _PROCESSES for seconds in own] for name, own in batches.items()}
    yield mean("One process: untraced", ms[UNTRACED] + ms[CONTROL], "ms")
    yield Figure("One process: control", difference(ms[CONTROL], ms[UNTRACED], CONTROL_CONFIDENCE), "ms", straddles=0)
    yield mean("One process: traced from its first call", ms[OURS], "ms", 4)
