"""Gives each of NVML's readings and errors to the traced processes that have a context on that GPU."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ebpf_trace.profile.model import Process
from ebpf_trace.tracing.gpu.messages import EVERY_S, Device, Reading, XidEvent
from ebpf_trace.tracing.gpu.tally import Sample, Tally

_EVERY_NS = round(EVERY_S * 1e9)
_LONGEST_NS = 4 * _EVERY_NS
"""A reading stands for the time since the one before, up to this. The rest of a longer gap is not observed."""


class GpuUser(NamedTuple):
    """A running process that has a GPU library."""

    serial: int
    pid: int
    host_pid: int | None
    """Its PID in the host's namespace. None until its first traced call, if the tracer is in another."""
    job: Hashable
    began_ns: int


class GpuLedger:
    def __init__(self) -> None:
        self._tallies: dict[int, dict[str, Tally]] = {}
        """By serial and UUID."""
        self._read_ns: dict[int, int] = {}

    def add(self, reading: Reading, users: Sequence[GpuUser], own_pids: frozenset[int] | None, now_ns: int) -> None:
        """`own_pids` are all PIDs of the tracer's namespace, if that is not the host's."""
        length_ns = min(now_ns - self._read_ns.get(reading.index, now_ns - _EVERY_NS), _LONGEST_NS)
        self._read_ns[reading.index] = now_ns
        for device in reading.devices:
            by_pid = _by_listed_pid(device, users, own_pids)
            for context in device.contexts or ():
                if user := by_pid.get(context.pid):
                    tallies = self._tallies.setdefault(user.serial, {})
                    tally = tallies.setdefault(device.uuid, Tally(reading.index, device))
                    parts = None if context.through_mps else _parts(reading.use_by_pid, user, users)
                    traced_ns = max(min(length_ns, now_ns - user.began_ns), 1)
                    tally.add(Sample(reading, traced_ns, context.memory_bytes, parts), now_ns)

    def _on(self, index: int) -> list[Tally]:
        return [tally for tallies in self._tallies.values() for tally in tallies.values() if tally.gpu.index == index]

    def add_xid(self, event: XidEvent) -> None:
        for tally in self._on(event.index):
            if event.instance is None or tally.gpu.mig is None or event.instance == tally.instance:
                tally.add_xid(event.code)

    def lose(self, index: int) -> None:
        for tally in self._on(index):
            tally.gpu = replace(tally.gpu, lost=True)

    def concerns(self, serial: int, index: int | None) -> bool:
        """Whether the process uses this GPU, or may. None stands for all GPUs."""
        indices = {tally.gpu.index for tally in self._tallies.get(serial, {}).values()}
        return index is None or index in indices or not indices

    def added_to(self, entry: Process, serial: int, now_ns: int) -> Process:
        if not (tallies := sorted(self._tallies.get(serial, {}).values(), key=lambda tally: tally.gpu.index)):
            return entry
        recent = () if entry.ended else tuple(filter(None, (tally.recent(now_ns) for tally in tallies)))
        return replace(entry, gpus=tuple(tally.whole() for tally in tallies), recent_gpus=recent)

    def forget(self, serial: int) -> None:
        self._tallies.pop(serial, None)


def _by_listed_pid(device: Device, users: Sequence[GpuUser], own_pids: frozenset[int] | None) -> dict[int, GpuUser]:
    """Inside a PID namespace, some drivers list the host's PIDs, and others the caller's own.

    The list is taken for the second kind only if it has no traced process's host PID, and nothing unknown here.
    """
    by_host_pid = {user.host_pid: user for user in users if user.host_pid}
    listed = {context.pid for context in device.contexts or () if context.pid}
    if own_pids is not None and listed.isdisjoint(by_host_pid) and listed <= own_pids:
        return {user.pid: user for user in users}
    return by_host_pid


def _parts(
    use_by_pid: Mapping[int, float] | None, user: GpuUser, users: Sequence[GpuUser]
) -> tuple[float, float, float] | None:
    """The samples have the host's PIDs, whichever the list of contexts has."""
    if not use_by_pid or not user.host_pid:
        return None
    job = {each.host_pid for each in users if each.job == user.job}
    foreign = sum(use for pid, use in use_by_pid.items() if pid not in job)
    return use_by_pid.get(user.host_pid, 0), foreign, sum(use_by_pid.values())
