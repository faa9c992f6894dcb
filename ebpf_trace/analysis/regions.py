"""Where the time of the program's own regions goes."""

from collections.abc import Iterable

from ebpf_trace.profile import sums
from ebpf_trace.profile.model import Process, Region
from ebpf_trace.profile.names import UNNAMED_REGION, short_name

_MOST_SENTENCES = 3


def attribution(region: Region, regions: Iterable[Region] = ()) -> list[tuple[str, float]]:
    """Each function's share of a region's time, the largest first.

    Calls in those `regions` that are nested in it count too.
    """
    if not region.total_ns:
        return []
    path = (*region.parents, region.name)
    inside = [region, *(other for other in regions if other.parents[: len(path)] == path)]
    times_ns = sums.counts({call.name: call.total_ns} for part in inside for call in part.functions)
    shares = [(name, min(time_ns / region.total_ns, 1.0)) for name, time_ns in times_ns.items() if time_ns]
    return sorted(shares, key=lambda share: -share[1])


def at_least(name: str, regions: Iterable[Region]) -> str:
    """Returns "at least " if some of the function's calls were missed, to go before its share."""
    return "at least " * any(call.name == name and not call.exact for each in regions for call in each.functions)


def sentence(region: Region, regions: Iterable[Region] = ()) -> str | None:
    """Such as "in solve, 40% is MPI_Allreduce". None if no function takes 1% of the region."""
    regions = list(regions)
    shares = attribution(region, regions)
    if not shares or shares[0][1] < 0.01:
        return None
    name, share = shares[0]
    part = f"{at_least(name, [region, *regions])}{share:.0%} is {short_name(name)}"
    if region.name.startswith(UNNAMED_REGION):
        return f"in what begins at {region.name.removeprefix(UNNAMED_REGION)}, {part} (not exact)"
    return f"in {region.name}, {part}" + ("" if region.exact else " (not every call was seen)")


def sentences(processes: Iterable[Process]) -> list[str]:
    """One sentence for each of the regions that spend the most time in traced calls."""
    regions = sums.regions(processes)
    busiest = sorted(regions, key=lambda region: -max((call.total_ns for call in region.functions), default=0))
    said = (sentence(region, regions) for region in busiest[:_MOST_SENTENCES] if region.functions)
    return [f"{text[0].upper()}{text[1:]}." for text in said if text]
