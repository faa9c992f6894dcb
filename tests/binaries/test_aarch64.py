"""The aarch64 decoder against a disassembler and an emulator, on random instructions."""

import random
from collections import Counter

import capstone
import unicorn
from unicorn import arm64_const as arm

from ebpf_trace.binaries.aarch64 import operations as does
from ebpf_trace.binaries.aarch64.instructions import Instruction

CODE, DATA, DATA_BYTES = 0x4000_0000, 0x10_0000, 0x4_0000
REGISTERS = {f"x{number}": getattr(arm, f"UC_ARM64_REG_X{number}") for number in range(31)}
REGISTERS["sp"] = arm.UC_ARM64_REG_SP
DISASSEMBLER = capstone.Cs(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM)


def valid(seed, count, *groups):
    """Instructions with their mnemonics and operands. A group is the mask and the value of the bits that are fixed."""
    rng = random.Random(seed)
    for _ in range(count):
        mask, value = rng.choice(groups)
        word = rng.getrandbits(32) & ~mask | value
        for _, _, mnemonic, operands in DISASSEMBLER.disasm_lite(word.to_bytes(4, "little"), CODE):
            yield Instruction(CODE, word), mnemonic, operands


def test_branches_are_told_apart_and_lead_where_the_disassembler_says():
    through_registers = [(0xFF9FFC1F, 0xD61F0000), (0xFE9FF800, 0xD61F0800), (0xFFFFFBFF, 0xD65F0BFF)]
    seen = set()
    for each, mnemonic, operands in valid(1, 6000, (0, 0), (0x1C000000, 0x14000000), *through_registers):
        is_conditional = mnemonic.startswith(("b.", "bc.")) or mnemonic in ("cbz", "cbnz", "tbz", "tbnz")
        always_jumps = mnemonic in ("b", "br") or mnemonic.startswith("bra")
        expected = (is_conditional or always_jumps, always_jumps, mnemonic.startswith("bl"), mnemonic.startswith("ret"))
        assert (each.is_jump, each.always_jumps, each.is_call, each.is_return) == expected, (mnemonic, operands)
        is_direct = is_conditional or mnemonic in ("b", "bl")
        assert each.target == (int(operands.rpartition("#")[2], 0) if is_direct else None), (mnemonic, operands)
        seen.add(mnemonic)
    assert seen >= {"b", "bl", "br", "blr", "braa", "ret", "retaa", "cbz", "tbnz", "b.eq"}


def predicted(instruction, registers, memory):
    """The registers after it, with None for those that are not known, and what it may store in each byte."""
    registers, stored = dict(registers), {}

    def value(operand):
        return registers.get(operand) if isinstance(operand, str) else operand

    def compute(operator, left, right, size):
        return None if None in (value(left), value(right)) else does.computed(operator, value(left), value(right), size)

    for operation in instruction.operations:
        match operation:
            case does.Compare():
                pass
            case does.Store(source, base, offset, size):
                at, known = compute("add", base, offset, 8), value(source)
                stored |= {at + index: known and known >> 8 * index & 255 for index in range(size)}
            case does.Move(to, source, size):
                registers[to] = compute("add", source, 0, size)
            case does.Locate(to, address):
                registers[to] = address % 2**64
            case does.Compute(to, operator, left, right, size):
                registers[to] = compute(operator, left, right, size)
            case does.Load(to, base, offset, size, is_signed):
                at = compute("add", base, offset, 8) - DATA
                registers[to] = int.from_bytes(memory[at : at + size], "little", signed=is_signed) % 2**64
            case does.Select(to, condition, chosen, otherwise, size):
                holds = condition in ("ne", "b", "ns", "no", "be", "ge", "g", "always")  # Every flag is clear.
                registers[to] = compute("add", chosen if holds else otherwise, 0, size)
            case does.Forget(to):
                registers[to] = None
    return registers, stored


def test_what_is_said_of_registers_and_memory_is_what_an_emulator_does():
    rng, checked = random.Random(2), Counter()
    memory = rng.randbytes(DATA_BYTES)
    cpu = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM)
    cpu.mem_map(CODE, 4096)
    cpu.mem_map(DATA, DATA_BYTES)
    cpu.mem_write(DATA, memory)
    writes = []
    cpu.hook_add(unicorn.UC_HOOK_MEM_WRITE, lambda _, __, at, size, *___: writes.extend(range(at, at + size)))
    groups = [(0x1C000000, 0x10000000), (0x0E000000, 0x0A000000), (0x0A000000, 0x08000000), (0x0E000000, 0x0E000000)]
    for each, mnemonic, operands in valid(3, 5000, *groups):
        has_address = "[" in operands
        before = {
            name: DATA + DATA_BYTES // 2 + 16 * rng.randrange(64) if has_address else rng.getrandbits(64)
            for name in REGISTERS
        }
        if each.word & 0x3B200C00 == 0x38200800 and each.word >> 16 & 31 < 31:
            before[f"x{each.word >> 16 & 31}"] = rng.randrange(64)  # an index
        for name, number in REGISTERS.items():
            cpu.reg_write(number, before[name])
        cpu.reg_write(arm.UC_ARM64_REG_NZCV, 0)
        cpu.mem_write(CODE, each.word.to_bytes(4, "little"))
        cpu.ctl_remove_cache(CODE, CODE + 4)
        writes.clear()
        try:
            cpu.emu_start(CODE, CODE + 4)
        except unicorn.UcError:  # It is from a later extension, or its address is not mapped.
            continue
        finally:
            written = {at: cpu.mem_read(at, 1)[0] for at in writes if 0 <= at - DATA < DATA_BYTES}
            for at in written:
                cpu.mem_write(at, memory[at - DATA : at - DATA + 1])
        after, stored = predicted(each, before, memory)
        # A load that extends a sign to only 32 bits is described as if it extended it to 64.
        mask = 2**32 - 1 if mnemonic.startswith("ld") and "rs" in mnemonic and operands[0] == "w" else 2**64 - 1
        for name, number in REGISTERS.items():
            assert after[name] is None or not (after[name] ^ cpu.reg_read(number)) & mask, (mnemonic, operands, name)
        assert all(stored.get(at, -1) in (None, byte) for at, byte in written.items()), (mnemonic, operands)
        checked[mnemonic] += all(after[name] is not None for name in REGISTERS)
    common = ("add", "sub", "and", "orr", "movk", "adrp", "ubfx", "csel", "madd", "ldr", "ldp", "ldrsw", "str", "stp")
    assert all(checked[mnemonic] for mnemonic in common), checked
