"""The records of probes/sampler.h, which explains their fields. Compiling the sampler checks that the two agree."""

from ctypes import Structure
from typing import Annotated

from ebpf_trace.kernel.c_types import U8, U16, U32, U64, struct
from ebpf_trace.kernel.constants import LOOK_PAGES, LOOK_REGISTERS, LOOK_RETURNS

PAGE_BYTES = 4096
"""The unit in which a look copies a stack."""


@struct("watch")
class Watch(Structure):
    task: U64
    regs: U64
    serial: U32
    slot: U32
    kernel_tid: U32
    tid: U32
    thread: U64
    checked_ns: U64
    faults: U64


@struct("sample_key")
class SampleKey(Structure):
    task: U64
    address: U64
    serial: U32
    state: U16
    cpu: U16


@struct("sample")
class Sample(Structure):
    time_ns: U64
    count: U32
    pid: U32
    visible: U64
    comm: Annotated[list[U8], 16]


@struct("odds")
class Odds(Structure):
    outside: U32
    waiting: U32


@struct("look")
class LookRecord(Structure):
    weight_ns: U64
    switches: U64
    faults: U64
    cpu: U64
    serial: U32
    state: U32
    registers: Annotated[list[U64], LOOK_REGISTERS]
    slots: Annotated[list[U64], LOOK_RETURNS]
    returns: Annotated[list[U64], LOOK_RETURNS]


@struct("sampling")
class Sampling(Structure):
    period_ns: U64
    cpus: U64
    watches: U64
    half: U64
    wait_libs: U64
    pid_level: U64
    pid_namespace: U64
    dropped: U64
    look: LookRecord
    stack: Annotated[list[U8], LOOK_PAGES * PAGE_BYTES]


@struct("sampler_cpu")
class SamplerCpu(Structure):
    cursor: U64
    look: LookRecord
    stack: Annotated[list[U8], LOOK_PAGES * PAGE_BYTES]
