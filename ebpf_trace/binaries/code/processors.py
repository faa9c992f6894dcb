"""What following machine code needs of each processor. The code for one is imported only when a file calls for it."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, Protocol

from ebpf_trace.binaries.effect import Effect
from ebpf_trace.binaries.effort import Effort
from ebpf_trace.binaries.elf.file import BadElf, ElfFile

Read = Callable[[int, int], bytes]
"""Gives the code at an address, up to a size."""


class Instruction(Protocol):
    """x86/instructions.py says what each of these means."""

    @property
    def address(self) -> int: ...
    @property
    def end(self) -> int: ...
    @property
    def target(self) -> int | None: ...
    @property
    def memory_address(self) -> int | None: ...
    @property
    def effect(self) -> Effect | None: ...
    @property
    def is_jump(self) -> bool: ...
    @property
    def always_jumps(self) -> bool: ...
    @property
    def is_call(self) -> bool: ...
    @property
    def is_return(self) -> bool: ...
    @property
    def is_plain_return(self) -> bool: ...
    @property
    def is_system_call(self) -> bool: ...
    @property
    def is_trap(self) -> bool: ...
    @property
    def is_padding(self) -> bool: ...
    @property
    def is_repeatable(self) -> bool: ...
    @property
    def emulated(self) -> bool: ...
    @property
    def can_be_probed(self) -> bool: ...


class Processor(NamedTuple):
    instruction: type[Instruction]
    disassemble: Callable[[bytes, int], Iterator[Instruction]]
    slot_of_stub: Callable[[Read, int], int | None]
    """If a PLT stub starts at an address, the GOT slot that it jumps through."""
    call_before: Callable[[Read, int], tuple[int | None, int | None] | None]
    """The target of the call before a return address, and the GOT slot that it goes through. None if none is seen."""
    switch_targets: Callable[[ElfFile, Effort, bytes, int], Iterator[int]]
    """Where the switches in the code of one function may lead. There may be too many."""
    may_be_switch: Callable[[ElfFile, Effort, bytes, int, Any], bool]
    """Whether a jump through a pointer, in the code of one function, may stay within that function."""
    resolver_choices: Callable[[ElfFile, Sequence[Any]], set[int] | None]
    """The addresses that an IFUNC's resolver may return, and perhaps some that are no functions. None if in doubt."""
    named: Callable[[Sequence[Any]], set[int]]
    """The addresses that some instructions may take or load from. There may be too many."""


@cache
def module_for(machine: str, pattern: str) -> Any:
    """The module that `pattern` names once the processor's folder is put in its braces.

    A parser has given up its rights by the time that it reads a file, so it must import its own processor's earlier.
    """
    try:
        return import_module(pattern.format(machine.removesuffix("_64")))
    except (ModuleNotFoundError, PermissionError) as error:
        raise BadElf(f"code for {machine} cannot be read here") from error


def processor(machine: str) -> Processor:
    found: Processor = module_for(machine, "ebpf_trace.binaries.{}.addresses").PROCESSOR
    return found


def decode(elf: ElfFile, address: int, size: int) -> Iterator[Instruction]:
    """The instructions in some of a file's bytes, up to the first that is cut short or unknown."""
    return processor(elf.machine).disassemble(elf.read(address, size), address)


def slot_of_stub(elf: ElfFile, address: int) -> int | None:
    """If a PLT stub starts at `address`, the GOT slot that it jumps through."""
    return processor(elf.machine).slot_of_stub(elf.read, address) if elf.is_code(address) else None
