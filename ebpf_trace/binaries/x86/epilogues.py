"""Finding an emulated instruction that can stand for a function's `ret`, which the kernel has to single-step.

A function that has a stack protector checks it last of all, with a jump that is never taken. After that jump, it only
drops its frame and moves its result into place.
"""

from collections import deque
from typing import NamedTuple

from ebpf_trace.binaries.code.flow import Flow
from ebpf_trace.binaries.code.tail_calls import called_name
from ebpf_trace.binaries.effort import Effort
from ebpf_trace.binaries.elf.file import ElfFile
from ebpf_trace.binaries.x86 import instructions as x86

_MOST_INSTRUCTIONS = 12
_MOST_FUNCTION_BYTES = 16 << 10
_MOST_FRAME_BYTES = 0xFFFF
_GUARD = "__stack_chk_fail"
REGISTERS = ("r15", "r14", "r13", "r12", "rbp", "rbx", "r11", "r10", "r9", "r8", "rax", "rcx", "rdx", "rsi", "rdi")
"""In the order of the kernel's `struct pt_regs`."""
_LOW_HALVES = {name + "d" if name[1].isdigit() else "e" + name[1:]: name for name in REGISTERS}


class EarlyExit(NamedTuple):
    """An instruction that a call passes once, just before it returns."""

    address: int
    sp_delta: int  # bytes that the stack pointer is below the return address
    result: str = "rax"  # the register that holds what will be returned
    result_is_32_bits: bool = False


def early_exit(elf: ElfFile, flow: Flow, effort: Effort, address: int, size: int, ret: int) -> EarlyExit | None:
    """The stack protector's jump before the `ret` at this address, if no call can reach the `ret` without it."""
    if not 0 < ret - address < min(size, _MOST_FUNCTION_BYTES):
        return None
    code = elf.read(address, ret + 1 - address)
    if b"\x28\0\0\0" not in code[-_MOST_INSTRUCTIONS * x86.MAX_INSTRUCTION_BYTES :]:  # the protector is at fs:0x28
        return None
    effort.spend(len(code))
    last = deque(x86.disassemble(code, address), _MOST_INSTRUCTIONS)
    if not last or (last[-1].address, last.pop().mnemonic) != (ret, "ret"):
        return None
    epilogue: list[x86.Instruction] = []
    while last and not last[-1].is_jump:
        epilogue.insert(0, last.pop())
    if not (last and _is_guard(elf, last[-1])):
        return None
    if flow.first_join(address, size, {ret, *(each.address for each in epilogue)}) is not None:
        return None
    return _follow(last[-1].address, epilogue)


def _is_guard(elf: ElfFile, jump: x86.Instruction) -> bool:
    if jump.mnemonic != "jne" or not jump.emulated or jump.target is None or not elf.is_code(jump.target):
        return False
    call = next(x86.disassemble(elf.read(jump.target, x86.MAX_INSTRUCTION_BYTES), jump.target), None)
    return call is not None and call.mnemonic == "call" and called_name(elf, call) == _GUARD


def _follow(address: int, epilogue: list[x86.Instruction]) -> EarlyExit | None:
    found, sp_delta, popped = EarlyExit(address, 0), 0, set()
    for instruction in epilogue:
        destination, _, source = instruction.operands.partition(", ")
        register = _LOW_HALVES.get(source, source)
        match instruction.mnemonic, destination:
            case "pop", _ if destination in REGISTERS and destination != "rax":
                sp_delta += 8
                popped.add(destination)
            case "add", "rsp" if source[:1].isdigit():
                sp_delta += int(source, 0)
            case "mov", "rax" | "eax" if register in REGISTERS and register not in {"rax", *popped}:
                found = EarlyExit(address, 0, register, destination == "eax")
            case _:
                return None
    return found._replace(sp_delta=sp_delta) if 0 < sp_delta <= _MOST_FRAME_BYTES else None
