"""Patches compiled BPF instructions, so that the kernel can load them."""

import struct
from collections.abc import Iterator, Mapping

from ebpf_trace.kernel.constants import CALL_COMPARE_AND_SWAP

_INSTRUCTION = struct.Struct("<BBhi")  # opcode, source << 4 | destination, offset, immediate
_LOAD_WIDE, _CALL, _JUMP, _MOVE, _MOVE_NUMBER, _ATOMIC, _EXIT = 0x18, 0x85, 0x05, 0xBF, 0xB7, 0xDB, 0x95
_COMPARE_AND_SWAP = 0xF1
_JUMP_CLASSES = (5, 6)

_Program = list[tuple[int, int, int, int]]


def link(code: bytes, maps: Mapping[int, int]) -> bytes:
    """Returns the code, ready to load. `maps` gives each map's descriptor, by its index in `enum map`.

    Each map's index becomes its descriptor, and each call to the compare-and-swap stand-in becomes the atomic
    instruction.
    """
    program = list(_INSTRUCTION.iter_unpack(code))
    for at, (opcode, registers, offset, immediate) in enumerate(program[:]):
        if opcode == _LOAD_WIDE and registers >> 4:
            program[at] = (opcode, registers, offset, maps[immediate])
        elif opcode == _CALL and immediate == CALL_COMPARE_AND_SWAP:
            _detour(program, at, 1, [(_MOVE, 0x20, 0, 0), (_ATOMIC, 0x31, 0, _COMPARE_AND_SWAP)])
    # Until "bpf: fix control-flow graph checking in privileged mode" (Linux 6.7), only a jump may close a loop.
    for at, following in _back_edges(program):
        if not _is_jump(program[at][0]):
            _detour(program, at, following - at, program[at:following])
    return b"".join(_INSTRUCTION.pack(*instruction) for instruction in program)


def _detour(program: _Program, at: int, length: int, instead: _Program) -> None:
    """Replaces `length` instructions. The new ones go at the end, so that no other jump moves."""
    after = at + length
    program[at:after] = [*[(_JUMP, 0, 0, 0)] * (length - 1), (_JUMP, 0, len(program) - after, 0)]
    program += instead
    program.append((_JUMP, 0, after - len(program) - 1, 0))


def _is_jump(opcode: int) -> bool:
    return opcode & 7 in _JUMP_CLASSES and opcode != _CALL


def _successors(program: _Program, at: int) -> Iterator[int]:
    opcode, _, offset, _ = program[at]
    if opcode not in (_EXIT, _JUMP):
        yield at + (2 if opcode == _LOAD_WIDE else 1)
    if opcode != _EXIT and _is_jump(opcode):
        yield at + 1 + offset


def _back_edges(program: _Program) -> list[tuple[int, int]]:
    """The control-flow edges that close a loop, as the verifier's own depth-first search finds them."""
    edges = []
    seen = {0}
    path = {0: _successors(program, 0)}
    while path:
        at = next(reversed(path))
        following = next(path[at], None)
        if following is None:
            path.popitem()
        elif following in path:
            edges.append((at, following))
        elif following not in seen:
            seen.add(following)
            path[following] = _successors(program, following)
    return edges


def empty_program(helper: int | None = None) -> bytes:
    """A program that returns 0. If a helper is given, the program first calls it with its context."""
    call = [] if helper is None else [(_CALL, 0, 0, helper)]
    return b"".join(_INSTRUCTION.pack(*each) for each in [*call, (_MOVE_NUMBER, 0, 0, 0), (_EXIT, 0, 0, 0)])
