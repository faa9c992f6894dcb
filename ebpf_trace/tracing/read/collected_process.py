"""What the collector keeps of one process between two readings. It is used only under the collector's lock."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from ebpf_trace.linux import procfs
from ebpf_trace.process.address_space import AddressSpace
from ebpf_trace.process.handle import Gone, Unreadable
from ebpf_trace.profile.model import Location
from ebpf_trace.tracing.budget.crowding import CpuUse
from ebpf_trace.tracing.jobs import budget_key
from ebpf_trace.tracing.read.parties import Communicators
from ebpf_trace.tracing.read.recorder import Recorder
from ebpf_trace.tracing.read.sites import ProcessSites
from ebpf_trace.tracing.traced_process import TracedProcess

_LONGEST_REFRESH_NS = 30_000_000_000


@dataclass(frozen=True, slots=True)
class Passes:
    """Passes through regions that the kernel has not added to their records, by path."""

    calls: Counter[int] = field(default_factory=Counter)
    time_ns: Counter[int] = field(default_factory=Counter)
    unpaired: Counter[int] = field(default_factory=Counter)

    def add(self, other: "Passes") -> None:
        self.calls.update(other.calls)
        self.time_ns.update(other.time_ns)
        self.unpaired.update(other.unpaired)


@dataclass(eq=False, slots=True)
class CollectedProcess:
    traced: TracedProcess
    comm: str
    affinity: tuple[int, ...]
    threads: int
    """The most that it was seen with."""
    refreshed_ns: int
    sites: ProcessSites
    cpu: CpuUse
    abandoned: Counter[int] = field(default_factory=Counter)
    """By function, the calls in which a thread ended while the process went on."""
    left_open: Passes = field(default_factory=Passes)
    """Likewise, the regions."""
    region_names: dict[int, str] = field(default_factory=dict)
    recorder: Recorder | None = None
    """Of its history, if it has a library that makes ranks."""
    communicators: Communicators = field(default_factory=Communicators)
    collectives: frozenset[tuple[str, str]] | None = None
    """See `begun`, which fills it in."""
    ancestors: tuple[int, ...] = ()
    """The nearest PIDs above it, if no launcher's variables say whose it is."""
    helper_of: int | None = None
    """The one of those that has turned out to be a rank."""

    @classmethod
    def of(cls, traced: TracedProcess) -> "CollectedProcess":
        identity = traced.identity
        cpu = CpuUse(traced.handle.pid, budget_key(identity))
        process = cls(
            traced,
            identity.comm,
            identity.affinity,
            identity.threads or 0,
            time.monotonic_ns(),
            ProcessSites(traced),
            cpu,
        )
        if identity.rank is None and identity.helper_of is None:
            process.ancestors = tuple(pid for pid, _ in islice(procfs.lineage(traced.handle.pid), 1, 3))
        return process

    @property
    def space(self) -> AddressSpace:
        return self.traced.inspection.space

    def update(self, traced: TracedProcess) -> None:
        self.sites.follow(traced)
        self.traced = traced

    def location(self, address: int, exact: bool = False) -> Location:
        """Of an address that has been looked up."""
        return self.sites.known[address, exact].location

    def refresh(self, now_ns: int) -> None:
        """Reads what a process can change without an event. That happens mostly at its start, so the pauses grow."""
        traced = self.traced
        wait_ns = min(self.refreshed_ns - (traced.began_ns or now_ns), _LONGEST_REFRESH_NS)
        if traced.ended_ns is None and now_ns - self.refreshed_ns > wait_ns:
            self.refreshed_ns = now_ns
            with suppress(Gone, Unreadable):
                self.comm, self.affinity = traced.handle.comm(), traced.handle.affinity()
                self.threads = max(self.threads, len(traced.handle.threads()))
