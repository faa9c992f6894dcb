"""One rank's history, from two witnesses: the probes, and the sampler for the time when the probes were blind."""

import time
from collections.abc import Hashable, Iterable, Mapping, Sequence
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

    def added_to(self, entry: Process, meanings: Mapping[Hashable, Meaning], samples_fit: bool, brief: bool) -> Process:
        """`samples_fit` says that the waits that the sampler sees are the rank's time in MPI and SHMEM."""
        whole = self._whole
        active_ns, probed_ns = sum(whole["active"]), sum(whole["probed"])
        blind = zip(whole["blind"], whole["checked"], strict=True)
        unwitnessed_ns = sum(blind_ns for blind_ns, checked_ns in blind if not (checked_ns and samples_fit))
        if unwitnessed_ns >= _MOST_UNWITNESSED * active_ns:
            return entry
        # The probes' time is a lower bound, and it has the naps between polls, which the sampler takes for sleep.
        filled_ns = sum(_filled_in(whole, _by_state(whole, meanings))) if samples_fit and any(whole["blind"]) else 0
        fills = filled_ns > probed_ns
        entry = replace(entry, active_ns=round(active_ns), communicating_ns=round(max(probed_ns, filled_ns)))
        if brief:
            return entry
        recent = _history(self._recent, meanings, fills) if whole.slice_ns > self._recent.slice_ns else None
        return replace(entry, history=_history(whole, meanings, fills), recent=recent)


def _by_state(slices: Slices, meanings: Mapping[Hashable, Meaning]) -> dict[str, list[float]]:
    sums = {state: [0.0] * slices.count for state in STATES}
    for cell, (state, waiting) in meanings.items():
        for name, share in ((state, 1 - waiting), ("waiting", waiting)):
            if share and cell in slices:
                sums[name] = [total + time_ns * share for total, time_ns in zip(sums[name], slices[cell], strict=True)]
    return sums


def _filled_in(slices: Slices, by_state: Mapping[str, Sequence[float]]) -> list[float]:
    """The time in MPI and SHMEM, by the sampler for as much of each slice as the probes were blind."""
    columns = list(
        zip(
            *(slices[name] for name in ("active", "probed", "blind")),
            by_state["waiting"],
            slices["checked"],
            strict=True,
        )
    )
    # The sampler starts a little after the probes. Its first reading stands for that time too.
    share = next((waiting / checked for *_, waiting, checked in columns if checked), None)
    filled = []
    for active, probed, blind, waiting, checked in columns:
        share = waiting / checked if checked else share
        filled.append(probed + (share - probed / active) * blind if share is not None and active else probed)
    return filled


def _history(slices: Slices, meanings: Mapping[Hashable, Meaning], fills: bool) -> History:
    def percent(times_ns: Sequence[float]) -> tuple[int, ...]:
        return tuple(min(max(round(100 * time_ns / slices.slice_ns), 0), 100) for time_ns in times_ns)

    active, checked = slices["active"], slices["checked"]
    by_state = _by_state(slices, meanings)
    communicating = _filled_in(slices, by_state) if fills else slices["probed"]
    states = {
        state: [ns * whole / (seen or 1) for ns, whole, seen in zip(by_state[state], active, checked, strict=True)]
        for state in STATES[1:]
    }
    shares = {state: series for state, times_ns in states.items() if any(series := percent(times_ns))}
    slice_ms = slices.slice_ns // 1_000_000
    return History(slices.first * slice_ms, slice_ms, percent(active), percent(communicating), shares)
