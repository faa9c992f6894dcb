"""What x86-64 instructions do to the paths through a getter, and two simpler readings of code."""

import re
from typing import Any

from capstone import CS_ARCH_X86, CS_MODE_64, Cs
from capstone.x86 import X86_OP_IMM, X86_OP_MEM, X86_OP_REG

from ebpf_trace.abi.paths import DeadEnd, Path, Walk
from ebpf_trace.abi.values import (
    ARITHMETIC,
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
from ebpf_trace.binaries.x86 import instructions as x86

_DECODER = Cs(CS_ARCH_X86, CS_MODE_64)
_DECODER.detail = True
_REGISTERS = {
    name: names[0]
    for names in (
        *((f"r{x}x", f"e{x}x", f"{x}x", f"{x}l") for x in "abcd"),
        *((f"r{x}", f"e{x}", x, f"{x}l") for x in ("si", "di", "bp", "sp")),
        *((f"r{n}", f"r{n}d", f"r{n}w", f"r{n}b") for n in range(8, 16)),
    )
    for name in names
}
_OPERANDS = re.compile(r"[er]ax, (?:[dq]word ptr )?\[(rdi|rax)(?: \+ (0x[0-9a-f]+|\d))?\]")


class GetterWalk(Walk):
    result = "rax"

    def _decode(self, address: int) -> Any:
        return next(_DECODER.disasm(self._elf.read(address, x86.MAX_INSTRUCTION_BYTES), address, 1), None)

    def _run(self, path: Path, instruction: Any) -> None:
        name = instruction.mnemonic.rpartition(" ")[2]  # without a notrack or bnd prefix
        path.address += instruction.size
        if name.startswith("j") or name in ("call", "ret", "ud2", "int3", "hlt"):
            self._branch(path, name, instruction.operands)
        elif name.startswith("cmov"):
            holds = decide(name[4:], path.flags)
            if holds is None:
                self.paths.append(path.fork(path.address))
            if holds is not False:
                self._write(path, instruction.operands[0], self._read(path, instruction.operands[1]))
        elif name in ("push", "pop"):
            self._push_or_pop(path, name, instruction.operands[0])
        elif name not in ("nop", "endbr64"):
            self._compute(path, name, instruction)

    def _branch(self, path: Path, name: str, operands: Any) -> None:
        if name == "ret":
            self._return(path)
        elif not operands:
            raise DeadEnd
        elif name == "call":
            self._call(path, self._read(path, operands[0]))
        else:
            self._jump(path, self._read(path, operands[0]), "always" if name == "jmp" else name[1:], path.flags)

    def _push_or_pop(self, path: Path, name: str, operand: Any) -> None:
        top = path.registers["rsp"]
        if top is None:
            raise DeadEnd
        moved = Value(top.symbol, top.offset + (8 if name == "pop" else -8))
        if name == "pop":
            self._write(path, operand, path.stack.get(top))
        else:
            path.stack[moved] = self._read(path, operand)
        path.registers["rsp"] = moved

    def _compute(self, path: Path, name: str, instruction: Any) -> None:
        operands = instruction.operands
        if name == "lea":
            self._write(path, operands[0], self._address(path, operands[1]))
        elif name in ("mov", "movabs", "movzx"):
            self._write(path, operands[0], self._read(path, operands[1]))
        elif name in ("movsx", "movsxd"):
            self._write(path, operands[0], self._sign_extended(path, operands[1]))
        elif name == "cdqe":
            path.registers["rax"] = extend(path.registers.get("rax"), 4)
        elif name == "sete":
            self._write(path, operands[0], equality(path.flags))
        elif name in ("cmp", "test", "add", "sub", "imul", "sar", *ARITHMETIC) and len(operands) > 1:
            left, right = (self._read(path, operand) for operand in operands[-2:])
            size = operands[0].size
            same = operands[-2].type == operands[-1].type == X86_OP_REG and operands[-2].reg == operands[-1].reg
            if same and name in ("xor", "test"):
                result = Value(None) if name == "xor" else left
            else:
                result = operate({"cmp": "sub", "test": "and"}.get(name, name), left, right, size)
            if name == "cmp":
                self.events.append(Compares(left, right))
            subtracts = name in ("cmp", "sub")
            path.flags = Comparison(left, right, size) if subtracts else Comparison(result, Value(None), size)
            if name not in ("cmp", "test"):
                self._write(path, operands[0], result)
        else:
            path.flags = None
            for register in instruction.regs_access()[1]:
                path.registers[self._register(register)] = None
            if operands:
                self._write(path, operands[0], None)

    def _sign_extended(self, path: Path, operand: Any) -> Value | None:
        if operand.type != X86_OP_REG and operand.mem.index and operand.size == 4:
            address = self._address(path, operand)
            if address and address.symbol == FILE:  # an entry of a switch's jump table
                return Value(None, int.from_bytes(self._elf.read(address.offset, 4), "little", signed=True))
        return extend(self._read(path, operand), operand.size)

    def _register(self, number: int) -> str:
        name: str = _DECODER.reg_name(number)
        return _REGISTERS.get(name, name)

    def _address(self, path: Path, operand: Any) -> Value | None:
        memory = operand.mem
        if memory.segment:
            return None
        address: Value | None = Value(None, memory.disp)
        if memory.base:
            base = self._register(memory.base)
            address = add(address, Value(FILE, path.address) if base == "rip" else path.registers.get(base))
        if memory.index:
            index = path.registers.get(self._register(memory.index))
            address = add(address, operate("imul", index, Value(None, memory.scale), 8))
        return address

    def _read(self, path: Path, operand: Any) -> Value | None:
        if operand.type == X86_OP_IMM:
            return Value(None, operand.imm)
        if operand.type == X86_OP_REG:
            return truncate(path.registers.get(self._register(operand.reg)), operand.size)
        return self._load(path, self._address(path, operand), operand.size)

    def _write(self, path: Path, operand: Any, value: Value | None) -> None:
        value = truncate(value, operand.size)
        if operand.type == X86_OP_REG:
            path.registers[self._register(operand.reg)] = value
        elif operand.type != X86_OP_IMM:
            self._store(path, self._address(path, operand), value)


def straight_steps(code: bytes, address: int) -> list[tuple[str, int]]:
    """The loads and additions that lead from `this` to a getter's result. Empty unless it does nothing else.

    A branch is taken to lead to an error.
    """
    steps: list[tuple[str, int]] = []
    for each in x86.disassemble(code, address):
        found = _OPERANDS.fullmatch(each.operands)
        if each.mnemonic == "ret":
            return steps
        if each.mnemonic in ("mov", "lea") and found and (found[1] == "rax") == bool(steps):
            steps.append(("load" if each.mnemonic == "mov" else "add", int(found[2] or "0", 0)))
        elif each.mnemonic == "add" and steps and re.fullmatch(r"rax, (0x[0-9a-f]+|\d)", each.operands):
            steps.append(("add", int(each.operands[5:], 0)))
        elif each.mnemonic not in ("endbr64", "cmp", "test", "je"):
            break
    return []


def counted_arrays(code: bytes, address: int) -> set[int]:
    """The offsets of the arrays of 64-bit counters to whose elements the code atomically adds 1."""
    added: dict[int, int] = {}
    offsets = set()
    for each in _DECODER.disasm(code, address):
        kinds = [operand.type for operand in each.operands]
        if each.mnemonic == "lock add" and kinds == [X86_OP_MEM, X86_OP_IMM]:
            target, amount = each.operands
            if (target.size, target.mem.scale, amount.imm) == (8, 8, 1):
                # The compiler puts the array's offset in the displacement, or adds it to the index.
                offsets.add(target.mem.disp + 8 * added.get(target.mem.index, 0))
        elif each.mnemonic == "add" and kinds == [X86_OP_REG, X86_OP_IMM]:
            added[each.operands[0].reg] = each.operands[1].imm
        elif kinds[:1] == [X86_OP_REG]:
            added.pop(each.operands[0].reg, None)
    return offsets
