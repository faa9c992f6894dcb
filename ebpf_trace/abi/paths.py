"""The paths through a getter's code, and what a branch, a load or a store does to one, on any processor."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ebpf_trace.abi.values import (
    FILE,
    HANDLE_POINTER,
    OUT,
    Answer,
    Calls,
    Comparison,
    Equals,
    Load,
    Reads,
    Step,
    Value,
    add,
    decide,
    depth,
    equality,
    truncate,
)
from ebpf_trace.binaries.elf.file import ElfFile
from ebpf_trace.linux.registers import CONVENTIONS

_MAX_LOADS = 4  # in a chain of pointers


@dataclass(slots=True)
class Path:
    address: int
    registers: dict[str, Value | None]
    stack: dict[Value, Value | None] = field(default_factory=dict)
    flags: Comparison | None = None
    returns: tuple[int, ...] = ()
    conditions: tuple[Equals, ...] = ()
    """What its branches have found to be in memory."""

    def fork(self, address: int) -> "Path":
        return replace(self, address=address, registers=dict(self.registers), stack=dict(self.stack))


class DeadEnd(Exception):
    """The path is one that reports an error, or cannot be followed."""


class Walk(ABC):
    """One walk of one function. A subclass knows the instructions of a processor."""

    result: str
    """The register that holds a call's result."""

    def __init__(
        self,
        elf: ElfFile,
        handle: Value,
        follows: Callable[[Value | None, Value | None, int], bool],
        passes_calls: bool,
        decoded: dict[int, Any],
    ) -> None:
        """`follows` is given a call's first two arguments, and how many calls the path is in already.

        With `passes_calls`, a path also goes on behind each call, with an unknown result.
        """
        self._elf = elf
        self._convention = CONVENTIONS[elf.machine]
        self._handle, self._follows, self._passes_calls = handle, follows, passes_calls
        self._decoded = decoded
        self.paths: deque[Path] = deque()
        self.events: list[Answer | Step] = []

    def step(self, path: Path) -> None:
        """Runs one instruction. Raises DeadEnd."""
        if path.address not in self._decoded:
            self._decoded[path.address] = self._decode(path.address) if self._elf.is_code(path.address) else None
        if self._decoded[path.address] is None:
            raise DeadEnd
        self._run(path, self._decoded[path.address])

    @abstractmethod
    def _decode(self, address: int) -> Any:
        """None for an unknown instruction."""

    @abstractmethod
    def _run(self, path: Path, instruction: Any) -> None: ...

    def _return(self, path: Path) -> None:
        if not path.returns:
            raise DeadEnd
        path.address, path.returns = path.returns[-1], path.returns[:-1]
        self._move_stack(path, self._convention.pushed_bytes)

    def _call(self, path: Path, target: Value | None) -> None:
        if self._passes_calls:
            # Only the result is lost. A compiler reads another register after a call only if the callee keeps it.
            behind = path.fork(path.address)
            behind.registers[self.result] = behind.flags = None
            self.paths.append(behind)
        address = self._destination(target)
        first, second = map(path.registers.get, self._convention.arguments[:2])
        self.events.append(Calls(first))
        if not self._follows(first, second, len(path.returns)):
            raise DeadEnd
        path.returns += (path.address,)
        path.address = address
        self._move_stack(path, -self._convention.pushed_bytes)

    def _jump(self, path: Path, target: Value | None, condition: str, flags: Comparison | None) -> None:
        address = self._destination(target)
        taken = decide(condition, flags)
        if taken is None:
            self.paths.append(jumped := path.fork(address))
            if condition in ("e", "ne") and (found := equality(flags)) and isinstance(found.symbol, Equals):
                (jumped if condition == "e" else path).conditions += (found.symbol,)
        elif taken:
            path.address = address

    def _destination(self, target: Value | None) -> int:
        match target:
            case Value(None | "file", address):
                return address
            # A function pointer in the file's data stands for the function that the loader puts there.
            case Value(Load(Value("file", slot)), 0) if self._passes_calls and (found := self._elf.pointer_at(slot)):
                return found
        raise DeadEnd

    def _move_stack(self, path: Path, distance: int) -> None:
        path.registers[self._convention.sp] = add(path.registers[self._convention.sp], Value(None, distance))

    def _load(self, path: Path, address: Value | None, size: int) -> Value | None:
        if address is None or depth(address) == _MAX_LOADS:
            return None
        if address.symbol == "stack":
            return truncate(path.stack.get(address), size)
        if address == HANDLE_POINTER:
            return self._handle
        if address.symbol is None:
            if abs(address.offset) < 1 << 16:  # through the null pointer that a bad handle gives
                raise DeadEnd
            address = Value(FILE, address.offset)  # a program that is not position independent
        self.events.append(Reads(address))
        return Value(Load(address))

    def _store(self, path: Path, address: Value | None, value: Value | None) -> None:
        if address == OUT:
            if value and isinstance(value.symbol, Load | Equals) and not value.offset:
                self.events.append(Answer(value.symbol, path.conditions))
            if not (self._passes_calls and value == Value(None)):  # It may clear out before it checks.
                raise DeadEnd
        if address and address.symbol == "stack":
            path.stack[address] = value
