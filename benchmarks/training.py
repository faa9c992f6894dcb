"""Attaching to a PyTorch job, and what that costs its training steps."""

import os
import subprocess
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager

import psutil

from benchmarks import tracers
from benchmarks.bench import PROGRAMS, Bench, Worker, expect, worker
from benchmarks.figures import Figure, mean, slowdowns
from benchmarks.intervals import Timing
from benchmarks.rounds import CONTROL, OURS, UNTRACED, gauged, race
from tests.drivers.torchrun import TORCH_ENV, torchrun

_PROBE = "libtorch_cpu:c10d::ProcessGroupGloo::allreduce"
_STEPS = 5
_KEEPS_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
"""Otherwise page faults come and go, and change a step's time by more than the tracer does."""


def _on(cpus: Iterable[int]) -> list[str]:
    return ["taskset", "--cpu-list", ",".join(map(str, cpus))]


def _job(ranks: int, prefix: Sequence[str] = ()) -> AbstractContextManager[Worker]:
    return worker(
        *prefix,
        *torchrun(PROGRAMS / "training.py", ranks=ranks),
        env=TORCH_ENV | _KEEPS_MEMORY,
        stderr=subprocess.DEVNULL,
    )


def _ready_s(bench: Bench, job: Worker, *options: str, prefix: Sequence[str] = ()) -> float:
    with tracers.ebpf_trace(bench, job.pid, *options, prefix=prefix) as tracer:
        job.ask(_STEPS)
        tracer.stop()
        calls = tracers.total(tracer.profile(), "calls")
        expect("all_reduce calls counted once ready", calls["all_reduce"], 4 * _STEPS)
        own = sum(count for name, count in calls.items() if "ProcessGroupGloo" in name)
        expect("calls of the hand-written probe", own, 4 * _STEPS * bool(options))
        return tracer.ready_s


def _attaching(bench: Bench) -> Iterator[Figure]:
    repeats = range(bench.rounds(4, 2))
    with _job(4) as job:
        _ready_s(bench, job)  # The runs that follow find their programs compiled.
        first = [_ready_s(bench, job, prefix=tracers.NOTHING_PARSED) for _ in repeats]
        yield mean("Four workers, whose files were never parsed: ready", first, "s", 2)
        yield mean("Four workers, again: ready", [_ready_s(bench, job) for _ in repeats], "s", 2)
        probed = [_ready_s(bench, job, "--probe", _PROBE) for _ in repeats]
        yield mean("Four workers, with a `--probe` on libtorch: ready", probed, "s", 3)


def _tracers_share(bench: Bench, job: Worker) -> float:
    """What a job that fills every core would lose as well. The sampler's pace falls until a job is a minute old."""
    with tracers.ebpf_trace(bench, job.pid) as tracer:
        parent, readings = psutil.Process(tracer.process.pid), []
        for span_s in (bench.size(60, 5), bench.size(30, 5)):
            end = time.monotonic() + span_s
            while time.monotonic() < end:
                job.ask(_STEPS)
            cpu_s = sum(sum(each.cpu_times()[:4]) for each in (parent, *parent.children(recursive=True)))
            readings.append((time.monotonic(), cpu_s))
        tracer.stop()
    (began, before_s), (ended, after_s) = readings
    return 100 * (after_s - before_s) / (ended - began)


def _slowdown(bench: Bench) -> Iterator[Figure]:
    """Slices of one job, each given by its median step.

    The tracer has a core of its own, as it has beside a job that is bound by its GPUs.
    """
    steps = bench.size(50, 20)
    spare, *cpus = sorted(os.sched_getaffinity(0))
    with _job(2, _on(cpus := cpus[:2] or [spare])) as job:
        with gauged(bench, cpus) as gauge:

            def untraced() -> Timing:
                began = time.monotonic()
                return gauge.timing(job.ask(steps), (began, time.monotonic()))

            def traced() -> Timing:
                with tracers.ebpf_trace(bench, job.pid, prefix=_on([spare])) as tracer:
                    timing = untraced()
                    tracer.stop()
                expect("steps counted", tracers.total(tracer.profile(), "calls")["finalize_backward"], 2 * steps)
                return timing

            timings = race({UNTRACED: untraced, CONTROL: untraced, OURS: traced}, bench.rounds(25, 3))
        yield from slowdowns("A step of two workers", timings, {OURS: 1.01})
        yield Figure("The tracer's own CPU time, once it has settled", _tracers_share(bench, job), "% of a core")


def run(bench: Bench) -> Iterator[Figure]:
    yield from _attaching(bench)
    yield from _slowdown(bench)
