"""Standing in for the command: its signals are passed on once, its stops are ours, and its status is returned."""

import os
import signal

from ebpf_trace.launch.witness import STOP_SIGNALS, Witness


def stand_in(command: int, witness: Witness) -> int:
    """Wait for the command, with all signals blocked. Returns its status as a shell gives it."""
    everything = signal.valid_signals()
    while True:
        change = os.waitid(os.P_PID, command, os.WEXITED | os.WSTOPPED | os.WNOHANG)
        if change is None:
            _forward(signal.sigwaitinfo(everything), command, witness)
        elif change.si_code == os.CLD_STOPPED:
            witness.wake_us_with_command()
            _stop(change.si_status)
        else:
            return change.si_status if change.si_code == os.CLD_EXITED else 128 + change.si_status


def _forward(received: signal.struct_siginfo, command: int, witness: Witness) -> None:
    number = received.si_signo
    if number == signal.SIGCHLD or received.si_pid in (witness.pid, os.getpid()):
        return
    if witness.also_got(number):
        # Repeats may have merged into one at the witness and not here.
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
    """A stop and a continue cancel each other, at the witness too, so only the later one counts."""
    pending = signal.sigpending()
    if number == signal.SIGCONT:
        return not pending.isdisjoint(STOP_SIGNALS)
    return number in STOP_SIGNALS and signal.SIGCONT in pending


def _stop(number: int) -> None:
    """Stop by the same signal, which the shell names in its message."""
    if number != signal.SIGSTOP:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.pthread_sigmask(signal.SIG_BLOCK, {number})
