"""Each processor's registers, and their uses in calls: from the System V ABI for x86-64, and from the AAPCS64."""

import os
from typing import NamedTuple


class Convention(NamedTuple):
    pc: str
    sp: str
    link: str | None
    """The register in which a call leaves its return address. Without one, the call pushes that on the stack."""
    dwarf: tuple[str, ...]
    """The general registers, in the order of their DWARF numbers."""
    kernel: tuple[str, ...]
    """In the order of the kernel's `struct pt_regs`, and of ptrace."""
    sampled: tuple[str | None, ...]
    """By their numbers in asm/perf_regs.h. None for one that is not wanted."""
    preserved: tuple[str, ...]
    """The callee-saved registers. Only these can be recovered for every frame."""
    arguments: tuple[str, ...]
    system_call_arguments: tuple[str, ...]
    address_mask: int
    """What is left of a return address without its signature, which pointer authentication puts in the high bits."""

    @property
    def pushed_bytes(self) -> int:
        """How far a call moves the stack pointer."""
        return 0 if self.link else 8


_R = tuple(f"r{number}" for number in range(8, 16))
X86_64 = Convention(
    pc="rip",
    sp="rsp",
    link=None,
    dwarf=("rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp", *_R, "rip"),
    kernel=(
        *("r15", "r14", "r13", "r12", "rbp", "rbx", "r11", "r10", "r9", "r8", "rax", "rcx", "rdx", "rsi", "rdi"),
        *("system_call", "rip", "cs", "eflags", "rsp"),
    ),
    sampled=("rax", "rbx", "rcx", "rdx", "rsi", "rdi", "rbp", "rsp", "rip", *[None] * 7, *_R),
    preserved=("rbx", "rbp", "r12", "r13", "r14", "r15"),
    arguments=("rdi", "rsi", "rdx", "rcx", "r8", "r9"),
    system_call_arguments=("rdi", "rsi", "rdx", "r10", "r8", "r9"),
    address_mask=(1 << 64) - 1,
)

_X = (*(f"x{number}" for number in range(31)), "sp", "pc")
AARCH64 = Convention(
    pc="pc",
    sp="sp",
    link="x30",
    dwarf=_X,
    kernel=(*_X, "pstate", "orig_x0", "system_call"),
    sampled=_X,
    preserved=_X[19:30],
    arguments=_X[:8],
    system_call_arguments=_X[:6],
    address_mask=(1 << 48) - 1,  # Linux maps nothing higher unless a program asks for it.
)

CONVENTIONS = {"x86_64": X86_64, "aarch64": AARCH64}
NATIVE = CONVENTIONS.get(os.uname().machine, X86_64)
"""That of this machine, and so of every live process."""
PC, SP, PRESERVED = NATIVE.pc, NATIVE.sp, NATIVE.preserved
