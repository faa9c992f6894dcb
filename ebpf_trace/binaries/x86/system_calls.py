"""Where a file makes a given system call."""

import re

from ebpf_trace.binaries.elf.file import ElfFile
from ebpf_trace.binaries.x86.instructions import instruction_at

MMAP, MUNMAP = 9, 11
_MOST_CODE_BYTES = 1 << 20
_LEAD_BYTES = 128
"""Decoding that starts inside an instruction falls into step with the real ones long before this."""


def call_sites(elf: ElfFile, number: int) -> tuple[int, ...]:
    """The offset of each `mov eax, NUMBER` that a `syscall` follows, where all its arguments are in place.

    Empty if any of them is in doubt.
    """
    pattern = re.escape(b"\xb8" + number.to_bytes(4, "little") + b"\x0f\x05")
    if elf.machine != "x86_64" or sum(each.size for each in elf.code_segments) > _MOST_CODE_BYTES:
        return ()
    sites = []
    for segment in elf.code_segments:
        code = elf.read(segment.address, segment.size)
        for match in re.finditer(pattern, code):
            lead = max(match.start() - _LEAD_BYTES, 0)
            # The bytes could be the end of a longer instruction. Decoding stops at nonsense, so try several starts.
            found = (instruction_at(code[at : match.end()], at, match.start()) for at in range(lead, lead + 16))
            if {each.address for each in found if each} != {match.start()}:
                return ()
            sites.append(segment.offset + match.start())
    return tuple(sites)
