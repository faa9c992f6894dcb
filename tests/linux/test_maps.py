import os

import pytest

from ebpf_trace.linux import maps
from ebpf_trace.linux.maps import FileId, Mapping

TEXT = b"""\
00400000-00401000 r--p 00000000 103:02 77                                /opt/app
00401000-00402000 r-xp 00001000 103:02 77                                /opt/app
01000000-01021000 rw-p 00000000 00:00 0                                  [heap]
7f0000000000-7f0000001000 rwxp 00000000 00:00 0
7f0000001000-7f0000002000 r-xs 100000000 00:2a 18446744073709551615 /a r-xp 0 00:01 2 b (deleted)
7ffc00000000-7ffc00002000 r-xp 00000000 00:00 0                          [vdso]
"""


def test_only_files_are_parsed():
    app = FileId(os.makedev(259, 2), 77)
    expected = (
        Mapping(0x400000, 0x401000, 0, False, app, "/opt/app"),
        Mapping(0x401000, 0x402000, 0x1000, True, app, "/opt/app"),
        Mapping(0x7F0000001000, 0x7F0000002000, 2**32, True, FileId(42, 2**64 - 1), "/a r-xp 0 00:01 2 b"),
    )
    assert maps.parse(TEXT) == expected
    assert maps.parse(TEXT, executable_only=True) == expected[1:]


def test_mappers_are_found_under_any_name_and_without_a_main_thread(start, library, public):
    (public / "hard").hardlink_to(library)
    (public / "soft").symlink_to(library)
    (public / "copy").write_bytes(library.read_bytes())
    direct, hard, soft, other = (start() for _ in range(4))
    file = direct.map(library).file
    hard("code", public / "hard")
    soft("code", public / "soft")
    soft.retire_main_thread()
    other("code", public / "copy")
    assert maps.mappers(file) & {direct.pid, hard.pid, soft.pid, other.pid} == {direct.pid, hard.pid, soft.pid}


@pytest.mark.root
@pytest.mark.parametrize("options", ["xino=off", "xino=on"])
def test_mappers_see_through_overlays(start, overlay, public, options):
    lower, merged = public / "lower", public / "merged"
    lower.mkdir()
    (lower / "lib.so").write_bytes(b"one")
    puppets = [start(), start(*overlay(lower, merged, options)), start(*overlay(lower, merged, options))]
    mappings = [puppet.map(folder / "lib.so") for puppet, folder in zip(puppets, (lower, merged, merged), strict=True)]
    for puppet, mapping in zip(puppets, mappings, strict=True):
        assert maps.mappers(mapping.file) >= {puppet.pid for puppet in puppets}
        with open(puppet.target.open(mapping), "rb") as file:
            assert file.read() == b"one"


@pytest.mark.root
def test_a_process_that_cannot_be_read_may_map_anything(puppet, library, as_user):
    file = FileId(library.stat().st_dev, library.stat().st_ino)
    assert puppet.pid not in maps.mappers(file) | maps.hidden()
    assert puppet.pid in as_user(54321, lambda: maps.mappers(file) & maps.hidden())
