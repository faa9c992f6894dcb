"""One process's address space: which file an address is in, and where a call instruction leads."""

import os
import re
from bisect import bisect
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import NamedTuple

from ebpf_trace.binaries.dwarf.unwind import Code
from ebpf_trace.binaries.elf.file import BadElf
from ebpf_trace.catalog.load import Catalog
from ebpf_trace.catalog.model import Api
from ebpf_trace.linux import maps, procfs
from ebpf_trace.process.handle import ProcessHandle, Unreadable
from ebpf_trace.stuck.module import Module

_STACK_BYTES = 128 << 10
_WRITABLE = re.compile(rb"\n(\w+)-(\w+) rw")
# A PLT entry: perhaps endbr64, mold's index and a bnd prefix, then a jump through the GOT.
_STUB = re.compile(rb"(?:\xf3\x0f\x1e\xfa)?(?:\x41\xbb....)?\xf2?\xff\x25(....)", re.DOTALL)


class Loaded(NamedTuple):
    module: Module
    bias: int


class Modules:
    """Opens each file once, and closes all with `resources`."""

    def __init__(self, catalog: Catalog, resources: ExitStack) -> None:
        self._catalog = catalog
        self._resources = resources
        self._known: dict[tuple[maps.FileId, str], Module | None] = {}

    def of(self, target: ProcessHandle, mapping: maps.Mapping) -> Module | None:
        key = mapping.file, mapping.path
        if key not in self._known:
            self._known[key] = None
            with suppress(Unreadable, BadElf):
                self._known[key] = self._adopt(target.open(mapping), mapping.path)
        return self._known[key]

    @cached_property
    def vdso(self) -> Module:
        """A copy of ours, which is every process's."""
        extent = _named(procfs.read("/proc/self/maps"), b"[vdso]")
        fd = os.memfd_create("vdso")
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            os.write(fd, os.pread(memory.fileno(), len(extent), extent.start))
        return self._adopt(fd, "[vdso]")

    def _adopt(self, fd: int, path: str) -> Module:
        self._resources.callback(os.close, fd)
        return Module(fd, path, self._catalog)


class Space:
    """Addresses are the process's."""

    def __init__(self, target: ProcessHandle, modules: Modules, resources: ExitStack) -> None:
        self.target = target
        self.root = target.root()
        folder = self.root.rpartition("/")[0]
        text = b"\n" + procfs.read(f"{folder}/maps")
        self.probe_area = _named(text, b"[uprobes]")
        """Where a return probe sends a function back to, and where probed instructions are stepped."""
        self._writable = [(int(start, 16), int(end, 16)) for start, end in _WRITABLE.findall(text)]

        found = []
        for mapping in maps.parse(text, executable_only=True):
            if module := modules.of(target, mapping):
                for segment in module.elf.code_segments:
                    if mapping.offset - segment.size < segment.offset < mapping.offset + mapping.end - mapping.start:
                        bias = mapping.start - mapping.offset + segment.offset - segment.address
                        found.append((mapping.start, mapping.end, Loaded(module, bias)))
                        break
        if vdso := _named(text, b"[vdso]"):
            found.append((vdso.start, vdso.stop, Loaded(modules.vdso, vdso.start)))
        found.sort(key=lambda each: each[0])
        self.code = tuple(Code(start, end, bias, module.fd, module.path) for start, end, (module, bias) in found)
        self.loaded = [loaded for _, _, loaded in found]
        self._callees: dict[int, int | None] = {}

        self._memory: int | None = None
        with suppress(PermissionError):  # Yama may refuse this, and still allow perf's samples.
            self._memory = os.open(f"{folder}/mem", os.O_RDONLY)
            resources.callback(os.close, self._memory)

    def at(self, address: int) -> Loaded | None:
        index = bisect(self.code, address, key=lambda code: code.start) - 1
        return self.loaded[index] if index >= 0 and address < self.code[index].end else None

    def read(self, address: int, size: int) -> bytes:
        """As much of it as can be had."""
        with suppress(OSError):
            if self._memory is not None and 0 <= address < 1 << 63:
                return os.pread(self._memory, size, address)
        return b""

    def number(self, address: int, size: int) -> int | None:
        data = self.read(address, size)
        return int.from_bytes(data, "little") if len(data) == size else None

    def stack(self, sp: int, known: bytes = b"") -> bytes:
        """The memory above a stack pointer, of which the start may be `known`."""
        # The main thread's stack may have grown down since the mappings were listed, so only its end counts.
        index = bisect(self._writable, sp, key=lambda each: each[1])
        size = min(self._writable[index][1] - sp, _STACK_BYTES) if index < len(self._writable) else 0
        return known + self.read(sp + len(known), size - len(known)) if size > len(known) else known

    def callee(self, return_address: int) -> int | None:
        """The function that the call before an address entered, past the PLT. None for a call through a variable."""
        if return_address not in self._callees:
            code = self._instructions(return_address - 6, 6)
            target: int | None = None
            if code[1:2] == b"\xe8":
                target = return_address + _signed(code[2:])
                if stub := _STUB.match(self._instructions(target, 20)):
                    target = self.number(target + stub.end() + _signed(stub[1]), 8)
            elif code[:2] == b"\xff\x15":
                target = self.number(return_address + _signed(code[2:]), 8)
            self._callees[return_address] = target
        return self._callees[return_address]

    def api_called(self, return_address: int) -> Api | None:
        target = self.callee(return_address)
        if target is None or not (loaded := self.at(target)):
            return None
        return loaded.module.apis.get(target - loaded.bias, (None,))[0]

    def _instructions(self, address: int, size: int) -> bytes:
        loaded = self.at(address)
        return loaded.module.read(address - loaded.bias, size) if loaded else b""


def _named(text: bytes, name: bytes) -> range:
    """The addresses of one of the kernel's own mappings."""
    before, found, _ = text.partition(b" " + name + b"\n")
    if not found:
        return range(0)
    start, _, end = before.rpartition(b"\n")[2].partition(b" ")[0].partition(b"-")
    return range(int(start, 16), int(end, 16))


def _signed(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)
