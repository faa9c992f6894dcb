import os
import stat
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from ebpf_trace.errors import TraceError
from ebpf_trace.launch.output import Output, expand, open_stream, per_node
from ebpf_trace.launch.sudo_user import User
from ebpf_trace.profile.file import to_json
from tests.made_up_jobs import profile

HOST = os.uname().nodename
NOBODY = 65534


@pytest.fixture
def open_folder(monkeypatch):
    """A folder that anyone can write to, for a process that nobody started through sudo."""
    monkeypatch.setenv("SUDO_UID", str(NOBODY))
    monkeypatch.setenv("SUDO_GID", str(NOBODY))
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


@pytest.fixture(autouse=True)
def without_sudo(monkeypatch):
    monkeypatch.delenv("SUDO_UID", raising=False)


@pytest.mark.parametrize(
    ("pattern", "job", "name"),
    [
        ("a.%h.%j.json", "12", f"a.{HOST}.12.json"),
        ("%j", None, "nojob"),
        ("100%%h %x", None, "100%h %x"),
        ("%j/a", "../../etc", "_._.._etc/a"),
        ("%j/a", "..", "_./a"),
        ("%j", "%h", "_h"),
    ],
)
def test_names(pattern, job, name):
    assert expand(pattern, job) == name


@pytest.mark.parametrize(
    ("pattern", "result"),
    [
        ("run.json", "run.%h.json"),
        ("a.b/run", "a.b/run.%h"),
        ("%h/run.json", "%h/run.json"),
        ("%%h.json", "%%h.%h.json"),
        ("/dev/null", "/dev/null"),
        ("/dev/stdout", "/dev/stdout"),
    ],
)
def test_each_node_gets_its_own_name(pattern, result):
    assert per_node(pattern) == result


def test_checking_leaves_nothing_behind(tmp_path):
    Output(str(tmp_path / "a.json"), None)
    assert not list(tmp_path.iterdir())


def test_a_reader_of_the_old_file_sees_all_of_it(tmp_path):
    path = tmp_path / "a.json"
    path.write_text("old")
    path.chmod(0o640)
    with path.open() as reader:
        Output(str(path), None).write("new")
        assert reader.read() == "old"
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o640)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("old", [None, "of an earlier run"])
def test_runs_that_end_at_once_lose_nothing_and_say_so(tmp_path, capfd, old):
    path = tmp_path / "a.json"
    if old:
        path.write_text(old)
    outputs = {f"run {number}": Output(str(path), None) for number in range(8)}
    with ThreadPoolExecutor(len(outputs)) as threads:
        list(threads.map(Output.write, outputs.values(), outputs))
    assert sorted(file.read_text() for file in tmp_path.iterdir()) == list(outputs)
    said = capfd.readouterr().err
    assert said.count("\n") == 7 and all(f"wrote {file}." in said for file in tmp_path.glob("a.*.json"))


def test_a_name_that_is_known_only_at_the_end(tmp_path, capfd):
    (tmp_path / "1").write_text("old")
    os.utime(tmp_path / "1", (0, 0))
    output = Output(f"{tmp_path}/%j", None)
    (tmp_path / "2").write_text("another's")
    os.utime(tmp_path / "2", (2**32, 2**32))
    for job in "12":
        output.for_job(job).write("ours")
    assert [file.read_text() for file in sorted(tmp_path.iterdir())] == ["ours", "another's", "ours"]
    assert capfd.readouterr().err.count("\n") == 1


def test_only_another_hosts_or_jobs_profile_is_replaced_with_a_word(tmp_path, capfd):
    def said(**fields):
        Output(f"{tmp_path}/a.json", None).write(to_json(replace(profile(), **fields)))
        return capfd.readouterr().err

    assert said(host="a", job="1") == said(host="a", job="1", run_id="again") == ""
    assert "(a, 1), and is replaced" in said(host="a", job="2")
    assert "(a, 2), and is replaced" in said(host="b", job="2")
    assert os.listdir(tmp_path) == ["a.json"]


def test_two_timelines_at_once_do_not_share_a_file(tmp_path):
    source = "import sys, ebpf_trace.launch.output as o; o.open_stream(sys.argv[1], None).write(b'other')"
    other = [sys.executable, "-c", source, tmp_path / "t.json"]
    with open_stream(f"{tmp_path}/t.json", None) as stream:
        stream.write(b"the first one")
        assert "is writing" in subprocess.run(other, capture_output=True, text=True).stderr
    assert sorted(file.read_text() for file in tmp_path.iterdir()) == ["other", "the first one"]
    assert subprocess.run(other, capture_output=True).stderr == b""
    assert (tmp_path / "t.json").read_text() == "other"


def test_a_symbolic_link_stays_one(tmp_path):
    (tmp_path / "link").symlink_to("real")
    Output(str(tmp_path / "link"), None).write("new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_text() == "new"


def test_a_fifo_is_written_to_and_not_replaced(tmp_path):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    writer = threading.Thread(target=Output(str(fifo), None).write, args=("text",))
    writer.start()
    assert fifo.read_text() == "text"
    writer.join()
    assert fifo.is_fifo()


def test_a_descriptor_keeps_what_was_written_before(tmp_path):
    with (tmp_path / "log").open("w", buffering=1) as log:
        log.write("first\n")
        Output(f"/dev/fd/{log.fileno()}", None).write("second\n")
    assert (tmp_path / "log").read_text() == "first\nsecond\n"


@pytest.mark.parametrize("name", ["missing/a.json", ".", "new/", "loop", "/dev/fd/999"])
def test_what_cannot_be_written_is_refused_at_once(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("loop").symlink_to("loop")
    with pytest.raises(TraceError, match="cannot write"):
        Output(name, None)


@pytest.mark.root
def test_the_file_belongs_to_the_user_of_sudo(open_folder):
    Output(str(open_folder / "a.json"), None).write("{}")
    status = (open_folder / "a.json").stat()
    assert (status.st_uid, status.st_gid) == (NOBODY, NOBODY)


@pytest.mark.root
def test_roots_rights_are_not_lent_to_the_user(open_folder):
    private = open_folder / "private"
    private.mkdir()
    private.chmod(0o775)
    (private / "kept").write_text("root's")
    output = Output(str(open_folder / "a.json"), None)
    (open_folder / "a.json").symlink_to(private / "kept")
    with pytest.raises(TraceError, match="Permission denied"):
        output.write("{}")
    for name in ("kept", "new"):
        with pytest.raises(TraceError, match="Permission denied"):
            Output(str(private / name), None)
    assert (private / "kept").read_text() == "root's"


@pytest.mark.root
def test_only_one_thread_takes_the_users_rights():
    main = Path(f"/proc/self/task/{threading.get_native_id()}/status")
    uid, groups, others = User(NOBODY, NOBODY, (7, 8)).run(lambda: (os.geteuid(), os.getgroups(), main.read_text()))
    assert (uid, groups) == (NOBODY, [7, 8])
    assert "\nUid:\t0\t0\t0\t0\n" in others
