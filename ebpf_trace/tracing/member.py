"""What is known of one selected process, between one exec and the next."""

from collections import Counter
from collections.abc import Mapping as Table
from dataclasses import dataclass, field

from ebpf_trace.kernel.records import C
from ebpf_trace.linux.maps import Mapping
from ebpf_trace.process.handle import ProcessHandle
from ebpf_trace.profile.model import Location, Process
from ebpf_trace.tracing.budget import Gaps
from ebpf_trace.tracing.files import File, Mapped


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


@dataclass(eq=False)
class Member:
    target: ProcessHandle
    held: bool = False
    """It is stopped whenever its libraries change, so that probes are there before its first call."""
    mapped: dict[Mapping, File | None] = field(default_factory=dict)
    """Every executable mapping that it has been seen with. None for a file that could not be opened."""
    announced: list[Mapping] | None = None
    """Those that events have told of since the last look. None where events do not tell it all."""
    fresh: list[Mapped] = field(default_factory=list)
    """Those that have not been probed yet."""
    traced: set[File] = field(default_factory=set)
    timing: int = 0
    """Which of its return addresses are left alone: PROCESS_AT_EXITS for all, or else the hazards that it has."""
    bodies: dict[int, int] = field(default_factory=dict)
    """The site that times each OpenMP region's body, by the body's address."""

    slot: int = -1
    serial: int = 0
    """0 unless it has a slot of its own."""
    identity: Process = field(default_factory=lambda: Process(None, ""))
    """Its entry in the profile, less the numbers. Set with the slot."""
    gid: int = 0
    comm: str = ""
    affinity: tuple[int, ...] = ()
    threads: int = 0
    """The most that it was seen with."""
    refreshed_ns: int = 0
    began_ns: int = 0
    ended_ns: int | None = None
    execed: bool = False
    exit_due_ns: int | None = None
    """Set when its main thread ends. If it is still there by then, it was not merely exiting."""
    since_ns: dict[str, int] = field(default_factory=dict)
    """When each library's probes went live."""
    gaps_before: dict[str, Table[int, Gaps]] = field(default_factory=dict)
    """For each library, the budget's account of the sampled functions at that moment."""
    gaps_at_end: Table[int, Gaps] | None = None
    inexact: set[str] = field(default_factory=set)
    """The libraries whose calls may have been missed."""
    abandoned: Counter[int] = field(default_factory=Counter)
    """By function, calls in which a thread ended while the process went on."""
    left_open: Passes = field(default_factory=Passes)
    """Likewise, regions."""
    region_names: dict[int, str] = field(default_factory=dict)
    places: dict[tuple[int, bool], Location] = field(default_factory=dict)
    """By address, and whether that is an instruction's own rather than a return address."""
    callers: dict[int, File | None] = field(default_factory=dict)
    """The file that each of those addresses is in."""

    @property
    def pid(self) -> int:
        return self.target.pid

    @property
    def at_exits(self) -> bool:
        return bool(self.timing & C.PROCESS_AT_EXITS)

    def files(self) -> list[File]:
        return list(dict.fromkeys(file for file in list(self.mapped.values()) if file))

    def libs(self) -> set[str]:
        return {library.lib for file in self.files() for library in file.libraries}

    def file_at(self, address: int) -> File | None:
        mapping = self.mapping_at(address)
        return self.mapped[mapping] if mapping else None

    def mapping_at(self, address: int) -> Mapping | None:
        return next((each for each in reversed(list(self.mapped)) if each.start <= address < each.end), None)
