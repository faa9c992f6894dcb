"""Reading the Python stacks of real interpreters."""

import shutil
import subprocess
from contextlib import contextmanager
from itertools import pairwise

import psutil
import pytest

from ebpf_trace.linux import procfs
from ebpf_trace.process.handle import Gone, ProcessHandle, Unreadable
from ebpf_trace.process.python import own_code
from ebpf_trace.process.python.interpreter import find
from ebpf_trace.process.python.merge import PythonThread, merged
from ebpf_trace.process.python.reader import PythonReader
from ebpf_trace.process.python.tearing import KnownCalls
from ebpf_trace.profile.stacks import AWAITING_GIL, COLLECTING, Frame
from tests.harness import running, until
from tests.paths import PROGRAMS, marked
from tests.pythons import VERSIONS, conda_python, in_container

SCRIPT = PROGRAMS / "python_threads.py"
DEBIAN = "/usr/bin/python3"
pytestmark = pytest.mark.standard


def at(mark):
    return marked(SCRIPT.name, mark)


def own(thread):
    return [frame.place for frame in thread.frames if frame.own]


@pytest.fixture(scope="module")
def reader():
    with PythonReader() as one:
        yield one


@pytest.fixture(params=["debian", *(pytest.param(each, marks=pytest.mark.slow) for each in VERSIONS)])
def python(request):
    return DEBIAN if request.param == "debian" else conda_python(request.param)


@contextmanager
def target(*command, **popen):
    """The last process that the command has started, once it is ready."""
    with running(*command, **popen) as process:
        assert process.stdout.readline() == "\n"
        with ProcessHandle(procfs.with_descendants([process.pid])[-1]) as handle:
            yield handle


def read_when(reader, handle, is_there):
    """The main thread and the others."""

    def read():
        threads = reader.read(handle, find(handle))
        return threads if handle.pid in threads and is_there(threads[handle.pid], threads) else None

    threads = until(read)
    return threads.pop(handle.pid), threads


def assert_resting(reader, handle):
    def is_there(main, threads):
        return main.frames[-1].function == "rest" and any(
            each.frames[-1].function == "wait" for each in threads.values()
        )

    main, others = read_when(reader, handle, is_there)
    assert own(main)[1:] == [at("main"), at("outer"), at("rest")]
    assert [frame.function for frame in main.frames] == ["<module>", "main", "outer", "rest"]
    [(id, consumer)] = others.items()
    assert id in handle.threads() and own(consumer) == [at("consume")]
    assert [frame.module for frame in consumer.frames[-2:]] == ["queue.py", "threading.py"]


def test_each_thread_has_its_functions_and_lines(reader, python):
    with target(python, SCRIPT, "outer") as handle:
        assert_resting(reader, handle)


def test_a_venv_with_a_copy_of_the_interpreter(reader, python, tmp_path):
    subprocess.run([python, "-m", "venv", "--copies", "--without-pip", tmp_path], check=True)
    with target(tmp_path / "bin/python", SCRIPT, "outer") as handle:
        assert_resting(reader, handle)


@pytest.mark.slow
@pytest.mark.root
@pytest.mark.parametrize("version", ["3.10", "3.12", "3.14"])
def test_a_container_with_its_own_root_and_pids(reader, version, tmp_path):
    with target(*in_container(version, tmp_path, SCRIPT), "outer") as handle:
        assert procfs.status(handle.pid)[b"NSpid"][-1] == b"1"
        assert_resting(reader, handle)


@pytest.mark.root
def test_the_child_has_the_users_rights_and_ends_with_the_reader(public):
    script = shutil.copy(SCRIPT, public)
    with target(DEBIAN, script, "outer", user=4321, group=4321) as handle:
        with PythonReader() as reader:
            assert_resting(reader, handle)
            children = [each for each in psutil.Process().children() if each.pid != handle.pid]
            [child] = [each for each in children if each.uids().effective == 4321]
            for thread in procfs.threads(child.pid):
                assert int(procfs.status(child.pid, thread)[b"CapPrm"][0], 16) == 0
            child.kill()
            assert_resting(reader, handle)
        until(lambda: [each.pid for each in psutil.Process().children() if each.uids().real == 4321] == [handle.pid])


def test_a_name_is_kept_as_text_or_left_out_but_never_garbled(reader, tmp_path):
    script = shutil.copy(SCRIPT, tmp_path / "a\x1b[2J.py")
    with target(DEBIAN, script, "größe") as handle:
        main, _ = read_when(reader, handle, lambda main, _: main.frames[-1].function == "rest")
    assert [frame.function for frame in main.frames] == ["<module>", "main", "?", "rest"]
    assert main.frames[-1].file == "a\\x1b[2J.py"


def test_a_call_is_trusted_once_six_reads_in_a_row_have_it():
    def read(line, called):
        return PythonThread((Frame("main", "a.py", "a.py", line, True), Frame(called, "a.py", "a.py", 9, True)))

    calls, left, right, torn = KnownCalls(), read(1, "left"), read(2, "right"), read(2, "left")
    assert calls.wants_another([left] * 5) and calls.checked([left] * 6) == left
    assert not calls.wants_another([left]) and calls.checked([left]) == left
    assert calls.wants_another([torn]) and not calls.wants_another([torn, torn, right])
    doubted = calls.checked([torn, torn, right], innermost=True)
    assert [(frame.function, frame.line) for frame in doubted.frames] == [("main", 0), ("left", 9)]
    assert not doubted.is_whole and calls.checked([torn, right]).frames == torn.frames[:1]


def test_the_gil_and_its_holder(reader, python):
    with target(python, SCRIPT, "starve") as handle:

        def awaits_gil(thread):
            words = procfs.read(f"/proc/{handle.pid}/task/{thread}/syscall").split()
            return len(words) > 3 and find(handle).is_gil(int(words[1], 16))

        main, others = read_when(reader, handle, lambda _, all: any(at("hold") in own(each) for each in all.values()))
        until(lambda: awaits_gil(handle.pid))
        assert not any(map(awaits_gil, others))
        assert not main.holds_gil and merged(main, (), awaits_gil=True)[-1] == AWAITING_GIL
        until(
            lambda: (
                [own(each) for each in reader.read(handle, find(handle)).values() if each.holds_gil] == [[at("hold")]]
            )
        )


def test_the_garbage_collector(reader, python):
    with target(python, SCRIPT, "collect") as handle:
        main, others = read_when(reader, handle, lambda main, _: main.frames[-1].function == "hold")
    assert at("collect") in own(main) and merged(main, ())[-1] == COLLECTING
    assert not any(each.collects for each in others.values())


@pytest.mark.slow_variants
def test_a_thread_that_keeps_calling_never_gets_a_stack_that_it_did_not_have(python):
    calls = {(at(side), side) for side in ("left", "right")}
    with target(python, SCRIPT, "alternate") as handle, PythonReader() as reader:
        interpreter, seen = find(handle), []
        while len(seen) < 50:
            seen += filter(None, [reader.read(handle, interpreter).get(handle.pid)])
    for caller, called in (pair for thread in seen for pair in pairwise(thread.frames[2:])):
        assert (caller.place, called.function) in calls or called.function == f"leaf_of_{caller.function}"
    assert sum(thread.frames[2:3] != () for thread in seen) > 25


def installed(tmp_path):
    """A site-packages folder in which the script is a package."""
    package = tmp_path / "lib/python3/site-packages/trainer"
    package.mkdir(parents=True)
    shutil.copy(SCRIPT, package / SCRIPT.name)
    return {"PYTHONPATH": str(package.parent)}


@pytest.mark.parametrize("how", ["module", "script", "import"])
def test_an_installed_package_is_the_users_only_if_it_is_the_program(reader, tmp_path, how):
    start = tmp_path / ("bin/train" if how == "script" else "train.py")
    start.parent.mkdir(exist_ok=True)
    start.write_text("from trainer.python_threads import main\nmain()\n")
    command = ["-m", "trainer.python_threads"] if how == "module" else [start]
    with target(DEBIAN, *command, "outer", env=installed(tmp_path)) as handle:
        main, _ = read_when(reader, handle, lambda main, _: main.frames[-1].function == "rest")
    assert own(main)[-1] == ("train.py:2" if how == "import" else at("rest"))
    assert main.frames[-1].module == "trainer/python_threads.py"


def worker_read_after(reader, process, function):
    """The main thread of the process's deepest and youngest descendant, once it is in the function."""
    process.stdout.readline()
    below = psutil.Process(process.pid).children(recursive=True)
    worker = max(below, key=lambda each: (len(each.parents()), each.create_time(), each.pid))
    with ProcessHandle(process.pid) as first, ProcessHandle(worker.pid) as second:
        reader.read(first, find(first))
        return read_when(reader, second, lambda main, _: main.frames[-1].function == function)[0]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_has_only_its_own_frames_and_its_parents_program(reader, tmp_path, method):
    with running(DEBIAN, "-m", "trainer.python_threads", "work", method, env=installed(tmp_path)) as parent:
        main = worker_read_after(reader, parent, "rest")
    assert main.frames[0].function == "_bootstrap" and own(main) == [at("outer"), at("rest")]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_never_takes_the_launchers_package_for_its_program(reader, tmp_path, method):
    """torchrun's program is `torch`. A loader's worker may be read before the rank between the two is."""
    (package := tmp_path / "site-packages/framework").mkdir(parents=True)
    (package / "__main__.py").write_text("import subprocess, sys\nsubprocess.run([sys.executable, *sys.argv[1:]])\n")
    (package / "__init__.py").write_text("import time\ndef serve():\n    print(flush=True) or time.sleep(1000)\n")
    (script := tmp_path / "train.py").write_text(
        "import framework, multiprocessing\nif __name__ == '__main__':\n"
        f"    multiprocessing.get_context('{method}').Process(target=framework.serve).start()\n"
    )
    with running(DEBIAN, "-m", "framework", script, env={"PYTHONPATH": str(package.parent)}) as launcher:
        assert own(worker_read_after(reader, launcher, "serve")) == []


def test_a_device_thread_works_for_the_line_that_calls_backward(reader, tmp_path):
    """With a double of PyTorch's autograd engine, which has such threads only for a GPU."""
    module = tmp_path / "site-packages/torch/autograd/graph.py"
    module.parent.mkdir(parents=True)
    module.write_text("import time\ndef _engine_run_backward():\n    print(flush=True) or time.sleep(1000)\n")
    (script := tmp_path / "train.py").write_text(
        "import ctypes\nfrom torch.autograd import graph\nlibc, thread = ctypes.CDLL(None), ctypes.c_ulong()\n"
        "for name in b'pt_autograd_0', b'pt_nccl_watchdg':\n"
        "    libc.pthread_create(ctypes.byref(thread), None, libc.pause, None), libc.pthread_setname_np(thread, name)\n"
        "graph._engine_run_backward()\n"
    )
    with target(DEBIAN, script, env={"PYTHONPATH": str(module.parents[2])}) as handle:
        _, others = read_when(reader, handle, lambda main, _: len(main.frames) == 2)
        found = {procfs.stat(handle.pid, id).comm: own(thread) for id, thread in others.items()}
    assert found == {b"pt_autograd_0": ["train.py:6"]}


def test_a_program_that_is_only_named_python_gives_a_sentence_and_is_not_run_again(reader, tmp_path):
    (fake := tmp_path / "python3").write_bytes(open(shutil.which("sh"), "rb").read())  # noqa: SIM115
    fake.chmod(0o755)
    with target(fake, "-c", "echo; read line") as handle:
        interpreter = find(handle)
        with pytest.raises(Unreadable, match=f"The Python stacks of PID {handle.pid} cannot be read"):
            reader.read(handle, interpreter)
        psutil.Process(handle.pid).kill()
        until(lambda: not handle.alive())
        with pytest.raises(Gone):
            reader.read(handle, interpreter)


def test_a_process_with_no_interpreter_has_none():
    with target("sh", "-c", "echo; read line") as handle:
        assert find(handle) is None


@pytest.mark.parametrize(
    ("stack", "program"),
    [
        ("_run_code /usr/lib/python3.10/runpy.py, <module> /v/site-packages/app/__main__.py", "app"),
        (
            "_run_code <frozen runpy>, <module> /v/site-packages/mpi4py/x.py, _run_code <frozen runpy>, <module> a.py",
            None,
        ),
        ("_run_code <frozen runpy>, <module> /usr/lib/python3.11/cProfile.py", None),
        ("<module> /v/site-packages/app/train.py", "app"),
        ("<module> /v/site-packages/torch/__init__.py", None),
        ("__del__ /v/site-packages/torch/utils/data/dataloader.py", None),
        ("<module> /v/bin/pytest, main /v/site-packages/_pytest/main.py, test_it /home/me/test_it.py", None),
    ],
)
def test_which_installed_package_is_the_program(stack, program):
    assert own_code.program_of([tuple(each.split(" ", 1)) for each in stack.split(", ")]) == program


def test_native_frames_go_between_the_python_frames_only_if_the_stacks_pair_up():
    main, callback = Frame("main", "a.py", own=True, python=True), Frame("back", "a.py", own=True, python=True)
    loop, solve = Frame("_PyEval_EvalFrameDefault", "python3.12"), Frame("solve", "libmine.so", own=True)
    start, sleep = Frame("_start", "libc.so.6"), Frame("nanosleep", "libc.so.6")
    thread = PythonThread((main, callback), entries=(0, 1))
    assert merged(thread, (start, loop, solve, loop, sleep)) == (main, solve, callback, sleep)
    assert merged(thread, (loop, solve, Frame("python3.12", "python3.12"), sleep)) == (main, callback, sleep)
    assert merged(thread._replace(is_whole=False), (loop, sleep)) == (main, callback)
