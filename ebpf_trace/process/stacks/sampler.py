"""Copies a running thread's registers and stack with one perf sample. It neither stops the thread nor needs ptrace."""

import os
import struct

from ebpf_trace.linux import perf
from ebpf_trace.linux.registers import NATIVE

_REGISTERS = tuple(filter(None, NATIVE.sampled))
_REGISTER_MASK = sum(1 << number for number, name in enumerate(NATIVE.sampled) if name)
_ABI = struct.Struct("=8xQ")
_SAMPLE = struct.Struct(f"=8xQ{len(_REGISTERS)}QQ")  # after the header: the ABI, the registers, the stack's size
_RING_BYTES = 64 << 10
_STACK_BYTES = 60 << 10
_PERIOD_NS = 20_000


class Sampler:
    """Takes one sample when the thread next runs. With `in_kernel`, that may be while it is in the kernel."""

    def __init__(self, thread: int, in_kernel: bool) -> None:
        attributes = perf.Attributes(
            type=perf.TYPE_SOFTWARE,
            config=perf.COUNT_SW_TASK_CLOCK,
            sample_period=_PERIOD_NS,
            sample_type=perf.SAMPLE_REGS_USER | perf.SAMPLE_STACK_USER,
            flags=perf.DISABLED | perf.EXCLUDE_HV | (0 if in_kernel else perf.EXCLUDE_KERNEL),
            sample_regs_user=_REGISTER_MASK,
            sample_stack_user=_STACK_BYTES,
        )
        event = perf.open_event(attributes, thread)
        try:
            self._ring = perf.Ring(event, _RING_BYTES)
            perf.enable_once(event)
        finally:
            os.close(event)  # The ring's duplicate keeps the event alive.

    def read(self) -> tuple[dict[str, int], bytes] | None:
        """Returns the registers and the stack, or None if there is no sample yet."""
        for kind, _, record in self._ring.records():
            if kind == perf.RECORD_SAMPLE:
                if _ABI.unpack_from(record)[0] != perf.SAMPLE_REGS_ABI_64:
                    return None
                _, *values, _ = _SAMPLE.unpack_from(record)
                copied_bytes = int.from_bytes(record[-8:], "little")
                return dict(zip(_REGISTERS, values, strict=True)), record[_SAMPLE.size : _SAMPLE.size + copied_bytes]
        return None

    def close(self) -> None:
        self._ring.close()
