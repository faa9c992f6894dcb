"""The quick ways to find a few of a large file's symbols agree with reading all of them."""

import random

import pytest

from ebpf_trace.binaries.demangle import demangle, mangled_words
from ebpf_trace.binaries.elf import file
from ebpf_trace.catalog.patterns import alternatives

pytestmark = pytest.mark.standard


@pytest.fixture
def libstdcxx():
    """The demangler has loaded it."""
    with open("/proc/self/maps") as listing:
        path = next(line.split()[-1] for line in listing if "/libstdc++" in line)
    with open(path, "rb") as opened:
        yield file.ElfFile(opened.fileno())


@pytest.mark.parametrize("window_bytes", [16 << 20, 10_000])
def test_a_search_finds_every_symbol_with_the_word(libstdcxx, monkeypatch, window_bytes):
    monkeypatch.setattr(file, "_STRING_WINDOW_BYTES", window_bytes)
    found = libstdcxx.cxx_functions_with(["swap", "9exception"])
    every = libstdcxx.cxx_functions
    assert len(found) > 50
    assert found == {name: symbol for name, symbol in every.items() if "swap" in name or "9exception" in name}


def test_any_piece_of_a_name_has_its_words_in_the_symbol(libstdcxx):
    chance = random.Random(0)
    for symbol in libstdcxx.cxx_functions:
        name = demangle(symbol)
        start, end = sorted(chance.choices(range(len(name) + 1), k=2))
        for piece in (name, name[start:end]):
            assert all(word in symbol for word in mangled_words(piece)), (symbol, piece)


def test_braces_multiply_out():
    assert sorted(alternatives("{a,b{c,}}::f{(int, long),}")) == sorted(
        f"{scope}::f{rest}" for scope in ("a", "bc", "b") for rest in ("(int, long)", "")
    )
    assert alternatives("{a,b}" * 20) is None


def test_one_scan_names_the_function_around_each_address(build):
    with open(build("named.cpp", compiler="g++"), "rb") as opened:
        elf = file.ElfFile(opened.fileno())
        ends = {symbol.address + symbol.size - 1: symbol.address for symbol in elf.functions.values() if symbol.size}
        found = elf.functions_around([*ends, 1])
        assert len(ends) > 2 and {address: start for address, (_, start) in found.items()} == ends
        assert all(elf.functions[name].address == start for name, start in found.values())
