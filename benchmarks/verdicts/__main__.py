"""`make verdicts`."""

import itertools
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from benchmarks.verdicts.jobs import KINDS, Job, job_of, kind_of
from benchmarks.verdicts.kept import judge_again, kept_truths, run_and_keep
from benchmarks.verdicts.running import Failed, Programs
from benchmarks.verdicts.score import Result, tables, targets
from ebpf_trace.profile.file import BadProfile

_FOLDER = click.Path(file_okay=False, path_type=Path)


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--jobs", "count", type=click.IntRange(1), default=200, show_default=True, help="How many jobs to run.")
@click.option("--first", type=click.IntRange(0, 10**9), help="The first seed. Default: a random one.")
@click.option("--seed", "seeds", type=click.IntRange(0, 10**9), multiple=True, help="Only this seed. May be repeated.")
@click.option("--kind", "words", multiple=True, help="Only kinds that contain this, such as hang or straggler/onset.")
@click.option("--keep", type=_FOLDER, help="Keep profiles and truths here. Default: a new folder in /var/tmp.")
@click.option("--again", type=_FOLDER, help="Run nothing: judge this folder's profiles with the present analysis.")
@click.option("--list", "only_list", is_flag=True, help="Run nothing: describe the jobs.")
def verdicts(
    count: int,
    first: int | None,
    seeds: Sequence[int],
    words: Sequence[str],
    keep: Path | None,
    again: Path | None,
    only_list: bool,
) -> None:
    """Score ebpf-trace's findings on generated jobs. The status is 1 if a target is missed or a job cannot run."""
    kinds = {kind for kind in KINDS if not words or any(word in kind for word in words)}
    if not kinds:
        raise click.BadParameter(f"the kinds are {', '.join(KINDS)}", param_hint="--kind")
    if again:
        results, failed = _judge(again, kinds, seeds), []
    else:
        first = random.randrange(10**8) if first is None else first
        fresh = (seed for seed in itertools.count(first) if kind_of(seed) in kinds)
        jobs = list(map(job_of, seeds or itertools.islice(fresh, count)))
        if only_list:
            click.echo("\n".join(f"{job.seed}: {job}" for job in jobs))
            return
        results = list(_run(jobs, keep))
        failed = sorted({job.seed for job in jobs} - {result.job.seed for result in results})

    for result in results:
        if result.remark or seeds:
            click.echo(result)
    click.echo("\n".join(["", *tables(results), *map(str, targets(results))]))
    if failed:
        click.echo(f"Seeds that did not run as intended: {' '.join(map(str, failed))}")
    sys.exit(bool(failed) or not all(target.met for target in targets(results)))


def _judge(folder: Path, kinds: set[str], seeds: Sequence[int]) -> list[Result]:
    try:
        truths = [
            pair for pair in kept_truths(folder) if pair[0].kind in kinds and (not seeds or pair[0].seed in seeds)
        ]
        results = [judge_again(job, clock, folder) for job, clock in truths]
    except (BadProfile, ValueError, TypeError, KeyError) as error:
        raise click.ClickException(f"{folder} holds a result that cannot be judged: {error!r}") from error
    if not results:
        raise click.ClickException(f"{folder} holds no such job")
    return results


def _run(jobs: Sequence[Job], folder: Path | None) -> Iterator[Result]:
    if os.geteuid():
        raise click.ClickException("tracing takes root: run `make verdicts`")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the job is ended too.
    if folder is None:
        folder = Path(tempfile.mkdtemp(dir="/var/tmp", prefix="ebpf-trace-verdicts-"))
        folder.chmod(0o755)
    folder.mkdir(parents=True, exist_ok=True)
    click.echo(f"{len(jobs)} jobs, seeds {jobs[0].seed} to {jobs[-1].seed}, kept in {folder}")
    with tempfile.TemporaryDirectory() as built:
        programs = Programs(Path(built))
        for number, job in enumerate(jobs, 1):
            began = time.monotonic()
            try:
                result = run_and_keep(job, programs, folder)
            except Failed as error:
                click.echo(f"Seed {job.seed} ({job}) did not run as intended: {error}", err=True)
                continue
            took_s = time.monotonic() - began
            click.echo(f"{number:3} {took_s:4.1f} s  {job.seed}: {job}: {result.remark or 'fine'}", err=True)
            yield result


verdicts()
