"""The options that several commands share, and the values that they stand for.

A started command waits for these imports twice, in its supervisor and in the tracer. So what only the tracer needs is
imported where it is used.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ebpf_trace.errors import UsageError
from ebpf_trace.kernel.features import LinkKind
from ebpf_trace.kernel.maps import Limits
from ebpf_trace.text import printable

if TYPE_CHECKING:
    from ebpf_trace.targets.selection import Selection
    from ebpf_trace.tracing.settings import Settings

F = TypeVar("F", bound=Callable[..., Any])

_DEFAULT_OVERHEAD = 2.0
_MOST_RECORDS = 60_000
"""The highest value of the --max-* limits, because the probes keep a record's index in 16 bits."""
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


class Quantity(click.ParamType):  # type: ignore[type-arg]
    """An option's value with a unit, such as "200ms". It must be over zero and at most `most`."""

    name = "quantity"

    def __init__(self, units: dict[str, float], most: float, example: str) -> None:
        self._units, self._most, self._example = units, most, example

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        match = re.fullmatch(r"\s*((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(\D*?)\s*", str(value).lower())
        number = float(match[1]) * self._units[match[2]] if match and match[2] in self._units else math.nan
        if not 0 < number <= self._most:
            self.fail(f"'{printable(str(value))}' is not {self._example}.", param, ctx)
        return number


SECONDS = Quantity(_SECONDS, 1e9, "a time over zero, such as 30, 1.5s, 200ms or 50us")
PERCENT = Quantity({"": 1, "%": 1}, 100, "a percentage over 0 and up to 100")


def _together(*options: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def _limit(name: str, default: int, what: str) -> Callable[[F], F]:
    kind = click.IntRange(1, _MOST_RECORDS)
    return click.option(name, metavar="N", type=kind, default=default, show_default=True, help=f"{what} at once.")


class _LibOption(click.Option):
    """--lib. Its help names the catalog's default libraries, and reads the catalog only when the help is shown."""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        from ebpf_trace.catalog.load import load

        *others, last = load().names
        self.help = f"Default: {', '.join(others)} and {last}."
        return super().get_help_record(ctx)


def targets(function: F) -> F:
    """Adds the options that say which processes to trace. `selection_from` takes their values."""
    return _together(
        click.option(
            "-p", "--pid", "pids", metavar="PID[,PID...]", multiple=True, help="These processes and all below."
        ),
        click.option("--job", metavar="ID", help="A batch job's processes on this node."),
        click.option("--cgroup", metavar="PATH", help="A cgroup's processes."),
    )(function)


def functions(function: F) -> F:
    """Adds the options that say which functions to trace. `settings_from` takes their values."""
    return _together(
        click.option("--lib", "libs", metavar="A,B", multiple=True, cls=_LibOption),
        click.option(
            "--probes", "probe_files", metavar="FILE", multiple=True, help="Your own functions: TOML or .gfl."
        ),
        click.option("--probe", "probes", metavar="LIB:GLOB", multiple=True, help="These functions of any file."),
        click.option("--func", "include", metavar="GLOB", multiple=True, help="Only these functions."),
        click.option("--exclude", metavar="GLOB", multiple=True, help="Not these functions."),
        click.option("--no-regions", is_flag=True, help="Do not read the program's region markers."),
        click.option("--obey-pauses", is_flag=True, help="Let other tools' markers pause recording."),
        click.option(
            "--links",
            type=click.Choice([kind.value for kind in LinkKind], case_sensitive=False),
            help="The kind of uprobe link. Default: the best that the kernel has.",
        ),
    )(function)


def probing(function: F) -> F:
    """Adds the options for the budget, return probes and table sizes. `settings_from` takes their values."""
    limits = Limits()
    return _together(
        click.option("--max-overhead", metavar="PERCENT", type=PERCENT, help="The slowdown budget. Default: 2."),
        click.option("--exact", is_flag=True, help="No budget: record every call."),
        click.option("--no-stacks", is_flag=True, help="Do not sample where the time between calls goes."),
        click.option(
            "--return-probes",
            type=click.Choice(["auto", "always", "never"], case_sensitive=False),
            default="auto",
            help="Whether return addresses are replaced. Default: unless the program might be harmed.",
        ),
        _limit("--max-processes", limits.processes, "Processes traced"),
        _limit("--max-threads", limits.threads, "Threads traced"),
        _limit("--max-rows", limits.rows, "Pairs of process and function kept"),
    )(function)


def selection_from(pids: Sequence[str], job: str | None, cgroup: str | None) -> "Selection":
    from ebpf_trace.targets.selection import Cgroup, Pids, SlurmJob

    if bool(pids) + (job is not None) + (cgroup is not None) != 1:
        raise UsageError("Say which job to look at.", "Give one of -p PID, --job ID and --cgroup PATH.")
    if job is not None:
        return SlurmJob(job.strip())
    if cgroup is not None:
        return Cgroup(cgroup)
    numbers = " ".join(pids).replace(",", " ").split()
    if not numbers or not all(number.isdecimal() and len(number) <= 10 for number in numbers):
        raise UsageError(f"'{printable(','.join(pids))}' is not a list of PIDs.", "Give numbers, as in -p 4711,4712.")
    return Pids(map(int, numbers))


def settings_from(
    *,
    libs: Sequence[str],
    include: Sequence[str],
    exclude: Sequence[str],
    links: str | None,
    probe_files: Sequence[str] = (),
    probes: Sequence[str] = (),
    no_regions: bool = False,
    obey_pauses: bool = False,
    max_overhead: float | None = None,
    exact: bool = False,
    no_stacks: bool = False,
    return_probes: str = "auto",
    max_processes: int = Limits().processes,
    max_threads: int = Limits().threads,
    max_rows: int = Limits().rows,
    slower_than: float | None = None,
) -> "Settings":
    from ebpf_trace.catalog.load import load
    from ebpf_trace.catalog.own import with_own
    from ebpf_trace.tracing.settings import Settings

    if exact and max_overhead:
        raise UsageError("--exact and --max-overhead contradict each other.", "Give one of them.")
    return Settings(
        with_own(load(libs, not no_regions, obey_pauses), probe_files, probes),
        include=_globs(include),
        exclude=_globs(exclude),
        max_overhead=None if exact else (max_overhead or _DEFAULT_OVERHEAD) / 100,
        stacks=not no_stacks,
        return_probes=return_probes,
        links=LinkKind(links) if links else None,
        limits=Limits(max_processes, max_threads, max_rows),
        slower_than_ns=round((slower_than or 0) * 1e9),
    )


def check_settings(**choices: Any) -> None:
    """Raises what `settings_from` would. It reads the catalog only if an option is given that click cannot check."""
    if any(choices[name] for name in ("libs", "probe_files", "probes", "exact")):
        settings_from(**choices)


def _globs(values: Sequence[str]) -> tuple[str, ...]:
    return tuple(filter(None, (glob.strip() for value in values for glob in value.split(","))))
