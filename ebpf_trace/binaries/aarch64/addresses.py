"""The addresses that aarch64 code refers to: PLT stubs' slots, switches' targets, and the functions that it takes.

No instruction holds a whole address. `adrp` gives its page, and a later addition or load gives the rest.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

from ebpf_trace.binaries.aarch64.instructions import Instruction, disassemble
from ebpf_trace.binaries.aarch64.operations import (
    INDEXED,
    Compare,
    Compute,
    Load,
    Locate,
    Move,
    Operation,
    Select,
    Store,
    written,
)
from ebpf_trace.binaries.code.processors import Processor, Read
from ebpf_trace.binaries.effort import Effort
from ebpf_trace.binaries.elf.file import ElfFile

_STUB_BYTES = 24
_SWITCH_INSTRUCTIONS = 10
_MOST_TABLE_ENTRIES = 1024
_MOST_RESOLVER_STEPS = 20_000

_Known = dict[str, frozenset[int]]
"""The addresses that each register may hold. A register that may hold anything else is left out."""


def slot_of_stub(read: Read, address: int) -> int | None:
    """A stub is perhaps `bti`, then `adrp x16`, `ldr x17`, `add x16`, perhaps `autia1716`, and `br x17`."""
    code = list(disassemble(read(address, _STUB_BYTES), address))
    jump = next((index for index, each in enumerate(code) if each.is_jump or each.is_call or each.is_return), 0)
    match [operation for each in code[:jump] for operation in each.operations]:
        case [Locate("x16", page), Load("x17", "x16", offset), Compute("x16")] if code[jump].target_register == "x17":
            return page + offset
    return None


def call_before(read: Read, return_address: int) -> tuple[int | None, int | None] | None:
    start = return_address - 4 * _SWITCH_INSTRUCTIONS
    code = [each for at in range(start, return_address, 4) for each in disassemble(read(at, 4), at)]
    if not code or code[-1].end != return_address or not code[-1].is_call:
        return None
    return (None, _slot_before(code)) if code[-1].target is None else (code[-1].target, None)


def _slot_before(code: Sequence[Instruction]) -> int | None:
    """The GOT slot that the last instruction calls or jumps through, if those just before it show one (-fno-plt)."""
    register, offset = code[-1].target_register, None
    for operation in _leading_to(code):
        if written(operation) != register:
            continue
        if isinstance(operation, Locate) and offset is not None:
            return operation.address + offset
        if isinstance(operation, Move) and isinstance(operation.source, str):
            register = operation.source
        elif isinstance(operation, Load) and offset is None:
            register, offset = operation.base, operation.offset
        else:
            break
    return None


def _leading_to(code: Sequence[Instruction]) -> Iterator[Operation]:
    """The operations that run straight into the last instruction, latest first."""
    for each in islice(reversed(code), 1, _SWITCH_INSTRUCTIONS + 1):
        if each.is_call or each.always_jumps or each.is_return:
            return
        yield from reversed(list(each.operations))


def _last_write(code: Sequence[Instruction]) -> Operation | None:
    """What gives the target of the `br` that ends the code. A switch's is computed, and a tail call's is loaded."""
    register = code[-1].target_register
    return next((each for each in _leading_to(code) if written(each) == register), None)


def may_be_switch(elf: ElfFile, effort: Effort, code: bytes, address: int, jump: Instruction) -> bool:
    """A computed `goto` loads its target from a table, as a tail call through an array of functions does."""
    start = max(address, jump.address - 4 * _SWITCH_INSTRUCTIONS)
    last = list(disassemble(code[start - address : jump.end - address], start))
    source = _last_write(last)
    return isinstance(source, Compute) or (isinstance(source, Load) and source.base == INDEXED)


def switch_targets(elf: ElfFile, effort: Effort, code: bytes, address: int) -> Iterator[int]:
    """Where the switches of a function may lead. A table's length is not known, so there may be too many."""
    effort.spend(len(code) // 4)
    instructions = list(disassemble(code, address))
    anywhere = range(address + 4, address + len(code), 4)
    for index, each in enumerate(instructions):
        if each.always_jumps and each.target is None:
            last = instructions[max(index - _SWITCH_INSTRUCTIONS, 0) : index + 1]
            if isinstance(_last_write(last), Compute):
                effort.spend(_MOST_TABLE_ENTRIES // 4)
                targets = list(_table(elf, last, anywhere))
                yield from targets or anywhere
                if not targets:
                    return


def _table(elf: ElfFile, code: Sequence[Instruction], function: range) -> Iterator[int]:
    """A table holds distances, in instructions, from a label that `adr` gives. Nothing if none is seen."""
    known: _Known = {}
    table: tuple[int, int] | None = None
    label, is_signed = None, False
    for operation in reversed(list(_leading_to(code))):
        match operation:
            case Compute(to, "add", str(base)) if to == INDEXED and base in known:
                known[INDEXED] = known[base]
                continue
            case Load(_, base, 0, size) if base == INDEXED and base in known:
                table, is_signed = (min(known[INDEXED]), size), False
            case Compute(_, "sxt"):
                is_signed = True
            case Locate(_, at) if at in function:
                label = at
        _apply(elf, known, operation)
    if table and label is not None and table[1] < 4 and elf.is_loaded(table[0]):
        start, size = table
        data = elf.read(start, size * _MOST_TABLE_ENTRIES)
        entries = (int.from_bytes(data[at : at + size], "little", signed=is_signed) for at in range(0, len(data), size))
        for entry in entries:
            if label + 4 * entry not in function:
                return
            yield label + 4 * entry


def resolver_choices(elf: ElfFile, code: Sequence[Instruction]) -> set[int] | None:
    """The addresses that an IFUNC's resolver may return. None if it may return any other."""
    by_address = {each.address: each for each in code}
    pending: list[tuple[int, _Known]] = [(code[0].address, {})]
    found: set[int] = set()
    for _ in range(_MOST_RESOLVER_STEPS):
        if not pending:
            return found
        at, known = pending.pop()
        instruction = by_address.get(at)
        if instruction is None or (instruction.is_return and "x0" not in known):
            return None
        if instruction.is_return:
            found |= known["x0"]
        elif instruction.is_jump:
            pending.append((instruction.target or -1, dict(known)))
        for operation in instruction.operations:
            _apply(elf, known, operation)
        if not (instruction.is_return or instruction.always_jumps or instruction.is_trap):
            pending.append((instruction.end, {} if instruction.is_call else known))
    return None


def _apply(elf: ElfFile, known: _Known, operation: Operation) -> None:
    if isinstance(operation, Store | Compare):
        return
    values: set[int | None] = {None}
    match operation:
        case Locate(_, address):
            values = {address}
        case Move(_, str(source), 8) if source in known:
            values = {*known[source]}
        case Compute(_, "add", str(source), int(offset), 8) if source in known:
            values = {each + offset for each in known[source]}
        case Select(_, _, str(one), str(other), 8) if one in known and other in known:
            values = {*known[one], *known[other]}
        case Load(_, base, offset, 8) if base in known:
            values = {elf.pointer_at(each + offset) for each in known[base]}
    if None in values:
        known.pop(operation.to, None)
    else:
        known[operation.to] = frozenset(each for each in values if each is not None)


def named(code: Sequence[Instruction]) -> set[int]:
    """Every address that a function may take or load from, and more: any of its pages, with any of its offsets."""
    pages, offsets = set(), {0}
    for operation in (operation for each in code for operation in each.operations):
        match operation:
            case Locate(_, address):
                pages.add(address)
            case Compute(_, "add", base, int(offset)) | Load(_, base, offset) if base != "sp":
                offsets.add(offset)
    return {page + offset for page in pages for offset in ((0,) if page % 4096 else offsets)}


PROCESSOR = Processor(
    Instruction, disassemble, slot_of_stub, call_before, switch_targets, may_be_switch, resolver_choices, named
)
