"""What the readers must know of one file, and putting it into the record of a process that maps the file."""

from dataclasses import dataclass

from ebpf_trace.abi import mpi
from ebpf_trace.binaries.elf.file import ElfFile
from ebpf_trace.kernel.c_types import field_bytes
from ebpf_trace.kernel.reader_records import Abi, MpiAbi
from ebpf_trace.kernel.records import ProcessRecord


@dataclass(frozen=True, slots=True)
class Layout:
    mpi: mpi.MpiLayout | None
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
        known = MpiAbi(world_rank=-1 if rank is None else rank, world_size=world_size or -1)
        addresses = {name: address + load_bias for name, address in self.mpi.addresses.items()}
        for name, value in (self.mpi.values | addresses).items():
            pool, _, field = name.rpartition(".")
            setattr(getattr(known, pool) if pool else known, field, value)
        if abi.mpi.family:  # its probes may be live, and must not see the family go
            known.family = self.mpi.family
        abi.mpi = known
        abi.mpi.family = self.mpi.family


def discover(elf: ElfFile) -> Layout | None:
    """None if the file has nothing to tell. Only the file is read, as a process may not even be relocated yet."""
    found = mpi.discover(elf)
    without_teams = "shmem_ctx_create" in elf.c_functions and "shmem_team_create_ctx" not in elf.c_functions
    unknown = not found and mpi.implements_mpi(elf)
    return Layout(found, without_teams, unknown) if found or without_teams or unknown else None
