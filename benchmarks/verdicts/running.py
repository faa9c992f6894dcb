"""Builds the programs, and runs one job under the real command."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path

from benchmarks.verdicts.board import MAX_STEPS, Board, new_board
from benchmarks.verdicts.cost import Clock, read_clock
from benchmarks.verdicts.jobs import MPIS, OUTER_CAUSES, Job
from tests.drivers.causes import cpu_cgroup, on_disk
from tests.drivers.torchrun import TORCH_ENV, torchrun
from tests.harness import EBPF_TRACE, PATIENCE_S, mpirun, oshrun, running

HANG_S = 8
"""How long a hang is watched."""

_PROGRAMS = Path(__file__).parent / "programs"
_BUILDS = {
    "openmpi": ("mpicc.openmpi", "mpi_job.c", "-pthread"),
    "mpich": ("mpicc.mpich", "mpi_job.c", "-pthread"),
    "shmem": ("oshcc", "shmem_job.c"),
    "libgomp": ("gcc", "openmp_job.c", "-fopenmp"),
    "libomp": ("clang", "openmp_job.c", "-fopenmp=libomp"),
}
_MOST_NEIGHBOURS = 8
_WEIGHT = 30
"""The job's claim on the CPUs against whatever else runs, which would otherwise be a fault that nobody planted."""


class Failed(Exception):
    """The job did not run as it was meant to, so it has no truth."""


class Programs:
    """Compiles each library's program into a folder, when it is first needed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __getitem__(self, library: str) -> Path:
        if library == "torch":
            return _PROGRAMS / "torch_job.py"
        program = self._folder / f"{library}_job"
        if not program.exists():
            compiler, source, *flags = _BUILDS[library]
            line = [compiler, "-O2", "-g", f"-DMAX_STEPS={MAX_STEPS}", _PROGRAMS / source, "-o", program, *flags]
            try:
                subprocess.run(line, capture_output=True, text=True, check=True)
            except FileNotFoundError:
                raise Failed(f"{compiler} is not installed: run `make setup`") from None
            except subprocess.CalledProcessError as error:
                raise Failed(f"{compiler} failed: {error.stderr}") from None
        return program


def command(job: Job, program: Path, board_path: Path) -> list[object]:
    values = asdict(job) | {
        "board": board_path,
        "late": sum(1 << rank for rank in job.late),
        "hangs": int(job.family == "hang"),
        "endless": int(job.mode == "visited" and job.family != "hang"),
        "pinned": int(job.pinned),
        "yield_us": job.yield_us,
    }
    line = [program, *(f"{name}={value}" for name, value in values.items())]
    if job.library in MPIS:
        return mpirun(job.library, *line, ranks=job.ranks)
    if job.library == "torch":
        return torchrun(*line, ranks=job.ranks)
    return oshrun(*line, ranks=job.ranks) if job.library == "shmem" else line


def _environment(folder: Path) -> dict[str, str]:
    """Open MPI's files go in `folder`, as it does not always remove those of a job that is killed."""
    places = ("orte_tmpdir_base", "btl_vader_backing_directory")
    open_mpi = {f"OMPI_MCA_{name}": str(folder) for name in places} | {"OMPI_MCA_odls_base_sigkill_timeout": "0"}
    return open_mpi | TORCH_ENV | {"TMPDIR": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}


def run(job: Job, programs: Programs, profile: Path | None) -> Clock:
    """Traces the job into `profile`, or with None runs it untraced. Raises Failed."""
    program = programs[job.library]
    with new_board() as (board, path), on_disk() as folder, tempfile.NamedTemporaryFile("a") as log:
        try:
            one = _Run(job, board, Path(folder), Path(log.name), profile, _environment(path.parent))
            clock = one.through(command(job, program, path))
            if profile and not profile.exists():
                raise Failed("ebpf-trace wrote no profile")
        except Failed as error:
            raise Failed(f"{error}\n{Path(log.name).read_text(errors='replace')[-1500:]}") from None
    return clock


class _Run:
    def __init__(
        self, job: Job, board: Board, folder: Path, log: Path, profile: Path | None, env: dict[str, str]
    ) -> None:
        self._job, self._board, self._folder, self._log, self._env = job, board, folder, log, env
        self._ranks = board.rank[: job.ranks]
        self._tracer = [EBPF_TRACE, "-o", profile.absolute()] if profile else []
        self._alive: dict[subprocess.Popen, str] = {}
        self._cgroups, self._processes = ExitStack(), ExitStack()

    def through(self, line: list[object]) -> Clock:
        job, board = self._job, self._board
        started = job.mode == "started"
        board.cue = started or job.mode == "afterwards"
        with self._cgroups, self._processes:
            self._processes.callback(self._remove_libomp_file)
            weight = 1 if job.family == "hang" else _WEIGHT
            self._members = self._cgroups.enter_context(cpu_cgroup("verdicts", weight=weight))
            prefix = [*self._tracer, "--"] if started and self._tracer else []
            launcher = self._start(*prefix, *line)
            self._until("every rank to start", lambda: all(rank.pid for rank in self._ranks))
            if job.cause in OUTER_CAUSES and not job.onset:
                self._disturb()
            if job.mode == "afterwards":
                self._await_hang()
            tracer = None if started or not self._tracer else self._attach(launcher.pid)
            board.cue = True
            if job.cause in OUTER_CAUSES and job.onset:
                self._await_step(job.onset)
                self._disturb()

            if job.family == "hang":
                self._watch_hang()
                if started:
                    self._kill_ranks()
                    self._await_end(launcher, any_status=True)
            elif job.mode == "visited":
                self._await_step(job.steps)
            else:
                self._await_end(launcher)
            clock = Clock() if job.family == "hang" else read_clock(job, board)
            if tracer:
                if job.mode != "attached":
                    tracer.send_signal(signal.SIGINT)
                self._await_end(tracer)
            return clock

    def _start(self, *line: object) -> subprocess.Popen:
        """The process is in the run's cgroup, and ends with the run."""
        joined = ("sh", "-c", 'echo $$ > "$0" && exec "$@"', self._members, *line)
        with self._log.open("a") as log:
            context = running(*joined, env=self._env, cwd=self._folder, stdout=log, stderr=log)
            process = self._processes.enter_context(context)
        self._alive[process] = Path(str(line[0])).name
        return process

    def _remove_libomp_file(self) -> None:
        """libomp leaves it behind when its process is killed."""
        Path(f"/dev/shm/__KMP_REGISTERED_LIB_{self._ranks[0].pid}_{os.getuid()}").unlink(missing_ok=True)

    def _until(self, what: str, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while True:
            ended = [process for process in self._alive if process.poll() is not None]
            if condition():
                return
            if ended:
                raise Failed(f"{self._alive[ended[0]]} ended with status {ended[0].returncode}, before {what}")
            if time.monotonic() > deadline:
                raise Failed(f"waited {PATIENCE_S:g} s for {what}")
            time.sleep(0.01)

    def _await_end(self, process: subprocess.Popen, any_status: bool = False) -> None:
        name = self._alive[process]
        try:
            status = process.wait(PATIENCE_S)
        except subprocess.TimeoutExpired:
            raise Failed(f"waited {PATIENCE_S:g} s for {name} to end") from None
        if status and not any_status:
            raise Failed(f"{name} ended with status {status}")

    def _await_step(self, step: int) -> None:
        board = self._board
        self._until(f"step {step}", lambda: board.origin >= 0 and board.rank[0].steps >= board.origin + step)

    def _await_hang(self) -> None:
        self._until("the hang", lambda: all(rank.hung for rank in self._ranks))

    def _watch_hang(self) -> None:
        self._await_hang()
        end = time.monotonic() + (HANG_S if self._tracer else 0.5)
        self._until("the end of the watch", lambda: time.monotonic() > end)
        if any(rank.hung < 0 for rank in self._ranks):
            raise Failed("a rank got past the planted hang")

    def _kill_ranks(self) -> None:
        for pid in {rank.pid for rank in self._ranks}:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _attach(self, pid: int) -> subprocess.Popen:
        tracer = self._start(*self._tracer, "--no-tui", "-p", pid)
        self._until("the probes to be in place", lambda: b"ebpf-trace: tracing" in self._log.read_bytes())
        return tracer

    def _disturb(self) -> None:
        """Gives the planted rank so little of its CPU that a step takes about `extra_us` longer."""
        job = self._job
        pid = self._ranks[job.late[0]].pid
        if job.cause == "throttled":
            share = max(0.05, job.cpu_us / (2 * job.cpu_us + job.extra_us))
            self._cgroups.enter_context(cpu_cgroup("quota", share, _WEIGHT)).write_text(str(pid))
            return
        neighbour = self._folder / "backup"
        neighbour.symlink_to("/bin/sh")
        line = ("taskset", "-c", max(os.sched_getaffinity(pid)), neighbour, "-c", "while :; do :; done")
        for _ in range(min(_MOST_NEIGHBOURS, 2 + job.extra_us // job.cpu_us)):
            self._start(*line)
