"""Where the time of the program's own regions goes."""

from collections.abc import Iterable

from ebpf_trace.profile import sums
from ebpf_trace.profile.model import Region


def attribution(region: Region, regions: Iterable[Region] = ()) -> list[tuple[str, float]]:
    """Each function's share of a region's time, the largest first. Those of `regions` that lie inside it count too."""
    if not region.total_ns:
        return []
    path = (*region.parents, region.name)
    inside = [region, *(other for other in regions if other.parents[: len(path)] == path)]
    times_ns = sums.counts({call.name: call.total_ns} for part in inside for call in part.functions)
    shares = [(name, min(time_ns / region.total_ns, 1.0)) for name, time_ns in times_ns.items() if time_ns]
    return sorted(shares, key=lambda share: -share[1])


def sentence(region: Region, regions: Iterable[Region] = ()) -> str | None:
    """Such as "in solve, 40% is MPI_Allreduce". None if no function takes 1% of the region."""
    shares = attribution(region, regions)
    if not shares or shares[0][1] < 0.01:
        return None
    name, share = shares[0]
    return f"in {region.name}, {share:.0%} is {name}" + ("" if region.exact else " (not every call was seen)")
