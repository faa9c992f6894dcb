"""What a holder must know of the program that a process has just exec'ed.

Every function returns False for a process that has ended meanwhile.
"""

import os
import re
import struct

from ebpf_trace.binaries.elf.file import BadElf, ElfFile
from ebpf_trace.linux import maps, procfs

_LEAK_CHECKER = r"lib(?:clang_rt\.)?(?:a|hwa|l)san[.-]"
_NEEDED = re.compile(rf"{_LEAK_CHECKER}|libeztrace-instrumentation\.")
"""Libraries that are linked only to use ptrace. Many others, such as libdw, import it and seldom call it."""
_PRELOADED = re.compile(rf"\0LD_PRELOAD=[^\0]*{_LEAK_CHECKER}".encode())
_TELLING = ("ptrace", "__lsan_do_leak_check")
_AT_BASE = 7
_REMEMBERED_FILES = 4096

_verdicts: dict[tuple[int, int, int], bool] = {}


def needs_ptrace(pid: int) -> bool:
    """Whether the program uses ptrace itself, and so must not stay held.

    Only one process can be attached to another. A debugger attaches to its children, and LeakSanitizer to the program's
    own threads.
    """
    try:
        if _PRELOADED.search(b"\0" + procfs.read(f"/proc/{pid}/environ")):
            return True
        with open(f"/proc/{pid}/exe", "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            key = (status.st_dev, status.st_ino, status.st_mtime_ns)
            if (verdict := _verdicts.get(key)) is None:
                if len(_verdicts) >= _REMEMBERED_FILES:
                    _verdicts.clear()
                verdict = _verdicts[key] = _file_needs_ptrace(file.fileno())
            return verdict
    except OSError:
        return False


def _file_needs_ptrace(fd: int) -> bool:
    try:
        elf = ElfFile(fd)
        if any(_NEEDED.match(name) for name in elf.needed):
            return True
        # Searching the names is far quicker than reading the symbols.
        names = [name for name in _TELLING if elf.has_symtab or elf.has_dynamic_name(name)]
        return ("ptrace" in names and "ptrace" in elf.imports) or any(name in elf.functions for name in names)
    except BadElf:
        return False


def has_loader(pid: int) -> bool:
    """False for a static executable."""
    try:
        vector = procfs.read(f"/proc/{pid}/auxv")
    except OSError:
        return False
    return any(kind == _AT_BASE and value for kind, value in struct.iter_unpack("QQ", vector[: len(vector) & ~15]))


def has_libraries(pid: int) -> bool:
    """Whether the process maps any code besides its executable and the dynamic loader."""
    try:
        return len({mapping.file for mapping in maps.parse(procfs.read(f"/proc/{pid}/maps"), True)}) > 2
    except OSError:
        return False
