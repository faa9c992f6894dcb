"""x86-64 instructions: what they do to a function's arguments and stack, and what a uprobe on one does.

The kernel's side is in arch/x86/kernel/uprobes.c.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from ebpf_trace.binaries.effect import Effect

MAX_INSTRUCTION_BYTES = 15

# Each name of the registers that carry the first six arguments, with the argument's index.
_ARGUMENT_OF = {
    name: index
    for index, names in enumerate(
        ("rdi edi di dil", "rsi esi si sil", "rdx edx dx dl dh", "rcx ecx cx cl ch", "r8 r8d r8w r8b", "r9 r9d r9w r9b")
    )
    for name in names.split()
}
_RELATIVE = re.compile(r"\[rip ([-+]) (\w+)\]")
_OTHER_REGISTER = re.compile(r"[re]?(ax|bx|bp)|[ab][lh]|bpl|r1[0-5][dwb]?|[xyz]mm\d+")

# The instructions whose effects are known. Any other ends the search for a probe point.
_WRITES_NOTHING = re.compile(r"endbr64|nop|cmp|test|bt|v?u?comis[sd]")
_WRITES_FIRST_OPERAND = re.compile(
    r"mov(abs|zx|sx|sxd)?|lea|add|adc|sub|sbb|and|or|xor|not|neg|inc|dec|sh[lr]|sa[lr]|ro[lr]|bswap|(cmov|set)[a-z]{1,3}"
    r"|v?(mov([dq]|s[sd]|[au]p[sd]|dq[au])|pxor|xorp[sd]|round[sp][sd]|p?broadcast[bwdq]|cvt\w+|(add|sub|mul)[sp][sd])"
)

_EXCHANGES = frozenset(("xchg", "cmpxchg", "xadd"))
_STACK_POINTER = frozenset(("rsp", "esp", "sp", "spl"))

_LEGACY_PREFIXES = bytes.fromhex("26 2e 36 3e 64 65 66 67 f0 f2 f3")
_REFUSED_PREFIXES = frozenset(bytes.fromhex("26 2e 36 3e f0"))
_REX_PREFIXES = bytes(range(0x40, 0x50))
_REFUSED_OPCODES = frozenset(
    bytes.fromhex(
        "06 07 0e 16 17 1e 1f 27 2f 37 3f 60 61 6c 6d 6e 6f 82 9a cc cd ce cf d4 d5 d6 e4 e5 e6 e7 ea ec ed ee ef"
        " f1 f4 fa fb"
        # EVEX, VEX and XOP. The kernel takes the opcode after them for a one-byte one, so it refuses some of these
        # and mistakes others, such as vzeroupper, for a jump.
        " 62 c4 c5 8f"
        " 8e 9c 9d"  # a move to SS, pushf and popf disturb the single step, or show it
        " a4 a5 a6 a7 aa ab ac ad ae af"  # a repeated string instruction traps again for each element
    )
)
# System instructions, undefined ones, and the three-byte opcodes, not all of which the kernel can decode.
_REFUSED_AFTER_0F = frozenset(bytes.fromhex("00 01 05 06 07 08 09 0b 30 34 35 37 38 3a 78 79 ae b9 ff"))
_EMULATED = re.compile(rb"\x41?[\x50-\x57]|\x90|\xf2?([\x70-\x7f\xeb].|(\xe9|\x0f[\x80-\x8f])....)", re.DOTALL)


class Instruction(NamedTuple):
    address: int
    code: bytes
    mnemonic: str  # without prefixes
    operands: str  # in Intel's order: the destination first

    @property
    def end(self) -> int:
        return self.address + len(self.code)

    @property
    def is_jump(self) -> bool:
        return self.mnemonic.startswith(("j", "loop", "xbegin"))

    @property
    def always_jumps(self) -> bool:
        return self.mnemonic == "jmp"

    @property
    def is_call(self) -> bool:
        return self.mnemonic == "call"

    @property
    def is_return(self) -> bool:
        return self.mnemonic.startswith(("ret", "iret", "ljmp", "sysret"))

    @property
    def is_plain_return(self) -> bool:
        """Whether it pops nothing but the return address, and can be probed."""
        return self.mnemonic == "ret" and not self.operands and self.can_be_probed

    @property
    def is_system_call(self) -> bool:
        return self.mnemonic == "syscall"

    @property
    def is_trap(self) -> bool:
        return self.mnemonic in ("ud2", "ud1", "ud0", "int3", "hlt")

    @property
    def is_padding(self) -> bool:
        return self.mnemonic == "nop"

    @property
    def is_repeatable(self) -> bool:
        """Whether it leaves the same state when it is run again."""
        if self.mnemonic.startswith(("mov", "lea", "xor", "and", "set")):
            return "[" not in self.operands.partition(",")[0]
        return self.mnemonic.startswith(("cmp", "test", "nop", "pause", "call", "xchg", "mfence", "ucomi", "comi"))

    @property
    def target(self) -> int | None:
        """Where a direct jump or call goes."""
        if (self.is_jump or self.mnemonic == "call") and self.operands[:1].isdigit():
            return int(self.operands, 0)
        return None

    @property
    def memory_address(self) -> int | None:
        """The address of an operand that is given relative to the instruction."""
        relative = _RELATIVE.search(self.operands)
        return self.end + int(relative[1] + relative[2], 0) if relative else None

    @property
    def emulated(self) -> bool:
        """Whether every supported kernel emulates it, which is faster than a single step.

        NOPs longer than one byte do not count, as only recent kernels emulate them.
        """
        return _EMULATED.fullmatch(self.code) is not None

    @property
    def can_be_probed(self) -> bool:
        """Whether the kernel accepts a uprobe on it, and the program then behaves as before."""
        unprefixed = self.code.lstrip(_LEGACY_PREFIXES + _REX_PREFIXES)
        prefixes = self.code[: -len(unprefixed)]
        if not unprefixed or not _REFUSED_PREFIXES.isdisjoint(prefixes) or unprefixed[0] in _REFUSED_OPCODES:
            return False
        if unprefixed[0] == 0x0F and unprefixed[1] in _REFUSED_AFTER_0F:
            return False
        if unprefixed[0] == 0x90:  # with a prefix it is refused by older kernels, or is an xchg that would be skipped
            return not prefixes
        if self.is_jump:
            return 0x66 not in prefixes
        if self.mnemonic == "nop":
            # Recent kernels rewrite a long NOP into a call. With five bytes, that overwrites the red zone.
            return len(self.code) < 5
        # For a probed call, the kernel pushes the return address on the ordinary stack only. With a shadow stack, the
        # return would then fault.
        return self.mnemonic not in ("call", "lcall", "ljmp", "retf", "retfq")

    @property
    def effect(self) -> Effect | None:
        """None unless it only pushes a register, makes room on the stack, or computes in registers."""
        if 0xF0 in self.code[: -len(self.code.lstrip(_LEGACY_PREFIXES))]:
            return None
        if _WRITES_NOTHING.fullmatch(self.mnemonic):
            return Effect()
        if self.mnemonic == "push":
            return Effect(pushed_bytes=8) if self.emulated else None
        if not _WRITES_FIRST_OPERAND.fullmatch(self.mnemonic):
            return None
        destination, _, source = self.operands.partition(", ")
        if destination == "rsp" and self.mnemonic == "sub" and source[:1].isdigit() and int(source, 0) < 1 << 31:
            return Effect(pushed_bytes=int(source, 0))
        if destination in _ARGUMENT_OF:
            return Effect(overwritten_argument=_ARGUMENT_OF[destination])
        return Effect() if _OTHER_REGISTER.fullmatch(destination) else None

    @property
    def only_stores(self) -> bool:
        """Whether it writes to memory, atomically or not, and neither jumps nor moves the stack pointer."""
        destination, _, source = self.operands.partition(", ")
        is_known = self.mnemonic in _EXCHANGES or _WRITES_FIRST_OPERAND.fullmatch(self.mnemonic)
        return bool(is_known) and destination.endswith("]") and source not in _STACK_POINTER


def disassemble(code: bytes, address: int) -> Iterator[Instruction]:
    """The instructions of `code`, up to the first that is cut short or unknown."""
    done = 0
    batch = 4  # most callers want only the first few, and capstone decodes all that it is given before it yields one
    while True:
        before = done
        piece = code[done : done + batch * MAX_INSTRUCTION_BYTES]
        for _, size, mnemonic, operands in _decoder().disasm_lite(piece, address + done, batch):
            yield Instruction(address + done, code[done : done + size], mnemonic.rpartition(" ")[2], operands)
            done += size
        if done in (before, len(code)):
            return
        batch = min(2 * batch, 64)


def instruction_at(code: bytes, address: int, wanted: int) -> Instruction | None:
    """The instruction of `code` that holds the byte at `wanted`; None if one before it is unknown."""
    for start, size, _, _ in _decoder().disasm_lite(code, address):
        if start + size > wanted:
            return next(disassemble(code[start - address : start - address + size], start), None)
    return None


@cache
def _decoder() -> Any:
    import capstone  # only once there is something to probe

    return capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
