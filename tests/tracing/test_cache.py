"""Root's cache is bounded, and a run is right whatever has happened to it."""

import os
import shutil
from collections import namedtuple
from dataclasses import make_dataclass

import pytest

from ebpf_trace import cache
from ebpf_trace.cache import Shelf
from ebpf_trace.memos import memos, remembered

SHELF = Shelf("things", 256 << 10)
NOBODY = 65534


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "FOLDERS", [tmp_path / "lasting", tmp_path / "run/cache"])
    return cache.FOLDERS


def entries(folder):
    return list(folder.glob("*/*/*"))


def replace_with(make):
    return lambda entry: (entry.unlink(), make(entry))


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: os.truncate(entry, 0),
        lambda entry: os.truncate(entry, entry.stat().st_size - 1),
        lambda entry: os.truncate(entry, 1 << 40),
        lambda entry: entry.write_bytes(bytes(range(256))),
        lambda entry: entry.chmod(0o666),
        lambda entry: shutil.rmtree(entry.parents[2]),
        replace_with(os.mkfifo),
        replace_with(lambda entry: entry.symlink_to("/dev/zero")),
        pytest.param(lambda entry: os.chown(entry, NOBODY, NOBODY), marks=pytest.mark.root),
    ],
    ids=["emptied", "cut short", "huge", "garbage", "open to all", "deleted", "fifo", "link", "another user's"],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(folders, damage):
    SHELF.store(b"key", b"value")
    assert SHELF.find(b"key") == b"value"
    damage(*entries(folders[0]))
    assert SHELF.find(b"key") is None
    SHELF.store(b"key", b"value")
    assert SHELF.find(b"key") == b"value"


def test_a_folder_in_an_entrys_place_is_a_miss_that_leaves_nothing_open(folders):
    SHELF.store(b"key", b"value")
    replace_with(os.mkdir)(*entries(folders[0]))
    before = os.listdir("/proc/self/fd")
    SHELF.store(b"key", b"value")
    assert SHELF.find(b"key") is None
    assert len(entries(folders[0])) == 1 and os.listdir("/proc/self/fd") == before


@pytest.mark.parametrize(
    "spoil",
    [
        lambda folder: folder.chmod(0o777),
        pytest.param(lambda folder: os.chown(folder, NOBODY, NOBODY), marks=pytest.mark.root),
    ],
    ids=["open to all", "another user's"],
)
def test_a_folder_that_others_can_change_is_not_used(folders, spoil):
    SHELF.store(b"old", b"value")
    spoil(folders[0])
    SHELF.store(b"new", b"value")
    assert (SHELF.find(b"old"), SHELF.find(b"new")) == (None, b"value")
    assert [len(entries(folder)) for folder in folders] == [1, 1]


def test_nothing_is_open_to_others_whatever_the_umask(folders):
    before = os.umask(0)
    try:
        SHELF.store(b"key", b"value")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o077 for path in (folders[0], *folders[0].rglob("*"))} == {0}


def test_the_oldest_entries_make_room(folders):
    for number in range(100):
        SHELF.store(b"%d" % number, os.urandom(10_000))
        for entry in entries(folders[0]):  # The file system's clock is too coarse to tell them apart.
            os.utime(entry, (entry.stat().st_mtime - 1,) * 2)
    assert sum(entry.stat().st_size for entry in entries(folders[0])) <= 256 << 10
    assert [number for number in range(100) if SHELF.find(b"%d" % number)] == list(range(79, 100))


def test_a_memo_is_worked_out_once_and_never_shared(folders):
    parsed = []
    for text in ("one two", "one two", "three"):
        with memos("test"):
            words = remembered(lambda text: parsed.append(text) or text.split(), text)
        assert words == text.split()
        words.clear()
    assert parsed == ["one two", "three"]


def test_classes_from_remembered_code_are_whole_and_their_own(folders):
    for default in (1, 2):
        with memos("test"):
            kind = make_dataclass("Point", [("x", int, default)], frozen=True)
            pair = namedtuple("Pair", "left right", defaults=[default])
        assert (kind().x, kind(3) == kind(3), pair(0)) == (default, True, (0, default))
    assert entries(folders[0])
