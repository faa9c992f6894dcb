"""What a GPU's driver says of the GPUs on which a process has a context. A figure that it does not give is None."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from ebpf_trace.profile import sums
from ebpf_trace.profile.columns import Count, EpochSeconds, Real, Rule

REASONS = ("heat", "power_brake", "hardware", "power_cap", "setting")
"""Why a busy GPU's clock can be lowered."""
_STRAY_USE = 0.01
_STRAY_BYTES = 1 << 30
"""A context with nothing in it takes some hundred MB."""


def _mean(values: Sequence[Any], rows: Sequence[Any]) -> float | None:
    known = [(value, row.observed_ns) for value, row in zip(values, rows, strict=True) if value is not None]
    whole_ns = sum(time_ns for _, time_ns in known)
    return float(sum(value * time_ns for value, time_ns in known) / whole_ns) if whole_ns else None


_MEAN = Rule(_mean)
"""Weighted by `observed_ns`."""
_BY_KEY_IF_KNOWN = Rule(
    lambda values, _: None if all(each is None for each in values) else sums.counts(filter(None, values))
)


@dataclass(frozen=True, slots=True)
class Xid:
    """The errors with one code that the driver reported for a GPU."""

    code: Annotated[Count, sums.KEY]
    count: Annotated[Count, sums.SUM]
    last_time: Annotated[EpochSeconds, sums.MAX]


@dataclass(frozen=True, slots=True)
class Gpu:
    """One GPU or MIG instance, while the process had a context on it."""

    uuid: Annotated[str, sums.KEY]
    index: Annotated[Count, sums.FIRST]
    """As nvidia-smi numbers it, whatever the process's CUDA_VISIBLE_DEVICES."""
    mig: Annotated[Count | None, sums.FIRST] = None
    """The number of the MIG device. Power and clocks are then those of the whole GPU."""
    model: Annotated[str | None, sums.FIRST] = None
    observed_ns: Annotated[Count, sums.SUM] = 0
    use: Annotated[Real | None, _MEAN] = None
    """The share of the time in which any process's kernel ran."""
    own_use: Annotated[Real | None, _MEAN] = None
    """This field and the next are the parts of `use` of this process, and of processes outside its job."""
    foreign_use: Annotated[Real | None, _MEAN] = None
    memory_bytes: Annotated[Count | None, sums.MAX] = None
    """The most that this process held."""
    total_memory_bytes: Annotated[Count | None, sums.MAX] = None
    power_w: Annotated[Real | None, _MEAN] = None
    power_limit_w: Annotated[Real | None, sums.MIN] = None
    clock_mhz: Annotated[Real | None, _MEAN] = None
    """The multiprocessors' clock while the GPU was busy."""
    max_clock_mhz: Annotated[Real | None, sums.MAX] = None
    lowered_ns: Annotated[Mapping[str, Count] | None, _BY_KEY_IF_KNOWN] = None
    """For how long it was busy with a lowered clock, by each of `REASONS`."""
    xids: Annotated[tuple[Xid, ...], sums.TABLE] = ()
    xids_watched: Annotated[bool, sums.ALL] = False
    """False if the driver reports no errors for this GPU, so that `xids` says nothing."""
    lost: Annotated[bool, sums.ANY] = False
    """The driver can no longer reach it."""

    @property
    def number(self) -> str:
        """Such as "3", or "3:1" for a MIG device."""
        return str(self.index) if self.mig is None else f"{self.index}:{self.mig}"

    def lowered(self, reason: str) -> float:
        """The share of the time in which the clock was lowered for this reason."""
        return min((self.lowered_ns or {}).get(reason, 0) / (self.observed_ns or 1), 1)


def in_use(gpus: Sequence[Gpu]) -> list[Gpu]:
    """One process's GPUs, without its stray contexts. Many ranks make one on GPU 0 before they choose their own."""
    if len(gpus) > 1 and all(gpu.own_use is not None for gpu in gpus):
        busiest = max(gpu.own_use or 0 for gpu in gpus)
        if busiest > _STRAY_USE:
            return [gpu for gpu in gpus if (gpu.own_use or 0) > _STRAY_USE * busiest]
    least_bytes = min(_STRAY_BYTES, max((gpu.memory_bytes or 0 for gpu in gpus), default=0) // 2)
    return [gpu for gpu in gpus if gpu.memory_bytes is None or gpu.memory_bytes >= least_bytes]
