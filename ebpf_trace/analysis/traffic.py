"""Counts the calls and bytes between each pair of ranks."""

from collections.abc import Mapping
from dataclasses import dataclass

from ebpf_trace.profile.jobs import Job

Pair = tuple[int, int]
"""The world ranks that data goes from and to."""


@dataclass(frozen=True, slots=True)
class Traffic:
    calls: Mapping[Pair, int]
    bytes: Mapping[Pair, int]
    """The bytes of the calls whose size was known. A pair in `unsized` sent more than this."""
    unsized: frozenset[Pair]
    unmapped_calls: int
    """The calls whose sender or receiver has no known world rank."""
    unmapped_bytes: int | None


def traffic(job: Job) -> Traffic:
    calls: dict[Pair, int] = {}
    sizes: dict[Pair, int] = {}
    unsized = set()
    unmapped = []
    for process in job.processes:
        for peer in process.peers:
            if process.rank is None or peer.rank is None:
                unmapped.append(peer)
                continue
            pair = (peer.rank, process.rank) if peer.inbound else (process.rank, peer.rank)
            calls[pair] = calls.get(pair, 0) + peer.calls
            sizes[pair] = sizes.get(pair, 0) + (peer.bytes or 0)
            if peer.bytes is None:
                unsized.add(pair)
    known = all(peer.bytes is not None for peer in unmapped)
    unmapped_bytes = sum(peer.bytes or 0 for peer in unmapped) if known else None
    return Traffic(calls, sizes, frozenset(unsized), sum(peer.calls for peer in unmapped), unmapped_bytes)
