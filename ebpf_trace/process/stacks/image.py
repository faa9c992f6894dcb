"""What reading stacks needs of one process: the module at an address, its memory, and where its calls lead."""

import os
from bisect import bisect
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Self

from ebpf_trace.binaries.code.processors import processor
from ebpf_trace.catalog.model import Api
from ebpf_trace.linux import maps, procfs
from ebpf_trace.linux.syscall import MACHINE
from ebpf_trace.process.address_space import AddressSpace, Code, open_code, vdso_at
from ebpf_trace.process.handle import ProcessHandle
from ebpf_trace.process.stacks.modules import Module, Modules

_STACK_BYTES = 128 << 10
_PROCESSOR = processor(MACHINE)


class Loaded(NamedTuple):
    """A module as one process has loaded it."""

    module: Module
    bias: int
    """What the loader added to the file's own addresses."""


class ProcessImage:
    """A process's mappings as they are now, and access to its memory. Addresses are the process's.

    The constructor raises what ProcessHandle does, or OSError. Closing the image leaves the handle open.
    """

    def __init__(self, handle: ProcessHandle, modules: Modules) -> None:
        self.handle = handle
        self.root = handle.root()
        folder = self.root.rpartition("/")[0]
        text = procfs.read(f"{folder}/maps")
        self.probe_area = maps.special_range(text, "[uprobes]")
        """The kernel's page for uprobes. A function with a return probe returns to it, and single steps run in it."""
        self._writable = maps.writable_ranges(text)

        mappings = maps.parse(text, executable_only=True)
        code = list(open_code(mappings, partial(modules.files.open, handle), unreadable=lambda _: None))
        if extent := maps.special_range(text, "[vdso]"):
            code.append(vdso_at(extent.start))
        self.address_space = AddressSpace(code)
        found = [(each.mapping, loaded) for each in self.address_space if (loaded := _load(each, modules))]
        self._loaded_at = {mapping.start: loaded for mapping, loaded in found}
        self.loaded = list(self._loaded_at.values())
        self.code = self.address_space.to_unwind()
        """The same mappings, in the form that the unwinder takes."""
        self.asleep: Mapping[int, dict[str, int]] | None = None
        """The registers of sleeping threads, if the caller can read them without a pause. No thread is then paused."""
        self._callees: dict[int, int | None] = {}

        self._memory: int | None = None
        with suppress(PermissionError):  # Yama may refuse this, and still allow perf's samples.
            self._memory = os.open(f"{folder}/mem", os.O_RDONLY)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._memory is not None:
            os.close(self._memory)
            self._memory = None

    def at(self, address: int) -> Loaded | None:
        """The module whose code contains an address."""
        code = self.address_space.at(address)
        return self._loaded_at.get(code.mapping.start) if code else None

    def read(self, address: int, size: int) -> bytes:
        """Reads memory. The result is short, or empty, if some of it cannot be read."""
        with suppress(OSError):
            if self._memory is not None and 0 <= address < 1 << 63:
                return os.pread(self._memory, size, address)
        return b""

    def number(self, address: int, size: int) -> int | None:
        data = self.read(address, size)
        return int.from_bytes(data, "little") if len(data) == size else None

    def stack(self, sp: int, known: bytes = b"") -> bytes:
        """Reads the stack above a stack pointer. `known` is its first part, if that has been copied already."""
        # The main thread's stack may have grown down since the mappings were listed, so only its end counts.
        index = bisect(self._writable, sp, key=lambda each: each.stop)
        size = min(self._writable[index].stop - sp, _STACK_BYTES) if index < len(self._writable) else 0
        return known + self.read(sp + len(known), size - len(known)) if size > len(known) else known

    def call_before(self, return_address: int) -> tuple[int | None, int | None] | None:
        """As `Processor.call_before`."""
        return _PROCESSOR.call_before(self._instructions, return_address)

    def callee(self, return_address: int) -> int | None:
        """The function that the call before a return address leads to, past any PLT stub. None if it is indirect."""
        if return_address not in self._callees:
            target, slot = self.call_before(return_address) or (None, None)
            if target is not None:
                slot = _PROCESSOR.slot_of_stub(self._instructions, target)
            self._callees[return_address] = target if slot is None else self.number(slot, 8)
        return self._callees[return_address]

    def api_called(self, return_address: int) -> Api | None:
        """The catalog function that the call before a return address leads to, if it leads to one."""
        target = self.callee(return_address)
        if target is None or not (loaded := self.at(target)):
            return None
        return loaded.module.apis.get(target - loaded.bias, (None,))[0]

    def _instructions(self, address: int, size: int) -> bytes:
        loaded = self.at(address)
        return loaded.module.read(address - loaded.bias, size) if loaded else b""


def _load(code: Code, modules: Modules) -> Loaded | None:
    """Finds the bias of a mapping, from the ELF code segment that it overlaps."""
    mapping = code.mapping
    if code.file and (module := modules.of(code.file)):
        for segment in module.elf.code_segments:
            if mapping.offset - segment.size < segment.offset < mapping.offset + mapping.end - mapping.start:
                return Loaded(module, mapping.start - mapping.offset + segment.offset - segment.address)
    return None
