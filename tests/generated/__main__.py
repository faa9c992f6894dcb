"""`make soak`: checks many generated programs, one after another."""

import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import click

from tests.generated.runs import Case, Workshop


@click.command()
@click.option("--first", default=0, show_default=True, help="The first seed.")
@click.option("--seeds", default=1000, show_default=True, help="How many seeds to run.")
def soak(first, seeds):
    rows, failed, killed = Counter(), [], 0
    with tempfile.TemporaryDirectory(prefix="ebpf-trace-soak-") as folder:
        workshop = Workshop(Path(folder))
        for done, seed in enumerate(range(first, first + seeds), 1):
            case = Case.of(seed)
            killed += case.kill_after_s is not None
            try:
                rows += workshop.check(case)
            except (AssertionError, subprocess.TimeoutExpired) as fault:
                failed.append(seed)
                click.echo(f"Seed {seed} failed: {fault}\n{case}Repeat it: make soak ARGS='--first {seed} --seeds 1'\n")
            if done % 50 == 0 or done == seeds:
                kinds = ", ".join(f"{count} {kind}" for kind, count in rows.most_common())
                click.echo(f"{done} seeds, {killed} with the tracer killed, {len(failed)} failed. Rows: {kinds}.")
    if failed:
        sys.exit(f"Failed seeds: {' '.join(map(str, failed))}")


soak()
