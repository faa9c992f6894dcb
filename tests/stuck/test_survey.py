"""Real jobs with a hang planted, and their healthy twins."""

import os
import signal
from contextlib import contextmanager

import pytest

from ebpf_trace.analysis.stuck import groups
from ebpf_trace.stuck.survey import survey
from ebpf_trace.targets.selection import Pids
from tests.drivers.ranks import launched
from tests.harness import MPIS, mpirun, oshrun
from tests.paths import marked

pytestmark = [pytest.mark.root, pytest.mark.slow_variants]

BARRIER = f"MPI_Barrier ({marked('hang.c', 'barrier')})"


DEFAULT_WAITING = dict.fromkeys(
    ["OMPI_MCA_mpi_yield_when_idle", "OMPI_MCA_hwloc_base_binding_policy", "OMP_WAIT_POLICY"]
)
"""Other tests make waiting ranks give up their CPU. These leave them to spin, as users' ranks do."""


@contextmanager
def hanging(command, ranks=2, **env):
    with launched(command, ranks, DEFAULT_WAITING | env) as job:
        job.await_hang()
        yield job


def look(*pids):
    return survey(Pids(pids), 0.4)


def lines(profile):
    return [str(group) for group in groups(profile.processes)]


def kinds(profile):
    return {finding.kind for finding in profile.findings}


@pytest.fixture
def hang(build):
    def start(case, mpi="openmpi", *flags, ranks=2):
        return hanging(mpirun(mpi, build("hang.c", *flags, compiler=f"mpicc.{mpi}"), case, ranks=ranks), ranks)

    return start


@pytest.mark.parametrize("mpi", MPIS)
@pytest.mark.parametrize("flags", [(), ("-O0", "-no-pie"), ("-fno-plt", "-fcf-protection")], ids=" ".join)
def test_the_odd_rank_stands_out(hang, mpi, flags):
    with hang("recv", mpi, *flags, ranks=3) as job:
        profile = look(job.pid)
    assert lines(profile) == [
        f"ranks 0, 2: {BARRIER}",
        f"rank 1: MPI_Recv from rank 0, tag 77 ({marked('hang.c', 'recv')})",
    ]
    assert {process.rank: process.pid for process in profile.processes} == job.ranks
    assert kinds(profile) == {"stuck", "deadlock"}
    assert profile.notes == ()


@pytest.mark.parametrize("mpi", MPIS)
@pytest.mark.parametrize("flags", [(), ("-DF08",)], ids=["use mpi", "use mpi_f08"])
def test_fortran_gives_the_users_line(build, mpi, flags):
    with hanging(mpirun(mpi, build("hang.F90", *flags, compiler=f"mpif90.{mpi}"))) as job:
        barrier, receive = (process.in_flight[0] for process in look(job.pid).processes)
    assert (barrier.name, str(barrier.site)) == ("MPI_Barrier", marked("hang.F90", "barrier"))
    assert (receive.name, str(receive.site)) == ("MPI_Recv", marked("hang.F90", "recv"))
    # Filling in an array descriptor may come between the arguments and the call.
    assert (receive.peer, receive.tag) in ([(0, 77), (None, None)] if flags else [(0, 77)])


@pytest.mark.parametrize("mpi", MPIS)
def test_peers_in_variables_show_a_cycle(hang, mpi):
    with hang("ring", mpi, ranks=3) as job:
        profile = look(job.pid)
    assert [process.in_flight[0].peer for process in profile.processes] == [1, 2, 0]
    assert [finding.ranks for finding in profile.findings if finding.kind == "deadlock"] == [(0, 1, 2)]


@pytest.mark.parametrize("mpi", MPIS)
def test_a_rank_of_another_communicator_is_turned_into_a_world_rank(hang, mpi):
    with hang("reversed", mpi) as job:
        call = look(job.pid).processes[1].in_flight[0]
    assert (call.name, call.peer, call.tag) == ("MPI_Recv", 1, 78)


@pytest.mark.parametrize("mpi", MPIS)
@pytest.mark.parametrize("case", ["poll", "napping_poll"])
def test_a_polling_hang(hang, mpi, case):
    with hang(case, mpi) as job:
        assert lines(look(job.pid)) == [f"rank 0: {BARRIER}", f"rank 1: polling MPI_Test ({marked('hang.c', 'poll')})"]


@pytest.mark.parametrize("mpi", MPIS)
@pytest.mark.parametrize("case", ["healthy", "slow", "healthy_poll"])
def test_a_rank_that_loops_through_one_call_is_not_hung(hang, mpi, case):
    with hang(case, mpi) as job:
        profile = look(job.pid)
    assert profile.processes[1].state == "slow"
    assert profile.findings == ()


@pytest.mark.parametrize("case", ["compute", "sleep"])
def test_a_rank_outside_mpi(hang, case):
    with hang(case) as job:
        assert lines(look(job.pid)) == [f"rank 0: {BARRIER}", f"rank 1: outside MPI ({marked('hang.c', case)})"]


def test_a_rank_in_uninterruptible_sleep(hang):
    with hang("block") as job:
        assert [process.state for process in look(job.pid).processes] == ["hung", "uninterruptible"]


def test_a_stopped_rank_stays_stopped(hang):
    with hang("compute") as job:
        os.kill(job.ranks[1], signal.SIGSTOP)
        states = [[process.state for process in look(job.pid).processes] for _ in range(2)]
    assert states == [["hung", "stopped"]] * 2


def test_a_dead_rank(build):
    command = mpirun("openmpi", build("hang.c", compiler="mpicc.openmpi"), "exit", ranks=3)
    with hanging(command, 3, OMPI_MCA_orte_allowed_exit_without_sync="1") as job:
        whole, part = look(job.pid), look(job.ranks[0])
    assert lines(whole) == [f"ranks 0, 2: {BARRIER}"]
    assert whole.notes == (f"1 rank that was started on {os.uname().nodename} is dead.",)
    assert part.notes == ()


def test_a_rank_that_never_left_its_wrapper_script():
    with hanging(["mpirun.mpich", "-n", "2", "sh", "-c", "echo $PMI_RANK $$; sleep 60; true"]) as job:
        profile = look(job.pid)
    assert {process.rank: process.pid for process in profile.processes} == job.ranks
    assert {process.state for process in profile.processes} == {"outside"}


def test_shmem(build):
    with hanging(oshrun(build("hang_shmem.c", compiler="oshcc"))) as job:
        assert lines(look(job.pid)) == [
            f"rank 0: shmem_barrier_all ({marked('hang_shmem.c', 'barrier')})",
            f"rank 1: shmem_long_wait_until ({marked('hang_shmem.c', 'wait')})",
        ]


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_openmp_threads_that_wait_for_each_other(build, compiler):
    with hanging([build("hang_omp.c", "-fopenmp", compiler=compiler), "lock"], 1) as job:
        [process] = look(job.pid).processes
    # In libgomp, omp_set_lock jumps to a function with no name, so only the call instruction tells.
    lock, end_of_region = process.in_flight
    assert (process.state, lock.name, str(lock.site)) == ("hung", "omp_set_lock", marked("hang_omp.c", "lock"))
    assert (end_of_region.category, end_of_region.thread) == ("parallel", job.pid)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_a_team_that_waits_for_a_busy_thread_is_not_hung(build, compiler):
    with hanging([build("hang_omp.c", "-fopenmp", compiler=compiler), "work"], 1) as job:
        [process] = look(job.pid).processes
    assert (process.state, str(process.site)) == ("outside", marked("hang_omp.c", "work"))


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(("case", "found"), [("sleep", {"stuck"}), ("idle", set())])
def test_a_sleep_is_a_hang_only_inside_a_parallel_region(build, compiler, case, found):
    with launched([build("hang_omp.c", "-fopenmp", compiler=compiler), case], 1) as job:
        job.await_hang()
        profile = look(job.pid)
    assert (kinds(profile), str(profile.processes[0].site)) == (found, marked("hang_omp.c", "sleep"))


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_threads_that_run_tasks_from_a_barrier_are_not_hung(build, compiler):
    with hanging([build("tasks_in_barrier.c", "-fopenmp", compiler=compiler)], 1) as job:
        profile = look(job.pid)
    assert (profile.processes[0].state, profile.findings) == ("outside", ())


def test_a_process_with_none_of_the_libraries():
    with hanging(["sh", "-c", "echo 0 $$; exec sleep 60"], 1) as job:
        profile = look(job.pid)
    assert ([each.waits_for for each in profile.processes], profile.findings) == (["timer"], ())
