"""`ebpf-trace top`: the live view over every node of a job."""

import sys
import threading
from contextlib import suppress

import click

from ebpf_trace.cluster import nodes
from ebpf_trace.cluster.job import JobReader
from ebpf_trace.cluster.query import Prometheus
from ebpf_trace.errors import UsageError
from ebpf_trace.profile.labels import LAUNCH_ID
from ebpf_trace.targets.selection import job_id
from ebpf_trace.text import printable
from ebpf_trace.views import live, tables, units
from ebpf_trace.views.grid import Column, Row, lay_out, name, plain
from ebpf_trace.views.summary import print_summary

_INTERVAL_S = 2.0
_COLUMNS = (
    Column("job", left=True),
    Column("user", left=True),
    *map(Column, ("nodes", "processes", "world size", "oldest call")),
)


@click.command("top")
@click.option(
    "--prometheus",
    "url",
    metavar="URL",
    required=True,
    envvar="EBPF_TRACE_PROMETHEUS",
    show_envvar=True,
    help="The Prometheus server that scrapes the nodes.",
)
@click.option("--job", metavar="ID", help="A batch job, or a launch outside one. Without it, both are listed.")
@click.option("--user", metavar="NAME", help="Only this user's processes.")
@click.option("--no-tui", is_flag=True, help="Print a summary once. Implied when there is no terminal.")
@click.option("--all-rows", is_flag=True, help="Fold no row of the summary.")
def command(url: str, job: str | None, user: str | None, no_tui: bool, all_rows: bool) -> None:
    """Show a job on all its nodes, as Prometheus sees it.

    It needs no root. The nodes must run `ebpf-trace serve`.
    """
    server = Prometheus(url)
    user = user and printable(user.strip())
    if user == "":
        raise UsageError("--user is empty.", "Give a user's name, or leave it out.")
    if job is None:
        _list_jobs(server, user)
        return
    reader = JobReader(server, job.strip() if LAUNCH_ID.fullmatch(job.strip()) else job_id(job), user)
    if no_tui or not sys.stdout.isatty():
        print_summary(reader.snapshot(), sys.stdout, all_rows)
        return
    with suppress(KeyboardInterrupt):
        live.run(reader.snapshot, threading.Event(), _INTERVAL_S)


def _list_jobs(server: Prometheus, user: str | None) -> None:
    rows = [_row(job) for job in nodes.running_jobs(server) if user in (None, job.user)]
    whose = f" of {user}" if user else ""
    none = f"No Slurm job{whose} is being traced. No other batch job or launch is either."
    lines = list(map(plain, lay_out(_COLUMNS, rows, None))) if rows else [none]
    lines += ["", f"Answering: {units.plural(len(nodes.answering(server)), 'node')}."]
    if silent := nodes.silent(server):
        lines.append(printable(f"No answer from {nodes.in_words(silent)}: jobs there are not seen."))
    if warning := server.take_warning():
        lines.append(f"{warning} Jobs may be missing, and the numbers too low.")
    click.echo("\n".join(lines))


def _row(job: nodes.JobListing) -> Row:
    counts = map(tables.count, (job.nodes, job.processes, job.world_size))
    return Row((job.id,), (name(job.id), name(job.user), *counts, tables.duration(job.oldest_call_ns)))
