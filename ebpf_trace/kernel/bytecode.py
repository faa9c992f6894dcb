"""Patches compiled BPF instructions, so that the kernel can load them."""

import re
import struct
from collections.abc import Mapping

from ebpf_trace.kernel.constants import CALL_COMPARE_AND_SWAP

_INSTRUCTION = struct.Struct("<BBhi")  # opcode, source << 4 | destination, offset, immediate
_LOAD_WIDE, _CALL, _JUMP, _MOVE, _MOVE_NUMBER, _ATOMIC, _EXIT = 0x18, 0x85, 0x05, 0xBF, 0xB7, 0xDB, 0x95
_STORE, _COMPARE_AND_SWAP = 0x7B, 0xF1
_JUMPS = frozenset(opcode for opcode in range(256) if opcode & 7 in (5, 6) and opcode != _CALL)

_Program = list[tuple[int, int, int, int]]


def link(code: bytes, maps: Mapping[int, int]) -> bytes:
    """Returns patched code, ready to load. `maps` gives each map's descriptor, by its index in `enum map`."""
    linked = bytearray(code)
    for match in re.finditer(bytes([_LOAD_WIDE]), code[:: _INSTRUCTION.size]):
        at = match.start() * _INSTRUCTION.size
        opcode, registers, offset, immediate = _INSTRUCTION.unpack_from(code, at)
        if registers >> 4:
            _INSTRUCTION.pack_into(linked, at, opcode, registers, offset, maps[immediate])
    return bytes(linked)


def patch(code: bytes) -> bytes:
    """Makes the changes that are the same in every run. The stand-in for compare-and-swap becomes the instruction."""
    program = list(_INSTRUCTION.iter_unpack(code))
    for at, (opcode, _, _, immediate) in enumerate(program[:]):
        if opcode == _CALL and immediate == CALL_COMPARE_AND_SWAP:
            _detour(program, at, 1, [(_MOVE, 0x20, 0, 0), (_ATOMIC, 0x31, 0, _COMPARE_AND_SWAP)])
    # Until "bpf: fix control-flow graph checking in privileged mode" (Linux 6.7), only a jump may close a loop.
    for at, following in _back_edges(program):
        if program[at][0] not in _JUMPS:
            _detour(program, at, following - at, program[at:following])
    return b"".join(_INSTRUCTION.pack(*instruction) for instruction in program)


def _detour(program: _Program, at: int, length: int, instead: _Program) -> None:
    """Replaces `length` instructions. The new ones go at the end, so that no other jump moves."""
    after = at + length
    program[at:after] = [*[(_JUMP, 0, 0, 0)] * (length - 1), (_JUMP, 0, len(program) - after, 0)]
    program += instead
    program.append((_JUMP, 0, after - len(program) - 1, 0))


def _back_edges(program: _Program) -> list[tuple[int, int]]:
    """The control-flow edges that close a loop, as the verifier's own depth-first search finds them."""
    edges = []
    depth_of = {-1: -1}
    path: list[int] = []
    pending = [(-1, 0)]
    while pending:
        before, at = pending.pop()
        depth = depth_of[before] + 1
        del path[depth:]
        if at in depth_of:
            if depth_of[at] < depth and path[depth_of[at]] == at:
                edges.append((before, at))
            continue
        depth_of[at] = depth
        path.append(at)
        opcode, _, offset, _ = program[at]
        # The last one is taken first, and the verifier follows the next instruction before a jump.
        if opcode in _JUMPS and opcode != _EXIT:
            pending.append((at, at + 1 + offset))
        if opcode not in (_EXIT, _JUMP):
            pending.append((at, at + (2 if opcode == _LOAD_WIDE else 1)))
    return edges


def empty_program(helper: int | None = None) -> bytes:
    """A program that returns 0. If a helper is given, the program first calls it with its context."""
    call = [] if helper is None else [(_CALL, 0, 0, helper)]
    return b"".join(_INSTRUCTION.pack(*each) for each in [*call, (_MOVE_NUMBER, 0, 0, 0), (_EXIT, 0, 0, 0)])


def swapping_program() -> bytes:
    """A program that does one compare-and-swap, on a word of its stack."""
    swap = [(_MOVE_NUMBER, 0, 0, 0), (_STORE, 0x0A, -8, 0), (_ATOMIC, 0x0A, -8, _COMPARE_AND_SWAP)]
    return b"".join(_INSTRUCTION.pack(*each) for each in swap) + empty_program()
