"""A library's version, from its file name or its soname."""

import re

from ebpf_trace.binaries.elf.file import ElfFile

_VERSION = re.compile(r"\.so\.(\d{1,10}(?:\.\d{1,10}){0,5})(?: \(deleted\))?\Z", re.ASCII)


def version(elf: ElfFile, path: str) -> str | None:
    """The numbers after `.so` in the file's name, or else in its soname: "595.45.04" for libcuda."""
    match = _VERSION.search(path) or _VERSION.search(elf.soname or "")
    return match[1] if match else None
