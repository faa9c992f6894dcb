"""`ebpf-trace demo`: build and start a small job with a planted straggler, and trace it."""

import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click

from ebpf_trace.cli import trace
from ebpf_trace.errors import TraceError
from ebpf_trace.text import decode

_RANKS = 4
_SUMMARY_S = 5.0
_START_LIMIT_S = 60
_STOP_LIMIT_S = 5
_INSTALL_MPI = "Install a C compiler and an MPI: apt install gcc libopenmpi-dev openmpi-bin"

# These are variables because each MPI, and each version of Open MPI, spells the matching options differently.
_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMP_WAIT_POLICY": "passive",
}


@click.command("demo", context_settings={"ignore_unknown_options": True})
@click.option(
    "--duration",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help=f"Stop after this long. Otherwise it runs until q, or for {_SUMMARY_S:g} s where there is no live view.",
)
@click.option("--no-tui", is_flag=True, help="Print only the summary.")
@click.argument("options", nargs=-1, type=click.UNPROCESSED, metavar="[TRACING_OPTIONS]")
def command(duration: float | None, no_tui: bool, options: tuple[str, ...]) -> object:
    """Trace a small MPI and OpenMP job in which one rank is slow."""
    if no_tui or not (sys.stdin.isatty() and sys.stdout.isatty()):
        options = ("--no-tui", *options)
        duration = duration or _SUMMARY_S
    if duration:
        options = ("--duration", str(duration), *options)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))  # Stops the job and deletes its files.
    compiler, launcher = _find_mpi()
    with tempfile.TemporaryDirectory(prefix="ebpf-trace-demo-") as folder:
        program = _build(compiler, Path(folder))
        with _running(launcher, program) as pid:
            click.echo(f"A job of {_RANKS} ranks is running. This is `ebpf-trace -p {pid}`:", err=True)
            with trace.command.make_context("ebpf-trace", ["-p", str(pid), *options]) as context:
                context.meta["closing_kind"] = "straggler"
                return trace.command.invoke(context)


def _find_mpi() -> tuple[str, str]:
    # On Debian, plain mpicc and plain mpiexec are separate alternatives, and may belong to different MPIs.
    for suffix in (".openmpi", ".mpich", ""):
        if (compiler := shutil.which(f"mpicc{suffix}")) and (launcher := shutil.which(f"mpiexec{suffix}")):
            return compiler, launcher
    raise TraceError("The demo needs mpicc and mpiexec, which are not on PATH.", _INSTALL_MPI)


def _build(compiler: str, folder: Path) -> Path:
    program = folder / "heat"
    source = Path(__file__).with_suffix(".c")
    result = subprocess.run(
        [compiler, "-O2", "-g", "-fopenmp", "-rdynamic", str(source), "-o", str(program), "-lm"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    if result.returncode:
        raise TraceError(f"{compiler} cannot build the demo: {_gist(result.stderr)}", _INSTALL_MPI)
    return program


@contextmanager
def _running(launcher: str, program: Path) -> Iterator[int]:
    """Start the job, and yield the launcher's PID once all ranks run.

    The job ends when its standard input closes, so it cannot outlive this process.
    """
    folder = program.parent
    # The caller's other variables are dropped. Inside a batch job they would spread the demo over the allocation.
    environment = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
    with tempfile.TemporaryFile() as errors:
        job = subprocess.Popen(
            [launcher, "-n", str(_RANKS), str(program)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            cwd=folder,
            env=environment | _SETTINGS | {"HOME": str(folder), "TMPDIR": str(folder)},
            start_new_session=True,  # Ctrl-C is for the tracer.
        )
        try:
            assert job.stdout
            if not (select.select([job.stdout], [], [], _START_LIMIT_S)[0] and job.stdout.readline()):
                errors.seek(0)
                raise TraceError(
                    f"{launcher} did not start the demo's job: {_gist(errors.read())}",
                    f"Check that `{launcher} -n 2 hostname` works, and that programs may run from {folder.parent}.",
                )
            yield job.pid
        finally:
            _stop(job)


def _stop(job: subprocess.Popen[bytes]) -> None:
    for insist in (job.terminate, job.kill):
        with suppress(subprocess.TimeoutExpired):
            job.communicate(timeout=_STOP_LIMIT_S)
            return
        insist()
    job.wait()


def _gist(output: bytes) -> str:
    """The first line of a tool's error output that holds words. Open MPI puts a line of dashes before its message."""
    return next((decode(line.strip()) for line in output.splitlines() if line.strip(b"- ")), "it said nothing")
