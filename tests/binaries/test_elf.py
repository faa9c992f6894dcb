import os
import random
import shutil
import struct
import subprocess

import pytest
from elftools.elf.elffile import ELFFile

from ebpf_trace.binaries.elf import file as elf_module
from ebpf_trace.binaries.elf.file import BadElf, ElfFile
from ebpf_trace.binaries.elf.risk import may_throw, risk
from ebpf_trace.binaries.elf.version import version
from ebpf_trace.binaries.probe_points import Chooser
from tests.binaries.damage import damaged_copies
from tests.binaries.tiny_elf import function_symbol, tiny_elf

pytestmark = pytest.mark.standard

VERSIONED = """
int old_answer(void) { return 1; }
int new_answer(void) { return 2; }
__asm__(".symver old_answer, answer@V1; .symver new_answer, answer@@V2");
static __attribute__((used)) int hidden(void) { return 3; }
static void *pick(void) { return old_answer; }
int chosen(void) __attribute__((ifunc("pick")));
int mangled(void) __asm__("_Z1fv");
int mangled(void) { return 4; }
extern int elsewhere(void);
int (*table[4])(void) = {elsewhere};
"""


@pytest.fixture(scope="module")
def versioned(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("versioned")
    (folder / "versioned.c").write_text(VERSIONED)
    (folder / "versions").write_text("V1 {}; V2 {} V1;")
    flags = (f"-Wl,--version-script={folder}/versions", "-Wl,-soname,libversioned.so.3")
    return build(folder / "versioned.c", "-shared", "-fPIC", *flags)


def without_sections(path, folder):
    data = bytearray(path.read_bytes())
    data[40:48], data[60:64] = bytes(8), bytes(4)
    (folder / "bare").write_bytes(data)
    return folder / "bare"


@pytest.mark.parametrize("soname", ["libgomp.so.1", "libmpi.so.40", "libc.so.6"])
def test_agrees_with_pyelftools(load, library, soname):
    path = library(soname)
    elf = load(path)
    with path.open("rb") as file:
        reference = ELFFile(file)
        symbols = [symbol for symbol in reference.get_section_by_name(".dynsym").iter_symbols() if symbol.name]
        defined = [symbol for symbol in symbols if isinstance(symbol["st_shndx"], int)]
        functions = [symbol for symbol in defined if symbol["st_info"]["type"] in ("STT_FUNC", "STT_LOOS")]
        assert {(name, symbol.address) for name in elf.functions for symbol in elf.versions(name)} == {
            (symbol.name, symbol["st_value"]) for symbol in functions
        }
        assert set(elf.objects) == {symbol.name for symbol in defined if symbol["st_info"]["type"] == "STT_OBJECT"}
        assert elf.imports == {symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF"}
        assert elf.needed == tuple(
            tag.needed for tag in reference.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")
        )
        assert elf.section_names == {section.name for section in reference.iter_sections()} - {""}
        assert elf.build_id == next(reference.get_section_by_name(".note.gnu.build-id").iter_notes())["n_desc"]
        text = reference.get_section_by_name(".text")
        assert elf.offset(text["sh_addr"]) == text["sh_offset"]
        assert elf.read(text["sh_addr"], 64) == text.data()[:64]
    assert elf.soname == soname
    assert not elf.is_executable


def test_versions_and_kinds_of_symbol(load, versioned):
    elf = load(versioned)
    old, new = elf.functions["old_answer"], elf.functions["new_answer"]
    assert elf.functions["answer"] == new
    assert elf.versions("answer") == (new, old)
    assert elf.versions("old_answer") == (old,)
    assert elf.versions("elsewhere") == ()
    assert elf.functions["chosen"].ifunc and not old.ifunc
    assert elf.has_symtab and "hidden" in elf.functions
    assert elf.objects["table"].size == 32
    assert "elsewhere" in elf.imports and "elsewhere" not in elf.functions
    assert "_Z1fv" in elf.functions and "_Z1fv" not in elf.c_functions
    assert elf.function_at(elf.functions["_Z1fv"].address) == "_Z1fv"
    assert elf.function_at(old.address + 1) is None


def test_default_version_in_a_stripped_file(load, versioned, tmp_path):
    subprocess.run(["strip", versioned, "-o", tmp_path / "stripped"], check=True)
    elf = load(tmp_path / "stripped")
    assert not elf.has_symtab and "hidden" not in elf.functions
    assert elf.versions("answer") == load(versioned).versions("answer")


@pytest.mark.parametrize("flags", [("-pie",), ("-no-pie",), ("-static",), ("-static-pie",)])
def test_programs_are_executable_and_offsets_round_trip(load, build, tmp_path, flags):
    (tmp_path / "empty.c").write_text("int main(void) { return 0; }")
    elf = load(build(tmp_path / "empty.c", *flags))
    main = elf.functions["main"].address
    assert elf.is_executable
    assert elf.address(elf.offset(main)) == main
    assert elf.text_range[0] <= main < elf.text_range[1]


def test_real_library_without_section_headers(load, library, tmp_path):
    path = library("libgomp.so.1")
    whole, bare = load(path), load(without_sections(path, tmp_path))
    assert bare.section_names == frozenset()
    assert (dict(bare.functions), bare.imports, bare.build_id) == (dict(whole.functions), whole.imports, whole.build_id)


@pytest.mark.parametrize("style", ["gnu", "sysv"])
@pytest.mark.parametrize("visibility", ["default", "hidden"])
def test_each_hash_table_gives_the_number_of_symbols(load, build, tmp_path, style, visibility):
    (tmp_path / "one.c").write_text("int elsewhere(void); int f(void) { return elsewhere(); }")
    flags = (f"-Wl,--hash-style={style}", f"-fvisibility={visibility}", "-nostdlib", "-shared", "-fPIC")
    bare = load(without_sections(build(tmp_path / "one.c", *flags), tmp_path))
    assert bare.imports == {"elsewhere"}
    assert list(bare.functions) == (["f"] if visibility == "default" else [])


def test_small_windows_and_blocks_find_the_same(load, library, monkeypatch):
    path = library("libgomp.so.1")
    expected = dict(load(path).functions)
    monkeypatch.setattr(elf_module, "_STRING_WINDOW_BYTES", 501)
    monkeypatch.setattr(elf_module, "_SYMBOLS_PER_READ", 7)
    assert dict(load(path).functions) == expected


@pytest.mark.parametrize(
    ("path", "expected"),
    [("/x/libv.so.3.10.2", "3.10.2"), ("/x/libv.so.3.1 (deleted)", "3.1"), ("/x.so.9/libv.so", "3")],
)
def test_version(load, versioned, path, expected):
    assert version(load(versioned), path) == expected


def test_names_stay_text_and_a_file_may_have_no_version(load, tmp_path):
    names = b"\0\x1b[2J\xff\0" + b"x" * 5000 + b"\0"
    (tmp_path / "f").write_bytes(tiny_elf(b"\xc3", symbols=function_symbol(1) + function_symbol(7), names=names))
    assert list(load(tmp_path / "f").functions) == [r"\x1b[2J\xff"]
    assert version(load(tmp_path / "f"), "f") is None


@pytest.mark.parametrize(
    "content", [b"", b"#!/bin/sh\n" * 20, tiny_elf(b"\xc3", machine=21), tiny_elf(bytes(500))[:300]], ids=len
)
def test_foreign_and_short_files(load, tmp_path, content):
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(BadElf):
        load(tmp_path / "f")


def test_fifo(load, tmp_path):
    os.mkfifo(tmp_path / "f")
    with pytest.raises(BadElf, match="regular"):
        load(tmp_path / "f")


def test_file_that_shrinks_after_it_was_opened(load, versioned, tmp_path):
    path = shutil.copy(versioned, tmp_path)
    elf = load(path)
    os.truncate(path, 200)
    with pytest.raises(BadElf, match="cut short"):
        list(elf.functions)


@pytest.mark.parametrize(("section", "complaint"), [(1, "symbols"), (2, "string table")])
def test_huge_tables_are_refused_unread(load, tmp_path, section, complaint):
    data = bytearray(tiny_elf(b"\xc3", symbols=function_symbol(0)))
    struct.pack_into("<Q", data, len(data) - 64 * (3 - section) + 32, 1 << 36)
    (tmp_path / "f").write_bytes(data)
    os.truncate(tmp_path / "f", 1 << 37)
    with pytest.raises(BadElf, match=complaint):
        list(load(tmp_path / "f").functions)


def test_overlapping_names_cannot_fill_memory(load, tmp_path):
    symbols = b"".join(function_symbol(1 + index % 100) for index in range(60_000))
    (tmp_path / "f").write_bytes(tiny_elf(b"\xc3", symbols=symbols, names=b"\0" + b"x" * 4000 + b"\0"))
    with pytest.raises(BadElf, match="MiB"):
        list(load(tmp_path / "f").functions)


def use_everything(elf: ElfFile, rng: random.Random) -> None:
    chooser = Chooser(elf)
    functions = list(elf.functions.values())
    for symbol in rng.sample(functions, min(len(functions), 6)):
        chooser.ways_out(symbol.address, symbol.size)
        elf.function_at(symbol.address)
        if points := chooser.choose(symbol.address, symbol.size, frozenset({1})):
            assert elf.offset(points.fast.address) >= 0
    assert all(name.isprintable() for name in (*elf.imports, *elf.objects, *elf.needed, *elf.section_names))
    risk(elf), may_throw(elf), version(elf, "f"), elf.build_id, elf.text_range


@pytest.mark.parametrize("kind", ["real", "with .symtab", "without sections", "as aarch64"])
def test_only_badelf_comes_out_of_a_damaged_file(library, versioned, tmp_path, kind):
    path = library("libgomp.so.1") if kind == "real" else versioned
    original = bytearray((without_sections(path, tmp_path) if kind == "without sections" else path).read_bytes())
    if kind == "as aarch64":
        original[18] = 183
    outcomes = set()
    with (tmp_path / "damaged").open("w+b", buffering=0) as file:
        for seed, data in enumerate(damaged_copies(path, int(os.environ.get("FUZZ_ROUNDS", 100)), original)):
            os.pwrite(file.fileno(), data, 0)
            try:
                use_everything(ElfFile(file.fileno()), random.Random(seed))
                outcomes.add("read")
            except BadElf:
                outcomes.add("refused")
    assert outcomes == {"read", "refused"}
