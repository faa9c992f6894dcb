"""Real libraries on aarch64. Only the arm64 guest runs this file. Each tracer is slow there, so tests share one."""

import os
import sys
from types import SimpleNamespace

import pytest

from ebpf_trace.analysis import account
from ebpf_trace.binaries import confined
from tests.drivers.causes import profile_of
from tests.drivers.ranks import GatedLaunch, launched
from tests.harness import MPIS, attached, mpirun, running
from tests.paths import PROGRAMS, marked
from tests.stuck.test_survey import hanging, kinds, look

pytestmark = [pytest.mark.kernel, pytest.mark.slow]

SIGNED = "-mbranch-protection=standard"
"""Each function then signs its return address, as in Debian 13's packages."""
STEPS = 20
CALLS = {"MPI_Send": STEPS, "MPI_Recv": STEPS, "MPI_Sendrecv": 2 * STEPS, "GOMP_parallel": 2 * STEPS}


def at(mark):
    return marked("arm64.c", mark)


@pytest.fixture(scope="module", autouse=True)
def under_emulation():
    """Starting Python is slow, so children are forked. A second busy CPU would halve our speed."""
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cpus)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(confined, "_may_fork", True)
        yield
    os.sched_setaffinity(0, cpus)


def test_stuck_reads_python():
    script = PROGRAMS / "hang_anywhere.py"
    with hanging([sys.executable, script, "reads_a_queue"], ranks=1) as launch:
        [found] = look(launch.pid).findings
    assert f"in reads_a_queue ({marked(script.name, 'queue')}), waiting for a lock" in found.text


def test_a_program_that_throws_through_mpi_is_timed_at_its_exits(build):
    program = build("harm/throws.cc", SIGNED, "-DMPICH_SKIP_MPICXX", "-lstdc++", compiler="mpicc.mpich")
    with running(program) as process:
        assert process.stdout.readline() == "ready\n"
        with attached("-p", process.pid, "--exact", "--no-stacks", "--func=MPI_Send", "--func=MPI_Barrier") as tracing:
            output, _ = process.communicate("\n\n")
            run = tracing.wait()
    assert (process.returncode, output.count("caught: no such rank")) == (7, 10)
    send, barrier = (run.rows(timing="exits")[name] for name in ("MPI_Send", "MPI_Barrier"))
    assert (send["calls"], send["untimed_calls"], barrier["calls"], barrier["untimed_calls"]) == (10, 10, 100, 0)


@pytest.fixture(scope="module", params=sorted(MPIS))
def job(request, build, tmp_path_factory):
    """The tracer's run, and what `stuck` saw beside the tracer and after it."""
    program = build("arm64.c", "-fopenmp", SIGNED, compiler=f"mpicc.{request.param}")
    gate = tmp_path_factory.mktemp("job") / "go"
    with launched(mpirun(request.param, program, gate)) as launch:
        pids = launch.ranks.values()
        options = (f"--func={name}" for name in (*CALLS, "MPI_Probe"))
        with attached("-p", ",".join(map(str, pids)), "--exact", *options) as tracing:
            GatedLaunch(launch.pid, launch.ranks, launch.output, gate).hang()
            for pid in pids:
                os.setpriority(os.PRIO_PROCESS, pid, 19)  # They spin from now on.
            beside = look(*pids)
            run = tracing.stop()
        return SimpleNamespace(run=run, looks={"beside": beside, "after": look(*pids)})


def test_calls_are_counted_and_timed(job):
    assert {name: job.run.calls()[name] for name in CALLS} == CALLS, job.run.notes
    assert not any(row["untimed_calls"] for rank in (0, 1) for row in job.run.rows(rank=rank).values())
    sites = (each for process in profile_of(job.run).processes for each in process.call_sites)
    assert [str(each.site) for each in sites if each.name == "MPI_Send"] == [at("send")]


def test_bytes_and_peers_on_another_communicator(job):
    assert job.run.rows(rank=1)["MPI_Send"]["bytes"] == STEPS * 120
    peers = [[(each["rank"], each["bytes"]) for each in job.run.process(rank=rank)["peers"]] for rank in (0, 1)]
    assert peers == [[(1, STEPS * 12)], [(0, STEPS * 132)]]


def test_time_in_the_c_library_goes_to_its_caller(job):
    late = [process for process in profile_of(job.run).processes if process.rank == 1]
    hot = max(account.by_function(late), key=lambda row: row.times_ns["user"])
    assert (hot.frame.function, f"{hot.frame.file}:{hot.frame.line}") == ("scrub", at("scrub")), job.run.notes
    assert "no unwind tables" not in job.run.notes  # It reads a clock, in the vDSO.


@pytest.mark.parametrize("when", ["beside", "after"])
def test_stuck_names_the_call_the_peer_and_the_line(job, when):
    profile = job.looks[when]
    barrier, probe = (process.in_flight[0] for process in profile.processes)
    assert (barrier.name, str(barrier.site)) == ("MPI_Barrier", at("barrier"))
    assert (probe.name, probe.peer, probe.tag, str(probe.site)) == ("MPI_Probe", 0, 9, at("probe"))
    assert (kinds(profile), profile.notes) == ({"stuck", "deadlock"}, ())
