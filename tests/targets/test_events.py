import os
import select
import subprocess
import sys

import pytest

from ebpf_trace.errors import TraceError
from ebpf_trace.targets.events import Events, Execed, Exited, Forked, Mapped, Overrun

pytestmark = pytest.mark.root


@pytest.fixture
def events():
    with Events() as events:
        yield events


def of(pid, events):
    return [event for event in events if getattr(event, "pid", None) == pid]


def test_a_life_is_told_in_order(events, start, puppet_program):
    puppet = start()
    code = {(mapping.file, mapping.path) for mapping in puppet.target.mappings(executable_only=True)}
    puppet.end()
    forked, execed, *mapped, exited = of(puppet.pid, events.read())
    assert (forked, execed) == (Forked(puppet.pid, os.getpid()), Execed(puppet.pid))
    assert mapped[0].mapping.path == str(puppet_program)
    assert {(event.mapping.file, event.mapping.path) for event in mapped} == code
    assert exited == Exited(puppet.pid, puppet.pid)


def test_threads_renames_data_and_anonymous_code_are_no_events(puppet, events, library):
    thread = puppet("thread")
    puppet("name", "other")
    puppet("data", library)
    puppet("jit")
    seen = events.read()
    assert of(puppet.pid, seen) == of(thread, seen) == []


def test_an_event_names_its_thread_and_path_as_proc_does(puppet, events, public):
    path = public / "a b\n\udcff.so"
    path.write_bytes(b"one")
    survivor = puppet.retire_main_thread()
    assert of(puppet.pid, events.read())[-1] == Exited(puppet.pid, puppet.pid)
    mapping = puppet.map(path)
    assert of(puppet.pid, events.read()) == [Mapped(puppet.pid, survivor, mapping)]


def test_one_record_wakes_the_reader_every_time(puppet, events, library):
    for _ in range(20):
        events.read()
        puppet("code", library)
        assert select.select(events.filenos(), [], [], 30)[0]
        assert len(of(puppet.pid, events.read())) == 1


def test_order_holds_across_cpus_and_around_the_ring(puppet, events, public):
    cpus = sorted(os.sched_getaffinity(0))
    paths = [public / f"{number:0200}" for number in range(20)]
    for path in paths:
        path.write_bytes(b"one")
    for _ in range(30):
        for number, path in enumerate(paths):
            puppet("cpu", cpus[-(number % 2)])
            puppet("code", path)
        assert [event.mapping.path for event in of(puppet.pid, events.read())] == list(map(str, paths))


def test_a_full_ring_is_reported_at_once_and_recovers(puppet, events, library):
    puppet("cpu", min(os.sched_getaffinity(0)))
    for _ in range(1000):
        puppet("code", library)
    seen = events.read()
    assert len(of(puppet.pid, seen)) < 1000 and seen[-1] == Overrun()
    puppet("code", library)
    assert len(of(puppet.pid, events.read())) == 1


def test_a_new_cpu_is_an_overrun_and_is_watched_from_then_on(library):
    """The announcement is a double: it is sent inside a network namespace, and no CPU really comes or goes."""
    source = f"""if True:
        import mmap, os, select, socket
        from ebpf_trace.targets.events import Events, Mapped, Overrun
        with Events() as events, socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, 15) as kernel_double:
            kernel_double.sendto(b"online@/devices/system/memory/memory3\\0", (0, 1))
            print(Overrun() in events.read())
            kernel_double.sendto(b"online@/devices/system/cpu/cpu1\\0", (0, 1))
            print(Overrun() in events.read())
            with open("{library}") as file:
                mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ | mmap.PROT_EXEC)
            select.select(events.filenos(), [], [])
            print(any(isinstance(event, Mapped) and event.mapping.path == "{library}" for event in events.read()))
    """
    assert subprocess.check_output(["unshare", "--net", sys.executable, "-c", source]).split() == [
        b"False",
        b"True",
        b"True",
    ]


@pytest.mark.parametrize("options", ["xino=off", "xino=on"])
def test_a_file_on_an_overlay_is_kin_to_what_proc_shows(events, start, overlay, public, options):
    (public / "lower").mkdir()
    (public / "lower/lib.so").write_bytes(b"one")
    puppet = start(*overlay(public / "lower", public / "merged", options))
    mapping = puppet.map(public / "merged/lib.so")
    assert of(puppet.pid, events.read())[-1].mapping.file.kin == mapping.file.kin


def test_a_pid_namespace_sees_only_its_own_by_its_own_numbers(puppet, library, in_namespace):
    command = f"code {library}\0".encode()
    orders, answers = puppet.process.stdin.fileno(), puppet.process.stdout.fileno()
    printed = in_namespace(
        f"""
        import os
        from ebpf_trace.targets.events import Events

        with Events() as events:
            os.write({orders}, {command!r})
            os.read({answers}, 100)
            if (child := os.fork()) == 0:
                os._exit(0)
            os.wait()
            print(events.read())
        """,
        pass_fds=(orders, answers),
    )
    assert printed == f"{[Forked(2, 1), Exited(2, 2)]}\n"


def test_closing_leaves_no_descriptor():
    before = os.listdir("/proc/self/fd")
    Events().close()
    assert os.listdir("/proc/self/fd") == before


def test_without_root_the_cure_is_sudo(as_user):
    with open("/proc/sys/kernel/perf_event_paranoid") as setting:
        open_to_all = int(setting.read()) <= 0
    error = as_user(54321, lambda: Events().close())
    assert error is None if open_to_all else isinstance(error, TraceError) and "sudo" in error.cure
