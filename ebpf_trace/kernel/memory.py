"""Mapping a BPF map into our memory."""

import mmap


def map_memory(fd: int, size: int, offset: int = 0, writable: bool = True) -> mmap.mmap:
    """A forked child does not inherit the mapping: a parser of users' files must not reach the maps."""
    memory = mmap.mmap(fd, size, prot=mmap.PROT_READ | mmap.PROT_WRITE * writable, offset=offset)
    memory.madvise(mmap.MADV_DONTFORK)
    return memory
