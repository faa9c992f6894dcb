"""`ebpf-trace diff`: what changed between two runs."""

import math
from pathlib import Path

import click

from ebpf_trace.analysis.compare import WHOLE, Run, compare, run_of
from ebpf_trace.analysis.findings import with_stored_findings
from ebpf_trace.errors import TraceError
from ebpf_trace.profile.inputs import load, profile_files
from ebpf_trace.text import printable
from ebpf_trace.views.diff import growth, to_text

_PATH = click.Path(path_type=Path, readable=False)


def _percent(text: str) -> float:
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"{text!r} is not a percentage, such as 10")
    return value


@click.command("diff")
@click.argument("before", type=_PATH)
@click.argument("after", type=_PATH)
@click.option(
    "--fail-above",
    metavar="PERCENT",
    type=_percent,
    help="Exit with status 1 if the later run takes this much more time. For windows of a running job, also if its "
    "communication or a function does.",
)
def command(before: Path, after: Path, fail_above: float | None) -> None:
    """Show what changed between two runs, each a profile or a folder of them."""
    comparison = compare(_load(before), _load(after))
    click.echo(to_text(comparison), nl=False)
    if fail_above is not None and (worse := comparison.regressions(fail_above / 100)):
        named = [
            f"{'the whole run' if change.name == WHOLE else change.name} {growth(change)}"
            + (" (estimated)" if change.sampled and not change.bounds[1] else "")
            for change in worse[:4]
        ]
        more = f", and {len(worse) - 4:,} more" if len(worse) > 4 else ""
        raise TraceError(f"regression above {fail_above:g}%: {', '.join(named)}{more}")


def _load(path: Path) -> Run:
    profile = load(profile_files([path]))
    # Otherwise --fail-above would pass a run in which nothing was traced.
    if not any(process.functions for process in profile.processes):
        raise TraceError(
            f"{printable(str(path))} holds no finished call to compare", "Give the profile of a traced run."
        )
    return run_of(with_stored_findings(profile))
