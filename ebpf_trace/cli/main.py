"""The entry point. Each command is `command` in the module of its name, which is imported only when it runs."""

import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from ebpf_trace.cli import COMMANDS
from ebpf_trace.errors import TraceError, UsageError
from ebpf_trace.imports import uncollected
from ebpf_trace.text import printable


def main() -> NoReturn:
    status = run(sys.argv[1:])
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    os._exit(status)  # Python would take a tenth of a second to free what the kernel frees anyway.


def run(arguments: Sequence[str]) -> int:
    try:
        status = _supervise_unparsed(arguments)
        return _parse_and_run(arguments) if status is None else status
    except TraceError as error:
        _complain(error.cause, error.cure)
        return error.status
    except BrokenPipeError:
        return 0
    except OSError as error:
        _complain(str(error), None)
        return 1
    except KeyboardInterrupt:
        return 130
    except MemoryError:
        pass  # The traceback keeps the command's data alive. Printing may need that memory, so leave this block first.
    _complain("out of memory", "Raise the limit that `ulimit -v` shows, or give fewer files or processes at a time.")
    return 1


def _supervise_unparsed(arguments: Sequence[str]) -> int | None:
    """Runs `-- COMMAND` without first loading the parser of options, as the tracer checks them all anyway.

    Returns None where a mistake must show sooner: before sudo asks for a password, and before ranks elect a tracer.
    """
    if "--" not in arguments[:-1] or arguments[0] in COMMANDS or os.geteuid():
        return None
    own, command = arguments[: (dashes := arguments.index("--"))], arguments[dashes + 1 :]
    with uncollected():
        from ebpf_trace.launch.user_side.own_tracer import OwnTracer, streams_for
        from ebpf_trace.process.launchers import launchers_named_by

        if launchers_named_by(os.environ) or any(each.startswith(("-h", "--help", "--version")) for each in own):
            return None
        tracer = OwnTracer(own, streams_for(own))
        from ebpf_trace.launch.user_side import supervisor

    return supervisor.run(command, own, tracer)


def _parse_and_run(arguments: Sequence[str]) -> int:
    name = arguments[0] if arguments and arguments[0] in COMMANDS else None
    program = f"ebpf-trace {name}" if name else "ebpf-trace"
    with uncollected():
        import click

        command: click.Command = importlib.import_module(f"ebpf_trace.cli.{name or 'trace'}").command
    try:
        with command.make_context(
            program, list(arguments[bool(name) :]), help_option_names=["-h", "--help"]
        ) as context:
            status = command.invoke(context)
        return status if isinstance(status, int) else 0
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.ClickException as error:
        kind = UsageError if isinstance(error, click.UsageError) else TraceError
        raise kind(error.format_message(), f"See `{program} --help`.") from None


def _complain(cause: str, cure: str | None) -> None:
    if sys.stderr:
        with suppress(OSError):
            print(f"ebpf-trace: {printable(cause)}" + (f"\n{printable(cure)}" if cure else ""), file=sys.stderr)
