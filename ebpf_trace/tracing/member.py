"""What is known of one selected process, between one exec and the next."""

from collections import Counter
from dataclasses import dataclass, field

from ebpf_trace.kernel.links import Link
from ebpf_trace.profile.model import Process
from ebpf_trace.targets.maps import Mapping
from ebpf_trace.targets.process import Target
from ebpf_trace.tracing.files import File


@dataclass(eq=False)
class Member:
    target: Target
    held: bool = False
    """It is stopped whenever its libraries change, so that probes are there before its first call."""
    answered: int = 0
    """How many of the loader probe's signals have been dealt with."""
    loader_links: dict[File, Link] = field(default_factory=dict)
    mapped: dict[Mapping, File | None] = field(default_factory=dict)
    """Every executable mapping that it has been seen with. None for a file that could not be opened."""
    traced: set[File] = field(default_factory=set)
    at_exits: bool = False
    """Its return addresses are left alone."""

    slot: int | None = None
    serial: int = 0
    identity: Process | None = None
    """Its entry in the profile, less the numbers. Set with the slot."""
    began_ns: int = 0
    ended_ns: int | None = None
    since_ns: dict[str, int] = field(default_factory=dict)
    """When each library's probes went live."""
    unprobed_before_ns: dict[int, int] = field(default_factory=dict)
    """For each sampled function, the time that it had spent unprobed before then."""
    inexact: set[str] = field(default_factory=set)
    """The libraries whose calls may have been missed."""
    abandoned: Counter[int] = field(default_factory=Counter)
    """By function, calls in which a thread ended while the process went on."""
    gid: int = 0

    @property
    def pid(self) -> int:
        return self.target.pid

    def files(self) -> list[File]:
        return list(dict.fromkeys(file for file in self.mapped.values() if file))

    def libs(self) -> set[str]:
        return {library.lib for file in self.files() for library in file.libraries}
