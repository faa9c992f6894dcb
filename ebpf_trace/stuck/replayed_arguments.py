"""Recovers the first arguments of a blocked MPI call from the caller's instructions that set them up.

The argument registers were overwritten long ago. But we can replay the straight run of instructions before the call,
because the call has preserved some registers and the caller's memory. A value that depends on anything else is unknown.
"""

from contextlib import suppress
from typing import NamedTuple

from ebpf_trace.binaries.code.processors import Instruction, module_for
from ebpf_trace.binaries.elf.file import BadElf
from ebpf_trace.linux.registers import NATIVE
from ebpf_trace.linux.syscall import MACHINE
from ebpf_trace.process.stacks.image import ProcessImage
from ebpf_trace.process.stacks.look import Call
from ebpf_trace.process.stacks.modules import Listing

_MPICH_WORLD = 0x44000000
_STANDARD_ABI_WORLD = 0x101
_OPEN_MPI_WORLD = "ompi_mpi_comm_world"
_OPEN_MPI_FORTRAN_WORLD = 0

_MAX_INSTRUCTIONS = 48
_REPLAY = module_for(MACHINE, "ebpf_trace.stuck.{}.replay")


class Replayed(NamedTuple):
    arguments: dict[int, int]
    """Those in registers that are known, by their number from 0. For Fortran, the integers that they point to."""
    is_fortran: bool = False


def replayed_arguments(image: ProcessImage, call: Call) -> Replayed:
    return_address = call.caller.pc
    loaded = image.at(return_address - 1)
    if not loaded or image.api_called(return_address) != call.api:
        return Replayed({})
    listing = loaded.module.listing(return_address - 1 - loaded.bias)
    if not listing:
        return Replayed({})
    lead_up = _lead_up(listing, return_address - loaded.bias)
    registers = _REPLAY.Replay(image, loaded.bias).run(lead_up, call.caller.registers)
    values = [registers.get(name) for name in NATIVE.arguments]
    if is_fortran := _is_fortran(image, call, return_address):
        values = [None if at is None else image.number(at, 4) for at in values]
    return Replayed({number: value for number, value in enumerate(values) if value is not None}, is_fortran)


def is_world(image: ProcessImage, handle: int | None, is_fortran: bool) -> bool:
    """Whether a handle is MPI_COMM_WORLD. This needs no knowledge of the library's objects."""
    if worlds := _open_mpi_worlds(image):
        return handle == _OPEN_MPI_FORTRAN_WORLD if is_fortran else handle in worlds
    return handle in (_MPICH_WORLD, _STANDARD_ABI_WORLD)


def _is_fortran(image: ProcessImage, call: Call, return_address: int) -> bool:
    """Whether it is a Fortran binding. A tool's wrapper counts as a binding too, but it takes the C arguments."""
    target = image.callee(return_address) or 0
    loaded = image.at(target)
    if not call.api.binding or not loaded:
        return False
    wrapper = loaded.module.elf.c_functions.get(call.api.name)
    return wrapper is None or wrapper.address != target - loaded.bias


def _open_mpi_worlds(image: ProcessImage) -> set[int]:
    """The addresses of Open MPI's MPI_COMM_WORLD: the library's object, and the executable's copy of it."""
    worlds = set()
    for module, bias in image.loaded:
        with suppress(BadElf):
            if module.may_define(_OPEN_MPI_WORLD) and (symbol := module.elf.objects.get(_OPEN_MPI_WORLD)):
                worlds.add(symbol.address + bias)
    return worlds


def _lead_up(listing: Listing, return_address: int) -> list[Instruction]:
    """The instructions that must have run just before the call, back to the first that we cannot replay."""
    by_end = {instruction.end: instruction for instruction in listing.instructions.values()}
    run: list[Instruction] = []
    first = by_end.get(return_address)
    while first and len(run) < _MAX_INSTRUCTIONS:
        first = (listing.only_from if first.address in listing.joins else by_end).get(first.address)
        if first is None or not _REPLAY.is_understood(first):
            break
        run.append(first)
    return run[::-1]
