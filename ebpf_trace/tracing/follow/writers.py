"""Holding up whoever rewrites a file that we have probed, or that holds call sites, until we are done with it.

A probe belongs to an inode and an offset. If the file is rewritten in place, as `cp` does, the kernel puts the old
build's breakpoints and instructions into the new build, which then computes wrong results. Hearing of the write
afterwards would be too late, so each such file has a lease.
"""

import signal
import threading
import weakref
from collections.abc import Callable

from ebpf_trace.linux import leases
from ebpf_trace.process.files import MappedFile


class Writers:
    """Any thread may use it."""

    def __init__(self, before_write: Callable[[MappedFile], None]) -> None:
        """`before_write` runs on a thread of its own, and the writer waits until it has returned."""
        self._before_write = before_write
        self._files: weakref.WeakSet[MappedFile] = weakref.WeakSet()
        self._lock = threading.Lock()
        listening = threading.Event()
        self._thread = threading.Thread(target=self._listen, args=(listening,), name="leases", daemon=True)
        self._thread.start()
        listening.wait()

    def guard(self, file: MappedFile) -> None:
        """Sets `file.guarded`, if a lease can be had. It lasts until the file is closed."""
        assert self._thread.native_id
        with self._lock:
            if not (file.guarded or file.outdated) and leases.take(file.fd, file.uid, self._thread.native_id):
                file.guarded = True
                self._files.add(file)

    def let_go_of_all(self) -> None:
        """Call it once no file is probed or read any more."""
        with self._lock:
            for file in self._files:
                leases.give_up(file.fd)
            self._files.clear()

    def _listen(self, listening: threading.Event) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [leases.BREAK_SIGNAL])
        listening.set()
        while True:
            signal.sigwait([leases.BREAK_SIGNAL])
            self._answer()

    def _answer(self) -> None:
        with self._lock:
            for file in [file for file in self._files if leases.is_broken(file.fd)]:
                self._files.discard(file)
                file.outdated = True
                threading.Thread(target=self._let_write, args=(file,), name="writer", daemon=True).start()

    def _let_write(self, file: MappedFile) -> None:
        try:
            self._before_write(file)
        finally:
            leases.give_up(file.fd)
