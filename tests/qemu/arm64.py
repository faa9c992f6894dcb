"""Real libraries on aarch64. Only the arm64 guest runs this file, where each start of the tracer is slow."""

import subprocess

import pytest

from ebpf_trace.analysis import account
from tests.drivers.causes import profile_of
from tests.harness import MPIS, mpirun, trace
from tests.paths import marked
from tests.stuck.test_survey import hanging, look

pytestmark = [pytest.mark.kernel, pytest.mark.slow]

SIGNED = "-mbranch-protection=standard"
"""As Ubuntu and Fedora build their packages: each function signs its return address."""
STEPS = 20


@pytest.mark.parametrize("mpi", MPIS)
def test_calls_bytes_peers_and_the_hot_function(build, mpi):
    program = build("arm64.c", "-fopenmp", SIGNED, compiler=f"mpicc.{mpi}")
    names = ("MPI_Send", "MPI_Recv", "MPI_Sendrecv", "GOMP_parallel")
    run = trace(*mpirun(mpi, program), options=("--exact", *(f"--func={name}" for name in names)))
    assert run.status == 0, run.stderr
    assert run.calls() == {"MPI_Send": STEPS, "MPI_Recv": STEPS, "MPI_Sendrecv": 2 * STEPS, "GOMP_parallel": 2 * STEPS}
    send = run.rows(rank=1)["MPI_Send"]
    assert (send["bytes"], send["untimed_calls"]) == (STEPS * 120, 0)
    peers = [[(each["rank"], each["bytes"]) for each in run.process(rank=rank)["peers"]] for rank in (0, 1)]
    assert peers == [[(1, STEPS * 12)], [(0, STEPS * 132)]]

    [late] = (process for process in profile_of(run).processes if process.rank == 1)
    [site] = (each.site for each in late.call_sites if each.name == "MPI_Send")
    assert str(site) == marked("arm64.c", "send")
    # Only unwinding can give the time in memset to its caller.
    hot = {row.frame.function: row for row in account.by_function([late])}["scrub"]
    assert f"{hot.frame.file}:{hot.frame.line}" == marked("arm64.c", "scrub")
    assert hot.time_ns > 0.5 * run.rows(rank=0)["MPI_Recv"]["total_ns"]


@pytest.mark.parametrize("mpi", MPIS)
def test_stuck_names_the_call_the_peer_and_the_line(build, mpi):
    with hanging(mpirun(mpi, build("hang.c", SIGNED, compiler=f"mpicc.{mpi}"), "reversed")) as job:
        profile = look(job.pid)
    assert [process.state for process in profile.processes] == ["hung", "hung"]
    call = profile.processes[1].in_flight[0]
    assert (call.name, call.peer, call.tag, str(call.site)) == ("MPI_Recv", 1, 78, marked("hang.c", "recv_reversed"))


def test_a_program_that_throws_through_mpi_is_timed_at_its_exits(build):
    program = build("harm/throws.cc", SIGNED, "-DOMPI_SKIP_MPICXX", "-lstdc++", compiler="mpicc.openmpi")
    options = ("--exact", "--func=MPI_Send", "--func=MPI_Barrier")
    run = trace(program, options=options, env={"OMPI_MCA_ess_singleton_isolated": "1"}, stdin=subprocess.DEVNULL)
    assert (run.status, run.stdout.count("caught: no such rank")) == (7, 10), run.stderr
    send, barrier = (run.rows(timing="exits")[name] for name in ("MPI_Send", "MPI_Barrier"))
    assert (send["calls"], send["untimed_calls"], barrier["calls"], barrier["untimed_calls"]) == (10, 10, 100, 0)
