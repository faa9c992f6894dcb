"""The MPI library of a process that is being looked at."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ebpf_trace.abi import mpi
from ebpf_trace.abi.accessor import Walker
from ebpf_trace.abi.layout import MpiLayout
from ebpf_trace.abi.objects import MpiObjects
from ebpf_trace.abi.values import (
    FILE,
    Load,
    Value,
)
from ebpf_trace.binaries.elf.file import BadElf, ElfFile
from ebpf_trace.process.handle import Unreadable
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.modules import Module

_BELOW_THREAD_MULTIPLE = range(3)

_layouts: WeakKeyDictionary[Module, MpiLayout | None] = WeakKeyDictionary()
_levels: WeakKeyDictionary[Module, tuple[int, ...]] = WeakKeyDictionary()


class MpiLibrary(NamedTuple):
    image: ProcessImage
    module: Module
    bias: int
    layout: MpiLayout

    def objects(self) -> MpiObjects:
        return MpiObjects(self._read, self.layout.loaded_at(self.bias))

    def has_one_caller_at_a_time(self) -> bool:
        """Whether MPI_Query_thread would certainly give less than MPI_THREAD_MULTIPLE."""
        level = None
        with suppress(BadElf):
            if self.module not in _levels:
                _levels[self.module] = self.module.decoded(partial(_path_to_level, self.module.elf), tuple[int, ...])
            match _levels[self.module]:
                case (at,):
                    level = self.image.number(self.bias + at, 4)
                case (slot, at):
                    level = self.image.number((self.image.number(self.bias + slot, 8) or 0) + at, 4)
        return level in _BELOW_THREAD_MULTIPLE

    def _read(self, address: int, size: int) -> bytes:
        if len(data := self.image.read(address, size)) < size:
            raise Unreadable(f"The memory of PID {self.image.handle.pid} cannot be read at {address:#x}.")
        return data


def _path_to_level(elf: ElfFile) -> tuple[int, ...]:
    """The address of the thread level, or that of a pointer and the offset from it. Empty if neither is known."""
    match Walker(elf).only_answer("PMPI_Query_thread"):
        case Load(Value(symbol, at)) if symbol == FILE:
            return (at,)
        case Load(Value(Load(Value(symbol, slot)), at)) if symbol == FILE:
            return slot, at
    return ()


def mpi_libraries(image: ProcessImage) -> list[MpiLibrary]:
    """Those whose handles are understood."""
    found = []
    for module, bias in image.loaded:
        if module not in _layouts:
            _layouts[module] = None
            with suppress(BadElf):
                if module.may_define("PMPI_Comm_rank"):
                    _layouts[module] = module.decoded(partial(mpi.discover, module.elf), MpiLayout | None)
        if layout := _layouts[module]:
            found.append(MpiLibrary(image, module, bias, layout))
    return found
