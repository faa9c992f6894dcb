"""What the readers must know of one file, and putting it into the record of a process that maps the file."""

from dataclasses import dataclass, field

from ebpf_trace.kernel.c_types import field_bytes
from ebpf_trace.kernel.reader_records import Abi, CollectivesAbi, MpiAbi, NameAbi, TensorAbi
from ebpf_trace.kernel.records import ProcessRecord

_TENSOR_TYPE_BYTES = (1, 1, 2, 4, 8, 2, 4, 8, 4, 8, 16, 1, 1, 1, 4, 2, *[1] * 6, 2, *[1] * 4, 2, 4, 8, *[1] * 16)
"""An element's size, by c10::ScalarType. Saved models hold these numbers, so they never change."""


@dataclass(frozen=True, slots=True)
class MpiLayout:
    """The keys are field names, such as `rank_at` or `comms.stride`. A field that is left out is 0, for unknown."""

    family: int
    values: dict[str, int]
    addresses: dict[str, int] = field(default_factory=dict)
    """Addresses in the file. A process's load bias must be added to them."""

    def loaded_at(self, load_bias: int) -> MpiAbi:
        """The layout in a process that has added `load_bias` to the file's addresses."""
        known = MpiAbi(family=self.family, world_rank=-1, world_size=-1)
        addresses = {name: address + load_bias for name, address in self.addresses.items()}
        for name, value in (self.values | addresses).items():
            pool, _, member = name.rpartition(".")
            setattr(getattr(known, pool) if pool else known, member, value)
        return known


@dataclass(frozen=True, slots=True)
class NameLayout:
    """Where one kind of handle to a GPU kernel leads to the kernel's name."""

    name_at: int
    inner_at: int | None = None
    """If given, `name_at` holds the address of a record, which has the name's at this offset."""
    kind_at: int = 0
    kind: int = 0
    """What such a handle has at `kind_at`. 0 if the driver tests nothing."""


@dataclass(frozen=True, slots=True)
class CollectivesLayout:
    """Of a communicator of a library of GPU collectives."""

    rank_at: int
    size_at: int
    has_hash: bool
    """The word before the rank may be a hash that all the members share."""
    counts_at: int | None = None
    """The library's own counts of the collectives that it has launched, one for each kind."""
    listed: tuple[int, int] | None = None
    """The addresses in the file of the library's table of its communicators, and of the table's length."""


@dataclass(frozen=True, slots=True)
class Layout:
    mpi: MpiLayout | None
    shmem_without_teams: bool
    is_unknown_mpi: bool = False
    """The file implements MPI, with handles that the reader does not understand."""
    kernel_names: tuple[NameLayout, ...] = ()
    collectives: CollectivesLayout | None = None
    tensors: dict[str, int] | None = None
    """Fields of `tensor_abi`."""

    def install(
        self, process: ProcessRecord, load_bias: int, rank: int | None = None, world_size: int | None = None
    ) -> None:
        """Writes the layout into a live process record. `load_bias` turns the file's addresses into the process's."""
        abi = Abi.from_buffer(process, field_bytes(ProcessRecord, "abi").start)
        if self.shmem_without_teams:
            abi.contexts_use_world_ranks = True
        for index, each in enumerate(self.kernel_names[: len(abi.names)]):
            abi.names[index] = NameAbi(
                each.kind, each.kind_at, each.name_at, each.inner_at or 0, each.inner_at is not None
            )
            abi.names[index].is_known = True
        if self.collectives:
            _install_collectives(abi, self.collectives)
        if self.tensors:
            abi.tensors = TensorAbi(**self.tensors, lacks_rank=rank is None, type_bytes=_TENSOR_TYPE_BYTES)
            abi.tensors.is_known = True
        if self.mpi is None:
            return
        known = self.mpi.loaded_at(load_bias)
        known.world_rank, known.world_size = -1 if rank is None else rank, world_size or -1
        if not abi.mpi.family:  # The probes may be live. They must neither see the family go, nor see it come first.
            known.family = 0
        abi.mpi = known
        abi.mpi.family = self.mpi.family


def _install_collectives(abi: Abi, layout: CollectivesLayout) -> None:
    """A process may have two builds, one of them linked statically. If their layouts differ, neither is used."""
    known = abi.collectives
    if not (known.rank_at or known.size_at):
        abi.collectives = CollectivesAbi(layout.rank_at, layout.size_at, layout.has_hash)
        abi.collectives.is_known = True
    elif (known.rank_at, known.size_at) != (layout.rank_at, layout.size_at):
        abi.collectives.is_known = False
