"""How other threads reach the control thread: they post a function, and it runs there."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TypeVar

from ebpf_trace.errors import TraceError

T = TypeVar("T")


class Mailbox:
    def __init__(self) -> None:
        self.fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        """Readable when something has been posted."""
        self._lock = threading.Lock()
        self._posted: list[Callable[[], None]] = []
        self._awaited: set[Callable[[Exception], None]] = set()
        self._closed = False

    def post(self, work: Callable[[], None]) -> None:
        """Returns at once. After `close`, the work is dropped."""
        with self._lock:
            if not self._closed:
                self._posted.append(work)
        os.eventfd_write(self.fd, 1)

    def ask(self, work: Callable[["Future[T]"], None]) -> T:
        """Waits until the control thread sets the future's result, which `work` may leave for later.

        Raises TraceError if tracing stops first.
        """
        answer: Future[T] = Future()
        with self._lock:
            if self._closed:
                raise _stopped()
            self._awaited.add(answer.set_exception)
        try:
            self.post(lambda: work(answer))
            return answer.result()
        finally:
            with self._lock:
                self._awaited.discard(answer.set_exception)

    def take(self) -> list[Callable[[], None]]:
        with suppress(BlockingIOError):
            os.eventfd_read(self.fd)
        with self._lock:
            posted, self._posted = self._posted, []
        return posted

    def close(self) -> None:
        """The control thread calls this as it ends."""
        with self._lock:
            self._closed, self._posted = True, []
            for fail in self._awaited:
                with suppress(InvalidStateError):  # It has been answered, and has not woken yet.
                    fail(_stopped())


def _stopped() -> TraceError:
    return TraceError("tracing has stopped")
