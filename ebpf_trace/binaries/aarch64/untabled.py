"""Unwinding rules for the aarch64 code that has no unwind table: PLT stubs, a signal handler's return, and the vDSO."""

import os

from ebpf_trace.binaries.aarch64.addresses import slot_of_stub
from ebpf_trace.binaries.aarch64.instructions import LINK, disassemble
from ebpf_trace.binaries.aarch64.operations import Compute, Load, Store, written
from ebpf_trace.binaries.dwarf.unwind import Rule
from ebpf_trace.linux.registers import AARCH64

_FROM_SP = 0x8F  # DW_OP_breg31
_SP = ((_FROM_SP, 0, 0),)
_SIGRETURN = bytes.fromhex("681180d2 010000d4")  # mov x8, #139; svc #0
_SAVED_AT = 312
"""Where the kernel's `struct rt_sigframe` has the registers: after a siginfo, in the sigcontext of a ucontext."""
_STUB_INSTRUCTIONS = 5
_MOST_INSTRUCTIONS = 512


def rule_without_table(fd: int, path: str, offset: int) -> Rule | None:
    """`offset` is that of an instruction in the file, or of the last byte before a return address."""
    if os.pread(fd, len(_SIGRETURN), offset + 3 & ~3) == _SIGRETURN:
        saved = tuple((name, _SAVED_AT + 8 * index) for index, name in enumerate(AARCH64.dwarf))
        return Rule(offset, offset + 1, _SP, saved, True)
    starts = range(offset, max(offset - 4 * _STUB_INSTRUCTIONS, -1), -4) if offset % 4 == 0 else ()
    for start in starts:
        if start != offset and any(each.always_jumps for each in disassemble(os.pread(fd, 4, start), start)):
            break
        if slot_of_stub(lambda at, size: os.pread(fd, size, at), start) is not None:
            return Rule(offset, offset + 1, _SP, ((AARCH64.pc, LINK),), False)
    return rule_from_epilogue(fd, offset) if path == "[vdso]" else None


def rule_from_epilogue(fd: int, offset: int) -> Rule | None:
    """Follows the code to a `ret`, and sees what it pops on the way. Distances are from the present stack pointer."""
    link_is_kept = offset % 4 == 0  # Otherwise the frame is in a call.
    pending: list[tuple[int, int, dict[str, int | str]]] = [(offset + 3 & ~3, 0, {LINK: LINK} if link_is_kept else {})]
    seen: set[int] = set()
    while pending and len(seen) < _MOST_INSTRUCTIONS:
        at, sp, places = pending.pop()
        instruction = next(disassemble(os.pread(fd, 4, at), at), None) if at >= 0 and at not in seen else None
        seen.add(at)
        if instruction is None or instruction.is_trap:
            continue
        if instruction.is_return and LINK in places:
            saved = {AARCH64.pc if name == LINK else name: each for name, each in places.items()}
            from_top = tuple((name, each - sp if isinstance(each, int) else each) for name, each in saved.items())
            return Rule(offset, offset + 1, ((_FROM_SP, sp, 0),), from_top, False)
        if instruction.is_return or instruction.is_call or (instruction.is_jump and instruction.target is None):
            continue
        for operation in instruction.operations:
            match operation:
                case Compute("sp", "add", "sp", int(amount)) if amount >= 0:
                    sp += amount
                case Load(to, "sp", distance, 8) if to in (LINK, *AARCH64.preserved):
                    places = places | {to: sp + distance}
                case Store(source, "sp") if source in (LINK, *AARCH64.preserved):
                    break  # The prologue is still to come, so what this path pops is not on the stack yet.
                case _ if written(operation) in ("sp", LINK):
                    break
        else:
            pending += [] if instruction.target is None else [(instruction.target, sp, places)]
            pending += [] if instruction.always_jumps else [(instruction.end, sp, places)]
    return None
