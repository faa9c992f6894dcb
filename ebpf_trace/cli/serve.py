"""`ebpf-trace serve`: the always-on node exporter."""

import difflib
import pwd
import tomllib
from dataclasses import replace
from typing import Any

import click

from ebpf_trace.cli import options
from ebpf_trace.cli.ending import signals_that_end
from ebpf_trace.cli.priority import raise_priority
from ebpf_trace.cluster import PORT
from ebpf_trace.cluster.exporter import Exporter
from ebpf_trace.cluster.shelf import Shelf
from ebpf_trace.cluster.watch import Node
from ebpf_trace.errors import UsageError
from ebpf_trace.kernel.features import reads_other_users, require_privileges
from ebpf_trace.targets.selection import Cgroup, job_id
from ebpf_trace.text import say
from ebpf_trace.views import prometheus

_MAX_CONFIG_BYTES = 1 << 20


def _read_config(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_CONFIG_BYTES + 1)
        if len(data) > _MAX_CONFIG_BYTES:
            raise UsageError(f"{path} is larger than the limit of {_MAX_CONFIG_BYTES >> 20} MiB")
        return tomllib.loads(data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None


def _take_defaults(context: click.Context, own: click.Parameter, path: str | None) -> None:
    """Makes the config file's values the options' defaults. Its keys are the options' names."""
    known = {option.opts[-1][2:]: option for option in context.command.params if option is not own}
    defaults = {}
    for key, value in (_read_config(path) if path is not None else {}).items():
        option = known.get(key.replace("_", "-"))
        if option is None:
            nearest = difflib.get_close_matches(key, known, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else "The keys are the options of `ebpf-trace serve`."
            raise UsageError(f"{path}: unknown key '{key}'", hint)
        items = value if option.multiple and isinstance(value, list) else [value]
        if not items or any(isinstance(item, list | dict) for item in items):
            # An empty list of users must not come to mean all of them.
            raise UsageError(f"{path}: {key} takes {'one or more values' if option.multiple else 'one value'}")
        words = [str(item).strip() for item in items]
        try:
            option.type_cast_value(context, words if option.multiple else words[0])
        except click.BadParameter as error:
            raise UsageError(f"{path}: {key}: {error.message}") from None
        defaults[str(option.name)] = words if option.multiple else words[0]
    context.default_map = defaults


def _uid(user: str) -> int:
    if user.isascii() and user.isdecimal() and len(user) <= 10:
        return int(user)
    try:
        return pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        raise UsageError(f"There is no user '{user}'.", "Give --user a name or a uid.") from None


@click.command("serve")
@click.option(
    "--config",
    metavar="FILE",
    is_eager=True,
    expose_value=False,
    callback=_take_defaults,
    help="A TOML file of these options. The command line overrides it.",
)
@click.option(
    "--listen", metavar="HOST:PORT", default=f"127.0.0.1:{PORT}", show_default=True, help="Or none, for no metrics."
)
@click.option("--tls-cert", metavar="FILE", help="Serve HTTPS with this PEM certificate.")
@click.option("--tls-key", metavar="FILE", help="Its key, if that is in a file of its own.")
@click.option("--cgroup", "cgroups", metavar="PATH", multiple=True, help="Only processes in or below these cgroups.")
@click.option("--user", "users", metavar="NAME", multiple=True, help="Only these users' processes.")
@click.option("--job", metavar="ID", help="Only this batch job, which need not have started.")
@click.option("--profile-dir", metavar="FOLDER", help="Keep a profile of each job, for its owner to read.")
@click.option(
    "--keep", metavar="TIME", type=options.SECONDS, default="5m", show_default=True, help="A finished job's series."
)
@options.functions
@options.probing
def command(
    listen: str,
    tls_cert: str | None,
    tls_key: str | None,
    cgroups: tuple[str, ...],
    users: tuple[str, ...],
    job: str | None,
    profile_dir: str | None,
    keep: float,
    **choices: Any,
) -> None:
    """Trace every process that maps a supported library, now or later, and export its job to Prometheus."""
    listening = listen.strip().lower() != "none"
    if not listening and not profile_dir:
        raise UsageError("With --listen none and no --profile-dir, nothing would come of it.", "Give one of them.")
    settings = replace(options.settings_from(**choices), shared_node=True)
    uids = {_uid(name.strip()) for names in users for name in names.split(",")}
    node = Node(settings, list(map(Cgroup, cgroups)), uids, None if job is None else job_id(job))
    require_privileges()
    if not reads_other_users():
        say("other users' jobs will not be seen: that takes CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH")
    server = prometheus.Server(listen, prometheus.NODE, tls_cert, tls_key) if listening else None
    exporter = Exporter(settings, node, keep, Shelf(profile_dir) if profile_dir else None, say)
    raise_priority()
    with signals_that_end(exporter.ask_to_stop):
        exporter.start()
        try:
            if server:
                server.start(exporter.tracer.totals, healthy=lambda: not exporter.tracer.failure)
            say(f"tracing {node.description}" + (f"; metrics at {server.url}" if server else ""))
            exporter.run()
        finally:
            if server:
                server.close()
            exporter.stop()
