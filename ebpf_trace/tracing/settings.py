"""What a run is asked to do."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from ebpf_trace.catalog.load import Catalog
from ebpf_trace.catalog.model import Api
from ebpf_trace.kernel.features import LinkKind
from ebpf_trace.kernel.maps import Limits
from ebpf_trace.tracing.shares import Multiples, Shares


@dataclass(frozen=True, slots=True)
class Settings:
    catalog: Catalog
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    max_overhead: float | None = 0.02
    """The slowdown budget, as a fraction. None records every call."""
    return_probes: str = "auto"
    """never, always, or auto: unless the process might be harmed."""
    links: LinkKind | None = None
    """None takes the best kind that the kernel has."""
    limits: Limits = field(default_factory=Limits)
    shared_node: bool = False
    """Many users' jobs are traced. Each gets a fair share of every table, and none can make the tracer fail."""
    slower_than_ns: int = 0
    """The timeline leaves out calls that are faster than this."""
    stacks: bool = True
    """Whether the sampler runs."""

    @property
    def readers(self) -> set[str]:
        return self.catalog.readers

    @property
    def system_libs(self) -> set[str]:
        return {name for name, library in self.catalog.specs.items() if library.system}

    @property
    def telling_libs(self) -> set[str]:
        """The libraries that make a process worth tracing. Nearly every process maps the system's."""
        return set(self.catalog.names) - self.system_libs

    def shares(self, capacity: int, multiples: Multiples) -> Shares:
        return Shares(capacity, multiples if self.shared_node else None)

    def shows(self, api: Api, slow_links: bool) -> bool:
        """Whether a function is in the table. With slow links, the essential ones are, and `include` adds to them."""
        if not api.listed or _matches(api.name, self.exclude):
            return False
        return _matches(api.name, self.include) or (api.essential if slow_links else not self.include)


def _matches(name: str, globs: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name.lower(), glob.lower()) for glob in globs)
