"""`ebpf-trace` itself: trace running processes, or a command."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from ebpf_trace.cli import COMMANDS, options
from ebpf_trace.cli.priority import raise_priority
from ebpf_trace.errors import UsageError
from ebpf_trace.imports import uncollected
from ebpf_trace.memos import memos
from ebpf_trace.text import printable


class _Command(click.Command):
    """Splits the arguments at `--`. The tracer's process is given those before it, exactly as they were typed."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own, started = (args[: args.index("--")], args[args.index("--") + 1 :]) if "--" in args else (args, None)
        ctx.meta["own"], ctx.meta["started"] = list(own), started
        if extra := super().parse_args(ctx, own):
            import difflib

            nearest = difflib.get_close_matches(extra[0], COMMANDS, n=1)
            hint = f"Did you mean `ebpf-trace {nearest[0]}`?" if nearest else "To start a command, put -- before it."
            raise UsageError(f"'{printable(extra[0])}' is not an option or a command of ebpf-trace.", hint)
        return []

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS] (-p PID | --job ID | --cgroup PATH | -- COMMAND...)"]

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Other commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.command(cls=_Command, context_settings={"allow_extra_args": True, "allow_interspersed_args": False})
@options.targets
@options.functions
@click.option("--duration", metavar="SECONDS", type=options.SECONDS, help="Default: until the last target ends.")
@click.option("-o", "--output", metavar="FILE", help="Save the profile as JSON. %h is the host, %j the job.")
@click.option("--listen", metavar="HOST:PORT", help="Serve /metrics for Prometheus.")
@click.option("--timeline", metavar="FILE", help="Record single calls, for Perfetto.")
@click.option("--slower-than", metavar="TIME", type=options.SECONDS, help="Only calls this slow go to the timeline.")
@click.option("--no-tui", is_flag=True, help="No live view. Implied without a terminal, and for a started command.")
@click.option("--all-rows", is_flag=True, help="Fold no row of the summary. Implied by --func, --probe and --probes.")
@options.probing
@click.option("--started-by", hidden=True)
@click.version_option(package_name="ebpf-trace", message="ebpf-trace %(version)s")
@click.pass_context
def command(
    context: click.Context,
    /,
    pids: tuple[str, ...],
    job: str | None,
    cgroup: str | None,
    duration: float | None,
    output: str | None,
    listen: str | None,
    timeline: str | None,
    no_tui: bool,
    all_rows: bool,
    started_by: str | None,
    **choices: Any,
) -> int:
    """Show where a CUDA, HIP, PyTorch, MPI, OpenSHMEM or OpenMP job spends its time, with no rebuild or restart."""
    started = context.meta["started"]
    if bool(pids) + (job is not None) + (cgroup is not None) + bool(started or started_by) != 1:
        raise UsageError(
            "Say what to trace: one of -p PID, --job ID, --cgroup PATH and -- COMMAND.", "See `ebpf-trace --help`."
        )
    if choices["slower_than"] and not timeline:
        raise UsageError("--slower-than filters the timeline.", "Give --timeline FILE too.")
    if started:
        # A probe file that is a pipe can be read only once, so leave it to the tracer's process.
        choices["probe_files"] = [path for path in choices["probe_files"] if not Path(path).is_fifo()]
        options.check_settings(**choices)
        from ebpf_trace.launch.user_side import supervisor

        return supervisor.run(started, context.meta["own"])

    raise_priority()
    all_rows |= any(choices[option] for option in ("include", "probes", "probe_files"))
    with ExitStack() as until_end:
        with uncollected(), memos("tracer"):
            if started_by:
                from ebpf_trace.launch.root_side.commands import StartedCommands

                commands = until_end.enter_context(StartedCommands(started_by, ascii(sorted(choices.items()))))
                if not (listen or timeline or choices["probe_files"]):  # An earlier run proves nothing about these.
                    commands.start_early(output)
            settings = options.settings_from(**choices)
            if started_by:
                from ebpf_trace.tracing.kernel_side import KernelSide

                # Verifying takes as long as the imports that are left.
                (kernel := KernelSide(settings, bool(timeline))).load(commands.selection.description, 1)
            from ebpf_trace.cli import run

        request = run.Request(settings, duration, output, listen, timeline, all_rows, context.meta.get("closing_kind"))
        if started_by:
            return run.started(request, commands, kernel)
        return run.attached(request, options.selection_from(pids, job, cgroup), job, tui=not no_tui)
