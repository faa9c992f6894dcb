"""The functions that compilers make of OpenMP regions' bodies, known by their names."""

import re
from itertools import islice

from ebpf_trace.binaries.elf.file import ElfFile

_OPENERS = ("GOMP_parallel", "__kmpc_fork_call")
_OUTLINED = re.compile(r"(\._omp_fn\.|\.omp_outlined\.?\.?)\d*$")
MOST = 64
"""A library with more has a variant for every purpose, and runs few of them."""


def region_bodies(elf: ElfFile) -> list[int]:
    """Their offsets in the file. None where GCC has given tasks' bodies the same kind of name."""
    imports = elf.imports
    if not any(name.startswith(_OPENERS) for name in imports) or not imports.isdisjoint(("GOMP_task", "GOMP_taskloop")):
        return []
    names = list(islice(filter(_OUTLINED.search, elf.functions), MOST + 1)) if elf.has_symtab else []
    addresses = {symbol.address for name in names for symbol in elf.versions(name)}
    return sorted(map(elf.offset, addresses)) if len(addresses) <= MOST else []
