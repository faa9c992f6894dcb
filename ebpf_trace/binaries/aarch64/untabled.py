"""Unwinding rules for the aarch64 code that has no unwind table: PLT stubs, and the return from a signal handler."""

import os

from ebpf_trace.binaries.aarch64.addresses import slot_of_stub
from ebpf_trace.binaries.aarch64.instructions import LINK, disassemble
from ebpf_trace.binaries.dwarf.unwind import Rule
from ebpf_trace.linux.registers import AARCH64

_SP = ((0x8F, 0, 0),)  # DW_OP_breg31
_SIGRETURN = bytes.fromhex("681180d2 010000d4")  # mov x8, #139; svc #0
_SAVED_AT = 312
"""Where the kernel's `struct rt_sigframe` has the registers: after a siginfo, in the sigcontext of a ucontext."""
_STUB_INSTRUCTIONS = 5


def rule_without_table(fd: int, offset: int) -> Rule | None:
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
    return None
