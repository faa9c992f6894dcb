import subprocess
import sys
from pathlib import Path

import pytest

from ebpf_trace.binaries.elf.risk import may_throw, risk

pytestmark = pytest.mark.standard

HANDLER = """
#include <mpi.h>
%s
static void handler(MPI_Comm *comm, int *code, ...) { %s; }
int main(void) { MPI_Errhandler made; return MPI_Comm_create_errhandler(handler, &made); }
"""
SWITCHES = "#include <ucontext.h>\nucontext_t a, b; int main(void) { return swapcontext(&a, &b); }"
CANCELS = "#include <pthread.h>\nint %s(void) { return pthread_cancel(pthread_self()); }"
BINDINGS = "#include <mpi.h>\nint main() { MPI::COMM_WORLD.Set_errhandler(MPI::%s); }"
ALTERNATE_STACK = """
#include <omp.h>
#include <signal.h>
#include <unistd.h>
volatile double now;
__attribute__((noinline)) static void stamp(void) { now = omp_get_wtime(); }
__attribute__((noinline, cold)) static void rarely(void) { now = omp_get_wtick(); }
static void handler(int number) { %s; }
%s struct sigaction action = {.sa_handler = handler, .sa_flags = SA_ONSTACK};
"""


def alternate_stack(handler, storage=""):
    """A program whose `main` and parallel region call OpenMP. With "static", only data points to its handler."""
    before, _, action = (ALTERNATE_STACK % (handler, storage)).strip().rpartition("\n")
    return f"""{before}
int main(void) {{
    {action}
    sigaltstack(0, 0), sigaction(SIGALRM, &action, 0), stamp(), rarely();
#pragma omp parallel
    stamp();
}}"""


WRAPPER = "#include <mpi.h>\n#include <dlfcn.h>\n#include <execinfo.h>\nvoid *b[9]; int MPI_Barrier(MPI_Comm c) { %s; }"
NEXT = 'return ((int (*)(MPI_Comm))dlsym(RTLD_NEXT, "MPI_Barrier"))(c)'
LIBRARY = ("-shared", "-fPIC")
CC, CXX = "mpicc.openmpi", "mpicxx.openmpi"

# File name, source, compiler, flags, and a word of the reason.
PROGRAMS = {
    "throwing handler": ("a.cc", HANDLER % ("", "throw 1"), CXX, (), "exception"),
    "static libstdc++": ("a.cc", HANDLER % ("", "throw 1"), CXX, ("-static-libstdc++",), "exception"),
    "handler that calls at()": (
        "a.cc",
        HANDLER % ("#include <array>\nstd::array<int, 2> seen;", "seen.at(*code)++"),
        CXX,
        (),
        "exception",
    ),
    "C handler": ("a.c", HANDLER % ("", "*code = 0"), CC, (), None),
    "handler with longjmp": ("a.c", HANDLER % ("#include <setjmp.h>\njmp_buf j;", "longjmp(j, 1)"), CC, (), None),
    "handler with backtrace": (
        "a.c",
        HANDLER % ("#include <execinfo.h>\nvoid *b[9];", "backtrace(b, 9)"),
        CC,
        (),
        "backtrace",
    ),
    "throwing bindings": ("a.cc", BINDINGS % "ERRORS_THROW_EXCEPTIONS", CXX, (), "exceptions"),
    "throwing bindings, MPICH": ("a.cc", BINDINGS % "ERRORS_THROW_EXCEPTIONS", "mpicxx.mpich", (), "exceptions"),
    "plain bindings": ("a.cc", BINDINGS % "ERRORS_RETURN", CXX, (), None),
    "ordinary C++": ("a.cc", "#include <mpi.h>\nint main() { if (MPI_Init(0, 0)) throw 1; }", CXX, ("-O0",), None),
    "ordinary Fortran": ("a.f90", "use mpi\ncall MPI_Init(i)\nprint *, i\nend", "mpif90.openmpi", (), None),
    "ucontext": ("a.c", SWITCHES, "gcc", (), "ucontext"),
    "ucontext, static": ("a.c", SWITCHES, "gcc", ("-static",), "ucontext"),
    "ordinary, static": ("a.c", "int main(void) { return 0; }", "gcc", ("-static", "-fopenmp"), None),
    "Argobots' user": ("a.c", "int ABT_init(void); int f(void) { return ABT_init(); }", "gcc", LIBRARY, "Argobots"),
    "double of Boost.Context": ("a.c", "void jump_fcontext(void) {} int main(void) {}", "gcc", (), "Boost"),
    "double of greenlet": ("a.c", "void PyInit__greenlet(void) {}", "gcc", LIBRARY, "greenlet"),
    "cancels": ("a.c", CANCELS % "main", "gcc", (), "cancels"),
    "library that cancels its helper": ("a.c", CANCELS % "stop", "gcc", LIBRARY, None),
    "wrapper": ("a.c", WRAPPER % "return PMPI_Barrier(c)", CC, LIBRARY, None),
    "wrapper with backtrace": ("a.c", WRAPPER % "backtrace(b, 9); return PMPI_Barrier(c)", CC, LIBRARY, "wraps"),
    "wrapper by dlsym": ("a.c", WRAPPER % f"backtrace(b, 9); {NEXT}", CC, (*LIBRARY, "-D_GNU_SOURCE"), "wraps"),
    "double of Go": ("a.c", 'int x __attribute__((section(".go.buildinfo"))); int main(void) {}', "gcc", (), "Go"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_compiled_programs(load, build, tmp_path, name):
    file, source, compiler, flags, word = PROGRAMS[name]
    (tmp_path / file).write_text(source + "\n")
    reason = risk(load(build(tmp_path / file, "-g0", *flags, compiler=compiler)))
    assert reason is None if word is None else word in reason


@pytest.mark.parametrize("flags", [(), ("-O0",), ("-no-pie", "-fno-pie"), ("-fno-plt",), ("-fcf-protection",)])
@pytest.mark.parametrize(
    ("handler", "storage", "harmful"),
    [
        ("_exit(1)", "", False),
        ("_exit(1)", "static", False),
        ("now = omp_get_wtime()", "", True),
        ("stamp()", "static", True),
        ("if (number == 3) { rarely(); now++; }", "", True),
        ("double (*volatile f)(void) = omp_get_wtime; f()", "", True),
    ],
)
def test_an_alternate_stack_counts_if_a_handler_calls_openmp(load, build, tmp_path, handler, storage, harmful, flags):
    (tmp_path / "a.c").write_text(alternate_stack(handler, storage))
    reason = risk(load(build(tmp_path / "a.c", "-fopenmp", *flags)))
    assert reason == ("switches stacks (sigaltstack)" if harmful else None)


def test_an_alternate_stack_counts_if_the_handlers_are_unknown(load, build, tmp_path):
    (tmp_path / "a.c").write_text(alternate_stack("_exit(1)"))
    assert "sigaltstack" in risk(load(build(tmp_path / "a.c", "-fopenmp", "-s")))


def test_no_mpi_is_taken_for_a_wrapper(load, library):
    for soname in ("libmpi.so.40", "libmpich.so.12", "liboshmem.so.40"):
        assert risk(load(library(soname)), is_runtime=True) is None


def test_a_runtime_counts_only_for_user_level_threads(load, build, tmp_path):
    (tmp_path / "a.c").write_text(SWITCHES)
    (tmp_path / "b.c").write_text(PROGRAMS["Argobots' user"][1])
    assert risk(load(build(tmp_path / "a.c", *LIBRARY)), is_runtime=True) is None
    assert "Argobots" in risk(load(build(tmp_path / "b.c", *LIBRARY)), is_runtime=True)


def test_what_ordinary_jobs_map_is_no_risk(load, library):
    sonames = ["libmpi_cxx.so.40", "libmpichcxx.so.12", "libmpi_mpifh.so.40", "libmpichfort.so.12", "liboshmem.so.40"]
    sonames += ["libcrypto.so.3", "libfabric.so.1", "libgomp.so.1", "libomp.so.5", "libcuda.so.1"]
    roots = [Path(sys.executable).resolve(), *map(library, sonames)]
    listing = subprocess.check_output(["ldd", *roots], text=True)
    files = {*roots, *(Path(line.split()[2]) for line in listing.splitlines() if "=> /" in line)}
    assert len(files) > 25
    assert {path.name: reason for path in files if (reason := risk(load(path)))} == {}


def test_may_throw(load, library):
    assert may_throw(load(library("libmpi_cxx.so.40")))
    assert not may_throw(load(library("libgomp.so.1")))
