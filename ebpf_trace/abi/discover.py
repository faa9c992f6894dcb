"""Finding a file's layout from its code. It needs the disassembler, so the tracer leaves it to a parser process."""

from ebpf_trace.abi import gpu, mpi, tensors
from ebpf_trace.abi.layout import Layout
from ebpf_trace.binaries.elf.file import ElfFile


def discover(elf: ElfFile) -> Layout | None:
    """None if the file has nothing to tell. Only the file is read, as a process may not even be relocated yet."""
    found = mpi.discover(elf)
    without_teams = "shmem_ctx_create" in elf.c_functions and "shmem_team_create_ctx" not in elf.c_functions
    unknown = not found and mpi.implements_mpi(elf)
    layout = Layout(found, without_teams, unknown, gpu.kernel_names(elf), gpu.collectives(elf), tensors.discover(elf))
    return None if layout == Layout(None, False) else layout
