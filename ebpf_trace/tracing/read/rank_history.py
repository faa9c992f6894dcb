"""One rank's history, from two witnesses: the probes, and the sampler for the time when the probes were blind."""

import time
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

from ebpf_trace.profile.history import RECENT_SLICE_MS, SHORTEST_SLICE_MS, History
from ebpf_trace.profile.model import Process
from ebpf_trace.profile.stacks import STATES
from ebpf_trace.tracing.read.slices import Slices
from ebpf_trace.tracing.sample.attribution import Meaning

_MOST_UNWITNESSED = 0.1
"""If neither saw more than this share of the time, the rank gets no history."""


class RankHistory:
    """Its methods take times of the monotonic clock."""

    def __init__(self) -> None:
        self._to_wall_ns = time.time_ns() - time.monotonic_ns()
        self._whole = Slices(SHORTEST_SLICE_MS, grows=True)
        self._recent = Slices(RECENT_SLICE_MS, grows=False)

    def add_probed(self, begin_ns: int, end_ns: int, active_ns: float, communicating_ns: float, blind: bool) -> None:
        """`blind` says that the probes may have missed calls in that time."""
        self._add(begin_ns, end_ns, {"active": active_ns, "probed": communicating_ns, "blind": active_ns * blind})

    def add_sampled(self, begin_ns: int, end_ns: int, times_ns: Iterable[tuple[Hashable, float]]) -> None:
        """`times_ns` is the lead thread's time by the sampler's cells. What they mean is settled only at the end."""
        if self._whole.count:
            by_cell = dict(times_ns)
            self._add(begin_ns, end_ns, {**by_cell, "checked": sum(by_cell.values())})

    def _add(self, begin_ns: int, end_ns: int, amounts: Mapping[Hashable, float]) -> None:
        for slices in (self._whole, self._recent):
            slices.add(begin_ns + self._to_wall_ns, end_ns + self._to_wall_ns, amounts)

    def added_to(self, entry: Process, meanings: Mapping[Hashable, Meaning], brief: bool) -> Process:
        """`meanings` is empty if the sampler has not followed the thread that communicates."""
        whole = self._whole
        active_ns, probed_ns = sum(whole["active"]), sum(whole["probed"])
        blind = zip(whole["blind"], whole["checked"], strict=True)
        unwitnessed_ns = sum(blind_ns for blind_ns, checked_ns in blind if not (checked_ns and meanings))
        if unwitnessed_ns >= _MOST_UNWITNESSED * active_ns:
            return entry
        weight, unprobed_ns = 0.0, sum(_unprobed(whole, meanings))
        if unprobed_ns:
            # The sampler does not trust the probes on a function that any job samples, so both may have seen a call.
            shares = {cell: each.unprobed + (each.state == "waiting") for cell, each in meanings.items()}
            waiting_ns = sum(_sampled(whole, shares, "active"))
            weight = min(max(waiting_ns - probed_ns, 0) / unprobed_ns, 1)
        communicating_ns = min(probed_ns + weight * unprobed_ns, active_ns)
        entry = replace(entry, active_ns=round(active_ns), communicating_ns=round(communicating_ns))
        if brief:
            return entry
        recent = _history(self._recent, meanings, weight) if whole.slice_ns > self._recent.slice_ns else None
        return replace(entry, history=_history(whole, meanings, weight), recent=recent)


def _sampled(slices: Slices, shares: Mapping[Hashable, float], of: str) -> list[float]:
    """For each slice, the part of the series `of` that these shares of the sampler's cells make up."""
    sums = [0.0] * slices.count
    for cell, share in shares.items():
        if share and cell in slices:
            sums = [total + time_ns * share for total, time_ns in zip(sums, slices[cell], strict=True)]
    # The sampler starts a little after the probes. Its first reading stands for that time too.
    pairs = list(zip(sums, slices["checked"], strict=True))
    part, parts_ns = next((total / checked for total, checked in pairs if checked), 0), []
    for (total, checked), whole_ns in zip(pairs, slices[of], strict=True):
        part = total / checked if checked else part
        parts_ns.append(part * whole_ns)
    return parts_ns


def _unprobed(slices: Slices, meanings: Mapping[Hashable, Meaning]) -> list[float]:
    shares = {cell: each.unprobed for cell, each in meanings.items()} if any(slices["blind"]) else {}
    return _sampled(slices, shares, "blind")


def _history(slices: Slices, meanings: Mapping[Hashable, Meaning], weight: float) -> History:
    def percent(times_ns: Iterable[float]) -> tuple[int, ...]:
        return tuple(min(max(round(100 * time_ns / slices.slice_ns), 0), 100) for time_ns in times_ns)

    columns = zip(slices["active"], slices["probed"], _unprobed(slices, meanings), strict=True)
    communicating = percent(min(probed + weight * unprobed, active) for active, probed, unprobed in columns)
    states = {}
    for state in STATES[1:]:
        shares = {cell: 1 - each.waiting for cell, each in meanings.items() if each.state == state}
        if shares and any(series := percent(_sampled(slices, shares, "active"))):
            states[state] = series
    slice_ms = slices.slice_ns // 1_000_000
    return History(slices.first * slice_ms, slice_ms, percent(slices["active"]), communicating, states)
