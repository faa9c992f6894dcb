"""The records of probes/records.h, which explains their fields. Every compilation checks that the two agree."""

from ctypes import Structure
from typing import Annotated

from ebpf_trace.kernel.c_types import S32, S64, U8, U16, U32, U64, struct
from ebpf_trace.kernel.constants import (
    KNOWN_ROWS,
    KNOWN_THREADS,
    LATENCY_BUCKETS,
    LOST_REASONS,
    MAX_ACCOUNTS,
    MAX_DEPTH,
    MAX_PROGRAM_RANGES,
    MAX_REGION_DEPTH,
    PAUSED,
    SIZE_BUCKETS,
    STINT_KINDS,
    STINT_STATES,
    TABLES,
)


@struct("sampled")
class SampledCost(Structure):
    cost_ns: Annotated[list[U64], 2]
    peak_cost: U64


@struct("account")
class Account(Structure):
    taken: Annotated[list[U32], TABLES]
    freed: Annotated[list[U32], TABLES]
    lost: Annotated[list[U64], LOST_REASONS]


@struct("enrolment")
class Enrolment(Structure):
    slot: U32
    job: U32
    job_account: U32
    user_account: U32


@struct("point")
class PointRecord(Structure):
    function: U16
    flags: U16
    sampled: U8
    errors: U8
    reader: U8
    exit_result: U8
    timing_mask: U32
    timing: U32
    lib: U32
    hides: U32
    cost_ns: U32
    benign: S32
    outer_libs: U64
    sp_delta: U32
    exit_sp_delta: U16
    step_ns: U16
    text_start: S64
    text_end: S64
    settings: Annotated[list[U64], 8]


@struct("frame")
class Frame(Structure):
    sp: U64
    start_ns: U64
    child_ns: U64
    caller: U64
    found_caller: U64
    found_for_ns: U64
    bytes: U64
    detail_id: U64
    region: U64
    value: U64
    party: U64
    kept: Annotated[list[U64], 2]
    point: U32
    generation: U32
    hidden: U32
    result: S32
    peer: S32
    tag: S32
    send_tag: S32
    row: U16
    function: U16
    point_flags: U16
    flags: U16
    step_ns: U16
    errors: U8
    detail_kind: U8


@struct("pass")
class RegionPass(Structure):
    name: U64
    handle: U64
    path: U64
    start_ns: U64
    began_ns: U64
    reentries: U32
    flags: U32


@struct("detail_key")
class DetailKey(Structure):
    slot: U16
    function: U16
    kind: U32
    id: U64


@struct("detail")
class Detail(Structure):
    calls: U64
    total_ns: U64
    bytes: U64
    unsized: U64


@struct("thread")
class ThreadRecord(Structure):
    serial: U32
    slot: U32
    tid: U32
    depth: U32
    job: U32
    job_account: U16
    user_account: U16
    gate: U64
    task: U64
    host_tid: U64
    ended_ns: U64
    cost_ns: U64
    debt_ns: U64
    prior_debt_ns: U64
    charged_ns: U64
    alerted_debt_ns: U64
    window_cost: U64
    poll_start_ns: U64
    poll_end_ns: U64
    poll_caller: U64
    poll_point: U32
    slow_polls: U32
    poll_switches: U64
    poll_cpu_ns: U64
    poll_gap_ns: U64
    nap_ns: U64
    doubtful_nap_ns: U64
    stint_start_ns: U64
    stint_caller: U64
    sampled_stint_ns: U64
    stint_sampled_ns: Annotated[list[U64], STINT_STATES]
    communicated_ns: U64
    communications: U64
    now_ns: U64
    cookie: U64
    last_cookie: U64
    last_sp: U64
    word: U64
    result: U64
    returning: U32
    until_sample: U32
    samples: U64
    paused: U64
    markers_cut_ns: U64
    gpu_collectives: U64
    region: U64
    marked_ns: U64
    region_depth: U32
    regions_too_deep: U32
    overlaps: U64
    interrupted: U64
    signal_stack: U64
    signal_stack_bytes: U64
    row_key: U64
    key: DetailKey
    frames: Annotated[list[Frame], MAX_DEPTH]
    passes: Annotated[list[RegionPass], MAX_REGION_DEPTH]
    overlapping: Annotated[list[RegionPass], 4]
    known_rows: Annotated[list[U32], KNOWN_ROWS]
    usual_stints: Annotated[list[U64], STINT_KINDS]
    recent: Annotated[list[U64], 256]
    cache: Annotated[list[U64], 84]
    waits: Annotated[list[U64], 279]
    scratch: Annotated[list[U64], 224]


@struct("program_range")
class ProgramRange(Structure):
    start: U64
    bytes: U32
    libs: U32


@struct("stints")
class StintsRecord(Structure):
    count: U64
    total_ns: U64
    excess_ns: U64
    sampled_ns: Annotated[list[U64], STINT_STATES]


@struct("process")
class ProcessRecord(Structure):
    serial: U32
    flags: U32
    pause: U64
    markers_cut_ns: U64
    requests_cut_ns: U64
    missed: U64
    ended_cost_ns: U64
    ended_communicated_ns: U64
    gpu_collectives: U64
    stints: Annotated[list[StintsRecord], 2]
    regions: U32
    region_names: U32
    host_pid: U64
    abi: Annotated[list[U64], 64]
    program: Annotated[list[ProgramRange], MAX_PROGRAM_RANGES]

    def paused_ns(self, now_ns: int) -> int:
        """How long the process has paused recording, with a pause that is under way."""
        pause = self.pause
        return max(now_ns - (pause ^ PAUSED), 0) if pause & PAUSED else pause


@struct("row")
class Row(Structure):
    serial: U32
    function: U32
    untimed: U64
    missed: U64
    errors: U64
    first_error: U64
    first_error_calls: U64
    first_caller: U64
    at_first_caller: Detail
    total_ns: U64
    child_ns: S64
    inverted_min_ns: U64
    max_ns: U64
    spin_ns: U64
    last_end_ns: U64
    bytes: U64
    unsized: U64
    window_calls: U64
    window_ns: U64
    window: U32
    windows: U32
    calls_before: U32
    ns_before: U32
    calls_squared: U64
    units_squared: U64
    inverted_fastest_ns: Annotated[list[U32], SIZE_BUCKETS]
    sizes: Annotated[list[U64], SIZE_BUCKETS]
    latency: Annotated[list[U64], LATENCY_BUCKETS]


@struct("alert")
class Alert(Structure):
    kind: U32
    slot: U32
    id: U64


@struct("call")
class CallRecord(Structure):
    start_ns: U64
    duration_ns: U64
    caller: U64
    bytes: U64
    detail_id: U64
    value: U64
    serial: U32
    tid: U32
    peer: S32
    tag: S32
    result: S32
    function: U16
    flags: U8
    detail_kind: U8


@struct("control")
class Control(Structure):
    running: U64
    pid_namespace_device: U64
    pid_namespace_inode: U64
    income: U64
    cold_ns: U64
    burst_ns: U64
    cheap_burst_ns: U64
    step_ns: U64
    slower_than_ns: U64
    window: U64
    window_start_ns: U64
    window_ns: U64
    job_multiple: U64
    user_multiple: U64
    capacity: Annotated[list[U64], TABLES]
    reserved: Annotated[list[U64], TABLES]
    used: Annotated[list[U64], TABLES]
    bystander_ns: U64
    zero: Detail
    known_threads: Annotated[list[U64], KNOWN_THREADS]
    accounts: Annotated[list[Account], MAX_ACCOUNTS]
