"""What a parser said of a file is used again by later runs, and never for other bytes, settings or code."""

import mmap
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ebpf_trace import cache
from ebpf_trace.binaries.elf.file import CHUNK_BYTES
from ebpf_trace.cli.options import settings_from
from ebpf_trace.linux.filesystems import records_every_change
from ebpf_trace.linux.maps import FileId
from ebpf_trace.process.files import MappedFile
from ebpf_trace.tracing.parse import stored_answers
from ebpf_trace.tracing.parse.analysis import FileAnalysis
from ebpf_trace.tracing.parse.parsers import Parsers, User
from ebpf_trace.tracing.parse.pool import ParserPool
from tests.paths import system_library

pytestmark = pytest.mark.standard
ROOT = User(0, 0)


def settings(**choices):
    return settings_from(**{"libs": [], "include": [], "exclude": [], "links": None} | choices)


def opened(path):
    return MappedFile(os.open(path, os.O_RDONLY), FileId(0, 0), str(path))


def is_storable(path):
    file = opened(path)
    return records_every_change(file.fd, file.content.device)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "FOLDERS", [tmp_path / "cache"])
    return tmp_path / "cache"


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A copy of libgomp that counts as old enough. Elsewhere than on a disk, the file system's answer is a double."""
    monkeypatch.setattr(stored_answers, "SETTLED_NS", -(10**9))
    if not is_storable(tmp_path):
        monkeypatch.setattr(stored_answers, "records_every_change", lambda *_: True)
    return Path(shutil.copy(system_library("libgomp.so.1"), tmp_path / "libgomp.so.1"))


@pytest.fixture
def run(folder, monkeypatch):
    """Asks about a file as a new run does. Returns its facts, its plan, and how many questions reached a parser."""
    asked, ask = [], ParserPool.ask
    monkeypatch.setattr(ParserPool, "ask", lambda *arguments: asked.append(1) or ask(*arguments))

    def run(path, user=ROOT, **choices):
        asked.clear()
        parsers, file = Parsers(settings(**choices)), opened(path)
        facts = parsers.facts(file, user)
        return facts, facts.functions and parsers.plan(file, user, 0, False), len(asked)

    return run


def entries(folder):
    return list(folder.glob("*/*/*"))


def test_a_second_run_parses_nothing(run, library):
    facts, plan, questions = run(library)
    assert facts.libs == {"omp"} and plan.placements and questions == 2
    assert run(library) == (facts, plan, 0)


def test_a_file_rewritten_with_the_same_size_and_mtime_is_parsed_again(run, library):
    assert "GOMP_barrier" in {function.api.name for function in run(library)[0].functions}
    before = library.stat()
    while library.stat().st_ctime_ns == before.st_ctime_ns:
        library.write_bytes(library.read_bytes().replace(b"GOMP_barrier\0", b"XOMP_barrier\0"))
        os.utime(library, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "GOMP_barrier" not in {function.api.name for function in run(library)[0].functions}


@pytest.mark.parametrize("choices", [{"libs": ["omp"]}, {"include": ["GOMP_barrier"]}, {"return_probes": "always"}])
def test_other_settings_get_answers_of_their_own(run, library, choices):
    run(library)
    assert run(library, **choices)[2] == 2


def test_a_run_with_probe_requests_neither_stores_nor_finds(run, library, folder):
    for _ in range(2):
        assert run(library, probes=["libgomp:omp_get_wtime"])[2] == 2
    assert not entries(folder)


def test_an_edit_of_our_code_drops_the_answers(run, library, tmp_path, monkeypatch):
    (tmp_path / "package/parse").mkdir(parents=True)
    monkeypatch.setattr(stored_answers, "PROBES", tmp_path / "package/probes")
    for text in ("old = 1", "newer = 2"):
        (tmp_path / "package/parse/analysis.py").write_text(text)
        assert [run(library)[2] for _ in range(2)] == [2, 0]


@pytest.fixture
def in_memory(monkeypatch):
    """A copy of libgomp on tmpfs, whose ctime says nothing."""
    monkeypatch.setattr(stored_answers, "SETTLED_NS", -(10**9))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        yield Path(shutil.copy(system_library("libgomp.so.1"), memory))


def test_a_file_that_has_just_been_copied_again_is_known_by_its_content(run, library, monkeypatch):
    monkeypatch.setattr(stored_answers, "SETTLED_NS", 3600 * 10**9)
    facts, plan, _ = run(library)
    Path(shutil.copy(library, library.with_name("new"))).replace(library)
    assert run(library) == (facts, plan, 0)


def test_a_write_that_leaves_no_time_stamp_is_noticed(run, in_memory):
    with in_memory.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:] = memory[:]  # Only the first write to a page can change a time stamp.
        facts, plan, _ = run(in_memory)
        assert run(in_memory) == (facts, plan, 0)
        index, placement = max(filter(all, plan.placements.items()), key=lambda each: each[1].entry)
        assert placement.entry > CHUNK_BYTES  # The first chunk is part of the key.
        memory[placement.entry] = 0xCC
        assert run(in_memory)[1].placements[index] != placement


def test_what_is_known_by_content_is_only_for_the_user_who_mapped_it(run, in_memory):
    assert [run(in_memory, User(uid, uid))[2] for uid in (4711, 4712, 4711)] == [2, 2, 0]


def test_an_answer_after_a_read_error_is_not_stored(run, library, folder, monkeypatch):
    def plan_on_a_failing_disk(analysis, *arguments, plan=FileAnalysis.plan):
        os.dup2(os.open("/", os.O_RDONLY), analysis._fd)  # A double: reading a folder fails too.
        return plan(analysis, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(FileAnalysis, "plan", plan_on_a_failing_disk)
        assert "cannot be read" in run(library)[1].problem
    _, plan, questions = run(library)
    assert plan.placements and questions == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, _: b"",
        lambda own, _: own[:-1],
        lambda own, _: own[:500] + bytes([own[500] ^ 1]) + own[501:],
        lambda _, other: other,
    ],
    ids=["emptied", "cut short", "one bit", "swapped"],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(run, library, folder, damage):
    facts, plan, _ = run(library)
    first, second = entries(folder)
    one, other = first.read_bytes(), second.read_bytes()
    first.write_bytes(damage(one, other))
    second.write_bytes(damage(other, one))
    assert run(library) == (facts, plan, 2)
    assert run(library) == (facts, plan, 0)


@pytest.mark.root
def test_an_entry_that_is_not_roots_is_a_miss(run, library, folder):
    run(library)
    for entry in entries(folder):
        os.chown(entry, 65534, 65534)
    assert run(library)[2] == 2


@pytest.mark.root
def test_what_a_parser_said_with_one_users_rights_is_not_told_to_another(run, library):
    os.chown(library, 4711, 4711)
    assert [run(library, User(uid, uid))[2] for uid in (4711, 4712, 4711)] == [2, 2, 0]


def test_a_run_works_where_nothing_can_be_stored(run, library, folder):
    folder.write_text("not a folder")
    assert run(library)[1].placements


def test_the_tracer_starts_without_the_disassembler_or_openssl():
    code = "import sys, ebpf_trace.cli.run; print({'capstone', '_hashlib'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
