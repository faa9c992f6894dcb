"""Where one process's numbers are in the kernel, at one reading."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ebpf_trace.kernel.constants import KERNEL_IS_NAMED, NAME_BITS, NAME_KIND, DetailKind, NameKind
from ebpf_trace.tracing.budget.policy import Gaps
from ebpf_trace.tracing.read.collected_process import CollectedProcess, Passes
from ebpf_trace.tracing.read.in_flight import CallInFlight
from ebpf_trace.tracing.read.sites import Details


@dataclass(slots=True)
class KernelRecords:
    """Rows are copied later. What would go stale while source lines are looked up is copied now."""

    process: CollectedProcess
    until_ns: int
    rows: Sequence[int]
    threads: Sequence[int]
    gaps: Mapping[int, Gaps] = field(default_factory=dict)
    in_flight: list[CallInFlight] = field(default_factory=list)
    cut_short: Counter[int] = field(default_factory=Counter)
    """The calls that an exec ended, by function."""
    passes: Passes = field(default_factory=Passes)
    details: Details = field(default_factory=lambda: defaultdict(list))
    keys: Sequence[tuple[int, ...]] = ()
    """Of its entries in the details table."""

    def addresses(self) -> Iterator[tuple[int, bool]]:
        """Each with whether it is an instruction's own, rather than a return address."""
        yield from ((address, False) for _, address in self.in_flight if address)
        yield from ((address, False) for _, address, _ in self.details[DetailKind.CALLER])
        for kind in (DetailKind.PARALLEL, DetailKind.KERNEL):
            yield from ((key, True) for _, key, _ in self.details[kind] if is_address(kind, key))
        yield from (
            (site, False)
            for *_, (_, _, name, _) in self.details[DetailKind.REGION]
            if (site := site_of(name)) is not None
        )

    def gaps_of(self, lib: str, function: int) -> Gaps | None:
        """What the budget has kept from this process, if anything."""
        if function not in self.gaps:
            return None
        start = self.process.traced.libraries.get(lib)
        gaps = self.gaps[function].since(start.gaps.get(function, Gaps()) if start else Gaps())
        return gaps if gaps.unprobed_ns > 0 else None


def is_address(kind: int, detail_id: int) -> bool:
    """Whether a detail's ID is the address of some code. A body's is whatever the program passed."""
    return kind == DetailKind.PARALLEL or (kind == DetailKind.KERNEL and not detail_id & KERNEL_IS_NAMED)


def site_of(region_name: int) -> int | None:
    """The return address that a region is named after, if it is."""
    return region_name & NAME_BITS if region_name & NAME_KIND == NameKind.SITE else None
