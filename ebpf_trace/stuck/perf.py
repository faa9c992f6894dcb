"""Perf events on one thread. They neither stop it nor need ptrace, and they end with our process."""

import os
import struct
from collections.abc import Collection
from typing import Self

from ebpf_trace.linux import perf

_REGISTERS = ("rax", "rbx", "rcx", "rdx", "rsi", "rdi", "rbp", "rsp", "rip", *(f"r{n}" for n in range(8, 16)))
_REGISTER_MASK = 0xFF01FF
_ABI = struct.Struct("=8xQ")
_SAMPLE = struct.Struct(f"=8xQ{len(_REGISTERS)}QQ")  # after the header: the ABI, the registers, the stack's size
_RING_BYTES = 64 << 10
_STACK_BYTES = 60 << 10
_PERIOD_NS = 20_000

MAX_WATCHED = 4
"""The debug registers of x86."""


class Sampler:
    """Takes one copy of a thread's registers and stack, the next time that it runs."""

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


class Watch:
    """Notes whether a thread writes one of some words or runs one of some instructions. Each costs it one trap."""

    def __init__(self, thread: int, written: Collection[int] = (), executed: Collection[int] = ()) -> None:
        self._fds: list[int] = []
        try:
            for kind, addresses in ((perf.BREAKPOINT_W, written), (perf.BREAKPOINT_X, executed)):
                for address in addresses:
                    attributes = perf.Attributes(
                        type=perf.TYPE_BREAKPOINT,
                        sample_period=1,
                        flags=perf.DISABLED | perf.EXCLUDE_KERNEL | perf.EXCLUDE_HV,
                        bp_type=kind,
                        config1=address,
                        config2=8,
                    )
                    self._fds.append(perf.open_event(attributes, thread))
                    perf.enable_once(self._fds[-1])
        except OSError:
            self.__exit__()
            raise

    def tripped(self) -> bool:
        return any(any(os.read(fd, 8)) for fd in self._fds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._fds:
            os.close(self._fds.pop())
