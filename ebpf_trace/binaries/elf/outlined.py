"""Finding the bodies of OpenMP parallel regions. Compilers outline each into a function with a recognisable name."""

import re

from ebpf_trace.binaries.elf.file import ElfFile

_OPENERS = ("GOMP_parallel", "__kmpc_fork_call")
_TASK_MAKERS = ("GOMP_task", "GOMP_taskloop")
_OUTLINED = re.compile(r"(\._omp_fn\.|\.omp_outlined\.?\.?)\d*$")
_OUTLINED_IN_TABLE = re.compile(rb"\.(_omp_fn\.|omp_outlined\.?\.?)\d*\0")
MOST = 64
"""A file with more bodies than this yields none. Such a library has a variant for every case, and runs few of them."""


def is_region_body(name: str) -> bool:
    return _OUTLINED.search(name) is not None


def region_bodies(elf: ElfFile) -> list[int]:
    """The file offsets of the bodies. Empty if the file also has GCC's tasks, whose bodies are named the same way."""
    # A program may have its runtime linked in. The linker takes the code for tasks along whether it is used or not.
    linked_in = elf.is_executable and any(name in elf.c_functions for name in _OPENERS)
    imports = elf.imports
    if not (linked_in or any(name.startswith(_OPENERS) for name in imports)) or not imports.isdisjoint(_TASK_MAKERS):
        return []
    if not 0 < elf.count_static_names(_OUTLINED_IN_TABLE, MOST + 1) <= MOST:
        return []
    names = list(filter(_OUTLINED.search, elf.functions_with(("._omp_fn.", ".omp_outlined"))))
    addresses = {symbol.address for name in names for symbol in elf.versions(name)}
    return sorted(map(elf.offset, addresses)) if len(addresses) <= MOST else []
