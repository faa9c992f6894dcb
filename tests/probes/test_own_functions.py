"""--probe and --probes on real programs."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from ebpf_trace.profile.histogram import SIZE
from tests.harness import EBPF_TRACE, MPIS, attached, mpirun, running, trace

pytestmark = [pytest.mark.kernel, pytest.mark.slow_variants]

TABLE = Path(__file__).with_name("table.gfl")
STORE = """
files = "libstore"
functions = "store_*"

[[rule]]
names = "store_put"
category = "write"
errors = "negative"
value = "arg2"
type = "int"

[[rule]]
names = "store_seek"
errors = "minus_one"
value = "arg7"
type = "off_t"

[[rule]]
names = "store_resize"
value = "*arg1"
type = "unsigned short"

[[rule]]
names = "store_open"
errors = "null"
value = "strlen(arg1)"

[[rule]]
names = "store_scale"
value = "result"
type = "int"

[[rule]]
names = "store_sync"
value = "getpid()"
"""


def histogram(*values):
    return [list(bucket) for bucket in SIZE.of(values)]


def logged(timeline):
    values = {}
    for event in json.loads(timeline.read_text()):
        if "value" in event["args"]:
            values.setdefault(event["name"], []).append(event["args"]["value"])
    return values


@pytest.fixture
def program(build):
    return build("probes/uses_store.c", build("probes/store.c", "-shared", "-fPIC"))


def test_a_toml_file_gives_categories_errors_and_values(program, tmp_path):
    (tmp_path / "store.toml").write_text(STORE)
    options = ["--exact", "--probes", "store.toml", "--timeline", "calls.json"]
    run = trace(program, options=options, cwd=tmp_path)
    rows = run.rows()
    expected = {
        "store_put": [-5, 0, 1, 256, 257, 257, 4],
        "store_seek": [1 << 31, -1],
        "store_resize": [1000],
        "store_open": [17, 0],
        "store_scale": [-1, 2, 5, 8],
        "store_sync": [int(run.stdout)],
    }
    assert logged(tmp_path / "calls.json") == expected
    assert {name: rows[name]["values"] for name in expected} == {name: histogram(*expected[name]) for name in expected}
    assert {name: row["errors"] for name, row in rows.items() if row["errors"]} == dict.fromkeys(
        ["store_put", "store_seek", "store_open"], 1
    )
    assert (rows["store_put"]["lib"], rows["store_put"]["category"]) == ("store", "write")
    assert all(row["exact"] and row["total_ns"] for row in rows.values())
    assert re.search(r"Logged values\n.*\nstore_put +0 to 512 +0: 2; 1: 1; 3 to 4: 1; 129 to 256: 1;", run.stderr)


def test_an_ifunc_is_counted_in_the_implementation_that_it_chose(program):
    run = trace(program, options=["--probe", "store:store_{sum,scale}"])
    assert run.calls() == {"store_sum": 4, "store_scale": 4}


def test_one_whose_implementation_is_in_the_vdso_is_refused_aloud(program):
    run = trace(program, options=["--probe", "libc:gettimeofday,getpid"])
    assert "gettimeofday in libc.so.6 cannot be traced" in run.notes and run.calls() == {"getpid": 1}


def test_every_function_of_a_program_and_those_that_return_twice(program):
    run = trace(program, options=["--exact", "--probe", f"{program}:*", "--probe", "libc:*setjmp*,*longjmp*"])
    rows = run.rows()
    assert run.status == 0 and int(run.stdout) and rows["main"]["calls"] == 1
    assert {name for name, row in rows.items() if row["total_ns"] is None} >= {"_start", "_setjmp", "longjmp"}


@pytest.mark.parametrize("links", ["session", "multi", "perf"])
@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_cxx_names_are_demangled_and_exceptions_pass(build, level, links):
    program = build("probes/solver.cc", level)
    globs = "solver:physics::Solver::{step,residual(int, double),residual(double)}, physics::check"
    run = trace(program, options=["--exact", "--links", links, "--probe", globs])
    assert (run.status, run.stdout) == (0, subprocess.check_output([program], text=True))
    assert {name: (row["calls"], row["untimed_calls"]) for name, row in run.rows().items()} == {
        "physics::Solver::step(int)": (10, 3 if level == "-O0" else 10),  # Optimised, it ends in a jump to fflush.
        "int physics::check<int>(int)": (10, 3),
        "physics::Solver::residual(double)": (7, 0),
        "physics::Solver::residual(int, double)": (7, 0),
    }


def test_a_virtual_destructors_variants_are_apart(build):
    run = trace(build("probes/family.cc", "-O0"), options=["--probe", "family:Shape::~Shape()"])
    assert run.calls() == {"Shape::~Shape()": 10, "Shape::~Shape() [deleting]": 10}


def test_a_recursive_functions_time_is_counted_once(build):
    rows = trace(build("probes/family.cc", "-O0"), options=["--exact", "--probe", "family:main,descend"]).rows()
    whole, inner = rows["main"], rows["descend(int)"]
    assert inner["calls"] == 20 and 20 * 5e6 < inner["self_ns"] == inner["total_ns"] < whole["total_ns"]


def test_a_function_that_jumps_to_the_loader_keeps_its_return_address(build):
    run = trace(build("probes/next_symbol.c"), options=["--probe", "next_symbol:next,twice"])
    assert (run.status, run.calls()) == (0, {"next": 2, "twice": 1}) and run.rows()["twice"]["total_ns"]


def test_a_fortran_procedure_goes_by_the_programmers_name(build):
    program = build(subprocess.check_output([EBPF_TRACE, "include"], text=True).strip() + "/ebpf_trace.f90", "-c")
    program = build("regions/own.f90", program, f"-I{program.parent}")
    run = trace(program, options=["--probe", "own:ebpf_trace::ebpf_trace_phase_begin"])
    assert run.calls() == {"ebpf_trace::ebpf_trace_phase_begin": 5}


@pytest.mark.slow
@pytest.mark.parametrize("libs", ["mpi", "cuda"])
@pytest.mark.parametrize("mpi", MPIS)
def test_an_interposition_table(build, mpi, libs, tmp_path):
    program = build("probes/table_calls.c", "-lm", compiler=f"mpicc.{mpi}")
    options = ["--exact", "--lib", libs, "--probes", TABLE, "--timeline", tmp_path / "calls.json"]
    run = trace(*mpirun(mpi, program), options=options)
    sender, receiver = run.rows(rank=0), run.rows(rank=1)
    assert sender["MPI_Send"]["values"] == histogram(*[7] * 5) and sender["MPI_Send"]["bytes"] == 5 * 7 * 4
    assert receiver["MPI_Recv"]["values"] == histogram(*[100] * 5)
    assert (receiver["tan"]["calls"], receiver["tan"]["values"], receiver["tan"]["lib"]) == (5, [], "math")
    values = logged(tmp_path / "calls.json")
    assert values["MPI_Alltoallv"] == [300] * 10 and values["chdir"].count(4) == 10
    assert ("MPI_Barrier" in sender) == (libs == "mpi")
    assert re.search(r"^code 1 +MPI_Recv, MPI_Send +10 ", run.stderr, re.MULTILINE)
    assert [run.stderr.count(name) for name in ("MPI_Long_gone", "matherr_of_old")] == [1, 1]


def test_a_running_process_and_a_library_that_it_lacks():
    with running("cat") as job:
        options = "--probe", "libc:write", "--probe", "libfftw3:fftw_*"
        with attached("-p", job.pid, *options) as tracing:
            for _ in range(3):
                print(file=job.stdin)
                job.stdout.readline()
            job.stdin.close()
            run = tracing.wait()
    assert run.calls() == {"write": 3} and "no file of libfftw3 was found" in run.notes
