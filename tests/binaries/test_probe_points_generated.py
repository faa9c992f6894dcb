"""Generated functions are assembled, stripped and run in an emulator, which judges every chosen probe point."""

import os
import random
import subprocess
from collections import Counter
from dataclasses import dataclass

import pytest
import unicorn
from unicorn import x86_const as x86

from ebpf_trace.binaries.probe_points import Chooser

ARGUMENTS = (x86.UC_X86_REG_RDI, x86.UC_X86_REG_RSI, x86.UC_X86_REG_RDX, x86.UC_X86_REG_RCX)
ARGUMENTS += (x86.UC_X86_REG_R8, x86.UC_X86_REG_R9)
DATA, STACK, CALLER = 0x1000_0000, 0x2000_8000, 0x3000_0000

# r15 points at data, r14 counts turns of a loop, and r13 picks a way out.
PROLOGUE = [
    *["endbr64", "nop", "xchg ax, ax", "nop dword ptr [rax]", ".byte 0x0f, 0x1f, 0x44, 0, 0"],
    *["mov eax, edi", "mov r10, rsi", "mov edi, 7", "mov sil, 9", "inc ch", "not r8w", "xor r9d, r9d", "neg rdx"],
    *["movsxd rcx, edi", "lea rsi, [rdi + 8]", "sete dl", "cmovne r8, rax", "shl edi, 3", "bswap r9", "add rsi, 1"],
    *["cqo", "mul rsi", "xchg rax, rdi", "xadd rax, rsi", "imul ecx, ecx, 3", "cpuid", "xchg r8, rax"],
    *["cmp dword ptr [r15], 3", "test edi, edi", "mov rax, [r15]", "mov rdx, [rsp + 8]", "movq xmm0, rdi"],
    *["movq rsi, xmm1", "mov [r15], rdi", "add qword ptr [r15], 1", "lock inc dword ptr [r15]", "setne [r15]"],
    *["movups [r15], xmm0", "mov [rsp + 2048], rdi", "call helper", "jmp 1f; 1:", "jo 1f; 1:", "mov rax, rsp"],
    *["lock cmpxchg [r15], edx; jne 1f; 1:", "xchg [r15], esi; js 1f; 1:", "lock xadd [r15], ecx; jo 1f; 1:"],
    *["mov [r15], eax; je 1f; 1:", "lock dec dword ptr [r15]; jne 1f; 1:"],
]
STACK_MOVES = {"push rbx": 8, "push r12": 8, "push rdi": 8, "push 5": 8, "sub rsp, 24": 24, "add rsp, -128": 128}
STACK_MOVES |= {"lea rsp, [rsp - 16]": 16, "push bx": 2}


def generate(name: str, rng: random.Random) -> str:
    """A prologue, perhaps a loop back into it from somewhere, and a few ways out."""
    lines, depths = [], [0]
    for index in range(rng.randint(0, 6)):
        text = rng.choice(list(STACK_MOVES) if rng.random() < 0.3 else PROLOGUE)
        depths.append(depths[-1] + STACK_MOVES.get(text, 0))
        lines += [f".L{name}_{index}: {text}", f".cfi_def_cfa_offset {8 + depths[-1]}"]
    depth = depths[-1]
    lines.append(f".L{name}_{len(depths) - 1}:")

    def leave(last: str, to_depth: int = 0) -> str:
        down = f"lea rsp, [rsp + {depth - to_depth}]; .cfi_def_cfa_offset {8 + to_depth}"
        return f"{down}; {last}; .cfi_def_cfa_offset {8 + depth}"

    cold, data = [], []
    head = rng.randrange(len(depths))
    back = leave(f"jmp .L{name}_{head}", depths[head])
    loop = rng.choice(("none", "none", "short", "long", "longer", "cold", "table"))
    if loop != "none":
        lines += ["dec r14", f"js .L{name}_out"]
    if loop == "cold":
        lines.append(f"jmp .L{name}_again")
        cold.append(f".L{name}_again: {back}")
    elif loop == "table":
        switch = f"lea r10, [rip + .L{name}_loop]; movsxd r11, dword ptr [r10]; add r11, r10; jmp r11"
        lines.append(leave(switch, depths[head]))
        data.append(f".L{name}_loop: .long .L{name}_{head} - .L{name}_loop, 0")
    elif loop != "none":
        padding = {"short": 0, "long": 200, "longer": rng.randint(2000, 2100)}[loop]
        lines += [f"jmp 1f; .fill {padding}, 1, 0xcc; 1:", back]

    lines.append(f".L{name}_out:")
    kinds = [rng.choice(("ret", "ret", "rep ret", "cold", "jmp helper", "jmp [rip + pointer]")) for _ in range(3)]
    if rng.random() < 0.3:
        lines.append(f"lea r10, [rip + .L{name}_ways]; movsxd r11, dword ptr [r10 + 4 * r13]; add r11, r10; jmp r11")
        data.append(
            f".L{name}_ways: .long " + ", ".join(f".L{name}_way{way} - .L{name}_ways" for way in range(3)) + ", 0"
        )
    else:
        lines += [f"cmp r13, {way}; je .L{name}_way{way}" for way in range(3)] + ["ud2"]
    for way, kind in enumerate(kinds):
        (cold if kind == "cold" else lines).append(f".L{name}_way{way}: {leave('ret' if kind == 'cold' else kind)}")

    parts = [f".text; .globl {name}; .type {name}, @function; {name}: .cfi_startproc", *lines]
    parts.append(f".cfi_endproc; .size {name}, . - {name}")
    if cold:
        parts += [f".section .text.unlikely; .cfi_startproc; .cfi_def_cfa_offset {8 + depth}", *cold, ".cfi_endproc"]
    return "\n".join([*parts, ".section .rodata", *data, ""])


@dataclass
class Step:
    address: int
    sp_delta: int
    arguments: list[int]
    stores_before: int  # other than to the function's own frame


class Machine:
    def __init__(self, elf):
        self.cpu = unicorn.Uc(unicorn.UC_ARCH_X86, unicorn.UC_MODE_64)
        for address, size in ((0x400000, 1 << 22), (DATA, 4096), (STACK - 0x8000, 0x9000), (CALLER, 4096)):
            self.cpu.mem_map(address, size)
        for address in (elf.text_range[0], elf.objects["constants"].address):
            self.cpu.mem_write(address, elf.read(address, 1 << 22))
        self.cpu.hook_add(unicorn.UC_HOOK_CODE, self._step)
        self.cpu.hook_add(unicorn.UC_HOOK_MEM_WRITE, self._store)

    def call(self, address: int, way: int) -> list[Step]:
        self.steps, self.stores = [], 0
        self.cpu.mem_write(STACK, CALLER.to_bytes(8, "little"))
        values = {register: 0x0123456789ABCDEF + 0x0101 * index for index, register in enumerate(ARGUMENTS)}
        values |= {x86.UC_X86_REG_RSP: STACK, x86.UC_X86_REG_R15: DATA, x86.UC_X86_REG_R14: 2, x86.UC_X86_REG_R13: way}
        for register, value in values.items():
            self.cpu.reg_write(register, value)
        self.cpu.emu_start(address, CALLER)
        return self.steps

    def _step(self, cpu, address, size, _):
        arguments = [cpu.reg_read(register) for register in ARGUMENTS]
        self.steps.append(Step(address, STACK - cpu.reg_read(x86.UC_X86_REG_RSP), arguments, self.stores))

    def _store(self, cpu, access, address, size, value, _):
        self.stores += not cpu.reg_read(x86.UC_X86_REG_RSP) - 8 <= address < STACK


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_ROUNDS", 100)) // 100))
def test_probe_points_stand_for_the_entry_and_the_exits(build, load, tmp_path, seed):
    rng = random.Random(seed)
    sources = {f"f{index}": generate(f"f{index}", rng) for index in range(300)}
    opening = ".intel_syntax noprefix; .text; helper: .cfi_startproc; ret; .cfi_endproc\n"
    opening += ".section .rodata; .type constants, @object; constants: pointer: .quad helper\n"
    (tmp_path / "generated.S").write_text(opening + "".join(sources.values()))
    program = build(tmp_path / "generated.S", "-nostdlib", "-static", "-Wl,--eh-frame-hdr,-e,f0,-z,noexecstack")
    subprocess.run(["strip", program, "-o", tmp_path / "stripped"], check=True)
    elf = load(program)
    machine, chooser = Machine(elf), Chooser(load(tmp_path / "stripped"))

    tally = Counter()
    for name, source in sources.items():
        address, size, _ = elf.functions[name]
        wanted = frozenset(rng.sample(range(6), rng.choice((0, 2, 6))))
        points, ways = chooser.choose(address, size, wanted), chooser.ways_out(address, size)
        if points is None:
            continue
        late = chooser.choose(address, size, frozenset(), late=True)
        tally.update(late=late != chooser.choose(address, size, frozenset()))
        assert late.fast.sp_delta == 0, source
        tally.update(later=points.fast.address > address, loops=not points.countable, ways=ways is not None)
        tally.update(deep=bool(points.spare and points.spare.sp_delta), exits=chooser.exits(address, size) is not None)
        assert points.fast.sp_delta == 0 and points.fast != points.spare, source
        for way in range(3):
            steps = machine.call(address, way)
            assert points.countable == (sum(step.address == address for step in steps) == 1), source
            if not points.countable:
                continue
            for point in filter(None, (points.fast, points.spare)):
                hits = [step for step in steps if step.address == point.address]
                assert [(hit.sp_delta, hit.stores_before) for hit in hits] == [(point.sp_delta, 0)], source
                assert all(hits[0].arguments[index] == steps[0].arguments[index] for index in wanted), source
            for point in filter(None, (late.fast, late.spare)):
                assert [step.sp_delta for step in steps if step.address == point.address] == [point.sp_delta], source
            if ways is not None:
                places = {*ways.returns, *ways.tail_calls}
                # `helper` is called as well as jumped to. The probes tell the two apart by the stack pointer.
                hits = [step for step in steps if step.address in places and step.sp_delta == 0]
                assert points.fast.address not in places, source
                assert hits, source
                assert hits[0].address in ways.tail_calls or hits == steps[-1:], source
    assert min(tally.values()) >= 15, tally
