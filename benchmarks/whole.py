"""Whole programs: untraced, under ebpf-trace's defaults, under bpftrace, and with a preloaded PMPI wrapper."""

import json
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import tracers
from benchmarks.bench import MPICC, Bench, Unmeasurable, require, using
from benchmarks.figures import Figure, median
from tests.harness import EBPF_TRACE, mpirun, running

_MELT = Path("/usr/share/lammps/examples/melt/in.melt")
_HPCC_INPUT = Path("/usr/share/doc/hpcc/examples/_hpccinf.txt")
_STOPWATCH = ["bash", "-c", 'TIMEFORMAT="elapsed %3R"; time "$@"', "stopwatch"]
_SPINNING = {"OMPI_MCA_mpi_yield_when_idle": "0", "OMP_WAIT_POLICY": "active"}
"""As on a node that the job has to itself. `--quick` yields instead, so that it finishes on a busy machine."""
_OURS, _WRAPPER, _BPFTRACE = "ebpf-trace", "A preloaded PMPI wrapper", "bpftrace"


@dataclass(frozen=True, slots=True)
class _Program:
    lib: str
    command: Callable[[int], Sequence[object]]
    """For a problem size. It may write input files."""
    first_size: int
    growth: float = 1
    """Time grows about as this power of the size."""
    threads: int = 1
    least_size: int = 1
    """At which the job is nearly all start and end."""


@dataclass(frozen=True, slots=True)
class _Run:
    job_s: float
    """From the launcher's start to its exit."""
    wall_s: float
    stderr: str


@dataclass(frozen=True, slots=True)
class _Runner:
    folder: Path
    env: dict[str, str]

    def __call__(self, command: Sequence[object], library: Path, before: Sequence[object] = ()) -> _Run:
        env = self.env | using(library)
        began = time.perf_counter()
        with running(*before, *_STOPWATCH, *command, env=env, cwd=self.folder, stderr=subprocess.PIPE) as process:
            _, stderr = process.communicate()
        elapsed = re.search(r"elapsed (\d+\.\d+)", stderr)
        if process.returncode or not elapsed:
            raise Unmeasurable(f"the job ended with status {process.returncode}: {stderr[-500:]}")
        return _Run(float(elapsed[1]), time.perf_counter() - began, stderr)


def _sized(program: _Program, seconds: float, run: Callable[[Sequence[object]], _Run]) -> Sequence[object]:
    """The command for a problem that takes a little over `seconds` here."""
    size = program.first_size
    while (taken_s := run(command := program.command(size)).job_s) < seconds:
        size = int(size * min(1.15 * seconds / taken_s, 20) ** (1 / program.growth))
    return command


def _wrapper(bench: Bench, functions: Sequence[str]) -> Path:
    wraps = " ".join(f"WRAP{'_CLOCK' if name in ('MPI_Wtime', 'MPI_Wtick') else ''}({name})" for name in functions)
    return bench.build("pmpi_timer.c", "-shared", "-fPIC", f"-DFUNCTIONS={wraps}", compiler=MPICC)


def _compare(bench: Bench, folder: Path, program: _Program) -> Iterator[Figure]:
    env = {"OMP_NUM_THREADS": str(program.threads), "OPENBLAS_NUM_THREADS": "1", "LC_ALL": "C"}
    run = _Runner(folder, env | bench.size(_SPINNING, {}))
    library, under_bpftrace = bench.private(program.lib), bench.private(program.lib)
    command = _sized(program, bench.size(10, 1), lambda command: run(command, library))
    output = folder / "profile.json"
    rounds = bench.size(5, 1)
    ratios: dict[str, list[float]] = {}
    untraced_s, around_s = [], []

    for number in range(rounds):
        # Which of the pair goes first alternates, so that a machine that drifts favours neither.
        if number % 2:
            ours = run(command, library, [EBPF_TRACE, "-o", output, "--"])
        untraced = run(command, library)
        if not number % 2:
            ours = run(command, library, [EBPF_TRACE, "-o", output, "--"])
        untraced_s.append(untraced.job_s)
        around_s.append(ours.wall_s - ours.job_s)
        ratios.setdefault(_OURS, []).append(ours.job_s / untraced.job_s)

        rows = [row for process in json.loads(output.read_text())["processes"] for row in process["functions"]]
        functions = sorted({row["name"] for row in rows if row["lib"] == program.lib and row["calls"]})
        if not functions:
            raise Unmeasurable(f"ebpf-trace counted no call: {ours.stderr[-500:]}")
        # The peers sit out most rounds: their runs are many times longer, or are held to no target.
        if program.lib == "mpi" and number % 2 == 0:
            preload = f"LD_PRELOAD={_wrapper(bench, functions)}"
            wrapped = run([*command[:1], "-x", preload, *command[1:]], library)
            if not re.search(r"pmpi_timer: [1-9]", wrapped.stderr):
                raise Unmeasurable("the PMPI wrapper counted no call")
            ratios.setdefault(_WRAPPER, []).append(wrapped.job_s / untraced.job_s)
        if number == rounds // 2:
            with tracers.bpftrace(bench, under_bpftrace, functions) as peer:
                ratios[_BPFTRACE] = [run(command, under_bpftrace).job_s / untraced.job_s]
                peer.stop()
            if not tracers.bpftrace_calls(peer):
                raise Unmeasurable("bpftrace counted no call")

    yield median("Untraced", untraced_s, "s")
    yield median("ebpf-trace over untraced", ratios.pop(_OURS), "x", at_most=1.03)
    yield from (median(f"{name} over untraced", values, "x") for name, values in ratios.items())
    tiny = program.command(program.least_size)
    held_s = [run(tiny, library, [EBPF_TRACE, "--"]).job_s - run(tiny, library).job_s for _ in range(rounds)]
    yield median("Time that ebpf-trace adds to the smallest problem", held_s, "s")
    yield median("ebpf-trace's own time before and after the job", around_s, "s")
    yield Figure("Functions called", len(functions))
    yield Figure("Of those, sampled to keep the budget", len({row["name"] for row in rows if not row["exact"]}))


def _example(path: Path) -> str:
    if not path.exists():
        raise Unmeasurable(f"{path} is not installed: run `make setup`")
    return path.read_text()


def run_lammps(bench: Bench) -> Iterator[Figure]:
    folder = bench.folder()

    def command(steps: int) -> Sequence[object]:
        (folder / "in.melt").write_text(re.sub(r"(?m)^run\s+\d+", f"run {steps}", _example(_MELT)))
        return mpirun("openmpi", require("lmp"), "-in", "in.melt", "-log", "none", "-screen", "none")

    return _compare(bench, folder, _Program("mpi", command, bench.size(2500, 250)))


def run_openmp(bench: Bench) -> Iterator[Figure]:
    program = bench.build("short_regions.c", "-fopenmp")
    return _compare(bench, bench.folder(), _Program("omp", lambda steps: [program, steps], 20_000, threads=2))


def run_hpcc(bench: Bench) -> Iterator[Figure]:
    folder = bench.folder()

    def command(order: int) -> Sequence[object]:
        text = re.sub(r"(?m)^\d+(?=\s+Ns$)", str(order), _example(_HPCC_INPUT))
        (folder / "hpccinf.txt").write_text(re.sub(r"(?m)^\d+(?=\s+Ps$)", "1", text))
        return mpirun("openmpi", require("hpcc"))

    return _compare(bench, folder, _Program("mpi", command, bench.size(1500, 500), growth=2.5, least_size=100))
