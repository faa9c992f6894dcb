"""`ebpf-trace report`: merge profiles, and write them for people or for other tools."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import click

from ebpf_trace.analysis.findings import with_stored_findings
from ebpf_trace.analysis.subset import only_ranks, parse_ranks
from ebpf_trace.errors import TraceError, UsageError
from ebpf_trace.launch.output import Output
from ebpf_trace.profile.file import to_json
from ebpf_trace.profile.inputs import load, profile_files
from ebpf_trace.profile.model import Profile
from ebpf_trace.text import printable
from ebpf_trace.views import tau
from ebpf_trace.views.csv import to_csv
from ebpf_trace.views.folded import to_folded
from ebpf_trace.views.html.page import to_html
from ebpf_trace.views.look import is_look, look_text
from ebpf_trace.views.summary import print_summary, summary_text


def _to_text(profile: Profile, all_rows: bool = False) -> str:
    return look_text(profile) if is_look(profile) else summary_text(profile, all_rows)


_WRITERS: dict[str, Callable[[Profile], str]] = {
    "text": _to_text,
    "json": to_json,
    "csv": to_csv,
    "html": to_html,
    "folded": to_folded,
}


@click.command("report")
@click.argument(
    "paths", metavar="FILE_OR_FOLDER...", nargs=-1, required=True, type=click.Path(path_type=Path, readable=False)
)
@click.option(
    "--format",
    "form",
    type=click.Choice([*_WRITERS, "tau"], case_sensitive=False),
    help="By default what the suffix of --output says, or else text.",
)
@click.option("-o", "--output", metavar="PATH", help="A file instead of stdout. For tau, a folder.")
@click.option("--rank", "rank_lists", metavar="LIST", multiple=True, help="Show only these ranks, such as 0,2-5.")
@click.option("--all-rows", is_flag=True, help="Fold no row of the text format.")
def command(
    paths: Sequence[Path], form: str | None, output: str | None, rank_lists: Sequence[str], all_rows: bool
) -> None:
    """Merge saved profiles into one report.

    A folder stands for the *.json files in it. A run that is given twice counts once.
    """
    output = None if output == "-" else output
    suffix = Path(output or "").suffix.lower().lstrip(".")
    form = form or (suffix if suffix in _WRITERS else "text")
    if form == "tau" and not output:
        raise UsageError("TAU's format is a folder of files", "Name it with --output FOLDER.")
    ranks = [run for text in rank_lists for run in parse_ranks(text)]
    files = profile_files(paths)
    destination = Output(output, None) if output and form != "tau" else None
    loses_data = form != "json" or ranks
    if destination and loses_data and destination.path.is_file() and any(map(destination.path.samefile, files)):
        raise UsageError(f"the report would replace the profile {printable(str(output))}", "Give another --output.")

    profile = with_stored_findings(load(files))
    if repeats := max(len(files) - (len(profile.parts) or 1), 0):
        click.echo(f"ebpf-trace: {repeats:,} of the files repeat a run, which is counted once", err=True)
    profile = only_ranks(profile, ranks) if ranks else profile
    writers = _WRITERS | {"text": partial(_to_text, all_rows=all_rows)}
    if output and form == "tau":
        _write_tau(profile, Path(output))
    elif destination:
        destination.write(writers[form](profile))
    elif form == "text" and not is_look(profile):
        print_summary(profile, sys.stdout, all_rows)
    else:
        click.echo(writers[form](profile).encode(), nl=False)


def _write_tau(profile: Profile, folder: Path) -> None:
    """Writes the TAU files.

    TAU's tools read every profile.N.C.T in a folder as one run, so the files of an earlier report are removed first.
    """
    if not any(process.functions or process.regions for process in profile.processes):
        raise TraceError("the profiles hold no finished call to write for TAU", "Use --format text.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = [path for path in folder.iterdir() if tau.FILE_NAME.fullmatch(path.name)]
        if not all(map(_is_ours, earlier)):
            raise TraceError(
                f"{printable(str(folder))} holds TAU profiles that ebpf-trace did not write", "Give another --output."
            )
        for path in earlier:
            path.unlink()
        for name, text in tau.to_files(profile):
            with (folder / name).open("x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise TraceError(
            f"cannot write {printable(str(error.filename or folder))}: {error.strerror}",
            "Give --output a folder that you can write to.",
        ) from None


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return tau.SIGNATURE.encode() in file.read(512)
