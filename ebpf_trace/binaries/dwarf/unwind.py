"""Unwinding x86-64 threads from copies of their registers and stacks. libdw does the work, in a confined child."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from ebpf_trace.binaries import confined

REGISTERS = ("rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp", *(f"r{n}" for n in range(8, 16)), "rip")
"""The registers, in the order of their DWARF numbers."""
PRESERVED = ("rbx", "rbp", "r12", "r13", "r14", "r15")
"""The callee-saved registers. Only these can be recovered for every frame."""


class Code(NamedTuple):
    """An executable mapping of a file."""

    start: int
    end: int
    bias: int
    """What loading added to the file's own addresses."""
    fd: int
    path: str


class Frame(NamedTuple):
    registers: dict[str, int]
    """The registers whose values are known. rip and rsp always are."""
    exact: bool = True
    """False where `pc` is a return address, and so just past the call that the frame is in."""

    @property
    def pc(self) -> int:
        return self.registers["rip"]

    @property
    def sp(self) -> int:
        return self.registers["rsp"]

    @property
    def inside(self) -> int:
        """An address within the instruction that the frame is at."""
        return self.pc if self.exact else self.pc - 1


class Start(NamedTuple):
    """One thread's state, from which its stack is unwound."""

    code: tuple[Code, ...]
    """The process's executable mappings, sorted by address."""
    frame: Frame
    memory: bytes
    """The stack, from the frame's `sp` up."""


class Stack(NamedTuple):
    frames: tuple[Frame, ...]
    """Innermost first."""
    complete: bool = False
    """Whether the frames reach the thread's first function."""


def unwind(starts: Sequence[Start], uid: int, gid: int, root: str, limit_s: float = 5.0) -> list[Stack | None]:
    """A Stack for each start. None where the child gave no answer, for example with a libdw older than 0.188."""
    if not starts:
        return []
    spaces = {id(start.code): start.code for start in starts}
    with open(os.memfd_create("stacks"), "w+b") as memory:
        threads = [(str(id(start.code)), start.frame, memory.tell(), memory.write(start.memory)) for start in starts]
        memory.flush()
        request = {"memory": memory.fileno(), "spaces": spaces, "threads": threads}
        fds = [memory.fileno(), *{code.fd for space in spaces.values() for code in space}]
        answers = confined.ask("ebpf_trace.binaries.dwarf.unwinder", request, fds, uid, gid, root, limit_s)
    return [*map(_stack, answers), *[None] * len(starts)][: len(starts)]


def _stack(answer: Any) -> Stack | None:
    match answer:
        case [[_, *_] as frames, bool(complete)] if all(map(_is_frame, frames)):
            return Stack(tuple(Frame(*frame) for frame in frames), complete)
    return None


def _is_frame(answer: Any) -> bool:
    match answer:
        case [{"rip": _, "rsp": _} as registers, bool()]:
            return all(type(value) is int and 0 <= value < 1 << 64 for value in registers.values())
    return False
