"""One process's probes. Only the control thread reads or writes this, and the collector gets snapshots of it."""

from dataclasses import dataclass, field

from ebpf_trace.linux.maps import Mapping
from ebpf_trace.process.files import MappedFile
from ebpf_trace.process.handle import ProcessHandle
from ebpf_trace.profile.model import Process
from ebpf_trace.tracing.attach.point_table import PointSet
from ebpf_trace.tracing.budget.job_budget import JobBudget
from ebpf_trace.tracing.follow.inspection import Inspection
from ebpf_trace.tracing.parse.answers import FileFacts
from ebpf_trace.tracing.parse.parsers import User
from ebpf_trace.tracing.shares import Tenant
from ebpf_trace.tracing.traced_process import LibraryStart, Slot, TracedProcess


@dataclass(eq=False, slots=True)
class ProbedProcess:
    """TracedProcess explains the fields that the two have in common."""

    handle: ProcessHandle
    slot: Slot
    identity: Process
    user: User
    tenant: Tenant
    job: JobBudget
    inspection: Inspection = field(default_factory=Inspection)
    """The one that its probes match."""
    files: dict[MappedFile, int | None] = field(default_factory=dict)
    """The files that it is probed in. With each, when it was found to have unmapped the file."""
    point_sets: set[PointSet] = field(default_factory=set)
    """All that it has ever used. They are kept until its records have been read."""
    libraries: dict[str, LibraryStart] = field(default_factory=dict)
    program_code: list[tuple[Mapping, FileFacts]] = field(default_factory=list)
    """The mappings that the probes know as the program's own code."""
    bodies: dict[int, int] = field(default_factory=dict)
    late: frozenset[str] = frozenset()
    inexact: frozenset[str] = frozenset()
    in_doubt: dict[Mapping, tuple[MappedFile, set[str]]] = field(default_factory=dict)
    """Mappings whose probes came off for a writer, with their libraries. If it still has one, it has missed calls."""
    loads_unseen: bool = False
    partial: frozenset[tuple[str, str]] = frozenset()

    @property
    def pid(self) -> int:
        return self.handle.pid

    def snapshot(self) -> TracedProcess:
        return TracedProcess(
            self.handle,
            self.slot,
            self.identity,
            self.user,
            self.inspection,
            dict(self.libraries),
            dict(self.bodies),
            self.job.gaps,
            self.late,
            self.inexact.union(*(libs for _, libs in self.in_doubt.values())),
            self.partial,
            self.loads_unseen,
        )
