"""Handles SIGINT, SIGTERM and SIGHUP, so that a run which they end still writes its outputs."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def signals_that_end(end: Callable[[], None]) -> Iterator[None]:
    """Calls `end`, on a thread of its own, when one of these signals arrives.

    An ordinary handler would not do. Python runs it on the main thread, which sleeps on if the kernel gives the signal
    to another thread.

    Ctrl-Z is ignored meanwhile, as a stopped tracer could not keep its probes within the budget.
    """
    ending = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        ending.append(signal.SIGHUP)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def relay() -> None:
        while number := os.read(reader, 1):
            if number[0] in ending:
                end()
        os.close(reader)

    threading.Thread(target=relay, name="signals", daemon=True).start()
    wakeup = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    before = {number: signal.signal(number, lambda *_: None) for number in ending}
    before[signal.SIGTSTP] = signal.signal(signal.SIGTSTP, signal.SIG_IGN)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(wakeup)
        os.close(writer)
