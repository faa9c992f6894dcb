"""Finishing compiled instructions for the kernel."""

import struct
from collections.abc import Mapping

from ebpf_trace.kernel.records import C

_INSTRUCTION = struct.Struct("<BBhi")  # opcode, source << 4 | destination, offset, immediate
_LOAD_WIDE, _CALL, _JUMP, _MOVE, _MOVE_NUMBER, _ATOMIC, _EXIT = 0x18, 0x85, 0x05, 0xBF, 0xB7, 0xDB, 0x95
_COMPARE_AND_SWAP = 0xF1


def link(code: bytes, maps: Mapping[int, int]) -> bytes:
    """Puts in each map's descriptor, by its place in `enum map`, and the compare-and-swap instructions."""
    program = list(_INSTRUCTION.iter_unpack(code))
    for at, (opcode, registers, offset, immediate) in enumerate(program[:]):
        if opcode == _LOAD_WIDE and registers >> 4:
            program[at] = (opcode, registers, offset, maps[immediate])
        elif opcode == _CALL and immediate == C.CALL_COMPARE_AND_SWAP:
            # One instruction becomes two, which go at the end so that no other jump moves.
            distance = len(program) - at
            program[at] = (_JUMP, 0, distance - 1, 0)
            program += [(_MOVE, 0x20, 0, 0), (_ATOMIC, 0x31, 0, _COMPARE_AND_SWAP), (_JUMP, 0, -distance - 2, 0)]
    return b"".join(_INSTRUCTION.pack(*instruction) for instruction in program)


def empty_program(helper: int | None = None) -> bytes:
    """A program that returns 0, after calling a helper with its context."""
    call = [] if helper is None else [(_CALL, 0, 0, helper)]
    return b"".join(_INSTRUCTION.pack(*each) for each in [*call, (_MOVE_NUMBER, 0, 0, 0), (_EXIT, 0, 0, 0)])
