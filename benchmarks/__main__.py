"""`python -m benchmarks [NAME...] [--quick]`, as root."""

import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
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
    reporting,
    sampling,
    scale,
    sizing,
    soak,
    training,
    whole,
)
from benchmarks.bench import Bench, Unmeasurable
from benchmarks.figures import HEADER

BENCHMARKS = {
    "calls": ("One call", calls.run),
    "bytes": ("One call whose bytes are recorded", calls.run_with_bytes),
    "crowd": ("One call on a full node", crowd.run),
    "cuda": ("A kernel launch", cuda.run),
    "markers": ("Our own region markers", markers.run),
    "attach": ("Starting, stopping and size", attaching.run),
    "lammps": ("LAMMPS, the melt example", whole.run_lammps),
    "openmp": ("An OpenMP loop of short regions", whole.run_openmp),
    "hpcc": ("HPC Challenge", whole.run_hpcc),
    "torch": ("A PyTorch job with DDP", training.run),
    "scale": ("Many ranks, with 40 active functions each", scale.run),
    "sampling": ("Ticks, checks and looks", sampling.run),
    "churn": ("Short-lived processes, one after another", churn.run),
    "report": ("Reports on a large job", reporting.run),
    "idle": ("`serve` with no job", idle.run),
    "soak": ("Ten minutes of `serve` among bad neighbours", soak.run),
    "sizing": ("What a full node costs Prometheus", sizing.run),
}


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
def main(names: tuple[str, ...], quick: bool) -> None:
    """Prints each figure beside its target, as Markdown. The status is 1 if one was missed or not measured."""
    if os.geteuid():
        raise click.ClickException("The benchmarks need root: run `make bench`.")
    # A shell's background job ignores Ctrl-C, and the peers would inherit that and never stop.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    click.echo(_machine() + (" With `--quick`, so at reduced sizes." if quick else ""))
    shortfalls = []
    for name in names or BENCHMARKS:
        title, run = BENCHMARKS[name]
        click.echo(f"\n### {title} (`{name}`)\n\n{HEADER}")
        try:
            with tempfile.TemporaryDirectory(prefix="ebpf-trace-bench-") as scratch:
                for figure in run(Bench(Path(scratch), quick)):
                    click.echo(figure.row())
                    if figure.missed:
                        shortfalls.append(name)
        except (Unmeasurable, subprocess.SubprocessError) as error:
            click.echo(f"\nNot measured: {error}")
            shortfalls.append(name)
    if shortfalls:
        click.echo(f"\nMissed or not measured: {', '.join(dict.fromkeys(shortfalls))}.")
        sys.exit(1)
    click.echo("\nEvery target was met.")


if __name__ == "__main__":
    main()
