import re
import struct
import subprocess

import pytest
from elftools.elf.elffile import ELFFile

from ebpf_trace.binaries import effort
from ebpf_trace.binaries.elf.file import BadElf
from ebpf_trace.binaries.probe_points import Chooser, EntryPoints, ProbePoint
from ebpf_trace.binaries.x86 import jumps
from ebpf_trace.binaries.x86.epilogues import EarlyExit
from tests.binaries.tiny_elf import CODE_ADDRESS, tiny_elf

pytestmark = pytest.mark.standard

# The name of a function, its code, and the offsets expected of its fast and spare probe points. It reads argument 0.
CASES = {
    "pushes": ("push rbp; mov rbp, rsp; push rbx; pop rbx; pop rbp; ret", 0, 4),
    "after_endbr": ("endbr64; push rbx; pop rbx; ret", 4, 0),
    "like_libcuda": ("cmp dword ptr [rip], 0x321cba00; je 1f; 1: ret", 10, 0),
    "other_argument": ("xor esi, esi; push rbx; pop rbx; ret", 2, 0),
    "our_argument": ("xor edi, edi; push rbx; pop rbx; ret", 0, None),
    "stores": ("mov [rsi], eax; push rbx; pop rbx; ret", 0, None),
    "makes_room": ("sub rsp, 8; push rbx; pop rbx; pop rax; ret", 0, 4),
    "calls_next": ("endbr64; call 1f; 1: ret", 0, None),
    "calls_first": ("call 1f; 1: ret", None, None),
    "locks": ("lock inc dword ptr [rdi]; ret", None, None),
    "vex": ("vmovq xmm0, rsi; mov eax, 1; ret", 5, 10),
    "long_nop": (".byte 0x0f, 0x1f, 0x44, 0, 0; push rbx; pop rbx; ret", 5, 6),
    "prefixed_nop": ("xchg ax, ax; ret", 2, None),
    "loop_after_entry": ("endbr64; 1: dec esi; jne 1b; ret", 0, None),
    "second_entry": ("mov eax, 1; .type inner, @function; inner: push rbx; pop rbx; ret", 0, None),
    # The immediate holds the bytes of a jump to the push.
    "only_looks_like_a_jump": ("endbr64; push rbx; mov eax, 0xfceb; pop rbx; ret", 4, 0),
    "tail_called": ("endbr64; push rbx; pop rbx; ret", 4, 0),
    "tail_calls": ("test edi, edi; je 1f; jmp .Ltail_called; 1: ret", 2, 0),
    "spins": ("1: mov eax, [rdi]; test eax, eax; jne 1b; ret", 0, None),
    "empty": ("ret", 0, None),
    "shares_its_ret": ("push rbx; pop rbx; .type tail, @function; tail: ret", 0, 1),
    "falls_through": ("push rbx; pop rbx", 0, 1),
    "holds_data": ("push rbx; pop rbx; ret; .byte 0xc3", 0, 1),
}

# Likewise, for a function of which nothing is read, and whose probe point may come late.
LATE_CASES = {
    "takes_a_lock": ("xor eax, eax; lock cmpxchg [rdi], edx; jne 1f; 1: ret", 6, 0),
    "drops_a_lock": ("xor eax, eax; xchg [rdi], eax; test eax, eax; js 1f; 1: ret", 6, 0),
    "stores_and_leaves": ("mov [rdi], eax; jmp .Lempty", 0, None),
    "swaps_stacks": ("nop dword ptr [rax]; xchg [rdi], rsp; js 1f; 1: ret", 0, 3),
    "retries": ("endbr64; 1: lock xadd [rdi], eax; js 1b; ret", 0, None),
    "reads_a_clock": ("sub rsp, 24; call clock_gettime@plt; js 1f; 1: add rsp, 24; ret", 0, 9),
    "sleeps": ("sub rsp, 24; call sleep@plt; js 1f; 1: add rsp, 24; ret", 0, None),
}

# What follows the stack protector's jump, and what a probe on that jump must allow for.
EPILOGUES = {
    "drops_its_frame": ("add rsp, 24; pop rbx", (32, "rax", False)),
    "moves_an_int": ("add rsp, 24; mov eax, r9d; pop rbx", (32, "r9", True)),
    "moves_a_pointer": ("mov rax, rbx; add rsp, 24; pop rbx", (32, "rbx", False)),
    "moves_what_it_popped": ("add rsp, 24; pop rbx; mov rax, rbx", None),
    "computes_its_result": ("add rsp, 24; xor eax, eax; pop rbx", None),
    "is_joined": ("3: add rsp, 24; pop rbx", None),
}
PROTECTED = {
    name: f"push rbx; sub rsp, 24; test edi, edi; je 3f; {'' if name == 'is_joined' else '3:'} sub rdx, fs:0x28;"
    f"jne 2f; {epilogue}; ret; 2: call __stack_chk_fail@plt"
    for name, (epilogue, _) in EPILOGUES.items()
}
PROTECTED["jumps_elsewhere"] = PROTECTED["drops_its_frame"].replace("__stack_chk_fail", "sleep")

COMPILED = """
void rare(int) __attribute__((cold)), work(int), fail(void) __attribute__((noreturn));
int with_cold_part(int x) { work(x); if (x == 7) { rare(x); rare(2); return 5; } work(x + 1); return 1; }
int aborts(int x) { if (x) fail(); work(x); return 0; }
int switches(int x) {
    work(0);
    switch (x) {
    case 0: work(9); return 4; case 1: work(3); work(1); return 2; case 2: work(x); return 8;
    case 3: rare(5); return 11; case 4: work(6); work(x); return x; case 5: work(77); return 3;
    }
    return 0;
}
"""


@pytest.fixture(scope="module")
def cases(build, tmp_path_factory):
    source = tmp_path_factory.mktemp("points") / "cases.S"
    source.write_text(
        ".intel_syntax noprefix\n"
        + "".join(
            f".type {name}, @function; {name}: .L{name}: .cfi_startproc; {code}\n"
            f".cfi_endproc; .size {name}, . - {name}\n"
            for name, code in ({name: case[0] for name, case in (CASES | LATE_CASES).items()} | PROTECTED).items()
        )
    )
    return build(source, "-shared", "-nostdlib", "-Wl,-z,noexecstack")


@pytest.mark.parametrize("name", CASES)
def test_probe_point_rule(load, cases, name):
    elf = load(cases)
    address, size, _ = elf.functions[name]
    points = Chooser(elf).choose(address, size, frozenset({0}))
    chosen = (points.fast, points.spare) if points else (None, None)
    assert tuple(point and point.address - address for point in chosen) == CASES[name][1:]
    assert points is None or points.countable == (name != "spins")


@pytest.mark.parametrize(
    ("name", "offsets"),
    [
        ("pushes", (7,)),
        ("holds_data", (2,)),
        ("tail_calls", None),
        ("empty", None),
        ("shares_its_ret", None),
        ("falls_through", None),
    ],
)
def test_exits(load, cases, name, offsets):
    elf = load(cases)
    address, size, _ = elf.functions[name]
    assert Chooser(elf).exits(address, size) == (offsets and tuple(address + offset for offset in offsets))


@pytest.mark.parametrize("name", LATE_CASES)
def test_late_probe_points(load, cases, name):
    elf = load(cases)
    address, size, _ = elf.functions[name]
    points = Chooser(elf).choose(address, size, frozenset(), late=True)
    assert tuple(point and point.address - address for point in (points.fast, points.spare)) == LATE_CASES[name][1:]


@pytest.mark.parametrize("name", PROTECTED)
def test_the_stack_protectors_jump_stands_for_the_return(load, cases, name):
    elf = load(cases)
    address, size, _ = elf.functions[name]
    chooser, (_, expected) = Chooser(elf), EPILOGUES.get(name, ("", None))
    found = chooser.early_exit(address, size, chooser.ways_out(address, size))
    assert found == (expected and EarlyExit(address + 18, *expected))


def test_a_tail_call_is_followed_to_its_return(load, cases):
    elf = load(cases)
    address, size, _ = elf.functions["tail_calls"]
    assert Chooser(elf).ways_out(address, size) == ((address - 1, address + 6), ())


def test_data_has_no_probe_points(load, cases):
    assert Chooser(load(cases)).choose(0, 16, frozenset()) is None


def test_past_the_limit_only_the_entry_is_trusted(load, cases, monkeypatch):
    monkeypatch.setattr(jumps, "MAX_CODE_BYTES", 10)
    elf = load(cases)
    address, size, _ = elf.functions["after_endbr"]
    assert Chooser(elf).choose(address, size, frozenset()) == EntryPoints(ProbePoint(address, 0, False), None, True)


def objdump(path):
    """Each instruction's address, the symbol that it is under, and its text."""
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", path], text=True)
    for name, body in re.findall(r"^\w+ <(.*)>:\n((?:.+\n)*)", listing, re.MULTILINE):
        for address, text in re.findall(r"^ *(\w+):\t(.*)", body, re.MULTILINE):
            yield int(address, 16), name, text


@pytest.mark.parametrize("flags", [("-O0",), ("-O2",), ("-O2", "-fcf-protection", "-fno-omit-frame-pointer")])
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_exits_of_stripped_compiled_code(load, build, tmp_path, compiler, flags):
    (tmp_path / "compiled.c").write_text(COMPILED)
    path = build(tmp_path / "compiled.c", "-shared", "-fPIC", *flags, compiler=compiler)
    subprocess.run(["strip", path, "-o", tmp_path / "stripped"], check=True)
    elf = load(tmp_path / "stripped")
    returns = [(address, name.removesuffix(".cold")) for address, name, text in objdump(path) if text.startswith("ret")]
    for function in ("with_cold_part", "aborts", "switches"):
        expected = tuple(address for address, name in returns if name == function)
        assert expected and Chooser(elf).exits(*elf.functions[function][:2]) == expected


def test_no_jump_in_libgomp_lands_before_a_probe_point(load, library):
    path = library("libgomp.so.1")
    targets = {int(jump[1], 16) for _, _, text in objdump(path) if (jump := re.match(r"j\w+ +([0-9a-f]+) ", text))}
    elf = load(path)
    chooser = Chooser(elf)
    assert len(targets) > 1000
    for address, size, _ in elf.functions.values():
        points = chooser.choose(address, size, frozenset())
        last = max(point.address for point in (points.fast, points.spare) if point)
        assert targets.isdisjoint(range(address + 1, last + 1))


@pytest.mark.parametrize(
    ("soname", "prefix", "share"),
    [
        ("libcuda.so.1", "cu", 0.98),
        ("libmpi.so.40", "MPI_", 0.9),
        ("libmpich.so.12", "MPI_", 0.9),
        ("liboshmem.so.40", "shmem_", 0.95),
        ("libgomp.so.1", "GOMP_", 0.8),
    ],
)
def test_most_probe_points_of_real_libraries_are_emulated(load, library, soname, prefix, share):
    elf = load(library(soname))
    chooser = Chooser(elf)
    symbols = {symbol for name, symbol in elf.functions.items() if name.startswith(prefix)}
    chosen = [chooser.choose(symbol.address, symbol.size, frozenset()) for symbol in symbols]
    assert all(points and points.countable for points in chosen)
    assert sum(points.fast.emulated for points in chosen) >= share * len(chosen) > 50


@pytest.mark.parametrize(
    ("code", "spare", "countable"),
    [
        ("stp x29, x30, [sp, #-48]!; mov x29, sp; ret", (4, 48), True),
        ("bti c; paciasp; stp x29, x30, [sp, #-16]!; bl .", (4, 0), True),
        ("paciasp; sub sp, sp, #1, lsl #12; str x19, [sp, #-32]!; adrp x1, .; ret", (12, 4128), True),
        ("mov x1, x0; cmp w0, #3; b.eq 1f; 1: ret", (8, 0), True),
        ("mov w0, #1; ret", None, True),
        ("str x1, [x0]; ret", None, True),
        ("bti c; 1: ldr w1, [x0]; cbnz w1, 1b; ret", None, True),
        ("1: ldr w1, [x0]; tbz w1, #0, 1b; ret", None, False),
        ("ldaxr w1, [x0]; ret", None, None),
        ("mov w2, #1; ldaxr w1, [x0]; cbnz w1, 1f; stxr w1, w2, [x0]; 1: ret", None, True),
        ("mov w2, #1; 1: mov w1, #0; adrp x3, .; adr x4, 1b; add x4, x4, x1; br x4", None, True),
        ("ldr x1, .; ret", None, None),
        ("bl .; ret", None, None),
        ("svc #0; ret", None, None),
        ("autiasp; ret", None, None),
    ],
)
def test_aarch64_is_probed_at_the_entry(load, build, tmp_path, code, spare, countable):
    (tmp_path / "arm.S").write_text(code.replace("; ", "\n") + "\n")
    with build(tmp_path / "arm.S", "-c", "--target=aarch64-linux-gnu", compiler="clang").open("rb") as file:
        text = ELFFile(file).get_section_by_name(".text").data()
    (tmp_path / "f").write_bytes(tiny_elf(text, machine=183))
    points = Chooser(load(tmp_path / "f")).choose(CODE_ADDRESS, len(text), frozenset({0}))
    if countable is None:
        assert points is None
    else:
        assert (points.fast.address, points.countable) == (CODE_ADDRESS, countable)
        assert (points.spare and (points.spare.address - CODE_ADDRESS, points.spare.sp_delta)) == spare


@pytest.mark.parametrize("distance", [2040, 2047, 2048, 2049, 2056, (1 << 20) - 3, 3 << 20])
@pytest.mark.parametrize("before", [True, False])
def test_a_jump_is_seen_from_any_distance(load, tmp_path, distance, before):
    function, padding = bytes.fromhex("f30f1efa 53 5b c3"), b"\xcc" * distance
    if before:
        code = b"\x0f\x84" + struct.pack("<i", distance) + padding[4:] + function
    else:
        code = function + padding[9:] + b"\x0f\x84" + struct.pack("<i", -distance)
    (tmp_path / "f").write_bytes(tiny_elf(code))
    address = CODE_ADDRESS + code.index(function)
    assert Chooser(load(tmp_path / "f")).choose(address, 7, frozenset()) == EntryPoints(
        ProbePoint(address, 0, False), None, True
    )


def test_code_made_to_be_slow_is_given_up_on(load, tmp_path, monkeypatch):
    monkeypatch.setattr(effort, "STEPS_PER_FILE", 100_000)
    # Thousands of moves, whose immediates each look like a jump to the entry that only decoding can rule out.
    code = b"".join(b"\x48\xb8\0\0\0\xe9" + struct.pack("<i", -10 * index) for index in range(1, 5000))
    (tmp_path / "f").write_bytes(tiny_elf(code))
    with pytest.raises(BadElf, match="too long"):
        Chooser(load(tmp_path / "f")).choose(CODE_ADDRESS, len(code), frozenset())
