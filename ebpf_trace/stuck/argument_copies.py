"""Finds where a function keeps its arguments while it calls another, by following its x86-64 instructions.

The registers that the arguments came in were overwritten long ago. But a function that needs an argument after a call
has copied it to a preserved register or to its frame, and unwinding recovers both. A copy counts only if every path
from the function's entry makes it, and nothing overwrites it.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ebpf_trace.binaries.dwarf.unwind import PRESERVED
from ebpf_trace.binaries.elf.file import BadElf
from ebpf_trace.binaries.x86.instructions import Instruction
from ebpf_trace.process.stacks.modules import Listing, Module

ARGUMENT_REGISTERS = ("rdi", "rsi", "rdx", "rcx", "r8", "r9")
_MOST_ARGUMENTS = 12


class Copy(NamedTuple):
    argument: int
    """Counted from 0."""
    bytes: int


Place = str | int
"""A register, or a word of the stack by its distance from the stack pointer at the function's entry."""
Holdings = Mapping[Place, Copy | int]
"""What each place is known to hold: a copy, or an address in the stack, given as such a distance."""

_NEVER_RETURN = frozenset({"__stack_chk_fail", "__assert_fail", "abort", "exit", "_exit", "_Unwind_Resume"})
_MOST_STEPS = 200_000
_MOST_TAIL_CALLS = 8
_REGISTERS = {
    name: (names[0], size)
    for names in (
        *((f"r{x}x", f"e{x}x", f"{x}x", f"{x}l", f"{x}h") for x in "abcd"),
        *((f"r{x}", f"e{x}", x, f"{x}l") for x in ("si", "di", "bp", "sp")),
        *((f"r{n}", f"r{n}d", f"r{n}w", f"r{n}b") for n in range(8, 16)),
    )
    for name, size in zip(names, (8, 4, 2, 1, 1), strict=False)
}
_SIZES = {"byte": 1, "word": 2, "dword": 4, "qword": 8, "xmmword": 16, "ymmword": 32}
_MEMORY = re.compile(r"(?:(\w+) ptr )?\[(\w+)(?: ([+-]) (0x[0-9a-f]+|\d+))?\]")
_READS_ONLY = re.compile(r"nop|endbr64|cmp|test|bt|pause|[lms]fence|prefetch\w+|v?u?comis[sd]|j\w+|vzeroupper")
_WRITES_BOTH = ("xchg", "xadd", "mulx")
_WRITES_UNNAMED = (
    (re.compile(r"i?div|mul|cdq|cqo|cwd|rdtsc|xgetbv"), ("rax", "rdx")),
    (re.compile(r"cdqe|cwde|cbw|lahf"), ("rax",)),
    (re.compile(r"cmpxchg\w*|cpuid|rdtscp|v?pcmp[ei]stri|loop\w*"), ("rax", "rbx", "rcx", "rdx")),
    (re.compile(r"(movs|stos|lods|scas|cmps)[bwdq]"), ("rax", "rcx", "rsi", "rdi")),
    (re.compile(r"syscall"), ("rax", "rcx", "r11")),
    (re.compile(r"leave"), ("rsp", "rbp")),
)


class Onward(NamedTuple):
    """What is held wherever a function, or one of the same file that it jumps to, passes control on."""

    calls: dict[int, Holdings]
    """Just before each call, by its return address."""
    jumps: dict[int, Holdings]
    """At each tail call into another file, by the slot of the GOT that it goes through."""


_known: WeakKeyDictionary[Module, dict[int, Onward]] = WeakKeyDictionary()


def argument_places(first_on_stack: int) -> tuple[Place, ...]:
    """Where each integer argument is passed."""
    on_stack = _MOST_ARGUMENTS - len(ARGUMENT_REGISTERS)
    return (*ARGUMENT_REGISTERS, *range(first_on_stack, first_on_stack + 8 * on_stack, 8))


def holdings(module: Module, entry: int) -> Onward:
    """Follows the function at `entry`. Addresses are the file's own."""
    known = _known.setdefault(module, {})
    if entry not in known:
        known[entry] = _follow(module, entry)
    return known[entry]


def _follow(module: Module, entry: int) -> Onward:
    listings: list[Listing] = []
    given: dict[Place, Copy | int] = {place: Copy(number, 8) for number, place in enumerate(argument_places(8))}
    before: dict[int, Holdings] = {entry: given | {"rsp": 0}}
    found = Onward({}, {})
    pending = [entry]
    for _ in range(_MOST_STEPS):
        if not pending:
            return found
        at = pending.pop()
        listing = next((each for each in listings if at in each.instructions), None)
        if listing is None:
            if len(listings) > _MOST_TAIL_CALLS:
                return Onward({}, {})
            if not (listing := module.listing(at)) or at not in listing.instructions:
                continue
            listings.append(listing)
        instruction = listing.instructions[at]
        if instruction.mnemonic == "call":
            found.calls[instruction.end] = before[at]
            if _never_returns(module, instruction):
                continue
        elif instruction.mnemonic == "jmp" and (slot := instruction.memory_address):
            found.jumps[slot] = _common(found.jumps.get(slot, before[at]), before[at])
        after = _step(instruction, before[at])
        for following in _successors(instruction, listing):
            known = before.get(following)
            met = after if known is None else _common(known, after)
            if met != known:
                before[following] = met
                pending.append(following)
    return Onward({}, {})


def _never_returns(module: Module, call: Instruction) -> bool:
    """The instruction after such a call belongs to another path, which may keep the arguments elsewhere."""
    with suppress(BadElf):
        slot = call.memory_address if call.target is None else module.slot_of_stub(call.target)
        return bool(slot and module.elf.symbol_in_slot(slot) in _NEVER_RETURN)
    return False


def _successors(instruction: Instruction, listing: Listing) -> list[int]:
    if instruction.mnemonic.startswith(("ret", "ud", "hlt", "int")):
        return []
    if not instruction.is_jump:
        # After a call that never returns, the next function may begin.
        return [instruction.end] if instruction.end in listing.instructions else []
    if instruction.target is None:
        return list(listing.from_tables)
    return [instruction.target] if instruction.mnemonic == "jmp" else [instruction.target, instruction.end]


def _common(ours: Holdings, theirs: Holdings) -> Holdings:
    common = {}
    for place, held in ours.items():
        other = theirs.get(place)
        if isinstance(held, Copy) and isinstance(other, Copy) and held.argument == other.argument:
            common[place] = min(held, other)
        elif held == other:
            common[place] = held  # type: ignore[assignment]
    return common


def _step(instruction: Instruction, before: Holdings) -> Holdings:
    name = instruction.mnemonic
    if _READS_ONLY.fullmatch(name):
        return before
    held = dict(before)
    first, _, second = instruction.operands.partition(", ")
    top = held.get("rsp")
    if name == "call":
        return {place: each for place, each in held.items() if _outlives_call(place, before)}
    if name in ("mov", "movsxd"):
        _write(held, first, _read(held, second))
    elif name == "lea":
        _write(held, first, _address(held, second))
    elif name == "push":
        value = _read(held, first)
        _write(held, "rsp", top - 8 if isinstance(top, int) else None)
        _write(held, "qword ptr [rsp]", value)
    elif name == "pop":
        _write(held, first, _read(held, "qword ptr [rsp]"))
        _write(held, "rsp", top + 8 if isinstance(top, int) else None)
    elif name in ("add", "sub") and first == "rsp" and isinstance(top, int) and second.lstrip("-")[:1].isdigit():
        distance = (int(second, 0) + 2**63) % 2**64 - 2**63
        held["rsp"] = top + distance if name == "add" else top - distance
    else:
        unnamed = next((registers for pattern, registers in _WRITES_UNNAMED if pattern.fullmatch(name)), ())
        if name == "imul" and not second:
            unnamed = ("rax", "rdx")
        for operand in (first, *[second.partition(", ")[0]] * (name in _WRITES_BOTH), *unnamed):
            _write(held, operand, None)
    return held


def _outlives_call(place: Place, before: Holdings) -> bool:
    """A called function may change the other registers, and a variable whose address it is given."""
    if isinstance(place, str):
        return place in PRESERVED or place == "rsp"
    return all(before.get(register) != place for register in ARGUMENT_REGISTERS)


def _address(held: Holdings, operand: str) -> int | None:
    match = _MEMORY.fullmatch(operand)
    if not match or not isinstance(base := held.get(match[2]), int):
        return None
    return base + (int(match[3] + match[4], 0) if match[3] else 0)


def _place(held: Holdings, operand: str) -> tuple[Place | None, int]:
    """With the operand's size in bytes."""
    return _REGISTERS.get(operand) or (_address(held, operand), _SIZES.get(operand.partition(" ")[0], 64))


def _narrowed(value: Copy | int | None, size: int) -> Copy | int | None:
    if isinstance(value, Copy):
        return Copy(value.argument, min(value.bytes, size)) if size >= 4 else None
    return value if size == 8 else None


def _read(held: Holdings, operand: str) -> Copy | int | None:
    place, size = _place(held, operand)
    return None if place is None else _narrowed(held.get(place), size)


def _write(held: dict[Place, Copy | int], operand: str, value: Copy | int | None) -> None:
    place, size = _place(held, operand)
    if isinstance(place, int):
        for other, each in list(held.items()):
            if isinstance(other, int) and other < place + size and place < other + getattr(each, "bytes", 8):
                del held[other]
    if place is not None:
        held.pop(place, None)
        if (value := _narrowed(value, size)) is not None:
            held[place] = value
