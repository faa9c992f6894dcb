"""The child that calls NVML. Any call may hang, so each GPU has a thread, and one more waits for Xid errors.

It ends when its input is closed, whatever those threads are doing.
"""

import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any

import msgspec
import pynvml

from ebpf_trace.tracing.gpu.messages import EVERY_S, Context, Device, Failed, Message, Reading, Started, XidEvent

_NO_INSTANCE = 0xFFFFFFFF
_EVENT_WAIT_MS = 5000
_REASONS = {"idle": 0x1, "setting": 0x2, "power_cap": 0x4, "heat": 0x20 | 0x40, "power_brake": 0x80}
"""The bits of nvmlClocksEventReason*, whose names differ between releases."""
_HARDWARE_SLOWDOWN = 0x8
"""Heat and the power brake set this bit too."""
_output = threading.Lock()


def main() -> None:
    _in_thread(_start)
    sys.stdin.buffer.read()
    os._exit(0)


def _in_thread(work: Callable[..., None], *arguments: Any) -> None:
    def run() -> None:
        try:
            work(*arguments)
        except Exception as error:
            _say(Failed(None, str(error) if isinstance(error, pynvml.NVMLError) else repr(error)))

    threading.Thread(target=run, daemon=True).start()


def _say(message: Message) -> None:
    with _output:
        sys.stdout.buffer.write(msgspec.json.encode(message) + b"\n")
        sys.stdout.buffer.flush()


def _start() -> None:
    pynvml.nvmlInit()
    count = pynvml.nvmlDeviceGetCount()
    _say(Started(_ask(pynvml.nvmlSystemGetDriverVersion), count))
    events = _ask(pynvml.nvmlEventSetCreate)
    watched: dict[bytes, int] = {}
    for index in range(count):
        _in_thread(_poll, index, events, watched)
    while events is not None:
        _pass_on_event(events, watched)


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    """None for whatever this model, mode, driver or user cannot be told. Only the loss of the GPU is raised."""
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return None


def _pass_on_event(events: Any, watched: dict[bytes, int]) -> None:
    try:
        event = pynvml.nvmlEventSetWait_v2(events, _EVENT_WAIT_MS)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_TIMEOUT:
            time.sleep(EVERY_S)  # With a lost GPU, or none registered yet, the wait fails at once.
        return
    if (index := watched.get(bytes(event.device))) is not None:
        instance = None if event.gpuInstanceId == _NO_INSTANCE else event.gpuInstanceId
        _say(XidEvent(index, instance, event.eventData))


def _poll(index: int, events: Any, watched: dict[bytes, int]) -> None:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        watched[bytes(handle)] = index
        gpu = _Gpu(index, handle, events is not None and _watch(handle, events))
        while True:
            _say(gpu.read())
            time.sleep(EVERY_S)
    except pynvml.NVMLError as error:
        _say(Failed(index, str(error), error.value == pynvml.NVML_ERROR_GPU_IS_LOST))


def _watch(handle: Any, events: Any) -> bool:
    try:
        pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, events)
    except pynvml.NVMLError:
        return False
    return True


class _Gpu:
    def __init__(self, index: int, handle: Any, xids_watched: bool) -> None:
        self._index = index
        self._handle = handle
        self._xids_watched = xids_watched
        self._sampled_us = time.time_ns() // 1000 - 1_000_000

    def read(self) -> Reading:
        handle = self._handle
        devices = tuple(self._devices())
        if not any(device.contexts for device in devices):
            return Reading(self._index, devices, None, None, None, None, None, None, None, self._xids_watched)
        rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
        return Reading(
            index=self._index,
            devices=devices,
            use=min(rates.gpu / 100, 1) if rates else None,
            use_by_pid=self._use_by_pid(),
            power_w=_watts(_ask(pynvml.nvmlDeviceGetPowerUsage, handle)),
            power_limit_w=_watts(_ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle)),
            clock_mhz=_ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
            max_clock_mhz=_ask(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM),
            reasons=self._reasons(),
            xids_watched=self._xids_watched,
        )

    def _devices(self) -> Iterator[Device]:
        mode = _ask(pynvml.nvmlDeviceGetMigMode, self._handle)
        if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            yield self._device(self._handle, None)
            return
        # MIG devices come and go, and their handles are reused, so none is kept.
        for number in range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, self._handle) or 0):
            if handle := _ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, self._handle, number):
                yield self._device(handle, number)

    def _device(self, handle: Any, mig: int | None) -> Device:
        direct = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
        clients = _ask(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle) or ()
        contexts = {each.pid: Context(each.pid, each.usedGpuMemory) for each in direct or ()}
        contexts |= {each.pid: Context(each.pid, each.usedGpuMemory, through_mps=True) for each in clients}
        memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
        return Device(
            uuid=_ask(pynvml.nvmlDeviceGetUUID, handle) or f"{os.uname().nodename}/{self._index}/{mig}",
            mig=mig,
            instance=None if mig is None else _ask(pynvml.nvmlDeviceGetGpuInstanceId, handle),
            model=_ask(pynvml.nvmlDeviceGetName, handle),
            total_memory_bytes=memory.total if memory else None,
            contexts=None if direct is None and not clients else tuple(contexts.values()),
        )

    def _use_by_pid(self) -> dict[int, float] | None:
        """None also if the driver has taken no sample since the last call, or no process has used the GPU."""
        by_pid = defaultdict(list)
        for sample in _ask(pynvml.nvmlDeviceGetProcessUtilization, self._handle, self._sampled_us) or ():
            self._sampled_us = max(self._sampled_us, sample.timeStamp)
            if sample.pid and sample.smUtil <= 100:
                by_pid[sample.pid].append(sample.smUtil / 100)
        return {pid: fmean(samples) for pid, samples in by_pid.items()} or None

    def _reasons(self) -> tuple[str, ...] | None:
        bits = _ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, self._handle)
        if bits is None:  # Its name before driver 535.
            bits = _ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, self._handle)
        if bits is None:
            return None
        named = tuple(name for name, mask in _REASONS.items() if bits & mask)
        is_unexplained = bits & _HARDWARE_SLOWDOWN and {"heat", "power_brake"}.isdisjoint(named)
        return (*named, "hardware") if is_unexplained else named


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000
