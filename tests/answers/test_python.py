"""What the tracer says of real Python jobs."""

import json
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from ebpf_trace.analysis.callers import called_from
from ebpf_trace.views.folded import to_folded
from tests.drivers.causes import profile_of
from tests.drivers.torchrun import python
from tests.harness import mpirun, printed, trace
from tests.paths import PROGRAMS, marked
from tests.pythons import conda_python, in_container

pytestmark = pytest.mark.kernel
MIXED = PROGRAMS / "python_mixed.py"


def line(mark):
    return marked("solver.py", mark)


def solve(how, steps):
    command = mpirun("openmpi", python(), PROGRAMS / "solver.py", how, str(steps))
    return trace(*command, options=(), env={"MPI4PY_MPIABI": "openmpi"})


@pytest.mark.slow
def test_mpi4py_calls_are_named_by_their_python_lines(tmp_path):
    run = solve("sleep", 50)
    finding = run.findings["straggler"]
    assert (finding["ranks"], finding["cause"]) == ([1], "sleep")
    assert f"sleeps in `step` ({line('sleep')})" in finding["text"]
    assert f"in MPI_Allreduce ({line('allreduce')})" in finding["text"]
    assert called_from(profile_of(run).processes, "MPI_Allreduce") == line("allreduce")
    assert f"<module> ({line('step')});step ({line('allreduce')});MPI_Allreduce;[waiting]" in to_folded(profile_of(run))
    (saved := tmp_path / "profile.json").write_text(json.dumps(run.profile))
    printed("report", saved, "--format", "html", "-o", tmp_path / "page.html")
    for text in (run.stderr, (tmp_path / "page.html").read_text()):
        assert f"~{line('allreduce')}" in text and "__pyx_pw" not in text.partition("Call sites")[2]


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize(
    ("how", "steps", "phrases"),
    [
        ("compute", 35, ["`refine` (solver.py:"]),
        ("gc", 30, ["it runs Python's garbage collector"]),
        ("gil", 70, ["it waits for Python's GIL", f"another of its threads runs `hog` ({line('hog')})"]),
    ],
)
def test_a_late_rank_is_explained_in_pythons_terms(how, steps, phrases):
    finding = solve(how, steps).findings["straggler"]
    assert finding["ranks"] == [1] and all(phrase in finding["text"] for phrase in phrases), finding["text"]


@pytest.mark.slow_variants
@pytest.mark.parametrize("where", ["debian", "3.10", "container"])
def test_time_goes_to_the_users_lines_in_python_and_in_c(build, tmp_path, where):
    library = build("python_extension.c", "-shared", "-fPIC")
    if where == "container":
        command = *in_container("3.14", tmp_path, MIXED, library), f"/app/{library.name}"
    else:
        command = "/usr/bin/python3" if where == "debian" else conda_python(where), MIXED, library
    [process] = [each for each in profile_of(trace(*command, options=())).processes if each.functions]
    on_cpu, asleep, callers = Counter(), Counter(), Counter()
    for row in process.stacks:
        if row.state in ("user", "kernel") and row.charged:
            on_cpu[row.charged.function] += row.time_ns
            if row.charged.function == "smooth":
                callers[row.frames[0].place] += row.time_ns
        elif row.state == "sleep" and row.charged and row.charged.own:
            asleep[row.charged.place, row.is_background] += row.time_ns
    assert on_cpu["interpret"] / on_cpu.total() == pytest.approx(0.5, abs=0.25), on_cpu
    assert on_cpu["smooth"] / on_cpu.total() == pytest.approx(0.5, abs=0.25), on_cpu
    assert callers.most_common(1)[0][0] == marked(MIXED.name, "native")
    assert asleep.keys() == {(marked(MIXED.name, "sleep"), False), (marked(MIXED.name, "heartbeat"), True)}


def test_an_interpreter_that_cannot_be_read_gets_native_frames_and_a_note(build, tmp_path):
    program = shutil.copy(build("own_code.cc", "-fopenmp", "-l:libblas.so.3", compiler="g++"), tmp_path / "python3")
    run = trace(program, "1500", options=(), env={"OPENBLAS_NUM_THREADS": "1"})
    [process] = profile_of(run).processes
    assert f"The Python stacks of PID {process.pid} cannot be read, so its frames are native" in run.notes
    assert any("solver::" in frame.function for row in process.stacks for frame in row.frames)


@pytest.fixture
def embedder(build):
    library = max(Path("/usr/lib").glob("*/libpython3.*.so.1.0"))
    return build("embeds_python.c", "-fopenmp", str(library))


@pytest.mark.slow
def test_an_embedded_interpreter_is_read_once_it_runs(embedder):
    script = "import time\ndef spin(end):\n    while time.time() < end: sum(range(9999))\nspin(time.time() + 3)"
    [process] = profile_of(trace(embedder, script, options=())).processes
    assert "spin" in {frame.function for row in process.stacks for frame in row.frames if frame.python}


@pytest.mark.slow
def test_a_program_that_only_links_libpython_gets_no_note_on_python(embedder):
    assert "Python" not in trace(embedder, options=(), stdin=subprocess.DEVNULL).stderr
    with subprocess.Popen([embedder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        program.stdout.readline()
        text = printed("stuck", "-p", program.pid)
    assert "embeds_python.c" in text and "Python" not in text
