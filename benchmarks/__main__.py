"""`python -m benchmarks [NAME...] [--quick]`, as root."""

import compileall
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from benchmarks import (
    attaching,
    calls,
    churn,
    crowd,
    cuda,
    idle,
    markers,
    memory,
    reporting,
    sampling,
    scale,
    sizing,
    soak,
    starting,
    training,
    whole,
)
from benchmarks.bench import Bench, Unmeasurable
from benchmarks.figures import HEADER, MISSED, UNDECIDED
from ebpf_trace import PROBES

BENCHMARKS = {
    "calls": ("One call", calls.run),
    "crowd": ("One call on a full node", crowd.run),
    "cuda": ("A kernel launch", cuda.run),
    "markers": ("Our own region markers", markers.run),
    "ready": ("Attaching to one process", attaching.run_ready),
    "attach": ("Attaching to libraries never seen, stopping, and size", attaching.run),
    "true": ("Starting a command that does nothing", starting.run_true),
    "tiny": ("Starting a tiny MPI job", starting.run_mpi),
    "import": ("Starting Python and importing PyTorch", starting.run_torch),
    "short": ("A short process of a started command", starting.run_short),
    "melt": ("LAMMPS, the melt example for 1,500 steps", whole.run_melt),
    "polls": ("A loop of `MPI_Iprobe` for 1.5 s", whole.run_polls),
    "lammps": ("LAMMPS, the melt example for 10 s", whole.run_lammps),
    "gromacs": ("GROMACS, a box of water for 10 s", whole.run_gromacs),
    "hpcc": ("HPC Challenge for 10 s", whole.run_hpcc),
    "openmp": ("An OpenMP loop of short regions for 10 s", whole.run_openmp),
    "memory": ("The kernel's memory", memory.run),
    "torch": ("A PyTorch job with DDP", training.run),
    "scale": ("Many ranks, with 40 active functions each", scale.run),
    "sampling": ("Ticks, checks and looks", sampling.run),
    "churn": ("Short-lived processes, one after another", churn.run),
    "report": ("Reports on a large job", reporting.run),
    "idle": ("`serve` with no job", idle.run),
    "soak": ("Ten minutes of `serve` among bad neighbours", soak.run),
    "sizing": ("What a full node costs Prometheus", sizing.run),
}
_NOT_MEASURED = "not measured"


def _machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"Linux {platform.release()}, {platform.freedesktop_os_release()['PRETTY_NAME']}. "
        f"Load average at the start: {os.getloadavg()[0]:.1f}."
    )


@click.command(epilog=f"Names: {', '.join(BENCHMARKS)}.")
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)), metavar="[NAME]...")
@click.option("--quick", is_flag=True, help="Smaller sizes and fewer rounds: a check, not figures to publish.")
@click.option(
    "--longer",
    type=click.FloatRange(0, min_open=True),
    default=1,
    metavar="FACTOR",
    help="Multiplies the number of rounds. Four times as many halve an interval.",
)
def main(names: tuple[str, ...], quick: bool, longer: float) -> None:
    """Prints each figure beside its target, as Markdown. The status is 1 unless every target was shown to be met."""
    if os.geteuid():
        raise click.ClickException("The benchmarks need root: run `make bench`.")
    # A shell's background job ignores Ctrl-C, and the peers would inherit that and never stop.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    compileall.compile_dir(PROBES.parent, quiet=1)  # An installation has bytecode, and a checkout may not.
    click.echo(_machine() + (" With `--quick`, so at reduced sizes." if quick else ""))
    shortfalls: dict[str, list[str]] = {MISSED: [], UNDECIDED: [], _NOT_MEASURED: []}
    for name in names or BENCHMARKS:
        title, run = BENCHMARKS[name]
        click.echo(f"\n### {title} (`{name}`)\n\n{HEADER}")
        began = time.monotonic()
        try:
            with tempfile.TemporaryDirectory(prefix="ebpf-trace-bench-") as scratch:
                for figure in run(Bench(Path(scratch), quick, longer)):
                    click.echo(figure.row())
                    shortfalls.get(figure.verdict, []).append(name)
            click.echo(f"\nIt took {time.monotonic() - began:.0f} s.")
        except (Unmeasurable, subprocess.SubprocessError) as error:
            click.echo(f"\nNot measured: {error}")
            shortfalls[_NOT_MEASURED].append(name)
    for verdict, among in shortfalls.items():
        if among:
            click.echo(f"\n{verdict.capitalize()}: {', '.join(dict.fromkeys(among))}.")
    if any(shortfalls.values()):
        sys.exit(1)
    click.echo("\nEvery target was met.")


if __name__ == "__main__":
    main()
