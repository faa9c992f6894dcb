"""Unwinds threads from copies of their registers and stacks.

A *rule* says how to find a frame's caller, for a range of instructions. libdw reads rules from a file's unwind tables,
in a confined child. They are kept, so a stack that passes only known code takes microseconds and no child.
"""

import operator
import struct
from bisect import bisect, insort
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ebpf_trace.binaries import confined
from ebpf_trace.linux.registers import NATIVE, PC, PRESERVED, SP
from ebpf_trace.linux.syscall import memfd_create
from ebpf_trace.lru import Lru

REGISTERS = NATIVE.dwarf
FRAME_ADDRESS, PLUS_CONSTANT = 0x9C, 0x23
"""DWARF operations, like the rest below."""
_BREGX, _DEREFERENCE = 0x92, 0x06
_CONSTANTS, _LITERALS, _BREGS = range(0x08, 0x12), range(0x30, 0x50), range(0x70, 0x90)
_BINARY: dict[int, Callable[[int, int], int]] = {
    0x1A: operator.and_, 0x1C: operator.sub, 0x1E: operator.mul, 0x22: operator.add, 0x2A: operator.ge,
    0x24: lambda value, bits: value << min(bits, 64),
}  # fmt: skip
_WORD = (1 << 64) - 1
_word_at = struct.Struct("<Q").unpack_from
_START = operator.attrgetter("start")
_MAX_FRAMES = 512
_LONGEST_EXPRESSION = 32
_KEPT_RULES = 8192


class Code(NamedTuple):
    """An executable mapping of a file."""

    start: int
    end: int
    offset: int
    fd: int
    path: str
    content: Hashable
    """Differs for each build of the file."""


class Frame(NamedTuple):
    registers: dict[str, int]
    """The registers whose values are known. The program counter and the stack pointer always are."""
    exact: bool = True
    """False where `pc` is a return address, and so just past the call that the frame is in."""
    saved_at: int = 0
    """Only where calls use a link register: see `slot`."""

    @property
    def slot(self) -> int:
        """The stack word that holds `pc`, for a frame that is in a call. 0 while the link register holds it."""
        return self.saved_at if NATIVE.link else self.sp - 8

    @property
    def pc(self) -> int:
        return self.registers[PC]

    @property
    def sp(self) -> int:
        return self.registers[SP]

    @property
    def inside(self) -> int:
        """An address within the instruction that the frame is at."""
        return self.pc if self.exact else self.pc - 1


Taken = tuple[tuple[int, int], ...]
"""For each call with a return probe, its stack pointer and the return address that the probe replaced."""


def is_trampoline(address: int) -> bool:
    """A return probe puts the kernel's trampoline in place of a return address. That starts a page."""
    return address != 0 and not address & 0xFFF


class Start(NamedTuple):
    """One thread's state, from which its stack is unwound."""

    code: tuple[Code, ...]
    """The process's executable mappings, sorted by address."""
    frame: Frame
    memory: bytes
    """The stack, from the frame's `sp` up."""
    taken: Taken = ()


class Stack(NamedTuple):
    frames: tuple[Frame, ...]
    """Innermost first."""
    complete: bool = False
    """Whether the frames reach the thread's first function."""
    no_table: bool = False
    """Whether they end because the last one's code has no unwind table."""


Expression = tuple[tuple[int, int, int], ...]
"""DWARF operations, each with two operands."""


class Rule(NamedTuple):
    start: int
    end: int
    """These two are offsets in the file."""
    frame_address: Expression
    """It gives the caller's stack pointer. Empty where the file has no unwind table."""
    saved: tuple[tuple[str, int | str | Expression], ...]
    """Where the caller's registers are: at a distance from the frame's address, in a register, or at an address.

    The thread's first frame has no program counter here.
    """
    interrupted: bool
    """This is a signal's frame, so its caller's program counter is no return address."""


class _Unknown(Exception):
    """No rule has been read for an instruction."""


def walk(start: Start, rule_at: Callable[[Code, int], Rule]) -> Stack:
    """`rule_at` is given a mapping, and an offset in its file."""
    frame, memory, base = start.frame, start.memory, start.frame.sp
    frames, code, last = [frame], None, base + len(memory) - 8

    def read(address: int) -> int:
        if not base <= address <= last:
            raise IndexError
        word: int = _word_at(memory, address - base)[0]
        return word

    with suppress(LookupError):  # The stack's copy is too short, or a register or an operation is not known.
        while len(frames) < _MAX_FRAMES:
            registers, inside = frame.registers, frame.inside
            if not (code and code.start <= inside < code.end):
                code = start.code[bisect(start.code, inside, key=_START) - 1]
                if not code.start <= inside < code.end:
                    break
            rule = rule_at(code, inside - code.start + code.offset)
            if not rule.frame_address:
                return Stack(tuple(frames), no_table=True)
            address = _evaluate(rule.frame_address, registers, 0, read)
            caller = {name: registers[name] for name in PRESERVED if name in registers} | {SP: address}
            saved_at = 0
            for name, where in rule.saved:
                if isinstance(where, str):
                    caller[name] = registers[where]
                elif not isinstance(where, int):
                    caller[name] = read(_evaluate(where, registers, address, read))
                # In an epilogue, the rule for a register that has been popped may point below the stack pointer.
                elif address + where >= registers[SP]:
                    caller[name] = read(address + where)
                    if name == PC and NATIVE.link:
                        saved_at = address + where
            if not caller.get(PC):
                return Stack(tuple(frames), PC not in dict(rule.saved))
            if caller[SP] < frame.sp:
                break
            caller[PC] &= NATIVE.address_mask
            if start.taken and is_trampoline(caller[PC]):
                caller[PC] = next((taken for sp, taken in start.taken if sp == caller[SP]), caller[PC])
            frame = Frame(caller, rule.interrupted, saved_at)
            frames.append(frame)
    return Stack(tuple(frames))


def _evaluate(expression: Expression, registers: dict[str, int], frame_address: int, read: Callable[[int], int]) -> int:
    """Knows the operations that compilers write for a PLT, a signal's frame and a realigned stack."""
    stack = []
    for operation, first, second in expression:
        if operation == _BREGX:
            stack.append(registers[REGISTERS[first]] + second)
        elif operation in _BREGS:
            stack.append(registers[REGISTERS[operation - _BREGS.start]] + first)
        elif operation in _LITERALS:
            stack.append(operation - _LITERALS.start)
        elif operation in _CONSTANTS:
            stack.append(first)
        elif operation == FRAME_ADDRESS:
            stack.append(frame_address)
        elif operation == PLUS_CONSTANT:
            stack[-1] += first
        elif operation == _DEREFERENCE:
            stack[-1] = read(stack[-1] & _WORD)
        else:
            right = stack.pop() & _WORD
            stack[-1] = _BINARY[operation](stack[-1] & _WORD, right)
    return stack[-1] & _WORD


class Unwinder:
    """Keeps the rules that it has read, by user and by the file's content. One thread at a time may use it."""

    def __init__(self) -> None:
        self._rules: Lru[tuple[Hashable, int], list[Rule]] = Lru(_KEPT_RULES)

    def from_known_rules(self, start: Start, uid: int) -> Stack | None:
        """None if a rule has yet to be read."""

        def rule_at(code: Code, offset: int) -> Rule:
            rules = self._rules.get((code.content, uid)) or ()
            index = bisect(rules, offset, key=_START) - 1
            if index < 0 or offset >= rules[index].end:
                raise _Unknown
            return rules[index]

        try:
            return walk(start, rule_at)
        except _Unknown:
            return None

    def unwind(
        self, starts: Sequence[Start], uid: int, gid: int, root: str, limit_s: float = 5.0
    ) -> list[Stack | None]:
        """A Stack for each start. None where the child gave no answer."""
        if starts:
            self._learn(starts, uid, gid, root, limit_s)
        return [self.from_known_rules(start, uid) for start in starts]

    def _learn(self, starts: Sequence[Start], uid: int, gid: int, root: str, limit_s: float) -> None:
        spaces = {id(start.code): start.code for start in starts}
        contents = {code.fd: code.content for space in spaces.values() for code in space}
        with open(memfd_create("stacks"), "w+b") as memory:
            threads = [
                (str(id(each.code)), each.frame, each.taken, memory.tell(), memory.write(each.memory))
                for each in starts
            ]
            memory.flush()
            plain = {key: [code._replace(content=None) for code in space] for key, space in spaces.items()}
            request = {"memory": memory.fileno(), "spaces": plain, "threads": threads}
            fds = [memory.fileno(), *contents]
            answers = confined.ask("ebpf_trace.binaries.dwarf.unwinder", request, fds, uid, gid, root, limit_s)
        for answer in answers:
            with suppress(LookupError, TypeError, ValueError, OverflowError):  # The child is not trusted.
                key, rule = (contents[answer[0]], uid), _rule(*answer[1])
                rules = self._rules.get(key) or []
                index = bisect(rules, rule.start, key=_START)
                if not index or rules[index - 1] != rule:
                    insort(rules, rule, key=_START)
                self._rules.put(key, rules, len(rules))


def _rule(start: Any, end: Any, frame_address: Any, saved: Any, interrupted: Any) -> Rule:
    def expression(operations: Any) -> Expression:
        return tuple((int(code), int(first), int(second)) for code, first, second in operations[:_LONGEST_EXPRESSION])

    def register(name: Any) -> str:
        return REGISTERS[REGISTERS.index(name)]

    def place(at: Any) -> int | str | Expression:
        return at if type(at) is int else register(at) if type(at) is str else expression(at)

    places = {register(name): place(at) for name, at in saved}
    return Rule(int(start), int(end), expression(frame_address), tuple(places.items()), bool(interrupted))
