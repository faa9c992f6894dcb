"""Whole jobs: untraced, under ebpf-trace's defaults, under bpftrace, and with a preloaded PMPI wrapper."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import median
from typing import Any

from benchmarks import applications, tracers
from benchmarks.applications import ENDLESS, Application
from benchmarks.bench import Bench, expect
from benchmarks.figures import Figure, mean, ratios, sight, slowdowns
from benchmarks.intervals import Timing
from benchmarks.jobs import BPFTRACE, WRAPPER, Job, Run
from benchmarks.rounds import CONTROL, OURS, Gauge, gauged, race
from benchmarks.slices import idling, steady

_ATTACHED, _STARTED = "ebpf-trace, attached", "ebpf-trace, started"
_TARGETS = {_ATTACHED: 1.02, _STARTED: 1.05}
_PEERS = (WRAPPER, BPFTRACE)
_MUST_BE_EXACT = ("point-to-point", "wait", "collective")
_SEES = 1
"""Slices go on until the control could show a slowdown of so many percent."""
_CUT_OFF = 2
"""bpftrace slows some jobs more than tenfold, so its run is ended at this many times the untraced time."""


def _timed(runs: Mapping[str, Sequence[Run]], timing: Callable[[Run], Timing]) -> dict[str, list[Timing]]:
    return {name: list(map(timing, own)) for name, own in runs.items()}


def _whole(gauge: Gauge, run: Run) -> Timing:
    return gauge.timing(run.seconds, *run.stretches)


def _loop(gauge: Gauge, run: Run, together: bool = True) -> Timing:
    """The last of the job's own timings, over the loop whose length is the first."""
    *timings, ended = run.report
    return gauge.timing(timings[-1], (ended - timings[0], ended), together=together)


def _uncut(runs: dict[str, list[Run]]) -> Iterator[Figure]:
    if any(run.was_cut_off for run in runs[BPFTRACE]):
        del runs[BPFTRACE]
        yield Figure("bpftrace was cut off, at about", _CUT_OFF, "x")


def run_melt(bench: Bench) -> Iterator[Figure]:
    job = replace(applications.lammps(bench)(1500), report=r"Loop time of (\S+)")
    every = 4
    with gauged(bench) as gauge, job.contestants("mpi") as others:
        runs = race(others | {OURS: job.started}, 2, bench.seconds(240), _PEERS, every)
        yield from slowdowns("Its own loop time", _timed(runs, lambda run: _loop(gauge, run)), {OURS: 1.02}, every)
        yield from slowdowns("The whole command", _timed(runs, lambda run: _whole(gauge, run)), {OURS: 1.2}, every)
    rows = [row for run in runs[OURS] for row in run.rows() if row["category"] in _MUST_BE_EXACT]
    expect("kinds of call", {row["category"] for row in rows}, set(_MUST_BE_EXACT))
    inexact = sorted({row["name"] for row in rows if not row["exact"]})
    yield Figure(" ".join(["Sends, receives, waits and collectives ever inexact", *inexact]), len(inexact), at_most=0)


def run_polls(bench: Bench) -> Iterator[Figure]:
    polls, calls, seconds = applications.polls(bench), 10_000_000, 1.5
    for _ in range(2):  # A short run is often slower for each call, so the second guess is made at about full size.
        calls = round(calls * seconds / median(polls(calls).untraced().report[2] for _ in range(3)))
    job = polls(calls)
    with gauged(bench) as gauge, job.contestants("mpi", _CUT_OFF * seconds) as others:
        runs = race(others | {OURS: job.started}, 2, bench.seconds(120), _PEERS)
        yield from _uncut(runs)
        timings = _timed(runs, lambda run: _loop(gauge, run, together=False))
    yield from slowdowns("The loop's CPU time", timings, {OURS: 1.02})
    # The peers slow every slice alike, so this would show nothing of theirs.
    own = {name: each for name, each in runs.items() if name not in _PEERS}
    paced = _timed(own, lambda run: Timing(run.report[2] / run.report[1]))
    yield from slowdowns("Over its neighbouring slices", paced, {OURS: 1.02}, unit="x", sees=_SEES)


def _sized(application: Application, size: int, growth: float, seconds: float) -> Job:
    """The job for a problem that takes a little over `seconds` here. Time grows about as this power of the size."""
    idle_s = application(1).untraced().seconds if growth == 1 else 0
    while (taken_s := application(size).untraced().seconds - idle_s) < seconds:
        factor = (1.03 if growth == 1 else 1.1) * seconds / max(taken_s, 0.01)
        size = int(size * min(factor, 10) ** (1 / growth))
        if growth == 1 and factor < 10:
            break
    return application(size)


def _check(profile: Any, lib: str) -> None:
    rows = (row for process in profile["processes"] for row in process["functions"])
    expect("calls were counted", any(row["lib"] == lib and row["calls"] for row in rows), True)
    expect("stacks were sampled", any(process["stacks"] for process in profile["processes"]), True)


def _slices(bench: Bench, lib: str, job: Job, gauge: Gauge, seconds: float) -> Iterator[Figure]:
    estimates = []

    @contextmanager
    def attached(pid: int) -> Iterator[None]:
        with tracers.ebpf_trace(bench, pid) as tracer:
            yield
            tracer.stop()
        _check(profile := tracer.profile(), lib)
        estimates.append(100 * max(process["overhead"] for process in profile["processes"]))

    targets = {_ATTACHED: _TARGETS[_ATTACHED]}
    with steady(job, gauge) as run:
        for done, paired in enumerate(run.alternate({_ATTACHED: attached, CONTROL: idling}, seconds, seconds / 5), 1):
            if done >= bench.rounds(40, 3) or (done >= bench.rounds(12, 3) and sight(paired, targets) <= _SEES):
                break
    yield from ratios(f"{done} slices of {seconds} s", paired, targets, _SEES)
    yield mean("The overhead that ebpf-trace itself estimated", estimates, "%")


def _run_long(bench: Bench, lib: str, application: Application, size: int, growth: float = 1) -> Iterator[Figure]:
    """A job whose pace is not steady is attached to in whole runs."""
    seconds = bench.size(10, 2)
    small = application(size // 2)
    with gauged(bench) as gauge:
        job = _sized(application, size, growth, seconds)
        ours = {_STARTED: job.started} | ({} if job.progress else {_ATTACHED: job.attached})
        with job.contestants(lib, _CUT_OFF * seconds, like=small) as others:
            runs = race(others | ours, bench.rounds(5, 1), guests=_PEERS)
        yield from _uncut(runs)
        targets = {name: _TARGETS[name] for name in ours}
        yield from slowdowns("The whole command", _timed(runs, lambda run: _whole(gauge, run)), targets)
        if job.progress:
            yield from _slices(bench, lib, application(ENDLESS), gauge, seconds)
    for run in (run for name in ours for run in runs[name]):
        _check(run.profile, lib)
    rows = runs[_STARTED][-1].rows()
    yield Figure("Functions called", len({row["name"] for row in rows}))
    yield Figure("Of those, sampled to keep the budget", len({row["name"] for row in rows if row["sampled"]}))


def run_lammps(bench: Bench) -> Iterator[Figure]:
    return _run_long(bench, "mpi", applications.lammps(bench), 1500)


def run_gromacs(bench: Bench) -> Iterator[Figure]:
    return _run_long(bench, "mpi", applications.gromacs(bench), 600)


def run_hpcc(bench: Bench) -> Iterator[Figure]:
    return _run_long(bench, "mpi", applications.hpcc(bench), bench.size(1500, 1000), growth=2.5)


def run_openmp(bench: Bench) -> Iterator[Figure]:
    return _run_long(bench, "omp", applications.short_regions(bench), 100_000)
