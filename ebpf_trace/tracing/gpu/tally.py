"""Sums the readings of one GPU for one process."""

import time
from collections import Counter, deque
from dataclasses import replace
from typing import NamedTuple

from ebpf_trace.analysis.efficiency import RECENT_MS
from ebpf_trace.profile.gpus import REASONS, Gpu, Xid
from ebpf_trace.tracing.gpu.messages import Device, Reading

_BUSY = 0.05
"""Below this use, the clock is that of a GPU at rest, and says nothing of its speed."""
_AT_FULL_CLOCK = 0.98
_MOST_CODES = 16


class Sample(NamedTuple):
    """A reading, as it concerns one process."""

    reading: Reading
    length_ns: int
    """The time that it stands for."""
    memory_bytes: int | None
    parts: tuple[float, float, float] | None
    """The use by this process, by those outside its job, and by all."""


class _Sums:
    def __init__(self) -> None:
        self._observed_ns = 0
        self._memory_bytes: int | None = None
        self._lowered_ns: Counter[str] | None = None
        self._means: dict[str, tuple[float, float]] = {}
        """By name, the weighted sum and the sum of the weights."""

    def add(self, sample: Sample) -> None:
        reading, length_ns = sample.reading, sample.length_ns
        self._observed_ns += length_ns
        if sample.memory_bytes is not None:
            self._memory_bytes = max(self._memory_bytes or 0, sample.memory_bytes)
        self._count("use", reading.use, length_ns)
        self._count("power_w", reading.power_w, length_ns)
        if sample.parts and (whole := sample.parts[2]):
            self._count("own", sample.parts[0] / whole, whole * length_ns)
            self._count("foreign", sample.parts[1] / whole, whole * length_ns)
        busy = 1 if reading.use is None else reading.use
        is_busy = busy >= _BUSY and "idle" not in (reading.reasons or ())
        if is_busy:
            self._count("clock_mhz", reading.clock_mhz, busy * length_ns)
        if reading.reasons is not None:
            self._lowered_ns = self._lowered_ns or Counter()
            is_full = reading.max_clock_mhz and (reading.clock_mhz or 0) >= _AT_FULL_CLOCK * reading.max_clock_mhz
            if is_busy and not is_full:
                self._lowered_ns.update({reason: length_ns for reason in reading.reasons if reason in REASONS})

    def _count(self, name: str, value: float | None, weight: float) -> None:
        if value is not None and weight:
            total, weights = self._means.get(name, (0, 0))
            self._means[name] = total + value * weight, weights + weight

    def onto(self, gpu: Gpu) -> Gpu:
        means = {name: total / weights for name, (total, weights) in self._means.items()}

        def of(name: str, times: float | None = 1, digits: int = 4) -> float | None:
            return round(means[name] * times, digits) if name in means and times is not None else None

        return replace(
            gpu,
            observed_ns=self._observed_ns,
            use=of("use"),
            own_use=of("own", of("use")),
            foreign_use=of("foreign", of("use")),
            memory_bytes=self._memory_bytes,
            power_w=of("power_w", digits=1),
            clock_mhz=of("clock_mhz", digits=0),
            lowered_ns=None if self._lowered_ns is None else dict(self._lowered_ns),
        )


class Tally:
    def __init__(self, index: int, device: Device) -> None:
        self.gpu = Gpu(device.uuid, index, device.mig, device.model, total_memory_bytes=device.total_memory_bytes)
        """All that is not a sum."""
        self.instance = device.instance
        self._whole = _Sums()
        self._recent: deque[tuple[int, Sample]] = deque()

    def add(self, sample: Sample, now_ns: int) -> None:
        reading = sample.reading
        self.gpu = replace(
            self.gpu,
            power_limit_w=reading.power_limit_w or self.gpu.power_limit_w,
            max_clock_mhz=reading.max_clock_mhz or self.gpu.max_clock_mhz,
            xids_watched=reading.xids_watched,
        )
        self._whole.add(sample)
        self._recent.append((now_ns, sample))
        self._drop_old(now_ns)

    def add_xid(self, code: int) -> None:
        xids = {xid.code: xid for xid in self.gpu.xids}
        if code in xids or len(xids) < _MOST_CODES:
            xids[code] = Xid(code, xids[code].count + 1 if code in xids else 1, time.time())
            self.gpu = replace(self.gpu, xids=tuple(xids.values()))

    def _drop_old(self, now_ns: int) -> None:
        while self._recent and self._recent[0][0] < now_ns - RECENT_MS * 1_000_000:
            self._recent.popleft()

    def whole(self) -> Gpu:
        return self._whole.onto(self.gpu)

    def recent(self, now_ns: int) -> Gpu | None:
        """None if NVML has said nothing lately of the process on this GPU."""
        self._drop_old(now_ns)
        sums = _Sums()
        for _, sample in self._recent:
            sums.add(sample)
        return sums.onto(replace(self.gpu, xids=())) if self._recent else None
