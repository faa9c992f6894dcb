"""One selected process, from one exec to the next. Only the control thread reads or writes this."""

import mmap
import os
import time
import weakref
from dataclasses import dataclass, field

from ebpf_trace.linux.maps import Mapping
from ebpf_trace.process.handle import ProcessHandle
from ebpf_trace.tracing.follow.inspection import Changes, Inspection

EXIT_NS = 500_000_000
"""A process that outlives its main thread by this long is not merely exiting."""
_MOST_ANNOUNCED = 1024
_MOST_BODIES = 4096


@dataclass(eq=False)
class SelectedProcess:
    handle: ProcessHandle
    held: bool = False
    """It is stopped whenever its libraries change, so that probes are there before its first call."""
    execed: bool = False
    inspection: Inspection = field(default_factory=Inspection)
    """The latest one that has finished."""
    inspecting_since_ns: int | None = None
    inspections_begun: int = 0
    main_thread_ended_ns: int | None = None
    """0 if it is not known whether it has, since events were lost."""
    outlived_main_thread: bool = False
    """It mapped code after its main thread's end, or its latest inspection began well after that."""

    _announced: list[Mapping] = field(default_factory=list)
    _relist: bool = True
    _bodies: frozenset[int] = frozenset()
    _new_bodies: bool = False
    _grown_since: Inspection | None = None

    def __post_init__(self) -> None:
        # Other threads may still be using the handle when the process ends, so the last of them closes it.
        weakref.finalize(self.handle, os.close, self.handle.pidfd)

    @property
    def pid(self) -> int:
        return self.handle.pid

    @property
    def inspections_finished(self) -> int:
        return self.inspections_begun - bool(self.inspecting_since_ns)

    @property
    def has_changed(self) -> bool:
        return bool(self._announced or self._relist or self._new_bodies)

    def announce(self, mapping: Mapping) -> None:
        self.outlived_main_thread |= bool(self.main_thread_ended_ns)
        if len(self._announced) < _MOST_ANNOUNCED:
            self._announced.append(mapping)
        else:
            self._relist = True

    def may_have_unmapped(self, library_kb: int | None) -> bool:
        """At its first probe, the kernel maps a page of code of its own. That alone is not worth an inspection."""
        listed_kb = self.inspection.library_kb
        if listed_kb is not None and library_kb == listed_kb + mmap.PAGESIZE // 1024:
            self._grown_since = self.inspection
            return False
        has_grown, self._grown_since = self._grown_since is self.inspection, None
        return library_kb != listed_kb or has_grown

    def doubt_mappings(self) -> None:
        """It has unmapped a file, or events were lost."""
        self._relist = True

    def add_body(self, address: int) -> None:
        if address not in self.inspection.bodies and len(self._bodies) < _MOST_BODIES:
            self._bodies |= {address}
            self._new_bodies = True

    def begin_inspection(self) -> Changes:
        """Hands over what has happened since the last one."""
        announced = tuple(self._announced)
        # Only a held process's events are complete. On some file systems they name another device than /proc does.
        devices = {code.mapping.file.device for code in self.inspection.space} if self.held and announced else ()
        relist = self._relist or any(mapping.file.device not in devices for mapping in announced)
        self._announced, self._relist, self._new_bodies = [], False, False
        self.inspecting_since_ns = now_ns = time.monotonic_ns()
        self.inspections_begun += 1
        self.outlived_main_thread |= now_ns >= (self.main_thread_ended_ns or now_ns) + EXIT_NS
        return Changes(announced, relist, self._bodies, self.main_thread_ended_ns is not None)
