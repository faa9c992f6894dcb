"""The records of the readers' headers in probes/readers/, which explain their fields."""

from ctypes import Structure
from typing import Annotated

from ebpf_trace.kernel.c_types import S32, U8, U16, U32, U64, struct
from ebpf_trace.kernel.constants import COMM_NAME_BYTES, MAX_AWAITED, MAX_RUNS, RECENT_POLLS, TENSOR_TYPES


@struct("tensor_abi")
class TensorAbi(Structure):
    elements_at: U16
    type_at: U16
    storage_at: U16
    rank_at: U16
    size_at: U16
    description_at: U16
    backends_at: U16
    backend_at: U16
    name_at: U16
    lacks_rank: U8
    is_known: U8
    type_bytes: Annotated[list[U8], TENSOR_TYPES]


@struct("mpich_pool")
class MpichPool(Structure):
    builtin: U64
    direct: U64
    blocks: U64
    stride: U32
    blocks_at: U16
    builtin_in_got: U8
    direct_in_got: U8


@struct("mpi_abi")
class MpiAbi(Structure):
    family: U32
    proc_null: S32
    root: S32
    world_rank: S32
    world_size: S32
    inter_kind: U32
    in_place: U64
    world_at: U64
    topology_key: U64
    predefined_types: U64
    type_size_at: U16
    rank_at: U16
    size_at: U16
    remote_at: U16
    kind_at: U16
    group_size_at: U16
    group_members_at: U16
    member_name_at: U16
    window_ranks_at: U16
    topology_at: U16
    topology_record_at: U16
    name_at: U16
    context_at: U16
    complete_at: U16
    standard_abi: U16
    extended_contexts: U16
    comms: MpichPool
    types: MpichPool
    windows: MpichPool
    requests: MpichPool


@struct("name_abi")
class NameAbi(Structure):
    kind: U32
    kind_at: U16
    name_at: U16
    inner_at: U16
    has_inner: U8
    is_known: U8


@struct("collectives_abi")
class CollectivesAbi(Structure):
    rank_at: U32
    size_at: U32
    has_hash: U8
    is_known: U8


@struct("gpu_communicator")
class GpuCommunicator(Structure):
    address: U64
    hash: U64
    rank: U32
    size: U32
    is_new: U64


@struct("abi")
class Abi(Structure):
    comms_freed: U64
    contexts_use_world_ranks: U64
    shmem_uses: U32
    shmem_ended: U32
    world: U64
    comms_described: U32
    comms_unlisted: U32
    tensors: TensorAbi
    saw_init: U64
    mpi: MpiAbi
    names: Annotated[list[NameAbi], 2]
    collectives: CollectivesAbi
    names_are_wrong: U32


@struct("run")
class MemberRun(Structure):
    first: S32
    count: U32
    step: S32


@struct("description")
class Description(Structure):
    address: U64
    context: U32
    size: U32
    flags: U16
    runs: U16
    members: Annotated[list[MemberRun], MAX_RUNS]
    unused: U32
    name: Annotated[list[U8], COMM_NAME_BYTES]


@struct("request")
class Request(Structure):
    bytes: U64
    detail_id: U64
    party: U64
    start_ns: U64
    peer: S32
    tag: S32
    flags: U16
    function: U16
    detail_kind: U8
    state: U8


@struct("awaited")
class Awaited(Structure):
    handle: U64
    party: U64
    tag: S32
    function: U16


@struct("poll")
class Poll(Structure):
    start_ns: U64
    awaited: Awaited
    requests: U32


@struct("waits")
class Waits(Structure):
    start_ns: U64
    run_ns: U64
    address: U64
    active: U64
    pending: U64
    turn: U64
    count: U32
    polls: U32
    requests: Annotated[list[Awaited], MAX_AWAITED]
    recent: Annotated[list[Poll], RECENT_POLLS]


@struct("labels_settings")
class LabelsSettings(Structure):
    last: U8
    type: U8
    name: U8
    count: U8
    values: U8
    names: U8


@struct("launch_settings")
class LaunchSettings(Structure):
    last: U8
    kernel: U8
    indirect: U8
    from_stub: U8
    of_driver: U8
    name: U8
    yields: U8


@struct("lifetime_settings")
class LifetimeSettings(Structure):
    last: U8
    ends: U8


@struct("marker_settings")
class MarkerSettings(Structure):
    phase_bits: U32
    last: U8
    action: U8
    name: U8
    length: U8
    handle: U8
    subject: U8
    kind: U8
    yields: U8
    stack: U8
    returns_handle: U8
    frees_handle: U8
    may_share: U8
    is_optional: U8
    by_reference: U8
    indirect: U8
    is_leaf: U8
    forwards: U8


@struct("mpi_settings")
class MpiSettings(Structure):
    last: U8
    action: U8
    large: U8
    count: U8
    type: U8
    shape: U8
    parts: U8
    receives: U8
    receive_count: U8
    receive_type: U8
    receive_shape: U8
    comm: U8
    root: U8
    target: U8
    window: U8
    inbound: U8
    destination: U8
    tag: U8
    source: U8
    source_tag: U8
    persistent: U8
    nonblocking: U8
    requests: U8


@struct("parallel_settings")
class ParallelSettings(Structure):
    last: U8
    body: U8


@struct("size_settings")
class SizeSettings(Structure):
    type_bytes: U64
    unit: U32
    last: U8
    record: U8
    words: U8
    shift: U8
    by_reference: U8
    narrow: U8
    count: U8
    sizes: U8
    rows: U8
    layers: U8
    type: U8
    source_array: U8
    destination_array: U8
    direction: U8
    kind: U8
    source_memory: U8
    destination_memory: U8
    peer: U8
    inbound: U8
    communicator: U8
    yields: U8


@struct("value_settings")
class ValueSettings(Structure):
    source: U8
    argument: U8
    bytes: U8
    is_signed: U8
    steady: U8
    next: U8
    next_at_return: U8


@struct("wait_settings")
class WaitSettings(Structure):
    last: U8
    count: U8
    requests: U8
    ends: U8


@struct("work_settings")
class WorkSettings(Structure):
    last: U8
    group: U8
    tensors: U8
    tensors_are: U8
    destination: U8
    source: U8
    any_source: U8
    tag: U8
    yields: U8
    awaits: U8
    awaits_latest: U8


SETTINGS: dict[str, type[Structure]] = {
    "labels": LabelsSettings,
    "launch": LaunchSettings,
    "lifetime": LifetimeSettings,
    "marker": MarkerSettings,
    "mpi": MpiSettings,
    "parallel": ParallelSettings,
    "size": SizeSettings,
    "wait": WaitSettings,
    "work": WorkSettings,
}
"""By reader: the record that a catalog file fills in for it."""
