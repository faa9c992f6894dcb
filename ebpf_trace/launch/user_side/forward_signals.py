"""Making the supervisor behave as its command would, for whoever started it.

A signal to the supervisor reaches the command exactly once. The supervisor stops when the command stops, and exits with
the command's status.
"""

import os
import signal

from ebpf_trace.launch.user_side.group_signals import STOP_SIGNALS, GroupSignalWitness


def forward_until_exit(command: int, witness: GroupSignalWitness) -> int:
    """Forward signals until the command ends, and return its status as a shell gives it. Block all signals first."""
    everything = signal.valid_signals()
    while True:
        change = os.waitid(os.P_PID, command, os.WEXITED | os.WSTOPPED | os.WNOHANG)
        if change is None:
            _forward(signal.sigwaitinfo(everything), command, witness)
        elif change.si_code == os.CLD_STOPPED:
            witness.continue_supervisor_with_command()
            _stop(change.si_status)
        else:
            return change.si_status if change.si_code == os.CLD_EXITED else 128 + change.si_status


def _forward(received: signal.struct_siginfo, command: int, witness: GroupSignalWitness) -> None:
    number = received.si_signo
    if number == signal.SIGCHLD or received.si_pid in (witness.pid, os.getpid()):
        return
    if witness.also_got(number):
        # Repeats of a standard signal may have merged into one at the witness but not here, so drain them from both.
        while number < signal.SIGRTMIN and signal.sigtimedwait({number}, 0):
            witness.also_got(number)
        if os.getpgid(command) == os.getpgrp():
            return
    if received.si_pid != command and not _overtaken(number):
        try:
            os.kill(command, number)
        except PermissionError:
            return  # a setuid program, which the sender could not have signalled either


def _overtaken(number: int) -> bool:
    """Whether a later signal has cancelled this one.

    The kernel discards a pending stop signal when SIGCONT comes, and the reverse. It does so at the witness too, which
    then no longer shows that the first signal was sent to the group.
    """
    pending = signal.sigpending()
    if number == signal.SIGCONT:
        return not pending.isdisjoint(STOP_SIGNALS)
    return number in STOP_SIGNALS and signal.SIGCONT in pending


def _stop(number: int) -> None:
    """Stop the supervisor by the signal that stopped the command, because the shell prints that signal's name."""
    if number != signal.SIGSTOP:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.pthread_sigmask(signal.SIG_BLOCK, {number})
