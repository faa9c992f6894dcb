import os
import random
import subprocess

import pytest

from ebpf_trace.binaries.dwarf.lines import locate, location
from ebpf_trace.profile.model import Location
from tests.paths import marked

NOBODY = 65534


def offsets_of(program):
    function, return_address = map(int, subprocess.check_output([program]).split())
    return function, return_address


def locate_in(path, offsets, uid=None, root="/", name=None, **options):
    with open(path, "rb") as file:
        ids = (os.getuid(), os.getgid()) if uid is None else (uid, uid)
        return locate(file.fileno(), name or str(path), offsets, *ids, root, **options)


def split_debug(program, debug_file, stripped):
    debug_file.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["objcopy", "--only-keep-debug", program, debug_file], check=True)
    subprocess.run(["objcopy", "--strip-all", f"--add-gnu-debuglink={debug_file}", program, stripped], check=True)


@pytest.mark.parametrize(("compiler", "flags"), [("g++", ()), ("g++", ("-no-pie",)), ("clang++", ())])
def test_function_file_and_line(build, compiler, flags):
    program = build("named.cpp", "-O0", *flags, compiler=compiler)
    function, return_address = offsets_of(program)
    [call], [entry] = locate_in(program, [return_address]), locate_in(program, [function], exact=True)
    assert (call.function, str(call)) == ("main", marked("named.cpp", "call"))
    assert (entry.function, entry.offset, str(entry)) == ("solver::step(int)", 0, marked("named.cpp", "step"))


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_debug_sections_compressed_with_zstd(build, tmp_path, compiler):
    program = build("named.cpp", "-O0", compiler=compiler)
    packed, debug_file, stripped = (tmp_path / name for name in ("packed", "named.debug", "stripped"))
    subprocess.run(["objcopy", "--compress-debug-sections=zstd", program, packed], check=True)
    split_debug(packed, debug_file, stripped)
    assert b"ZSTD" in subprocess.check_output(["readelf", "--section-details", debug_file])
    for path in (packed, stripped):
        [call] = locate_in(path, offsets_of(program)[1:])
        assert (call.function, str(call)) == ("main", marked("named.cpp", "call"))


def test_less_and_less_is_known(build):
    symbols, stripped = build("named.cpp", "-g0"), build("named.cpp", "-s")
    function, _ = offsets_of(symbols)
    [named] = locate_in(symbols, [function + 1])
    assert (named.function, str(named)) == ("solver::step(int)", "solver::step+0x1")
    assert locate_in(stripped, [function + 1, 1 << 40]) == [
        Location(str(stripped), at) for at in (function + 1, 1 << 40)
    ]


def test_a_debug_file_in_the_processs_root(build, tmp_path):
    program = build("named.cpp")
    split_debug(program, tmp_path / "usr/lib/debug/opt/named.debug", tmp_path / "named")
    [call] = locate_in(tmp_path / "named", offsets_of(program)[1:], root=str(tmp_path), name="/opt/named")
    assert str(call) == marked("named.cpp", "call")


@pytest.mark.root
@pytest.mark.parametrize(("mode", "found"), [(0o644, True), (0o640, False)])
def test_debug_files_are_read_with_the_users_rights(build, mode, found):
    program = build("named.cpp")
    debug_file, stripped = program.with_name("named.debug"), program.with_name("stripped")
    split_debug(program, debug_file, stripped)
    debug_file.chmod(mode)
    [call] = locate_in(stripped, offsets_of(program)[1:], NOBODY)
    assert (call.line is not None) == found


def test_a_debug_file_that_never_answers_costs_only_its_names(build, tmp_path):
    program = build("named.cpp")
    split_debug(program, tmp_path / "named.debug", tmp_path / "named")
    (tmp_path / "named.debug").unlink()
    os.mkfifo(tmp_path / "named.debug")
    assert locate_in(tmp_path / "named", [4200], limit_s=0.3) == [Location(str(tmp_path / "named"), 4200)]


@pytest.mark.parametrize("seed", range(5))
def test_a_damaged_file_still_gives_a_location_for_each_offset(build, tmp_path, seed):
    program, chance = build("named.cpp"), random.Random(seed)
    data = bytearray(program.read_bytes())
    for _ in range(40 * seed):
        data[chance.randrange(len(data))] = chance.randrange(256)
    (tmp_path / "damaged").write_bytes(data if seed else data[:100])
    assert [each.module for each in locate_in(tmp_path / "damaged", offsets_of(program))] == [f"{tmp_path}/damaged"] * 2


def test_the_childs_answers_are_not_trusted():
    assert location("/a", 7, ["f\x1b[2J", 1, "a\n.c", 3]) == Location("/a", 1, "f\\x1b[2J", "a\\n.c", 3)
    assert location("/a", 7, [{}, 1, "a.c", "3"]) == Location("/a", 7)
