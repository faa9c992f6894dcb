"""Where control enters and leaves the functions of a file."""

from bisect import bisect_left
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

from ebpf_trace.binaries.code.frames import Frames, Piece
from ebpf_trace.binaries.code.processors import Instruction, decode, processor
from ebpf_trace.binaries.effort import Effort
from ebpf_trace.binaries.elf.file import ElfFile
from ebpf_trace.binaries.x86 import instructions as x86
from ebpf_trace.binaries.x86.jumps import Jumps, long_jump_targets

MAX_FUNCTION_BYTES = 256 << 10  # with its cold parts

_MAX_PIECES = 8


class WaysOut(NamedTuple):
    """A function's exits. Every call that returns passes one of them, with the same stack pointer as at the entry.

    An exit may lie in another function that this one jumps to, and then other calls pass it too.
    """

    returns: tuple[int, ...]
    tail_calls: tuple[int, ...]  # unconditional jumps, after which the call goes on in another function


class Flow:
    """Follows the jumps in one file's code. A *piece* is a function or one of its cold parts: see `frames`."""

    def __init__(self, elf: ElfFile, effort: Effort) -> None:
        self._elf = elf
        self._effort = effort
        self._frames = Frames(elf, effort)
        self._jumps = Jumps(elf, effort)

    def first_join(self, address: int, size: int, prologue: Collection[int]) -> int | None:
        """The first of a prologue's instructions that can also be reached other than by a call to the function."""
        if self._elf.machine == "aarch64":
            return self._first_join_within(self._body(address, size), prologue)
        last = max(prologue)
        body = self._body(address, size)
        code = self._elf.read(address, min(body.end - address, MAX_FUNCTION_BYTES))
        joins = {*self._jumps.through_tables(code, address), *self.starts_between(address + 1, last + 1)}
        if not self._jumps.complete:
            joins.update(at for at in prologue if at != address)
        first = min(joins.intersection(prologue), default=None)

        for target, end in sorted(jump for jump in self._jumps.into(address, last) if jump[0] in prologue):
            if first is not None and target >= first:
                break
            source = body if address < end <= body.end else self._frames.piece_at(end - 1)
            if target == address and source is not body and not self._is_cold_part(source, code, address):
                continue  # another function's tail call, which is a call like any other
            if source is None:
                return target
            jump = self._instruction_ending(end, source)
            if jump is None or (jump.end == end and jump.target == target and (jump.is_jump or target != address)):
                return target
        return first

    def _first_join_within(self, body: Piece, prologue: Collection[int]) -> int | None:
        """Compilers for aarch64 split off no cold parts by default, so only the function itself is searched."""
        code = self._elf.read(body.start, min(body.end - body.start, MAX_FUNCTION_BYTES))
        self._effort.spend(len(code) // 2)
        ours = processor(self._elf.machine)
        jumps = [each for each in ours.disassemble(code, body.start) if each.is_jump]
        joins = {each.target or -1 for each in jumps}.union(self.starts_between(body.start + 1, max(prologue) + 1))
        if any(each.target is None for each in jumps):
            joins.update(ours.switch_targets(self._elf, self._effort, code, body.start))
        if not 0 < body.end - body.start <= MAX_FUNCTION_BYTES:
            joins.add(body.start + 4)
        return min(joins.intersection(prologue), default=None)

    def ways_out(self, address: int, size: int) -> WaysOut | None:
        """The function's returns and tail calls. None if it has, or may have, an exit that cannot be probed."""
        body = self._body(address, size)
        walk = _Walk(self._elf, self._effort)
        if not walk.add(body):
            return None
        pending = [address, *walk.instructions] if body.has_handlers else [address]
        seen = set()
        returns = []
        tail_calls = []
        switches = False
        while pending:
            at = pending.pop()
            if at in seen:
                continue
            seen.add(at)
            if at not in walk.instructions:
                other = self._frames.piece_at(at)
                if other is None or not walk.add(other) or at not in walk.instructions:
                    return None
                if other.has_handlers:
                    pending += walk.instructions
            instruction, piece = walk.instructions[at]
            if instruction.is_return:
                if not instruction.is_plain_return or piece.has_frame(at):
                    return None
                returns.append(at)
            elif self._is_tail_call(instruction, piece, body):
                if not instruction.can_be_probed:
                    return None
                tail_calls.append(at)
            elif instruction.is_jump and instruction.target is None:
                # With a frame on the stack it is no tail call but a switch, which may go anywhere in the function.
                if not piece.has_frame(at):
                    return None
                if not switches:
                    switches = True
                    cold = self._frames.cold_part(body)
                    if cold and cold.start not in walk.instructions and not walk.add(cold):
                        return None
                    pending += walk.instructions
            else:
                if instruction.is_jump and instruction.target is not None:
                    pending.append(instruction.target)
                if instruction.always_jumps or instruction.is_trap:
                    continue
                if instruction.end < piece.end:
                    pending.append(instruction.end)
                elif not walk.ends_in_call(piece):  # a call there does not return
                    return None
        # Some compilers' unwind tables omit epilogues, and then a tail call through a pointer looks like a switch. Only
        # a `ret` at which the tables show no frame proves that they cover this function's epilogues.
        if switches and not returns:
            return None
        return WaysOut(tuple(sorted(returns)), tuple(sorted(tail_calls)))

    def starts_between(self, low: int, high: int) -> list[int]:
        """The addresses of named functions, from `low` to just before `high`."""
        return self._starts[bisect_left(self._starts, low) : bisect_left(self._starts, high)]

    def _body(self, address: int, size: int) -> Piece:
        piece = self._frames.piece_at(address)
        if piece and piece.start == address and piece.end >= address + size:
            return piece
        return Piece(address, address + size)

    def _instruction_ending(self, end: int, piece: Piece) -> x86.Instruction | None:
        """The instruction that holds the byte before `end`; None if decoding does not get that far."""
        if end - piece.start > MAX_FUNCTION_BYTES:
            return None
        self._effort.spend((end - piece.start) // 2)
        code = self._elf.read(piece.start, end - piece.start + x86.MAX_INSTRUCTION_BYTES)
        return x86.instruction_at(code, piece.start, end - 1)

    def _is_tail_call(self, jump: Instruction, piece: Piece, body: Piece) -> bool:
        if not jump.always_jumps:
            return False
        target = jump.target
        if target is not None and (piece.start <= target < piece.end or body.start <= target < body.end):
            return False
        if piece.has_frame(jump.address) is not False:
            return False
        if target is None:
            return not self._may_be_switch(jump, piece)
        other = self._frames.piece_at(target)
        return other is None or not self._is_cold(other)

    def _may_be_switch(self, jump: Instruction, piece: Piece) -> bool:
        code = self._elf.read(piece.start, piece.end - piece.start)
        return processor(self._elf.machine).may_be_switch(self._elf, self._effort, code, piece.start, jump)

    def _is_cold_part(self, piece: Piece | None, code: bytes, address: int) -> bool:
        """Whether a piece may be a cold part of the function in `code`: it has no name, and that code jumps to it."""
        if piece is None or self.starts_between(piece.start, piece.start + 1):
            return False
        self._effort.spend(len(code) // 16)
        return any(piece.start <= target < piece.end for target in long_jump_targets(code, address))

    def _is_cold(self, piece: Piece) -> bool:
        """Whether a piece is certainly a cold part. No other function's call can then return through it."""
        return bool(piece.has_frame(piece.start)) or piece.start in self._cold_starts

    @cached_property
    def _starts(self) -> list[int]:
        return sorted({symbol.address for symbol in self._elf.c_functions.values()} - self._cold_starts)

    @cached_property
    def _cold_starts(self) -> set[int]:
        names = (name for name in self._elf.c_functions if ".cold" in name)
        return {symbol.address for name in names for symbol in self._elf.versions(name)}


class _Walk:
    """The disassembled pieces that have been reached so far in following one function's jumps."""

    def __init__(self, elf: ElfFile, effort: Effort) -> None:
        self._elf = elf
        self._effort = effort
        self._ends_in_call: dict[int, bool] = {}
        self._bytes_left = MAX_FUNCTION_BYTES
        self.instructions: dict[int, tuple[Instruction, Piece]] = {}

    def add(self, piece: Piece) -> bool:
        """Disassemble a piece. False if it was added before, exceeds a limit, or holds bytes that cannot be decoded."""
        self._bytes_left -= piece.end - piece.start
        if self._bytes_left < 0 or piece.start in self.instructions or len(self._ends_in_call) == _MAX_PIECES:
            return False
        self._effort.spend(piece.end - piece.start)
        end = None
        self._ends_in_call[piece.start] = False
        for instruction in decode(self._elf, piece.start, piece.end - piece.start):
            self.instructions[instruction.address] = instruction, piece
            if not instruction.is_padding:
                self._ends_in_call[piece.start] = instruction.is_call
            end = instruction.end
        return end == piece.end

    def ends_in_call(self, piece: Piece) -> bool:
        return self._ends_in_call[piece.start]
