"""What the control thread tells the collector: immutable values, each replacing the one before."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ebpf_trace.catalog.load import built_in
from ebpf_trace.catalog.model import Api
from ebpf_trace.kernel.maps import Accounts
from ebpf_trace.linux import procfs
from ebpf_trace.process.handle import ProcessHandle
from ebpf_trace.profile.model import Process
from ebpf_trace.tracing.budget.policy import Gaps
from ebpf_trace.tracing.follow.inspection import Inspection
from ebpf_trace.tracing.parse.parsers import User


class NumberedFunction(NamedTuple):
    """What one function number of the kernel's records stands for."""

    api: Api
    cost_ns: int = 0
    """What its dearest probe point adds to a call."""
    has_rows: bool = True
    """False if it is probed only for its reader, or is an OpenMP region's body."""
    step_ns: int = 0
    """The part of `cost_ns` that the probes take out of a call's time."""


class Slot(NamedTuple):
    """Where a process's numbers are in the kernel."""

    number: int
    serial: int
    """New for each use of the slot. 0 for an overflow slot, where calls are only counted as lost."""
    accounts: Accounts


class LibraryStart(NamedTuple):
    """The moment when one library's probes went live in a process."""

    time_ns: int
    gaps: Mapping[int, Gaps]
    """What the budget had kept from the job until then, by function."""


class TracedProcess(NamedTuple):
    handle: ProcessHandle
    slot: Slot
    identity: Process
    user: User
    inspection: Inspection
    libraries: Mapping[str, LibraryStart]
    bodies: Mapping[int, int]
    """The probe point of each OpenMP region's body, by the body's address."""
    gaps: Callable[[int], Mapping[int, Gaps]]
    """What the budget has kept from its job up to a time, by function."""
    late: frozenset[str]
    """The libraries that it may have called before they were probed."""
    inexact: frozenset[str]
    """The libraries whose calls may have been missed for any other reason."""
    partial: frozenset[tuple[str, str]]
    """The IFUNCs, as (library, name), of which an implementation could not be probed. It may be the one in use."""
    loads_unseen: bool
    """It was not stopped when its libraries last changed, so the new ones may have run before this was known."""
    ended_ns: int | None = None
    execed: bool = False

    @property
    def began_ns(self) -> int | None:
        return min((start.time_ns for start in self.libraries.values()), default=None)

    def is_service_thread(self, tid: int | None) -> bool:
        """Whether one of its libraries runs this thread for itself, going by the thread's name."""
        named = [spec.service_threads for spec in built_in() if spec.service_threads and spec.name in self.libraries]
        stat = procfs.stat(self.handle.pid, tid) if named and tid and tid != self.handle.pid else None
        return stat is not None and any(stat.comm.decode(errors="replace") in each for each in named)

    def may_have_missed(self, lib: str) -> bool:
        return lib in self.inexact or lib in self.late
