"""The supervisor forks the command, gets a tracer to hold it, lets it run, and waits for both to end."""

import os
import shlex
import signal
import socket
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial

from ebpf_trace.errors import TraceError
from ebpf_trace.launch.descriptors import inherited_descriptors
from ebpf_trace.launch.protocol.messages import Answer, Handover, receive_answer
from ebpf_trace.launch.protocol.sockets import readable
from ebpf_trace.launch.sudo_user import sudo_user
from ebpf_trace.launch.user_side.command import Command
from ebpf_trace.launch.user_side.election import ElectionResult, address_of, elect
from ebpf_trace.launch.user_side.forward_signals import forward_until_exit
from ebpf_trace.launch.user_side.group_signals import GroupSignalWitness
from ebpf_trace.launch.user_side.own_tracer import OwnTracer, as_root, streams_for
from ebpf_trace.launch.user_side.step import current_step
from ebpf_trace.launch.user_side.through_sudo import through_sudo
from ebpf_trace.process.schedulers import claimed_job
from ebpf_trace.text import printable, say

_DESCRIPTION_CHARS = 200
_ELECTIONS = 5
_PATIENCE_S = 3.0


def run(command: Sequence[str], tracer_arguments: Sequence[str], ahead: OwnTracer | None = None) -> int:
    """Run the command under a tracer, and return its status. Call it with no other thread running, and then exit.

    `ahead` is a tracer that has been started already, for a supervisor that is no rank.
    """
    streams = streams_for(tracer_arguments)
    step = None if ahead else current_step()

    child = Command(command, sudo_user(), signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()))
    _drop(inherited_descriptors() - set(streams))
    witness = GroupSignalWitness(child.pid)
    description = printable(shlex.join(command)[:_DESCRIPTION_CHARS])
    handover = Handover(child.pid, description, claimed_job(os.environ), step, streams)
    outcome: list[int | Exception] = []

    def trace() -> None:  # The command would wait for concurrent.futures to be imported.
        try:
            outcome.append(_run_under_tracer(child, handover, tracer_arguments, ahead))
        except Exception as error:
            outcome.append(error)

    (tracing := threading.Thread(target=trace)).start()
    status = forward_until_exit(child.pid, witness)
    witness.close()
    _await_summary(tracing)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0] or status


def _drop(numbers: Collection[int]) -> None:
    """Give up the supervisor's copies, so that the other end of a pipe notices when the command closes it."""
    null = os.open(os.devnull, os.O_RDWR)
    for number in numbers:
        os.dup2(null, number, inheritable=False)
    os.close(null)


def _run_under_tracer(child: Command, handover: Handover, arguments: Sequence[str], ahead: OwnTracer | None) -> int:
    """Hand the command to a tracer, and wait until that tracer is done with it.

    Returns 0, or the tracer's exit status if it failed before the command could run.
    """
    start = partial(through_sudo, child.pidfd) if os.geteuid() else as_root
    try:
        if not child.is_runnable():
            if ahead:
                ahead.cancel()
            return 0
        for _ in range(_ELECTIONS):
            election = elect(address_of(handover.step, arguments)) if handover.step else ElectionResult()
            if election.link:
                own, link = None, election.link
            else:
                own = ahead or OwnTracer(arguments, handover.streams, start, election.listener)
                link = own.link
            with link:
                with suppress(ConnectionError):
                    handover.send(link)
                answer = _await_answer(link, child)
                if answer.go:
                    child.let_go()
                    answer = _await_answer(link, child)
                    if answer.status is None:
                        say("the tracer has died; the command is unharmed, but there will be no summary")
                    _await_hangup(link)
                    return 0
                _await_hangup(link)
            if _has_ended(child):
                return 0
            if own:
                return own.early_status() if answer.status is None else answer.status or 1
        raise TraceError("the other ranks' tracers did not start, so the command was not run")
    finally:
        child.abandon()


def _await_answer(link: socket.socket, child: Command) -> Answer:
    if child.pidfd in readable([link.fileno(), child.pidfd]):
        link.shutdown(socket.SHUT_WR)
    return receive_answer(link)


def _await_hangup(link: socket.socket) -> None:
    while receive_answer(link) != Answer():
        pass


def _has_ended(child: Command) -> bool:
    return bool(readable([child.pidfd], 0))


def _await_summary(tracing: threading.Thread) -> None:
    """Keep signals blocked for a while after the command has ended, so that a late one does not cut the summary short.

    After that Ctrl-C works again, in case the tracer hangs.
    """
    tracing.join(_PATIENCE_S)
    if tracing.is_alive():
        ending = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
        for number in ending:
            if signal.signal(number, signal.SIG_IGN) != signal.SIG_IGN:  # ignoring discards what is pending
                signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, ending)
        tracing.join()
