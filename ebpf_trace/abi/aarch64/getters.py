"""What aarch64 instructions do to the paths through a getter, and a simpler reading of one."""

from ebpf_trace.abi.paths import DeadEnd, Path, Walk
from ebpf_trace.abi.values import (
    FILE,
    Compares,
    Comparison,
    Value,
    add,
    decide,
    equality,
    extend,
    operate,
    truncate,
)
from ebpf_trace.binaries.aarch64 import operations as does
from ebpf_trace.binaries.aarch64.instructions import Instruction, disassemble

_SWITCH_BYTES = 20
"""From the load of a jump table's entry to the end of the jump."""


class GetterWalk(Walk):
    result = "x0"

    def _decode(self, address: int) -> Instruction | None:
        return next(disassemble(self._elf.read(address, 4), address), None)

    def _run(self, path: Path, instruction: Instruction) -> None:
        path.address = instruction.end
        if instruction.is_trap:
            raise DeadEnd
        if instruction.is_return:
            self._return(path)
        elif instruction.is_call or instruction.is_jump:
            self._branch(path, instruction)
        for operation in instruction.operations:
            self._apply(path, operation)

    def _branch(self, path: Path, instruction: Instruction) -> None:
        direct = instruction.target
        target = path.registers.get(instruction.target_register) if direct is None else Value(FILE, direct)
        if instruction.is_call:
            self._call(path, target)
        elif test := instruction.test:
            before = path.flags
            for operation in test.flags:
                self._apply(path, operation)
            flags, path.flags = path.flags, before
            self._jump(path, target, test.condition, flags)
        else:
            self._jump(path, target, "always", None)

    def _apply(self, path: Path, operation: does.Operation) -> None:
        def read(operand: does.Operand | None, size: int = 8) -> Value | None:
            if isinstance(operand, int):
                return truncate(Value(None, operand), size)
            return truncate(path.registers.get(operand or ""), size)

        match operation:
            case does.Move(to, source, size):
                path.registers[to] = read(source, size)
            case does.Locate(to, address):
                path.registers[to] = Value(FILE, address)
            case does.Compute(to, operator, left, right, size):
                path.registers[to] = _computed(operator, read(left), read(right), size)
            case does.Select(to, condition, chosen, otherwise, size):
                self._select(path, to, condition, read(chosen, size), read(otherwise, size))
            case does.Load(to, base, offset, size, is_signed):
                at = add(read(base), Value(None, offset))
                value = self._table_entry(path, at, size) if base == does.INDEXED else None
                value = value or self._load(path, at, size)
                path.registers[to] = extend(value, size) if is_signed else value
            case does.Store(source, base, offset, size):
                self._store(path, add(read(base), Value(None, offset)), read(source, size))
            case does.Compare(left, right, size, condition, otherwise):
                holds = decide(condition, path.flags)
                compared = [read(each, size) for each in ((left, right) if holds is not False else otherwise)]
                self.events.append(Compares(*compared))
                path.flags = None if holds is None else Comparison(compared[0], compared[1], size)
            case does.Forget(does.FLAGS):
                path.flags = None
            case does.Forget(to):
                path.registers[to] = None

    def _select(self, path: Path, to: str, condition: str, chosen: Value | None, otherwise: Value | None) -> None:
        holds = decide(condition, path.flags)
        if holds is None and (condition, chosen, otherwise) == ("ne", Value(None), Value(None, 1)):  # cset eq
            path.registers[to] = equality(path.flags)
            return
        if holds is None:
            self.paths.append(other := path.fork(path.address))
            other.registers[to] = otherwise
        path.registers[to] = otherwise if holds is False else chosen

    def _table_entry(self, path: Path, address: Value | None, size: int) -> Value | None:
        """What an indexed load gives, if it is from a switch's jump table."""
        if address and address.symbol == FILE and size < 8 and self._elf.is_loaded(address.offset):
            following = disassemble(self._elf.read(path.address, _SWITCH_BYTES), path.address)
            jump = next((each for each in following if each.is_jump or each.is_call or each.is_return), None)
            if jump and jump.always_jumps and jump.target is None:
                return Value(None, int.from_bytes(self._elf.read(address.offset, size), "little"))
        return None


def _computed(operator: str, left: Value | None, right: Value | None, size: int) -> Value | None:
    if left and right and not (left.symbol or right.symbol):
        return Value(None, does.computed(operator, left.offset, right.offset, size))
    if operator in ("sxt", "uxt"):  # As for x86-64, a value from memory has no width.
        return left
    return operate(operator, left, right, size)


def straight_steps(code: bytes, address: int) -> list[tuple[str, int]]:
    """The loads and additions that lead from `this` to a getter's result. Empty unless it does nothing else.

    A branch is taken to lead to an error.
    """
    steps: dict[str, list[tuple[str, int]]] = {"x0": []}
    for each in disassemble(code, address):
        if each.is_return:
            return steps.get("x0", [])
        if each.is_call or each.always_jumps:
            break
        for operation in each.operations:
            match operation:
                case does.Load(to, base, offset) if base in steps:
                    steps[to] = _then(steps[base], "load", offset)
                case does.Compute(to, "add", str(base), int(offset)) if base in steps:
                    steps[to] = _then(steps[base], "add", offset)
                case does.Move(to, str(source)) if source in steps:
                    steps[to] = steps[source]
                case _:
                    steps.pop(does.written(operation) or "", None)
    return []


def _then(steps: list[tuple[str, int]], kind: str, offset: int) -> list[tuple[str, int]]:
    """An addition is folded into the step after it."""
    if steps and steps[-1][0] == "add":
        return [*steps[:-1], (kind, steps[-1][1] + offset)]
    return [*steps, (kind, offset)]
