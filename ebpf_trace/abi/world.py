"""A process's rank in MPI_COMM_WORLD, and that communicator's size, as its MPI library holds them."""

from contextlib import suppress

from ebpf_trace.abi.layout import MpiLayout
from ebpf_trace.kernel.c_types import field_bytes
from ebpf_trace.kernel.constants import MpiFamily
from ebpf_trace.kernel.reader_records import Abi
from ebpf_trace.kernel.records import ProcessRecord
from ebpf_trace.linux import procfs
from ebpf_trace.process.handle import ProcessHandle, Unreadable
from ebpf_trace.process.ranks import Rank


def recorded_world(record: ProcessRecord) -> Rank | None:
    """What the BPF reader noted. It outlasts the process."""
    size, rank = divmod(Abi.from_buffer(record, field_bytes(ProcessRecord, "abi").start).world, 1 << 32)
    return Rank(rank, size) if size else None


def read_world(handle: ProcessHandle, layout: MpiLayout, load_bias: int) -> Rank | None:
    """Reads the process's memory, as `read_world` in the BPF reader does. None before MPI_Init. Raises Gone."""
    fields, stat = layout.values, procfs.stat(handle.pid)
    # A forked helper has a copy of its parent's memory, and so of its parent's rank.
    if "rank_at" not in fields or not stat or not stat.has_execed:
        return None

    def number(address: int, size: int) -> int:
        return int.from_bytes(handle.read(address, size), "little", signed=True)

    is_mpich = layout.family == MpiFamily.MPICH
    if (start := layout.addresses.get("comms.builtin" if is_mpich else "world_at")) is None:
        return None
    with suppress(Unreadable):
        world = start + load_bias
        if not is_mpich or fields.get("comms.builtin_in_got"):
            world = number(world, 8)
        size_at = world + fields["size_at"]
        if not is_mpich:
            size_at = number(size_at, 8) + fields["group_size_at"]
        # The size is read first, because MPI_Init sets it last.
        size, rank = number(size_at, 4), number(world + fields["rank_at"], 4)
        if 0 <= rank < size:
            return Rank(rank, size)
    return None
