"""Where a getter such as MPI_Comm_rank(handle, &out) finds its answer, by walking its x86-64 code.

Nothing is run. Registers hold a constant, or a symbol plus a constant, or None for what is not understood. Both
sides of a branch are followed unless constants decide it, and the answer is the one value from memory that reaches
*out. So a library's layout comes from the library itself, whatever its version and build options.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from capstone import CS_ARCH_X86, CS_MODE_64, Cs
from capstone.x86 import X86_OP_IMM, X86_OP_REG

from ebpf_trace.binaries.elf.file import ElfFile

_MAX_STEPS = 4_000
_MAX_VISITS = 6  # of one instruction, by different paths
_MAX_CALL_DEPTH = 2
_MAX_OBJECT_CALL_DEPTH = 4
_MAX_LOADS = 4  # in a chain of pointers


class Load(NamedTuple):
    address: "Value"


class Equals(NamedTuple):
    """1 if the value in memory is the constant, else 0."""

    load: Load
    constant: int


class Value(NamedTuple):
    symbol: str | Load | Equals | None
    offset: int = 0


class Reads(NamedTuple):
    address: Value


class Compares(NamedTuple):
    left: Value | None
    right: Value | None


class Calls(NamedTuple):
    first_argument: Value | None


Step = Reads | Compares | Calls


class Answer(NamedTuple):
    """What one path stores in out, and what it found in memory on the way there."""

    value: Load | Equals
    conditions: tuple[Equals, ...]


FILE = "file"
"""The symbol for where the file is loaded."""
HANDLE = Value("handle")
_OUT = Value("out")
_HANDLE_POINTER = Value(None, 1 << 46)

_REGISTERS = {
    name: names[0]
    for names in (
        *((f"r{x}x", f"e{x}x", f"{x}x", f"{x}l") for x in "abcd"),
        *((f"r{x}", f"e{x}", x, f"{x}l") for x in ("si", "di", "bp", "sp")),
        *((f"r{n}", f"r{n}d", f"r{n}w", f"r{n}b") for n in range(8, 16)),
    )
    for name in names
}
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "shl": lambda a, b: a << (b & 63),
    "shr": lambda a, b: a >> (b & 63),
}
_SIGNED: dict[str, Callable[[int, int], bool]] = {
    "e": int.__eq__,
    "ne": int.__ne__,
    "g": int.__gt__,
    "ge": int.__ge__,
    "l": int.__lt__,
    "le": int.__le__,
}
_UNSIGNED = {"a": "g", "ae": "ge", "b": "l", "be": "le"}


class _Comparison(NamedTuple):
    left: Value | None
    right: Value | None
    size: int


@dataclass(slots=True)
class _Path:
    address: int
    registers: dict[str, Value | None]
    stack: dict[Value, Value | None] = field(default_factory=dict)
    flags: _Comparison | None = None
    returns: tuple[int, ...] = ()
    conditions: tuple[Equals, ...] = ()
    """What its branches have found to be in memory."""

    def fork(self, address: int) -> "_Path":
        return replace(self, address=address, registers=dict(self.registers), stack=dict(self.stack))


class _DeadEnd(Exception):
    """The path is one that reports an error, or cannot be followed."""


class Walker:
    def __init__(self, elf: ElfFile, by_pointer: bool = False) -> None:
        """`by_pointer` says that the functions take a pointer to a handle, and not the handle itself."""
        self._elf = elf
        self._by_pointer = by_pointer
        self._decoder = Cs(CS_ARCH_X86, CS_MODE_64)
        self._decoder.detail = True
        self._decoded: dict[int, Any] = {}

    def answer(self, function: str, handle: Value) -> Load | Equals | None:
        """What `function(handle, &out)` stores in out. None where its paths leave that in doubt."""
        answers = set()
        for event in self._walk(function, handle, _gets_place):
            if event is None:
                return None
            if isinstance(event, Answer):
                answers.add(event.value)
        return _nearest(answers)

    def checked_answers(self, function: str, out_first: bool = False) -> set[Answer]:
        """Every answer of `function(HANDLE, &out)`, or of `function(&out, HANDLE)`. Empty if the walk gave up.

        This is for a getter that calls other functions to check its arguments, or is called through a table.
        """
        events = list(self._walk(function, HANDLE, _gets_both, passes_calls=True, out_first=out_first))
        return set() if None in events else {event for event in events if isinstance(event, Answer)}

    def only_answer(self, function: str) -> Load | Equals | None:
        """What `function(&out)` stores in out."""
        return self.answer(function, _OUT)

    def steps(self, function: str, handle: Value) -> Iterator[Step]:
        """What `function(handle, &out)` does on any of its paths, earliest first.

        This is for a getter whose answer is no plain field. Calls that are given an object are followed too.
        """
        return (event for event in self._walk(function, handle, _gets_object) if isinstance(event, Step))

    def _walk(
        self,
        function: str,
        handle: Value,
        follows: Callable[[_Path], bool],
        passes_calls: bool = False,
        out_first: bool = False,
    ) -> Iterator[Answer | Step | None]:
        """Yields the answers and steps of all paths, and finally None if it had to give up.

        With `passes_calls`, a path also goes on behind each call, with an unknown result.
        """
        if self._elf.machine != "x86_64" or function not in self._elf.c_functions:
            return
        self._follows, self._handle, self._passes_calls = follows, handle, passes_calls
        self._events: list[Answer | Step] = []
        first = _HANDLE_POINTER if self._by_pointer else handle
        rdi, rsi = (_OUT, first) if out_first else (first, _OUT)
        registers: dict[str, Value | None] = {"rdi": rdi, "rsi": rsi, "rsp": Value("stack")}
        self._paths = deque([_Path(self._elf.c_functions[function].address, registers)])
        visits: Counter[int] = Counter()
        for _ in range(_MAX_STEPS * (4 if passes_calls else 1)):
            if not self._paths:
                return
            path = self._paths.popleft()
            visits[path.address] += 1
            try:
                if visits[path.address] <= _MAX_VISITS:
                    self._step(path, self._instruction(path.address))
                    self._paths.append(path)
            except _DeadEnd:
                pass
            yield from self._events
            self._events.clear()
        yield None

    def _instruction(self, address: int) -> Any:
        if address not in self._decoded:
            code = self._elf.read(address, 15) if self._elf.is_code(address) else b""
            self._decoded[address] = next(self._decoder.disasm(code, address, 1), None)
        if self._decoded[address] is None:
            raise _DeadEnd
        return self._decoded[address]

    def _step(self, path: _Path, instruction: Any) -> None:
        name = instruction.mnemonic.rpartition(" ")[2]  # without a notrack or bnd prefix
        path.address += instruction.size
        if name.startswith("j") or name in ("call", "ret", "ud2", "int3", "hlt"):
            self._branch(path, name, instruction.operands)
        elif name.startswith("cmov"):
            holds = _decide(name[4:], path.flags)
            if holds is None:
                self._paths.append(path.fork(path.address))
            if holds is not False:
                self._write(path, instruction.operands[0], self._read(path, instruction.operands[1]))
        elif name in ("push", "pop"):
            self._push_or_pop(path, name, instruction.operands[0])
        elif name not in ("nop", "endbr64"):
            self._compute(path, name, instruction)

    def _branch(self, path: _Path, name: str, operands: Any) -> None:
        if name == "ret" and path.returns:
            path.address, path.returns = path.returns[-1], path.returns[:-1]
            path.registers["rsp"] = _add(path.registers["rsp"], Value(None, 8))
            return
        if not operands or name == "ret":
            raise _DeadEnd
        target = self._read(path, operands[0])
        if self._passes_calls:
            target = self._through_table(target)
            if name == "call":
                self._pass_call(path)
        if target is None or target.symbol not in (None, FILE):
            raise _DeadEnd
        if name == "call":
            self._events.append(Calls(path.registers.get("rdi")))
            if not self._follows(path):
                raise _DeadEnd
            path.returns += (path.address,)
            path.registers["rsp"] = _add(path.registers["rsp"], Value(None, -8))
        taken = True if name in ("jmp", "call") else _decide(name[1:], path.flags)
        if taken is None:
            self._paths.append(jumped := path.fork(target.offset))
            if name in ("je", "jne") and (found := _equality(path.flags)) and isinstance(found.symbol, Equals):
                (jumped if name == "je" else path).conditions += (found.symbol,)
        elif taken:
            path.address = target.offset

    def _through_table(self, target: Value | None) -> Value | None:
        """A function pointer in the file's data stands for the function that the loader puts there."""
        match target:
            case Value(Load(Value("file", slot)), 0) if address := self._elf.pointer_at(slot):
                return Value(FILE, address)
        return target

    def _pass_call(self, path: _Path) -> None:
        """Only the result is lost. A compiler reads another register after a call only if the callee keeps it."""
        behind = path.fork(path.address)
        behind.registers["rax"] = behind.flags = None
        self._paths.append(behind)

    def _push_or_pop(self, path: _Path, name: str, operand: Any) -> None:
        top = path.registers["rsp"]
        if top is None:
            raise _DeadEnd
        moved = Value(top.symbol, top.offset + (8 if name == "pop" else -8))
        if name == "pop":
            self._write(path, operand, path.stack.get(top))
        else:
            path.stack[moved] = self._read(path, operand)
        path.registers["rsp"] = moved

    def _compute(self, path: _Path, name: str, instruction: Any) -> None:
        operands = instruction.operands
        if name == "lea":
            self._write(path, operands[0], self._address(path, operands[1]))
        elif name in ("mov", "movabs", "movzx"):
            self._write(path, operands[0], self._read(path, operands[1]))
        elif name in ("movsx", "movsxd"):
            self._write(path, operands[0], self._sign_extended(path, operands[1]))
        elif name == "cdqe":
            path.registers["rax"] = _extend(path.registers.get("rax"), 4)
        elif name == "sete":
            self._write(path, operands[0], _equality(path.flags))
        elif name in ("cmp", "test", "add", "sub", "imul", "sar", *_ARITHMETIC) and len(operands) > 1:
            left, right = (self._read(path, operand) for operand in operands[-2:])
            size = operands[0].size
            same = operands[-2].type == operands[-1].type == X86_OP_REG and operands[-2].reg == operands[-1].reg
            if same and name in ("xor", "test"):
                result = Value(None) if name == "xor" else left
            else:
                result = _operate({"cmp": "sub", "test": "and"}.get(name, name), left, right, size)
            if name == "cmp":
                self._events.append(Compares(left, right))
            subtracts = name in ("cmp", "sub")
            path.flags = _Comparison(left, right, size) if subtracts else _Comparison(result, Value(None), size)
            if name not in ("cmp", "test"):
                self._write(path, operands[0], result)
        else:
            path.flags = None
            for register in instruction.regs_access()[1]:
                path.registers[self._register(register)] = None
            if operands:
                self._write(path, operands[0], None)

    def _sign_extended(self, path: _Path, operand: Any) -> Value | None:
        if operand.type != X86_OP_REG and operand.mem.index and operand.size == 4:
            address = self._address(path, operand)
            if address and address.symbol == FILE:  # an entry of a switch's jump table
                return Value(None, int.from_bytes(self._elf.read(address.offset, 4), "little", signed=True))
        return _extend(self._read(path, operand), operand.size)

    def _register(self, number: int) -> str:
        name: str = self._decoder.reg_name(number)
        return _REGISTERS.get(name, name)

    def _address(self, path: _Path, operand: Any) -> Value | None:
        memory = operand.mem
        if memory.segment:
            return None
        address: Value | None = Value(None, memory.disp)
        if memory.base:
            base = self._register(memory.base)
            address = _add(address, Value(FILE, path.address) if base == "rip" else path.registers.get(base))
        if memory.index:
            index = path.registers.get(self._register(memory.index))
            address = _add(address, _operate("imul", index, Value(None, memory.scale), 8))
        return address

    def _read(self, path: _Path, operand: Any) -> Value | None:
        if operand.type == X86_OP_IMM:
            return Value(None, operand.imm)
        if operand.type == X86_OP_REG:
            return _truncate(path.registers.get(self._register(operand.reg)), operand.size)
        address = self._address(path, operand)
        if address is None or _depth(address) == _MAX_LOADS:
            return None
        if address.symbol == "stack":
            return _truncate(path.stack.get(address), operand.size)
        if address == _HANDLE_POINTER:
            return self._handle
        if address.symbol is None:
            if abs(address.offset) < 1 << 16:  # through the null pointer that a bad handle gives
                raise _DeadEnd
            address = Value(FILE, address.offset)  # a program that is not position independent
        self._events.append(Reads(address))
        return Value(Load(address))

    def _write(self, path: _Path, operand: Any, value: Value | None) -> None:
        value = _truncate(value, operand.size)
        if operand.type == X86_OP_REG:
            path.registers[self._register(operand.reg)] = value
        elif operand.type != X86_OP_IMM and (address := self._address(path, operand)):
            if address == _OUT:
                if value and isinstance(value.symbol, Load | Equals) and not value.offset:
                    self._events.append(Answer(value.symbol, path.conditions))
                if not (self._passes_calls and value == Value(None)):  # It may clear out before it checks.
                    raise _DeadEnd
            if address.symbol == "stack":
                path.stack[address] = value


def _gets_place(path: _Path) -> bool:
    """Only a function that is given a place for the answer can have it. The others lock, log or report errors."""
    place = path.registers.get("rsi")
    return place is not None and place.symbol in (_OUT.symbol, "stack") and len(path.returns) < _MAX_CALL_DEPTH


def _gets_both(path: _Path) -> bool:
    given = {path.registers.get("rdi"), path.registers.get("rsi")}
    return given == {HANDLE, _OUT} and len(path.returns) < _MAX_CALL_DEPTH


def _gets_object(path: _Path) -> bool:
    first = path.registers.get("rdi")
    return first is not None and isinstance(first.symbol, Load) and len(path.returns) < _MAX_OBJECT_CALL_DEPTH


def _nearest(answers: set[Load | Equals]) -> Load | Equals | None:
    """Special kinds of object, such as MPICH's thread communicators, keep their answer behind a further pointer."""
    depths = {answer: _depth(Value(answer)) for answer in answers}
    nearest = [answer for answer in answers if depths[answer] == min(depths.values())]
    return nearest[0] if len(nearest) == 1 else None


def _depth(value: Value) -> int:
    return 1 + _depth(value.symbol.address) if isinstance(value.symbol, Load) else 0


def _truncate(value: Value | None, size: int) -> Value | None:
    return Value(None, value.offset % (1 << 8 * size)) if value and value.symbol is None else value


def _signed(number: int, size: int) -> int:
    half = 1 << 8 * size - 1
    return (number + half) % (2 * half) - half


def _extend(value: Value | None, size: int) -> Value | None:
    return Value(None, _signed(value.offset, size)) if value and value.symbol is None else value


def _add(left: Value | None, right: Value | None) -> Value | None:
    if left is None or right is None or (left.symbol and right.symbol):
        return None
    return Value(left.symbol or right.symbol, _signed(left.offset + right.offset, 8))


def _operate(name: str, left: Value | None, right: Value | None, size: int) -> Value | None:
    if name == "imul" and Value(None) in (left, right):
        return Value(None)
    if name == "add":
        return _add(left, right)
    if left is None or right is None or right.symbol:
        return None
    if name == "sub":
        return _add(left, Value(None, -right.offset))
    if name == "imul" and right.offset == 1:
        return left
    if left.symbol:
        return None
    if name == "imul":
        return Value(None, left.offset * right.offset)
    if name == "sar":
        return Value(None, _signed(left.offset, size) >> (right.offset & 63))
    return Value(None, _ARITHMETIC[name](left.offset, right.offset))


def _equality(flags: _Comparison | None) -> Value | None:
    match flags:
        case _Comparison(Value(Load() as load, 0), Value(None, constant)):
            return Value(Equals(load, constant))
    return None


def _decide(condition: str, flags: _Comparison | None) -> bool | None:
    """Whether a condition code holds, or None if that depends on what is in memory."""
    match flags:
        case _Comparison(Value(None, left), Value(None, right), size):
            if condition in _UNSIGNED:
                return _SIGNED[_UNSIGNED[condition]](left % (1 << 8 * size), right % (1 << 8 * size))
            if condition in _SIGNED:
                return _SIGNED[condition](_signed(left, size), _signed(right, size))
    return None
