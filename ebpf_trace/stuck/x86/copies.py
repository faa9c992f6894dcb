"""How an x86-64 instruction, other than a call, moves the copies of a function's arguments."""

import re

from ebpf_trace.binaries.x86.instructions import Instruction
from ebpf_trace.stuck.holdings import Copy, Holdings, Place, narrowed, overwrite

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


def step(instruction: Instruction, before: Holdings) -> Holdings:
    name = instruction.mnemonic
    if _READS_ONLY.fullmatch(name):
        return before
    held = dict(before)
    first, _, second = instruction.operands.partition(", ")
    top = held.get("rsp")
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


def _address(held: Holdings, operand: str) -> int | None:
    match = _MEMORY.fullmatch(operand)
    if not match or not isinstance(base := held.get(match[2]), int):
        return None
    return base + (int(match[3] + match[4], 0) if match[3] else 0)


def _place(held: Holdings, operand: str) -> tuple[Place | None, int]:
    """With the operand's size in bytes."""
    return _REGISTERS.get(operand) or (_address(held, operand), _SIZES.get(operand.partition(" ")[0], 64))


def _read(held: Holdings, operand: str) -> Copy | int | None:
    place, size = _place(held, operand)
    return None if place is None else narrowed(held.get(place), size)


def _write(held: dict[Place, Copy | int], operand: str, value: Copy | int | None) -> None:
    overwrite(held, *_place(held, operand), value)
