"""How the evidence on a process's progress is put together. Times are made up, and in seconds."""

from ebpf_trace.profile.model import Process, Request
from ebpf_trace.tracing.quiet.progress import Progress, Sight, with_looked
from tests.profile.made_up import at, call, ns

RECEIVE = call("MPI_Recv", 1, peer=3, looked=True)


def sight(seconds, *calls, quiet=True, mark=1):
    return Sight(ns(seconds), ns(seconds + 1), Process(1, "", in_flight=calls, quiet_ns=ns(1) * quiet), mark)


def test_a_call_that_a_look_found_is_dated_from_the_first_look_that_saw_it():
    progress = Progress(moved_ns=ns(10), ran_ns=ns(30))
    progress.see(sight(12, RECEIVE))
    progress.see(sight(20, RECEIVE))
    assert (progress.quiet_ns(ns(30)), progress.quiet_ns(ns(30), since_start=True)) == (ns(18), ns(20))
    progress.see(sight(28, RECEIVE, mark=2))
    assert progress.quiet_ns(ns(30)) == ns(2)


def test_a_thread_that_has_not_run_was_in_its_call_before_the_look():
    progress = Progress(moved_ns=0, ran_ns=ns(1))
    progress.see(sight(3, RECEIVE))
    assert progress.called_by_ns == ns(1)
    progress.see(sight(9, RECEIVE, mark=2))
    assert progress.called_by_ns == ns(9)


def test_progress_voids_a_look_even_one_that_was_under_way():
    progress = Progress(0, 0)
    progress.see(sight(2, RECEIVE))
    progress.move(ns(5))
    progress.see(sight(4.5, RECEIVE))
    assert progress.found_still is None and progress.quiet_ns(ns(6)) == ns(1)


def test_a_thread_that_wakes_is_quiet_only_as_far_as_looks_have_shown():
    progress = Progress(moved_ns=0, ran_ns=ns(50))
    progress.see(sight(2))
    progress.see(sight(9))
    assert progress.quiet_ns(ns(50)) == ns(8)
    progress.see(sight(40, mark=2))
    assert progress.found_still is None and progress.quiet_ns(ns(50)) == 0


def test_a_job_with_long_steps_is_not_looked_at_in_each():
    progress = Progress(0, 0)
    assert progress.look_due_ns(0, sampled=False) < ns(4)
    progress.move(ns(4))
    assert ns(4 + 4) < progress.look_due_ns(ns(4), sampled=False)
    progress.move(ns(1000))
    assert progress.look_due_ns(ns(1000), sampled=False) < ns(1000 + 10)


def test_a_hang_of_a_day_gets_a_look_a_minute():
    progress, looks, now_ns = Progress(0, 0), 0, 0
    while (now_ns := progress.look_due_ns(now_ns, sampled=True)) < ns(86_400):
        progress.see(sight(now_ns / 1e9, RECEIVE))
        looks += 1
    assert 1440 <= looks < 1450


def test_a_call_that_probes_and_a_look_both_know_is_given_once():
    request = Request("MPI_Irecv", 0, 8)
    probed = call("MPI_Wait", 30, unknown_requests=1)
    looked = call("MPI_Wait", 1, requests=(request,), site=at(4), looked=True)
    other = call("MPI_Recv", 1, thread=2, looked=True)
    assert list(with_looked([probed], [looked, other], ns(5))) == [
        call("MPI_Wait", 30, requests=(request,), site=at(4)),
        call("MPI_Recv", 5, thread=2, looked=True),
    ]


def test_a_call_inside_a_parallel_region_lies_below_it():
    region = call("GOMP_parallel", 30, "parallel", "omp", runs_user_code=True)
    assert [(each.name, each.depth) for each in with_looked([region], [RECEIVE], 5)] == [
        ("GOMP_parallel", 0),
        ("MPI_Recv", 1),
    ]


def test_that_service_threads_woke_before_the_look_was_no_progress():
    progress = Progress(0, 0)
    progress.run([1, 2], ns(1))
    progress.run([2], ns(6))
    assert progress.quiet_ns(ns(8)) == ns(2)
    progress.see(sight(5)._replace(idle_threads=(2,)))
    assert progress.quiet_ns(ns(8)) == ns(7)


def test_a_long_start_up_does_not_put_off_the_first_look():
    progress = Progress(0, 0)
    progress.move(ns(5))
    progress.end_start_up()
    assert progress.look_due_ns(ns(6), sampled=False) == ns(6)
