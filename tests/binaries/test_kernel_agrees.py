"""What the chooser and the risk rules believe about uprobes, put to the running kernel."""

import os
import resource
import shutil
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from ebpf_trace.binaries.probe_points import Chooser
from ebpf_trace.binaries.x86 import instructions as x86
from ebpf_trace.kernel import bpf
from tests.binaries.tiny_elf import CODE_ADDRESS, tiny_elf

pytestmark = pytest.mark.kernel

RETURN_ZERO = struct.pack("<QQ", 0xB7, 0x95)
# The kernel looks at an instruction only once a process maps it.
MAPPER = "import mmap, sys; f = open(sys.argv[1]); m = mmap.mmap(f.fileno(), 0, mmap.MAP_PRIVATE, 5); print(); input()"


@contextmanager
def probed(command, path, offsets, at_return=False) -> Iterator[subprocess.Popen]:
    """Runs a command, and probes it alone between its first line of output and its first of input."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
        process.stdout.readline()
        attach = bpf.AttachType.UPROBE_MULTI
        program, _ = bpf.load_program("nothing", RETURN_ZERO, bpf.ProgramType.PROBE, attach)
        with open(program, "rb", buffering=0), open(path, "rb") as file:
            places = [(offset, 0) for offset in offsets]
            with open(bpf.attach_uprobes(program, attach, file.fileno(), places, process.pid, at_return), "rb"):
                yield process


def accepts(path, offsets) -> bool:
    try:
        with probed([sys.executable, "-Suc", MAPPER, path], path, offsets) as process:
            with open(f"/proc/{process.pid}/maps") as maps:
                start = next(int(line.split("-")[0], 16) for line in maps if str(path) in line)
            with open(f"/proc/{process.pid}/mem", "rb") as memory:
                trapped = all(os.pread(memory.fileno(), 1, start + offset) == b"\xcc" for offset in offsets)
            process.communicate("\n")
            return trapped
    except OSError as error:
        assert error.errno == 524  # ENOTSUPP
        return False


@pytest.mark.parametrize("soname", ["libgomp.so.1", "libomp.so.5", "libmpi.so.40"])
def test_every_probe_point_of_a_real_library_is_accepted(load, library, tmp_path, soname):
    path = shutil.copy(library(soname), tmp_path)
    elf = load(path)
    chooser = Chooser(elf)
    addresses = set()
    for address, size, _ in set(elf.functions.values()):
        if points := chooser.choose(address, size, frozenset()):
            addresses.update(point.address for point in (points.fast, points.spare) if point)
        addresses.update(*chooser.ways_out(address, size) or ())
    assert len(addresses) > 500
    assert accepts(path, [elf.offset(address) for address in addresses])


def test_every_opcode_that_we_would_probe_is_accepted(load, tmp_path):
    prefixes = [bytes.fromhex(text) for text in ("", "66", "f3", "f2", "48", "41", "64", "3e", "f0", "c5f9", "6648")]
    opcodes = [escape + bytes([opcode]) for escape in (b"", b"\x0f", b"\x0f\x38") for opcode in range(256)]
    encodings = (prefix + opcode + modrm for prefix in prefixes for opcode in opcodes for modrm in (b"\x10", b"\xc1"))
    decoded = (next(x86.disassemble(encoding + bytes(10), 0), None) for encoding in encodings)
    chosen = sorted({instruction.code for instruction in decoded if instruction and instruction.can_be_probed})
    assert len(chosen) > 2000
    path = tmp_path / "opcodes"
    path.write_bytes(tiny_elf(b"".join(code.ljust(16, b"\x90") for code in [b"\xf0\xff\x07", *chosen])))
    first = load(path).offset(CODE_ADDRESS)
    locked, *others = (first + 16 * index for index in range(len(chosen) + 1))
    assert accepts(path, others)
    assert not accepts(path, [locked])


@pytest.mark.parametrize(
    ("way", "harmful"), [("throw", True), ("ucontext", True), ("cancel", True), ("backtrace", True), ("longjmp", False)]
)
def test_what_a_return_probe_harms_and_probes_on_the_exits_do_not(load, build, way, harmful):
    program = build("through_a_call.cc", "-pthread")
    elf = load(program)
    address, size, _ = elf.functions["probed"]
    points, exits = Chooser(elf).choose(address, size, frozenset()), Chooser(elf).exits(address, size)
    untraced = subprocess.run([program, way], input="\n", capture_output=True, text=True, check=True).stdout

    def unchanged(addresses, at_return):
        with probed([program, way], program, [elf.offset(at) for at in addresses], at_return) as process:
            return ("ready\n" + process.communicate("\n")[0], process.returncode) == (untraced, 0)

    assert unchanged([points.fast.address], at_return=True) != harmful
    assert unchanged([(points.spare or points.fast).address, *exits], at_return=False)
