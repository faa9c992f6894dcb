"""Programs that run on an alternate stack, or whose stack another tool reads, behave as they do untraced."""

import signal
import subprocess
import sys

import pytest

from tests.drivers.harm import CALLS, STATUS
from tests.harness import ENVIRONMENT, MPI, OMP, trace

pytestmark = pytest.mark.kernel


def test_a_traced_call_on_an_alternate_stack(build):
    program = build("harm/alternate_stack.c", "-fopenmp", "-DCALLS_OPENMP")
    run = trace(program, options=OMP)
    assert (run.stdout, run.status) == ("10 handled\n", 0)
    assert (run.calls()["GOMP_parallel"], run.calls()["omp_get_wtime"]) == (10, 10)
    assert "switches stacks (sigaltstack)" in run.notes
    unprotected = (*OMP, "--return-probes", "always", "--links", "multi")
    assert trace(program, options=unprotected).status == 128 + signal.SIGILL


def test_a_program_that_only_installs_an_alternate_stack_keeps_its_return_probes(build):
    run = trace(build("harm/alternate_stack.c", "-fopenmp"), options=OMP)
    assert (run.stdout, run.status) == ("10 handled\n", 0)
    assert run.process()["timing"] == "return"
    assert run.rows()["GOMP_parallel"]["total_ns"] > 0


def test_python_with_faulthandler_keeps_its_return_probes():
    source = "import ctypes; ctypes.CDLL('libgomp.so.1').omp_get_wtime()"
    run = trace(sys.executable, "-X", "faulthandler", "-c", source, options=OMP)
    assert (run.process()["timing"], run.calls()["omp_get_wtime"]) == ("return", 1)


@pytest.mark.parametrize("calls", ["-foptimize-sibling-calls", "-fno-optimize-sibling-calls"])
@pytest.mark.parametrize(
    ("mpi", "way"), [("openmpi", "-UNO_UNWINDER"), ("mpich", "-UNO_UNWINDER"), ("openmpi", "-DNO_UNWINDER")]
)
def test_a_preloaded_wrapper_sees_its_true_callers(build, command_of, own_mpi, mpi, way, calls):
    tool = build("harm/backtracing_tool.c", "-shared", "-fPIC", calls, way, compiler=f"mpicc.{mpi}")
    command = ["env", f"LD_PRELOAD={tool}", *command_of("ordinary", mpi)]
    untraced = subprocess.run(command, env=ENVIRONMENT | own_mpi, input="", capture_output=True, text=True)
    assert untraced.stdout.count("called from 0x") == CALLS["MPI_Barrier"]
    run = trace(*command, options=MPI, env=own_mpi, stdin=subprocess.DEVNULL)
    assert (run.stdout, run.status) == (untraced.stdout, STATUS)
    assert {name: run.calls()[name] for name in CALLS} == CALLS
    barrier = run.rows()["MPI_Barrier"]
    assert barrier["total_ns"] > 0 and not barrier.get("untimed_calls")


def test_return_probes_would_have_hidden_the_callers(build, command_of, own_mpi):
    tool = build("harm/backtracing_tool.c", "-shared", "-fPIC", compiler="mpicc.openmpi")
    command = ["env", f"LD_PRELOAD={tool}", *command_of("ordinary", "openmpi")]
    run = trace(*command, options=(*MPI, "--return-probes", "always"), env=own_mpi, stdin=subprocess.DEVNULL)
    assert run.stdout.count("called from nowhere") == CALLS["MPI_Barrier"]
