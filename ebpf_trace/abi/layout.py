"""What the readers must know of one file, and putting it into the record of a process that maps the file."""

from dataclasses import dataclass, field

from ebpf_trace.kernel.c_types import field_bytes
from ebpf_trace.kernel.reader_records import Abi, MpiAbi
from ebpf_trace.kernel.records import ProcessRecord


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
class Layout:
    mpi: MpiLayout | None
    shmem_without_teams: bool
    is_unknown_mpi: bool = False
    """The file implements MPI, with handles that the reader does not understand."""

    def install(
        self, process: ProcessRecord, load_bias: int, rank: int | None = None, world_size: int | None = None
    ) -> None:
        """Writes the layout into a live process record. `load_bias` turns the file's addresses into the process's."""
        abi = Abi.from_buffer(process, field_bytes(ProcessRecord, "abi").start)
        if self.shmem_without_teams:
            abi.contexts_use_world_ranks = True
        if self.mpi is None:
            return
        known = self.mpi.loaded_at(load_bias)
        known.world_rank, known.world_size = -1 if rank is None else rank, world_size or -1
        if not abi.mpi.family:  # The probes may be live. They must neither see the family go, nor see it come first.
            known.family = 0
        abi.mpi = known
        abi.mpi.family = self.mpi.family
