"""A kernel that was looked up before the probes came is named from the driver's own object."""

import os
import struct

import pytest
from unicorn import UC_ARCH_X86, UC_HOOK_CODE, UC_HOOK_MEM_UNMAPPED, UC_MODE_64, Uc
from unicorn import x86_const as x86

from ebpf_trace.abi import gpu
from ebpf_trace.abi.layout import NameLayout
from ebpf_trace.binaries.elf.file import ElfFile
from tests.cuda import toolkit
from tests.gpu.doubles import driver, linked_to
from tests.harness import attached, running

HANDLE, OUT, STACK, END = (1 << 40) + 0x1000, (1 << 40) + 0x3000, (1 << 40) + 0x8000, 1 << 40


def layouts(path):
    with open(path, "rb") as file:
        return gpu.kernel_names(ElfFile(file.fileno()))


def emulated(elf, getter, handle):
    """Runs the driver's getter, which refuses to work without a GPU, with each of its checks passing."""
    machine = Uc(UC_ARCH_X86, UC_MODE_64)
    machine.mem_map(END, 0x10000)
    machine.mem_write(HANDLE, handle)
    machine.mem_write(STACK, struct.pack("=Q", END))

    def map_page(machine, access, address, *_):
        machine.mem_map(page := address & ~0xFFF, 0x1000)
        machine.mem_write(page, elf.read(page, 0x1000) if elf.is_code(address) else bytes(0x1000))
        return True

    def step(machine, address, size, _):
        code = elf.read(address, size)
        if code[0] == 0xE8:
            machine.reg_write(x86.UC_X86_REG_RAX, 0)
            machine.reg_write(x86.UC_X86_REG_RIP, address + size)
        elif code.startswith(b"\xff\x15"):
            slot = address + size + struct.unpack("=i", code[2:])[0]
            map_page(machine, None, slot)
            machine.mem_write(slot, struct.pack("=Q", elf.pointer_at(slot)))

    machine.hook_add(UC_HOOK_MEM_UNMAPPED, map_page)
    machine.hook_add(UC_HOOK_CODE, step)
    for register, value in ((x86.UC_X86_REG_RDI, OUT), (x86.UC_X86_REG_RSI, HANDLE), (x86.UC_X86_REG_RSP, STACK)):
        machine.reg_write(register, value)
    machine.emu_start(elf.c_functions[getter].address, END, count=1000)
    return struct.unpack("=Q", machine.mem_read(OUT, 8))[0]


def test_the_real_drivers_getters_find_a_name_where_the_layouts_say(libcuda):
    elf = ElfFile(fd := os.open(libcuda, os.O_RDONLY))
    try:
        for getter, layout in zip(("cuFuncGetName", "cuKernelGetName"), gpu.kernel_names(elf), strict=True):
            handle = bytearray(struct.pack("=Q", HANDLE + 0x800) * 512)
            struct.pack_into("=Q", handle, layout.name_at, 0xABCDEF)
            assert emulated(elf, getter, bytes(handle)) == 0
            struct.pack_into("=I", handle, layout.kind_at, layout.kind)
            assert emulated(elf, getter, bytes(handle)) == 0xABCDEF
    finally:
        os.close(fd)


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_another_layout_is_derived_as_well(build, level):
    found = layouts(build("gpu/driver_double.c", "-shared", "-fPIC", level))
    assert [(layout.name_at, layout.inner_at) for layout in found] == [(24, None)] * len(found) != []
    if level == "-O2":
        assert found == (NameLayout(24, None, 8, 7), NameLayout(24, None, 8, 9))


def test_a_driver_without_the_getters_has_no_layout(build):
    assert layouts(build("cuda_driver_double.c", f"-I{toolkit()}/include", "-shared", "-fPIC")) == ()


def late_launches(build, **env):
    with running(build("gpu/late_launches.c", *linked_to(driver(build))), env=env) as job:
        assert job.stdout.readline() == "ready\n"
        with attached("-p", job.pid, "--exact", "--lib", "cuda") as tracing:
            job.stdin.write("\n")
            return {kernel["calls"]: kernel["name"] for kernel in tracing.wait().process()["kernels"]}


@pytest.mark.kernel
def test_on_the_double_only_a_handle_of_the_right_kind_with_a_symbol_is_named(build):
    names = late_launches(build)
    assert names.pop(4).startswith("kernel 0x") and names.pop(5).startswith("kernel 0x")
    assert names == {1: "fresh", 2: "saxpy(int, float, float*, float*)", 3: "triton_fused_0", 6: "reused"}


@pytest.mark.kernel
def test_a_layout_that_a_look_up_contradicts_is_not_used(build):
    names = late_launches(build, DOUBLE_MISLEADS="something_else")
    assert names.pop(1) == "fresh"
    assert sum(names) == 20 and all(name.startswith("kernel 0x") for name in names.values())
