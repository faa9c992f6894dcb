import os
import random
import subprocess
import time

import pytest

from ebpf_trace.linux import procfs
from ebpf_trace.process.handle import Gone, ProcessHandle, Unmapped, Unreadable

USER = 54321


def contents(target, mapping):
    with open(target.open(mapping), "rb") as file:
        return file.read()


def look_at_everything(target):
    mappings = target.mappings()
    facts = target.comm(), target.cmdline(), target.environ(), target.cgroups(), target.affinity(), target.seccomp()
    os.close(target.open(mappings[0]))
    return facts, target.read(mappings[0].start, 4), mappings[-1].path


def test_it_knows_the_plain_facts(start, puppet_program):
    before = time.time()
    target = start(env={"A": "1=2", "B": "\udcff"}).target
    assert (target.ppid, target.uid, target.gid) == (os.getpid(), os.getuid(), os.getgid())
    assert before - 1 < target.start_time < time.time() + 1
    assert (target.comm(), target.cmdline()) == ("puppet", [str(puppet_program)])
    assert target.environ() == {"A": "1=2", "B": "\udcff"}
    assert target.cgroups() == ProcessHandle(os.getpid()).cgroups()
    assert target.threads() == (target.pid,)


@pytest.mark.parametrize(
    ("name", "shown"),
    [("fourteen bytes\u00e9", "fourteen bytes\\xc3"), ("\x1b[2Ja\n", "\\x1b[2Ja\\n"), ("a) Z 1 (b", "a) Z 1 (b")],
)
def test_a_name_is_only_text(puppet, name, shown):
    puppet("name", name)
    with ProcessHandle(puppet.pid) as target:
        assert (target.comm(), target.ppid) == (shown, os.getpid())
    assert procfs.stat(puppet.pid).ppid == os.getpid()


@pytest.mark.parametrize(
    ("name", "shown"), [("a  b.so ", "a  b.so "), ("a\nb.so", "a\\nb.so"), ("\udcff\x1b.so", "\\xff\\x1b.so")]
)
def test_an_odd_path_is_shown_and_opened(puppet, public, name, shown):
    (public / name).write_bytes(b"odd")
    mapping = puppet.map(public / name)
    assert (mapping.path, mapping.executable, mapping.offset) == (f"{public}/{shown}", True, 0)
    assert contents(puppet.target, mapping) == b"odd"


@pytest.mark.root
def test_the_mapped_file_is_opened_although_a_fifo_has_its_name(puppet, library):
    puppet("code", library)
    library.unlink()
    os.mkfifo(library)
    os.mkfifo(f"{library} (deleted)")
    (mapping,) = (mapping for mapping in puppet.target.mappings() if mapping.path == str(library))
    assert contents(puppet.target, mapping) == b"one"


def test_a_device_is_refused(puppet):
    with pytest.raises(Unreadable, match="not a regular file"):
        puppet.target.open(puppet.map("/dev/zero", "data"))


@pytest.mark.parametrize("verb", ["unmap", "replace"])
def test_a_dropped_mapping_is_not_mistaken_for_its_successor(puppet, library, puppet_program, verb):
    mapping = puppet.map(library)
    puppet(verb, puppet_program)
    descriptors = len(os.listdir("/proc/self/fd"))
    with pytest.raises(Unmapped):
        puppet.target.open(mapping)
    assert len(os.listdir("/proc/self/fd")) == descriptors


@pytest.mark.root
@pytest.mark.parametrize("name", ["plain.so", "new\nline.so", "truly (deleted)"])
def test_without_root_a_file_is_opened_by_name(start, as_user, public, name):
    (public / name).write_bytes(b"one")
    puppet = start(user=USER, group=USER)
    mapping = puppet.map(public / name)
    assert as_user(USER, lambda: contents(puppet.target, mapping)) == b"one"


@pytest.mark.root
def test_without_root_another_file_of_that_name_is_refused(start, as_user, library):
    puppet = start(user=USER, group=USER)
    mapping = puppet.map(library)
    library.unlink()
    library.write_bytes(b"two")
    os.mkfifo(f"{library} (deleted)")
    error = as_user(USER, lambda: contents(puppet.target, mapping))
    assert isinstance(error, Unreadable) and "deleted or replaced" in error.cause


@pytest.mark.root
def test_another_users_process_asks_for_sudo(puppet, as_user):
    error = as_user(USER, lambda: ProcessHandle(puppet.pid).mappings())
    assert isinstance(error, Unreadable) and error.cure == "Run with sudo."


@pytest.mark.root
def test_a_file_of_another_mount_namespace_is_opened_with_and_without_root(start, as_user, public):
    script = (
        f"mount -t tmpfs none {public} && echo inside > {public}/lib.so && "
        f'exec setpriv --reuid {USER} --regid {USER} --clear-groups "$0"'
    )
    (public / "lib.so").write_bytes(b"outside")
    puppet = start("unshare", "--mount", "sh", "-c", script)
    mapping = puppet.map(public / "lib.so")
    assert contents(puppet.target, mapping) == as_user(USER, lambda: contents(puppet.target, mapping)) == b"inside\n"


@pytest.mark.root
def test_the_user_is_the_present_one_and_outlasts_the_process(puppet):
    puppet("setuid", USER)
    assert puppet.target.uid == USER
    puppet.end()
    assert (puppet.target.uid, puppet.target.gid) == (USER, USER)


def test_memory_is_read_whole_or_not_at_all(puppet, library):
    address = puppet("code", library)
    assert puppet.target.read(address, 3) == b"one"
    for bad in (0, -1, 2**64 - 8):
        with pytest.raises(Unreadable):
            puppet.target.read(bad, 8)


def test_affinity_and_seccomp_are_those_of_any_thread(puppet):
    cpus = sorted(os.sched_getaffinity(0))
    puppet("cpu", cpus[0])
    assert puppet.target.affinity() == (cpus[0],)
    assert puppet.target.seccomp() == (procfs.status(os.getpid())[b"Seccomp"] != [b"0"])
    puppet("seccomp")
    puppet("cpu", cpus[-1])
    assert set(puppet.target.affinity()) == {cpus[0], cpus[-1]}
    assert puppet.target.seccomp()


def test_it_goes_on_when_the_main_thread_has_exited(puppet):
    before = look_at_everything(puppet.target)
    survivor = puppet.retire_main_thread()
    assert procfs.read(f"/proc/{puppet.pid}/maps") == b""
    with ProcessHandle(puppet.pid) as target:
        assert target.alive() and target.threads() == (survivor,)
        assert look_at_everything(target)[:2] == before[:2]
        assert os.path.samefile(target.root(), "/")


def test_a_thread_id_names_its_process(puppet):
    with pytest.raises(Gone, match=f"is a thread of PID {puppet.pid}"):
        ProcessHandle(puppet("thread"))


@pytest.mark.parametrize("pid", [0, -1, 2**22 + 1, 2**70])
def test_no_such_pid(pid):
    with pytest.raises(Gone, match=f"no process with PID {pid}"):
        ProcessHandle(pid)


def test_a_kernel_thread_is_named_as_one():
    if not procfs.in_first_pid_namespace():
        pytest.skip("a PID namespace has no kernel threads")
    with pytest.raises(Gone, match="kernel thread"):
        ProcessHandle(2)


def test_a_zombie_has_exited(puppet):
    puppet.process.kill()
    os.waitid(os.P_PID, puppet.pid, os.WEXITED | os.WNOWAIT)
    assert not puppet.target.alive()
    for look in (puppet.target.mappings, puppet.target.comm, lambda: ProcessHandle(puppet.pid)):
        with pytest.raises(Gone, match="has exited"):
            look()


@pytest.mark.root
def test_a_reused_pid_is_not_the_target(in_namespace):
    assert (
        in_namespace("""
        import subprocess
        from ebpf_trace.process.handle import Gone, ProcessHandle
        from ebpf_trace.targets.selection import Pids

        first = subprocess.Popen(["sleep", "60"])
        target, selection = ProcessHandle(first.pid), Pids([first.pid])
        subprocess.run(["sleep", "0.02"])  # Start times are in hundredths of a second.
        first.kill(), first.wait()
        with open("/proc/sys/kernel/ns_last_pid", "w") as last:
            last.write(str(first.pid - 1))
        assert subprocess.Popen(["sleep", "60"]).pid == first.pid
        try:
            target.mappings()
        except Gone:
            print("gone", selection.find(), selection.admits(first.pid))
    """)
        == "gone [] False\n"
    )


def test_an_exit_at_any_moment_gives_whole_answers_or_gone():
    delays = random.Random(1)
    for _ in range(100):
        command = ["sleep", f"{delays.uniform(0, 0.004):f}"]
        with (
            subprocess.Popen(command, env={"A": "1"}) as process,
            pytest.raises(Gone),
            ProcessHandle(process.pid) as target,
        ):
            while True:
                assert target.environ() == {"A": "1"}
                mapping = target.mappings(executable_only=True)[0]
                os.close(target.open(mapping))
                assert target.read(mapping.start, 1) and target.affinity() and target.threads()
                assert target.comm() == "sleep"
