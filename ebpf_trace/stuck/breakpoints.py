"""Hardware breakpoints on one thread, which show whether it moves on.

They are perf events, so they do not stop the thread, need no ptrace, and are removed when our process ends.
"""

import os
from collections.abc import Collection
from typing import Self

from ebpf_trace.linux import perf
from ebpf_trace.linux.registers import NATIVE

MAX_BREAKPOINTS = 4
"""x86-64 has this many debug registers. An aarch64 processor has 2 to 16, and usually 6."""


class Breakpoints:
    """Notes whether a thread writes one of some words, or runs one of some instructions.

    Each breakpoint fires at most once, so it costs the thread at most one trap.
    """

    def __init__(self, thread: int, written: Collection[int] = (), executed: Collection[int] = ()) -> None:
        self._fds: list[int] = []
        try:
            for kind, addresses in ((perf.BREAKPOINT_W, written), (perf.BREAKPOINT_X, executed)):
                for address in addresses:
                    attributes = perf.Attributes(
                        type=perf.TYPE_BREAKPOINT,
                        sample_period=1,
                        flags=perf.DISABLED | perf.EXCLUDE_KERNEL | perf.EXCLUDE_HV,
                        bp_type=kind,
                        config1=address,
                        config2=4 if NATIVE.link and kind == perf.BREAKPOINT_X else 8,
                    )
                    self._fds.append(perf.open_event(attributes, thread))
                    perf.enable_once(self._fds[-1])
        except OSError:
            self.__exit__()
            raise

    def tripped(self) -> bool:
        return any(any(os.read(fd, 8)) for fd in self._fds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._fds:
            os.close(self._fds.pop())
