"""What ticks, checks and looks cost: the job, a bystander, the tracer, and the profile."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from benchmarks import footprint, tracers
from benchmarks.bench import MPICC, Bench, expect, using, worker
from benchmarks.figures import Figure, mean
from benchmarks.rounds import race
from ebpf_trace.linux import procfs
from tests.harness import mpirun, running
from tests.paths import PROGRAMS

_KEYS = ("thread_times", "neighbours", "stacks")


def _in_turns(bench: Bench, pid: int, rounds: int, measure: Callable[[], float]) -> list[tuple[float, float]]:
    """For each round, the measure with the sampler and with `--no-stacks`. Each has a new tracer."""

    def traced(*options: str) -> float:
        with tracers.ebpf_trace(bench, pid, *options) as tracer:
            found = measure()
            tracer.stop()
        expect("sampled", any(each["stacks"] for each in tracer.profile()["processes"]), not options)
        return found

    return list(zip(*race({"sampled": traced, "plain": partial(traced, "--no-stacks")}, rounds).values(), strict=True))


def _job(bench: Bench) -> Iterator[Figure]:
    seconds, ranks = bench.size(60, 5), len(os.sched_getaffinity(0))
    line = mpirun("openmpi", bench.build("interrupted.c", compiler=MPICC), ranks=ranks)
    with worker(*line, env=using(bench.private("mpi"))) as job:

        def lost() -> float:
            return job.ask(seconds)

        rounds = _in_turns(bench, job.pid, bench.rounds(4, 2), lost)
    slowdowns = [100 * ((1 + sampled) / (1 + plain) - 1) for sampled, plain in rounds]
    yield mean(f"A job on every core: slowdown over its first {seconds} s", slowdowns, "%", at_most=0.3)


def _bystander(bench: Bench) -> Iterator[Figure]:
    line = mpirun("openmpi", bench.build("forty_functions.c", compiler=MPICC))
    with (
        worker(*line, env=using(bench.private("mpi"))) as job,
        worker("taskset", "-c", max(os.sched_getaffinity(0)), bench.build("switcher.c")) as bystander,
    ):
        rounds = _in_turns(bench, job.pid, bench.rounds(20, 2), lambda: bystander.ask(3))
    ratios = [sampled / plain for sampled, plain in rounds]
    yield mean("A bystander that only switches: a turn", [plain for _, plain in rounds], "ns")
    yield mean("A bystander that only switches: slowdown", ratios, "x", at_most=1.02)


def _growth_kb(profile: Any) -> float:
    """Of the rank with the most."""
    parts = ({key: process[key] for key in _KEYS} for process in profile["processes"])
    return max(len(json.dumps(part, separators=(",", ":"))) for part in parts) / 1e3


def _full_node(bench: Bench) -> Iterator[Figure]:
    """The ranks compute and reduce, so all of them are running or ready all the time."""
    ranks, seconds = bench.size(128, 16), bench.size(60, 10)
    program = bench.build(str(PROGRAMS / "causes.c"), compiler=MPICC)
    env = using(bench.private("mpi")) | {"OMPI_MCA_btl_vader_backing_directory": str(bench.folder())}
    line = mpirun("openmpi", program, "compute", 10**9, ranks=ranks)
    with running(*line, env=env, stderr=subprocess.DEVNULL) as job:
        job.stdout.readline()
        with tracers.ebpf_trace(bench, job.pid) as tracer:
            ours = [tracer.process.pid]
            began, cpu_s = time.monotonic(), footprint.cpu_s(ours)
            time.sleep(seconds)
            cpu_percent = 100 * (footprint.cpu_s(ours) - cpu_s) / (time.monotonic() - began)
            peak_mb = footprint.resident_mb(procfs.with_descendants(ours), peak=True)
            tracer.stop()
    profile = tracer.profile()
    expect("ranks with stacks", sum(bool(each["stacks"]) for each in profile["processes"]), ranks)
    yield Figure(f"{ranks} busy ranks: the tracer's share of one core", cpu_percent, "%", at_most=3)
    yield Figure(f"{ranks} busy ranks: peak resident", peak_mb, "MB", at_most=100)
    yield Figure(f"{ranks} busy ranks: the most that a rank adds to the profile", _growth_kb(profile), "kB", at_most=10)


def run(bench: Bench) -> Iterator[Figure]:
    yield from _job(bench)
    yield from _bystander(bench)
    yield from _full_node(bench)
